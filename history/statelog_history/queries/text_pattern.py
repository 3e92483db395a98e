r"""The ways in which a piece of text may be spelled in the log, as patterns for Python and for ClickHouse.

Case is ignored, letter by letter. A character other than an ASCII letter or digit may be escaped, so `é` is
also found as `\u00e9`, as `\\u00e9` in JSON text inside JSON text, as `%C3%A9`, and as `e` with an accent
after it. ClickHouse picks candidates, and may pick too many. Python has the last word.
"""

import re
import string
import unicodedata
from collections.abc import Sequence
from functools import cache, lru_cache
from typing import Any

from statelog_schemas.errors import InvalidInput, LimitExceeded, Unavailable
from statelog_sinks.clickhouse.engine import Engine, QueryFailed

TEXT_LENGTH_MAX = 200
EXCERPT_MARGIN = 60

# Each level of JSON inside JSON doubles the backslashes. Python's matcher needs a bound to stay quick.
_BACKSLASHES_MAX = 16
# No spelling of one character is longer than this.
_SPELLING_LENGTH_MAX = 96
_SHORT_ESCAPES = {"\n": "n", "\r": "r", "\t": "t", "\b": "b", "\f": "f", '"': '"', "'": "'", "/": "/"}
_POINTER_ESCAPES = {"~": "~0", "/": "~1"}
_ACCENTED = re.compile(".[\u0300-\u036f]+")
# What is left of an escape whose beginning lies in an earlier piece of a stream.
_REST_OF_ESCAPE = r"""[\\%~u0-9a-f\x{300}-\x{36f}]*[\\nrt"'/0-9a-f\x{300}-\x{36f}]"""
_PLAIN = re.compile("[A-Za-z0-9]+")
# With white space, these end a word of the word index, whose stored rows depend on them. An address or an
# id stays in one piece, since its parts are often common.
_BETWEEN_WORDS = "".join(each for each in string.punctuation if each not in "@._-%")
_WORD = re.compile("[A-Za-z0-9@._%\x80-\U0010ffff-]+")
# The longest words of a text tell the most, and each further one costs a little.
_WORDS_ASKED_MAX = 6


class TextPattern:
    """The methods that end in `_sql` give a condition on an SQL expression. None shows the text as it is."""

    def __init__(self, text: str) -> None:
        if len(text) > TEXT_LENGTH_MAX:
            raise LimitExceeded(f"A text to look for has at most {TEXT_LENGTH_MAX} characters.")
        if not text.strip():
            raise InvalidInput("A text to look for must not be blank.")
        if re.search("[\ud800-\udfff]", text):
            raise InvalidInput("A text to look for holds a lone surrogate, which is not Unicode.")
        self._text = unicodedata.normalize("NFC", text)
        # Backslashes in a row count as one unit, or a match could be tried in very many ways.
        self._units = re.findall(r"\\+|.", self._text, re.DOTALL)
        bounded = (_spellings(unit, bounded=True) for unit in self._units)
        self._regex = re.compile("".join(bounded), re.IGNORECASE)
        self._half = (len(self._units) + 1) // 2
        self.length_max = _SPELLING_LENGTH_MAX * len(self._text)

    def excerpt(self, text: str) -> str | None:
        """The first match with some text around it, or None."""
        return _excerpt(text, found) if (found := self._regex.search(text)) else None

    def excerpt_across(self, before: str, piece: str) -> str | None:
        """The same for a match that begins in `before`, and ends in the piece that is appended to it."""
        before = before[-self.length_max :]
        text, start = before + piece[: self.length_max], 0
        while (found := self._regex.search(text, start)) and found.start() < len(before):
            if found.end() > len(before):
                return _excerpt(text, found)
            start = found.start() + 1
        return None

    def as_spelled_in(self, excerpt: str) -> str:
        return found[0] if (found := self._regex.search(excerpt)) else excerpt

    def replaced(self, text: str, stand_in: str) -> str:
        return self._regex.sub(lambda _: stand_in, text)

    def held_sql(self, column: str) -> str:
        return _held_sql(column, self._units)

    def first_half_sql(self, column: str) -> str:
        return _held_sql(column, self._units[: self._half])

    def among_words_sql(self, column: str) -> str:
        """Whether a text could hold this one, if the column has its words as words_sql() gives them."""
        return _among_words_sql(column, self._text)

    def first_half_among_words_sql(self, column: str) -> str:
        return _among_words_sql(column, "".join(self._units[: self._half]))

    def completed_sql(self, column: str, *, most_of_it: bool = False) -> str:
        """Whether the column begins with an ending of the text: any, or one that starts in its first half."""
        ending = ""
        for place, unit in enumerate(self._units):
            spelled = _spellings(unit)
            if most_of_it and place >= self._half:
                ending += spelled if ending else ""
                continue
            ways = [f"(?:{ending})?{spelled}" if ending else spelled] if place else []
            ways += [] if _PLAIN.fullmatch(unit) else [_REST_OF_ESCAPE]
            ending = f"(?:{'|'.join(ways)})" if ways else ""
        return f"match({column}, {_hidden(f'(?i)^{ending}')})" if ending else "0"

    def inside_sql(self, column: str) -> str:
        """Whether all of the column could be a part of the text."""
        text = _hidden(self._text)
        if _PLAIN.fullmatch(self._text):
            return f"positionCaseInsensitive({text}, {column}) > 0"
        # It may begin with the last few characters of an escape, or hold whole ones.
        escaped = _hidden(r"[\\%~\x{300}-\x{36f}]")
        return f"""(length({column}) <= {self.length_max} AND (match({column}, {escaped})
            OR positionCaseInsensitiveUTF8({text}, substringUTF8({column}, 6, lengthUTF8({column}) - 6)) > 0
            OR lengthUTF8({column}) <= 6))"""


def words_sql(text: str) -> str:
    """The array of a text's words, with ASCII letters in lower case."""
    before, after = (
        _BETWEEN_WORDS + string.ascii_uppercase,
        " " * len(_BETWEEN_WORDS) + string.ascii_lowercase,
    )
    return f"splitByWhitespace(translate({text}, {_hidden(before)}, '{after}'))"


def ask_privately(engine: Engine, query: str) -> list[list[Any]]:
    """The text may be what somebody wants erased, so it stays out of the query log and out of errors."""
    try:
        return engine.rows(f"{query} SETTINGS log_queries = 0")
    except (QueryFailed, Unavailable) as error:
        if not (reason := error.facts.get("reason")):
            raise
        raise type(error)(f"ClickHouse could not search the log: {reason}.", reason=reason) from None


def _among_words_sql(column: str, text: str) -> str:
    """Each word of the text is inside one of the column's, unless an escape such as \\u00e9 has cut it up."""

    def has_any(pieces: list[str]) -> str:
        return f"multiSearchAny({column}, [{', '.join(map(_hidden, pieces))}])"

    def escapes(characters: list[str]) -> list[str]:
        return sorted({f"u{each.encode('utf-16-be')[:2].hex()}" for each in characters})

    quick, exact = [], []
    for word in sorted(dict.fromkeys(_WORD.findall(text)), key=len, reverse=True)[:_WORDS_ASKED_MAX]:
        runs = sorted(dict.fromkeys(_PLAIN.findall(word.encode().lower().decode())), key=len, reverse=True)
        quick += [f"position({column}, {_hidden(run)}) > 0" for run in runs[:_WORDS_ASKED_MAX]]
        if others := _PLAIN.sub("", word):
            if not word.isascii():  # A search for one of its letters is much quicker than the pattern.
                letter = _forms(max(others))
                coded = ["".join(f"%{byte:02x}" for byte in each.encode()) for each in letter]
                quick.append(has_any([*letter, *coded, *escapes(letter)]))
            whole = f"match({column}, {_hidden('(?i)' + ''.join(map(_spellings, word)))})"
            cut = has_any(escapes([form for each in others for form in _forms(each)]))
            exact.append(f"({whole} OR {cut})")
    return f"({' AND '.join([*quick, *exact]) or 1})"


@lru_cache(1024)
def _forms(character: str) -> list[str]:
    """A character in each case, and the accents that it may be written with. Each spelling has one."""
    parts = unicodedata.normalize("NFD", character)
    accents = parts[1:] if _ACCENTED.fullmatch(parts) else ""
    return sorted({*_cases(character), *(form for accent in accents for form in _forms(accent))})


@lru_cache(1024)
def _cases(character: str) -> list[str]:
    """There may be more than lower() and upper() give: a sigma has a third form at the end of a word."""
    if character.lower() == character.upper():
        return [character]
    return sorted({character, *re.findall(re.escape(character), _cased_letters(), re.IGNORECASE)})


@cache
def _cased_letters() -> str:
    return "".join(each for each in map(chr, range(0x20000)) if each.lower() != each.upper())


def _held_sql(column: str, units: Sequence[str]) -> str:
    """Letters and digits have one spelling, so a quick search for the longest run of them comes first."""
    text = "".join(units)
    run = max(_PLAIN.findall(text), key=len, default="")
    quick = f"positionCaseInsensitive({column}, {_hidden(run)}) > 0"
    if run == text:
        return quick
    exact = f"match({column}, {_hidden('(?i)' + ''.join(map(_spellings, units)))})"
    return f"({quick} AND {exact})" if run else exact


def _spellings(unit: str, *, bounded: bool = False) -> str:
    """A pattern that Python and ClickHouse read alike."""
    if _PLAIN.fullmatch(unit):
        return unit
    if unit[0] == "\\":
        return rf"\\{{{len(unit)},{len(unit) * _BACKSLASHES_MAX}}}" if bounded else r"\\+"
    escape = rf"\\{{1,{_BACKSLASHES_MAX}}}" if bounded else r"\\+"
    ways = []
    for each in _cases(unit):
        ways.append(rf"\x{ord(each):02x}" if each.isascii() else each)
        ways.append("".join(f"{escape}u{half}" for half in each.encode("utf-16-be").hex(" ", 2).split()))
        ways.append("".join(f"%{byte:02x}" for byte in each.encode()))
    if unit in _SHORT_ESCAPES:
        ways.append(escape + _SHORT_ESCAPES[unit])
    if unit in _POINTER_ESCAPES:
        ways.append(_POINTER_ESCAPES[unit])
    if _ACCENTED.fullmatch(parts := unicodedata.normalize("NFD", unit)):
        ways.append("".join(_spellings(each, bounded=bounded) for each in parts))
    return f"(?:{'|'.join(ways)})"


def _hidden(text: str) -> str:
    """A constant in hexadecimal, so that a ClickHouse server's log of statements does not spell it out."""
    return f"unhex('{text.encode().hex()}')"


def _excerpt(text: str, found: re.Match[str]) -> str:
    start, end = max(0, found.start() - EXCERPT_MARGIN), found.end() + EXCERPT_MARGIN
    return f"{'…' * (start > 0)}{text[start:end]}{'…' * (end < len(text))}"
