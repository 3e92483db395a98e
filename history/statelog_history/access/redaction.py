"""Taking an erased agent out of what requests named.

Nobody can tell from a query's text whom it is about. So each word of it goes that the agent's records hold
too, and the rest stays: `WHERE new LIKE '%kim@example.com%'` becomes `... '%[erased]@[erased].[erased]%'`.
The words of statelog's own SQL are spared, unless they are in the agent's id or tags.
An erased id becomes a *stand-in*, such as [agent 3fa2b1c4d5e6f708], which begins the subject in the receipt.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator
from functools import cache
from importlib import resources
from typing import Any

import orjson

from statelog_history.sql.allow_list import FUNCTIONS
from statelog_schemas.record import Record

ERASED_WORD = "[erased]"
# A shorter word must match a whole word. One of this length, as people search, may also be part of one.
PART_LENGTH_MIN = 4

_WORD = re.compile(r"[^\W_]+")
_MARK_OR_WORD = re.compile(r"\[erased\]|\[agent [0-9a-f]{16}\]|\\[nrt]|([^\W_]+)")
_QUOTED = re.compile(r"'((?:[^'\\]|\\.)*)'")
_ESCAPE = re.compile(r"\\+(?:u([0-9a-fA-F]{4})|[nrtbf])")
_KEYWORDS = "asc between cross except exists having ilike inner intersect like offset outer regexp using"


def stand_in(subject: bytes) -> str:
    return f"[agent {subject.hex()[:16]}]"


@cache
def our_words() -> frozenset[str]:
    views = (resources.files("statelog_sinks.clickhouse") / "views.sql").read_text(encoding="utf-8")
    code = re.sub(r"(?m)^\s*(--|COMMENT ).*", "", views)
    return frozenset(word for word in words_in(" ".join([code, _KEYWORDS, *FUNCTIONS])) if word.isalpha())


def words_in(text: str) -> set[str]:
    return {word.casefold() for word in _WORD.findall(text)}


def words_of(record: Record) -> set[str]:
    """The words that an erasure of the record's agent takes out of the access log."""
    texts = [record.intent, record.trace_id, record.span_id, *(record.cause or ())[1:], *record.ext.values()]
    texts += [text for op in record.ops for text in op[1:]]
    if anchor := record.anchor:
        texts += [anchor.state, anchor.metadata, *anchor.resources, *anchor.resources.values()]
    text = " ".join(texts)
    # Both readings count, since a backslash may be an escape of JSON or a part of a path.
    plain = _ESCAPE.sub(lambda found: chr(int(found[1], 16)) if found[1] else " ", text)
    content = words_in(text if plain == text else f"{text} {plain}") - our_words()
    named = words_in(" ".join([record.agent_id, *record.tags.values()]))
    return named | {word for word in content if len(word) > 1 or not word.isascii()}


class WordFinder:
    """Finds which of some wanted words are among an agent's, in one pass over the agent's."""

    def __init__(self, wanted: Iterable[str]) -> None:
        self.found: set[str] = set()
        self._wanted = set(wanted)
        # The words that may be part of another, by how they begin.
        self._by_start: defaultdict[str, set[str]] = defaultdict(set)
        for word in self._wanted - our_words():
            if len(word) >= PART_LENGTH_MIN:
                self._by_start[word[:PART_LENGTH_MIN]].add(word)
            elif not word.isascii():  # Some scripts have short words, and no spaces between them.
                self._by_start[word[0]].add(word)

    def look_in(self, words: set[str]) -> None:
        self.found |= words & self._wanted
        for word in words if self._by_start else ():
            for at in range(len(word)):
                for start in (word[at : at + PART_LENGTH_MIN], word[at]):
                    if parts := self._by_start.get(start):
                        self.found.update(part for part in parts if word.startswith(part, at))


class Redactor:
    """`stand_in_for` gives an erased id's stand-in, and None for any other text."""

    def __init__(self, words: Container[str], stand_in_for: Callable[[str], str | None]) -> None:
        self._words, self._stand_in_for = words, stand_in_for

    def target(self, target: str, *, is_name: bool) -> str:
        """With `is_name` it is known to be a token's name or some agent's id, and only an erased id goes."""
        return (self._stand_in_for(target) or target) if is_name else self.text(target)

    def detail(self, detail: str) -> str:
        """The names of a request's own fields stay."""
        try:
            fields = orjson.loads(detail)
        except orjson.JSONDecodeError:
            fields = None
        if not isinstance(fields, dict):
            return self.text(detail)
        cleaned = {name: self._value(value) for name, value in fields.items()}
        return detail if cleaned == fields else orjson.dumps(cleaned).decode()

    def text(self, text: str) -> str:
        if found := self._stand_in_for(text):
            return found
        text = _QUOTED.sub(lambda quoted: f"'{self._stand_in_for(quoted[1]) or quoted[1]}'", text)
        return _MARK_OR_WORD.sub(
            lambda word: ERASED_WORD if word[1] and word[1].casefold() in self._words else word[0], text
        )

    def _value(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self.text(name): self._value(each) for name, each in value.items()}
        if isinstance(value, list):
            return [self._value(each) for each in value]
        return self.text(value) if isinstance(value, str) else value


def words_asked(target: str, detail: str) -> Iterator[str]:
    """The words that a Redactor would look at."""
    asked = _Asked()
    redactor = Redactor(asked, lambda _: None)
    redactor.text(target)
    redactor.detail(detail)
    return iter(asked.words)


class _Asked:
    def __init__(self) -> None:
        self.words: set[str] = set()

    def __contains__(self, word: object) -> bool:
        self.words.add(str(word))
        return False
