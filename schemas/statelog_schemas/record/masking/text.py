"""Masks one string. If it holds JSON, it stays valid JSON, and only what is masked changes."""

import json
import re
from collections.abc import Iterator

from statelog_schemas.errors import InvalidInput
from statelog_schemas.record.masking.keyed import KeyedFinder, container_end
from statelog_schemas.record.masking.memory import SecretMemory
from statelog_schemas.record.masking.names import Secrecy, SecretNames, looks_like_credential
from statelog_schemas.record.masking.pairs import paired_values
from statelog_schemas.record.masking.patterns import Patterns
from statelog_schemas.record.masking.stretches import MASKED_TEXT, Stretch, merged, replaced
from statelog_schemas.state import jsontext, type_tags
from statelog_schemas.state.jsontext import Json

# JSON text inside JSON text is followed so far down. Below that, it is searched as free text.
NESTING_MAX = 8

_JSON_START = re.compile(r'\s*+[\[{"]')
# A string, and the colon after it if it is a key.
_STRING = re.compile(r'("(?:[^"\\]++|\\.)*+")(\s*+:\s*+)?')
_SCALAR = re.compile(r'"(?:[^"\\]++|\\.)*+"|[^\s,\]}]++')
# Escapes that can hide a name, or the sign after it, from a search of the text as it stands.
_HIDING_ESCAPE = re.compile(r"\\(?:u00[2-7]|/|t[:=]|[nt](?<=[\"']\\.)\s*+[:=])")


class TextMasker:
    def __init__(
        self, names: SecretNames, keyed: KeyedFinder, patterns: Patterns, memory: SecretMemory
    ) -> None:
        self._names, self._keyed, self.patterns, self.memory = names, keyed, patterns, memory

    def may_change(self, text: str) -> bool:
        """False if nothing in the text is to be masked. For JSON, that covers all its keys and strings."""
        memory = self.memory
        if self.patterns or self._keyed.may_find(text) or any(map(text.__contains__, memory.forms)):
            return True
        return "\\" in text and (memory.has_escapes or bool(_HIDING_ESCAPE.search(text)))

    def masked(self, text: str, nesting: int = 0) -> str:
        """The very same object if nothing is masked."""
        return replaced(text, self.stretches(text, nesting))

    def stretches(self, text: str, nesting: int = 0, may_grow: bool = False) -> list[Stretch]:
        if not self.may_change(text):
            return []
        if nesting < NESTING_MAX and _is_json(text):
            return [*self._in_json(text, nesting)]
        found = []
        for stretch, value in self._keyed.find(text):
            found.append(stretch)
            # The first parts of one streamed secret would push all others out of the memory.
            if not (may_grow and stretch.end == len(text)):
                self.memory.learn(value)
        return merged(text, [*found, *self.memory.quoted_in(text), *self.patterns.find(text)])

    def masked_key(self, key: str) -> str:
        """A key is masked where it is itself personal data or a secret, as in a table of addresses."""
        if not (self.patterns or self.memory.forms) or key.startswith(type_tags.PREFIX):
            return key
        quoted = (each for each in self.memory.quoted_in(key) if _is_random(key[each.start : each.end]))
        return replaced(key, merged(key, [*quoted, *self.patterns.find(key)]))

    def hides(self, secrecy: Secrecy, value: Json) -> bool:
        """Whether a value under a name of this secrecy is a secret. If so, it is remembered."""
        if secrecy == "maybe":
            is_secret = type(value) is str and looks_like_credential(value)
        else:
            is_blank = type(value) is bool or value in ("", [], {})
            is_secret = value is not None and (secrecy == "marked" or (secrecy == "sure" and not is_blank))
        if is_secret:
            self.remember(value)
        return is_secret

    def remember(self, secret: Json) -> None:
        """Of a list or an object, only some values are worth striking elsewhere: a user's name is not."""
        waiting = [(secret, True)]
        while waiting:
            value, is_sure = waiting.pop()
            if type(value) is list:
                waiting += [(item, is_sure) for item in value]
            elif type(value) is dict:
                is_tagged = is_sure and type_tags.tag_of(value) is not None
                waiting += [(item, is_tagged or bool(self._names.secrecy(k))) for k, item in value.items()]
            elif type(value) is str and (is_sure or _is_random(value)):
                self.memory.learn(value)
            elif type(value) is int and is_sure:
                self.memory.learn(str(value))

    def recall(self, text: str, logged: str) -> None:
        """Learn the values that another process struck from this very text, which it logged as `logged`."""
        first, *rest = logged.split(MASKED_TEXT)
        if not rest or not text.startswith(first) or logged == MASKED_TEXT:
            return
        gaps, position = [], len(first)
        for piece in rest:
            if (end := text.find(piece, position) if piece else len(text)) < 0:
                return
            gaps.append(text[position:end])
            position = end + len(piece)
        if position == len(text):
            for gap in filter(looks_like_credential, gaps):
                self.memory.learn(gap)

    def _in_json(self, text: str, nesting: int) -> Iterator[Stretch]:
        position = 0
        paired = [*paired_values(jsontext.loads(text), self._names)] if self._keyed.may_find(text) else []
        for value in paired:
            self.memory.learn(value)
        hidden = set(paired)
        while found := _STRING.search(text, position):
            literal, position = found[1], found.end()
            content = jsontext.loads(literal) if "\\" in literal else literal[1:-1]
            if found[2]:
                masked = self.masked_key(content)
            else:
                masked = MASKED_TEXT if content in hidden else self.masked(content, nesting + 1)
            if masked is not content:
                yield Stretch(*found.span(1), json.dumps(masked, ensure_ascii=literal.isascii()))
            if found[2] and (secrecy := self._names.secrecy(content)):
                is_container = text[position] in "[{"
                if is_container and secrecy == "maybe":
                    continue
                end = container_end(text, position) if is_container else _end_of_scalar(text, position)
                if self.hides(secrecy, jsontext.loads(text[position:end])):
                    yield Stretch(position, end, f'"{MASKED_TEXT}"')
                    position = end


def _is_json(text: str) -> bool:
    if not _JSON_START.match(text):
        return False
    try:
        jsontext.loads(text)
    except InvalidInput:
        return False
    return True


def _end_of_scalar(text: str, start: int) -> int:
    return found.end() if (found := _SCALAR.match(text, start)) else start


def _is_random(value: str) -> bool:
    return looks_like_credential(value) and any(map(str.isdigit, value)) and "://" not in value
