"""YAML files that people write, read so that each mistake has a line and a column."""

import difflib
import json
import math
import re
from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, events, nodes
from ruamel.yaml.error import MarkedYAMLError, YAMLError

from statelog_schemas.errors import InvalidInput
from statelog_schemas.state import pointer, values
from statelog_schemas.state.jsontext import Json
from statelog_schemas.times import parse_duration

FILE_BYTES_MAX = 256 * 1024
DEPTH_MAX = 40
NODES_MAX = 50_000
# Counted with every alias written out.
EXPANDED_BYTES_MAX = 16 * FILE_BYTES_MAX
NUMBER_MAX = 10**15
DURATION_US_MAX = 3650 * 86_400 * 10**6

_TAG = "tag:yaml.org,2002:"
_KNOWN_TAGS = {_TAG + name for name in ("str", "int", "float", "bool", "null", "map", "seq", "timestamp")}
_SIZE = re.compile(r"([0-9]{1,12}(?:\.[0-9]{1,9})?) ?(?:([kmg])(i?))?b?")


class RulesError(InvalidInput):
    """A rules file or a rules test has a mistake. `line` and `column` count from 1."""


def _mistake(file: str, mark: Any, message: str) -> RulesError:
    line, column = (mark.line + 1, mark.column + 1) if mark else (1, 1)
    return RulesError(f"{file}:{line}:{column}: {message}", line=line, column=column)


@dataclass(frozen=True)
class Source:
    """One YAML value and its place. Each accessor returns the value or raises RulesError."""

    node: Any
    file: str
    yaml: YAML
    # Where the files and modules that it names are found. None for text that someone sent us,
    # which may name neither.
    folder: Path | None
    about: str = ""

    @classmethod
    def of(cls, value: Json) -> "Source":
        """A value that a program has made, to be read as if it were in a file."""
        return cls(_node_of(value), "", YAML(typ="safe", pure=True), None)

    def mistake(self, message: str) -> RulesError:
        return _mistake(self.file, self.node.start_mark, f"{self.about}{message}")

    def written(self, content: bytes) -> str:
        """Its own text in the file that it was parsed from, moved to the left edge."""
        start, end = self.node.start_mark, self.node.end_mark
        own = content.decode(errors="replace")[start.index : end.index]
        first, *rest = own.splitlines() or [""]
        lines = [first, *(line.removeprefix(" " * start.column) for line in rest)]
        # The end of a block takes in the comments that lead up to the next one.
        while lines and lines[-1].strip()[:1] in ("", "#"):
            lines.pop()
        return "\n".join(lines)

    def within(self, about: str) -> "Source":
        return replace(self, about=f"{about}: ")

    @property
    def is_mapping(self) -> bool:
        return isinstance(self.node, nodes.MappingNode)

    @property
    def is_null(self) -> bool:
        return bool(self.node.tag == f"{_TAG}null")

    def pairs(self) -> list[tuple["Source", "Source"]]:
        if self.is_null:
            return []
        if not self.is_mapping:
            raise self.mistake("expected fields, as in {name: value}")
        own: dict[str, tuple[Source, Source]] = {}
        merged: dict[str, tuple[Source, Source]] = {}
        for key_node, value_node in self.node.value:
            key, value = replace(self, node=key_node), replace(self, node=value_node)
            if key_node.tag == f"{_TAG}merge":
                for other in value.items():
                    merged = {pair[0].node.value: pair for pair in other.pairs()} | merged
            elif not isinstance(key_node, nodes.ScalarNode):
                raise key.mistake("a key must be a single value")
            elif key_node.value in own:
                raise key.mistake(f'"{key_node.value}" is given twice')
            else:
                own[key_node.value] = key, value
        return list((merged | own).values())

    def fields(self, *required: str, optional: Collection[str] = ()) -> dict[str, "Source"]:
        found = {key.choice([*required, *optional], "field"): value for key, value in self.pairs()}
        if missing := [name for name in required if name not in found]:
            raise self.mistake(f'the field "{missing[0]}" is missing')
        return found

    def items(self) -> list["Source"]:
        """The items of a list. A single value counts as a list of one."""
        if isinstance(self.node, nodes.SequenceNode):
            return [replace(self, node=item) for item in self.node.value]
        return [] if self.is_null else [self]

    def text(self) -> str:
        """A scalar as it was written, so that `1.10` and `true` can be names."""
        if not isinstance(self.node, nodes.ScalarNode) or self.is_null:
            raise self.mistake("expected text, but there is no value" if self.is_null else "expected text")
        if re.search("[\ud800-\udfff]", self.node.value):
            raise self.mistake("write the character itself, not a surrogate escape")
        return str(self.node.value)

    def texts(self) -> dict[str, str]:
        return {key.text(): value.text() for key, value in self.pairs()}

    def choice(self, allowed: Collection[str], what: str = "value") -> str:
        if (text := self.text()) in allowed:
            return text
        lowered = {each.lower(): each for each in allowed}
        close = [lowered[each] for each in difflib.get_close_matches(text[:80].lower(), lowered, n=1)]
        hint = f'did you mean "{close[0]}"?' if close else f"expected one of: {', '.join(allowed) or 'none'}"
        raise self.mistake(f'unknown {what} "{text[:80]}"; {hint}')

    def number(self, least: float = 0) -> float:
        try:
            value = float(self.text())
        except ValueError:
            value = math.nan
        if not least <= value <= NUMBER_MAX:
            raise self.mistake(f"expected a number of at least {least}, without separators or a unit")
        return value

    def count(self, least: int = 0) -> int:
        if not (value := self.number(least)).is_integer():
            raise self.mistake("expected a whole number")
        return int(value)

    def duration_us(self, *, zero: bool = False) -> int:
        text = self.text()
        try:
            duration_us = 0 if text == "0" else parse_duration(text)
        except InvalidInput as error:
            raise self.mistake(str(error)) from None
        if not (0 if zero else 1) <= duration_us <= DURATION_US_MAX:
            raise self.mistake("expected a duration above zero and under ten years")
        return duration_us

    def size_bytes(self) -> int:
        if not (match := _SIZE.fullmatch(self.text().strip().lower())):
            raise self.mistake("expected a size, as in 2000, 64KB or 1.5MiB")
        number, prefix, binary = match.groups()
        return round(float(number) * int((1024 if binary else 1000) ** " kmg".index(prefix or " ")))

    def path(self) -> pointer.Tokens:
        try:
            return pointer.parse(self.text())
        except RulesError:
            raise
        except InvalidInput as error:
            raise self.mistake(str(error)) from None

    def json(self) -> Json:
        """The value in its logged form. A date stays text, as it would in JSON."""
        if self.is_mapping:
            return {key.text(): value.json() for key, value in self.pairs()}
        if isinstance(self.node, nodes.SequenceNode):
            return [item.json() for item in self.items()]
        if self.node.tag.removeprefix(_TAG) not in ("null", "bool", "int", "float"):
            return self.text()
        try:
            return values.encode(self.yaml.constructor.construct_object(self.node))
        except (ValueError, LookupError):
            raise self.mistake("the value cannot be read") from None


def _node_of(value: Json) -> Any:
    if type(value) is dict:
        return nodes.MappingNode(
            f"{_TAG}map", [(_node_of(key), _node_of(item)) for key, item in value.items()]
        )
    if type(value) is list:
        return nodes.SequenceNode(f"{_TAG}seq", [_node_of(item) for item in value])
    tag = "null" if value is None else type(value).__name__
    return nodes.ScalarNode(_TAG + tag, value if type(value) is str else json.dumps(value))


def read_file(path: Path, scale: int = 1) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(scale * FILE_BYTES_MAX + 1)
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", error)
        raise RulesError(f"{path}: cannot be read: {reason}", line=1, column=1) from None


def parse(content: bytes, file: str, folder: Path | None, scale: int = 1) -> Source:
    """The file may have `scale` times the usual bytes and values."""
    if len(content) > scale * FILE_BYTES_MAX:
        raise _mistake(file, None, f"the file is larger than {scale * FILE_BYTES_MAX:,} bytes")
    yaml = YAML(typ="safe", pure=True)
    try:
        _check_shape(content, file, scale)
        node = yaml.compose(content)
    except MarkedYAMLError as error:
        problem = ", ".join(filter(None, (error.context, error.problem)))
        raise _mistake(
            file, error.problem_mark, f"this is not YAML: {problem}{_hint(content, problem)}"
        ) from None
    except RulesError:
        raise
    except (YAMLError, AssertionError, ValueError, OverflowError) as error:
        raise _mistake(file, None, f"this is not YAML in UTF-8: {str(error).splitlines()[0]}") from None
    if node is None:
        raise _mistake(file, None, "the file is empty")
    return Source(node, file, yaml, folder)


def _hint(content: bytes, problem: str) -> str:
    """For the mistakes that come from pasting, most of which cannot be seen."""
    if "'\\t'" in problem:
        return "; indent with spaces, not tabs"
    if "'`'" in problem:
        return "; remove the lines of backticks around it"
    if (place := content.find("\N{NO-BREAK SPACE}".encode())) >= 0:
        return (
            f"; line {len(content[: place + 1].splitlines())} has a no-break space, which is no space to YAML"
        )
    return ""


def _check_shape(content: bytes, file: str, scale: int) -> None:
    """Measure the document as if its aliases were written out, before anything recurses into it."""
    count = size = deepest = 0
    opened: list[tuple[str | None, int, int, int]] = []
    anchors: dict[str | None, tuple[int, int, int]] = {}
    for event in YAML(typ="safe", pure=True).parse(content):
        if getattr(event, "tag", None) not in (None, *_KNOWN_TAGS):
            # YAML would read `!state.failed && state.ok` as a tag, an anchor and the text "state.ok".
            raise _mistake(file, event.start_mark, "a value that begins with ! must be in quotes")
        if isinstance(event, events.AliasEvent):
            if event.anchor not in anchors:
                raise _mistake(
                    file, event.start_mark, f"*{event.anchor} names no finished anchor; quote a pattern"
                )
            nodes_in, bytes_in, levels = anchors[event.anchor]
            count, size, deepest = count + nodes_in, size + bytes_in, max(deepest, len(opened) + levels)
        elif isinstance(event, events.ScalarEvent):
            count, size = count + 1, size + len(event.value)
            anchors[event.anchor] = 1, len(event.value), 0
        elif isinstance(event, events.CollectionStartEvent):
            anchors.pop(event.anchor, None)
            opened.append((event.anchor, count, size, deepest))
            count, deepest = count + 1, len(opened)
        elif isinstance(event, events.CollectionEndEvent):
            anchor, count_before, size_before, deepest_before = opened.pop()
            anchors[anchor] = count - count_before, size - size_before, deepest - len(opened)
            deepest = max(deepest, deepest_before)
        if deepest > DEPTH_MAX:
            raise _mistake(file, event.start_mark, f"the file is nested more than {DEPTH_MAX} deep")
        if count > scale * NODES_MAX or size > scale * EXPANDED_BYTES_MAX:
            raise _mistake(file, event.start_mark, "the file holds too many values, counting its aliases")
