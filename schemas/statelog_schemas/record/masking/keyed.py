"""Finds secrets in free text by what stands before them, as in `password=...` or `'api_key': '...'`.

The text may be a log line, a command, a Python repr, or JSON that is cut off or quoted. Every expression here
is bounded or possessive, and the search never goes back, so the time is linear in the text's length.
"""

import re
import string
from collections.abc import Iterator
from functools import cache
from urllib.parse import unquote

from statelog_schemas.record.masking import unnamed
from statelog_schemas.record.masking.names import (
    NAME_LENGTH_MAX,
    SecretNames,
    is_no_identifier,
    looks_like_credential,
)
from statelog_schemas.record.masking.stretches import MARKER, MASKED_TEXT, Stretch

_NAME_CHARACTERS = string.ascii_letters + string.digits + "_-"
# From a name's stem to its value: the rest of the name, its closing quote, and a sign.
_TO_VALUE = (
    r"""(?=(?P<rest>[\w-]{0,24}+)(?:(?P<quote>\\{0,15}+["'])"""
    r"""(?:\s{0,40}+(?:=>|:)\s{0,80}+|\]? ?=(?!=) ?)"""
    # Markdown may close its emphasis before the sign, or after it.
    r"""|(?:\*\*|`)?[ \t]{0,40}+(?:=>|:=|:(?!:)(?:\*\*?(?= |\Z))?|=(?!=))[ \t]{0,40}+"""
    # The field "value" follows, as in name="password" value="...".
    r"""|(?:\\{0,15}+["'],?|\r?\n)\s{0,80}+(?P<field>\\{0,15}+["'])?value\\{0,15}+["']? ?[:=] ?"""
    # The name is an item of a list, or the value of a field. pairs.py has these for what can be parsed.
    r"""|(?P<listed>\\{0,15}+["'])\s{0,80}+[,}]\s{0,80}+"""
    # As in SQL.
    r"""|(?<=password) (?=["'][^\s"']{3,200}+(?:["']|\Z))"""
    # The name must turn out to be an XML tag, or a command's flag.
    r"""|(?P<tag>>)|(?P<flag> )(?!-))(?P<value>))"""
)
_PAIR_START = re.compile(r"""[(\[]\s{0,80}+b?\\{0,15}+["']\Z""")
_PAIR_END = re.compile(r"""b?\\{0,15}+["']([^"'\\\n]{1,4000}+)(?:\\{0,15}+["']\s{0,80}+(?:[)\]]|\Z)|\Z)""")
_ARGUMENT = re.compile(r"""\\{0,15}+["'](?![-<\[])([^"'\\\s]++)(?! )""")
# In backticks, or a block of YAML.
_SET_OFF = re.compile(
    r"`(?P<word>[^`\s]++)(?:`|\Z)|[|>][+-]?\r?\n(?P<indent> ++)(?P<block>.++(?:\n(?P=indent).++)*+)"
)
# In `input("Password: ")` and `"password=" + given`, the quote closes a string instead.
_OPENING_QUOTE = re.compile(r"""(?:SecretStr\(|[bru])?(\\{0,15}+)(["'])(?![)},](?:\s|\Z)| [+%] )""")
_BARE = re.compile(r"""(?i:(?:bearer|basic|token) )?(?:[^\s,;&)}\]"'\\]|\\(?![\\"'nr]))++""")
_TO_LINE_END = re.compile(r"""[^\r\n"'\\]++""")
_TO_TAG = re.compile(r"[^<\r\n]++(?=</|\Z)")
_CONTAINER = re.compile(r"""[\[{](?=\s{0,80}+(?:\\{0,15}+["']|[\[{\d]))""")
_BRACKET_OR_STRING = re.compile(r"""[\[\]{}]|\\.|"(?:[^"\\\n]|\\.)*+"?|'(?:[^'\\\n]|\\.)*+'?""")
# What source code has in a secret's place: a constant, a type, a variable, a call or a template.
_CODE = re.compile(
    r"(?:(?i:null|none|nil|true|false|undefined|str|string|int|bool|bytes|any|await)|SecretStr|\*{3,80}+"
    r"|\$[A-Z_]{2,80}+|(?:self|this|args|config|settings|process\.env)\.[A-Za-z_.]{1,80}+)(?![^\s,;)}\]\"'\\])"
    r"|[A-Za-z_.]{1,80}+(?:[(\[](?![\w.]{0,20}?\d)|\[\d\]| \| )|\([a-z ]{1,40}+\)"
    r"|\$?\{|\$\(|<[A-Za-z_ -]{1,40}+>|[\[(](?:\s|\Z|\])"
)
_WORDS = re.compile(r"(?:[A-Z]?[a-z]{2,20}+[_.]{0,2}+|_){1,12}+")
# The end of a text where a secret may follow that is known for one only once it is complete.
_UNDECIDED = re.compile(
    r"""(?i)(?:bearer |password ["']|sig(?:nature)?=|(?:token|jwt|pass)\\?["']? ?[:=] ?\\?["']?"""
    r"""|[(\[]b?["'][\w-]*(?:key|token|secret|password|authorization)["'], ?b?["']|[:*] (?=`)"""
    r"""|://[^\s/:@]*+:(?!\d++/)|://(?=[\w-]*+\Z))([^\s@"']*+)\Z"""
)


class KeyedFinder:
    def __init__(self, names: SecretNames, usual: bool) -> None:
        self._names, self._usual = names, usual
        self._searches = {stem: re.compile(re.escape(stem) + _TO_VALUE) for stem in names.stems}
        self._stems = (*names.stems, *(unnamed.STEMS if usual else ()))

    def may_find(self, text: str) -> bool:
        """False if neither the text nor, if it is JSON, any string in it has a secret's name."""
        lowered = _lowered(text)
        if not (stems := [*filter(lowered.__contains__, self._stems)]):
            return False
        return any(self._named(text, lowered, stems)) or any(self._unnamed(text, lowered, stems))

    def find(self, text: str) -> Iterator[tuple[Stretch, str]]:
        """Each stretch, with the value to remember, or "" if that may well be an ordinary word."""
        lowered = _lowered(text)
        if not (stems := [*filter(lowered.__contains__, self._stems)]):
            return
        position = 0
        for start, name, sign in sorted(self._named(text, lowered, stems), key=lambda each: each[0]):
            if start >= position and (found := self._value(text, start, name, sign)):
                position = found[0].end
                if found[0].marker:
                    yield found
        yield from self._unnamed(text, lowered, stems)

    def _named(self, text: str, lowered: str, stems: list[str]) -> Iterator[tuple[int, str, re.Match[str]]]:
        """For each secret name: where its value starts, the name, and what lies between them."""
        for stem in filter(self._searches.__contains__, stems):
            for sign in self._searches[stem].finditer(lowered):
                lead = text[max(0, sign.start() - NAME_LENGTH_MAX) : sign.start()]
                before = lead.rstrip(_NAME_CHARACTERS)
                name = lead[len(before) :] + text[sign.start() : sign.end("rest")]
                if before.endswith("\\") and name.startswith(("n", "r", "t")) and len(lead) > len(before):
                    name = name[1:]
                if (sign["flag"] and not name.startswith("--")) or (sign["tag"] and before[-1:] != "<"):
                    continue
                name = name.lstrip("-")
                if before.endswith(" ") and name.lower() in ("key", "token"):
                    # Such as "API key" or "next page token".
                    name = before[len(before[:-1].rstrip(string.ascii_letters)) :] + name
                if self._names.secrecy(name):
                    yield sign.start("value"), name, sign

    def _value(self, text: str, start: int, name: str, sign: re.Match[str]) -> tuple[Stretch, str] | None:
        """A stretch without a marker is no secret, and need not be read again."""
        is_sure, quote = self._names.secrecy(name) != "maybe", sign["quote"] or sign["field"] or ""
        if sign["listed"]:
            return self._next_item(text, start, name, sign, is_sure)
        if set_off := _SET_OFF.match(text, start):
            part = "word" if set_off["word"] else "block"
            value = set_off[part]
            if _CODE.match(value) or not (is_sure or is_no_identifier(value)):
                return Stretch(start, set_off.end(), ""), ""
            return Stretch(*set_off.span(part)), "" if _WORDS.fullmatch(value) else value
        if opening := _OPENING_QUOTE.match(text, start):
            start = opening.end()
            end = _closing_quote(*opening.groups()).match(text, start).end()  # type: ignore[union-attr]
            value = text[start:end]
            if not value or not (is_sure or looks_like_credential(value)):
                return None
            if value != value.strip() or value.endswith(("=", ":")):
                return Stretch(start, end), ""
            return Stretch(start, end), _unescaped(value) if opening[1] == "" else value
        # After a quoted name, the marker is quoted too, so that JSON stays valid.
        marker = f"{quote}{MASKED_TEXT}{quote}"
        if _CONTAINER.match(text, start):
            return (Stretch(start, container_end(text, start), marker), "") if is_sure else None
        if MARKER.match(text, start) or _CODE.match(text, start):
            return None
        is_header = name.lower().endswith("cookie") and not quote and ":" in text[sign.end("rest") : start]
        extent = _TO_TAG if sign["tag"] else _TO_LINE_END if is_header else _BARE
        if not (bare := extent.match(text, start)):
            return None
        value = bare[0].rstrip(".")
        is_words = bool(_WORDS.fullmatch(value))
        if is_words and (value.lower() == name.lower() or self._is_variable(value)):
            return Stretch(start, bare.end(), ""), ""
        if not is_sure and (quote or is_words or not looks_like_credential(value)):
            return Stretch(start, bare.end(), ""), ""
        return Stretch(start, bare.end(), marker), "" if is_words else value

    def _next_item(
        self, text: str, start: int, name: str, sign: re.Match[str], is_sure: bool
    ) -> tuple[Stretch, str] | None:
        """The secret in ('X-Api-Key', '...') or in ['--password', '...']."""
        name_start = sign.end("rest") - len(name)
        before = text[max(0, name_start - 100) : name_start]
        if before.endswith("--"):
            found = _ARGUMENT.match(text, start)
            # A program that defines the flag has a name or a text of help in this place.
            is_secret = found and not _WORDS.fullmatch(found[1]) and (is_sure or is_no_identifier(found[1]))
        else:
            found = _PAIR_END.match(text, start)
            is_secret = found and _PAIR_START.search(before) and is_no_identifier(found[1])
        return (Stretch(*found.span(1)), found[1]) if found and is_secret else None

    def _is_variable(self, words: str) -> bool:
        """Such as the `request.password` or the `db_password` of a program."""
        return not words.isalpha() and bool(self._names.secrecy(words.rpartition(".")[2]))

    def _unnamed(self, text: str, lowered: str, stems: list[str]) -> Iterator[tuple[Stretch, str]]:
        for start, end in unnamed.unnamed_secrets(text, lowered, stems) if self._usual else ():
            if not _CODE.match(value := text[start:end]):
                yield Stretch(start, end), value
                if "%" in value:  # An error quotes a URL's password as it was decoded.
                    yield Stretch(start, end), unquote(value)


def undecided_from(text: str) -> int:
    """Where the text ends in what further text could show to be a secret, or else its length."""
    found = _UNDECIDED.search(text, max(0, len(text) - 400))
    return found.start(1) if found else len(text)


def container_end(text: str, start: int) -> int:
    """Where the list or object that opens at `start` closes, or else the end of the text."""
    depth = 0
    for found in _BRACKET_OR_STRING.finditer(text, start):
        depth += (found[0] in "[{") - (found[0] in "]}")
        if not depth:
            return found.end()
    return len(text)


def _lowered(text: str) -> str:
    """In lower case, with every character in its place. Only the dotted capital I would become two."""
    return text.replace("\u0130", "i").lower()


@cache
def _closing_quote(backslashes: str, quote: str) -> re.Pattern[str]:
    """Matches up to the quote that closes a string, or else to the end of the line."""
    if not backslashes:
        return re.compile(rf"(?:[^{quote}\\\n]|\\.?)*+")
    return re.compile(rf"(?:[^\\\n]|(?!\\{{{len(backslashes)}}}{quote})\\++)*+")


def _unescaped(value: str) -> str:
    return re.sub(r"""\\([\\"'])""", r"\1", value)
