"""Rules on the values at a path, in which `*` stands for any key or index."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, get_args

from statelog_processors.core.alerting import LINGER_US, shorten, spell
from statelog_processors.core.rule import AgentStep, Rule, digest
from statelog_processors.rules.plain import plain
from statelog_processors.rules.source import Source
from statelog_processors.rules.steady_clock import SteadyClock
from statelog_schemas.record import Kind
from statelog_schemas.state import jsontext, pointer
from statelog_schemas.state.jsontext import Json, fingerprint
from statelog_schemas.state.ops import Op, apply_ops, invert
from statelog_schemas.state.pointer import MISSING, Tokens

ALERTS_PER_RECORD_MAX = 20

Change = tuple[Tokens, Json, Json]


def changes(step: AgentStep, pattern: Tokens) -> Iterator[Change]:
    """Each place that the pattern names and the record changed, with its old and new value or MISSING.

    Wildcards follow the ops, so an item that only moved up its list has not changed.
    """
    state = step.head.state
    if step.record.version == 0:
        found: Iterator[Change] = ((place, MISSING, new) for place, new in pointer.expand(state, pattern))
    elif "*" not in pattern and step.before is not None:
        found = iter([(pattern, pointer.lookup(step.before.state, pattern), pointer.lookup(state, pattern))])
    else:
        found = _changes_by_ops(state, step.record.ops, pattern)
    return (change for change in found if not jsontext.same(change[1], change[2]))


def _changes_by_ops(state: Json, ops: list[Op], pattern: Tokens) -> Iterator[Change]:
    inside: dict[Tokens, list[Op]] = {}
    for op in ops:
        tokens = pointer.parse(op.path)
        if not pointer.overlaps(pattern, tokens):
            continue
        if len(tokens) > len(pattern) or (op.op in ("append", "trim") and len(tokens) == len(pattern)):
            relative = op._replace(path=pointer.join(tokens[len(pattern) :]))
            inside.setdefault(tokens[: len(pattern)], []).append(relative)
            continue
        old, new = (
            dict(pointer.expand(jsontext.loads(text), pattern[len(tokens) :], tokens)) if text else {}
            for text in (op.old, op.new)
        )
        for place in old | new:
            yield place, old.get(place, MISSING), new.get(place, MISSING)
    for place, edits in inside.items():
        if (value := pointer.lookup(state, place)) is not MISSING:
            yield place, apply_ops(value, invert(edits)), value


class _ChangeRule(Rule):
    """Judges each change of a value by itself. Each wrong one is an alert, open until the next."""

    def read(self, settings: Source, *required: str, optional: tuple[str, ...] = ()) -> dict[str, Source]:
        fields = {"path": settings}
        if settings.is_mapping or required:
            fields = settings.fields("path", *required, optional=[*optional, "except"])
        self.reads = self.patterns = [item.path() for item in fields["path"].items()]
        if not self.patterns:
            raise settings.mistake("expected a path, as in /risk")
        kinds = fields["except"].items() if "except" in fields else []
        self.excepted = {kind.choice(get_args(Kind), "record kind") for kind in kinds}
        return fields

    def judge(self, step: AgentStep, memory: Any, path: str, old: Json, new: Json) -> str | None:
        """What is wrong with the change, if anything."""
        raise NotImplementedError

    def on_record(self, step: AgentStep, memory: Any) -> None:
        if step.record.kind in self.excepted:
            return
        wrong: dict[str, tuple[str, Json, Json]] = {}
        for pattern in self.patterns:
            for place, old, new in changes(step, pattern):
                path = shorten(pointer.join(place))
                if problem := self.judge(step, memory, path, old, new):
                    wrong.setdefault(path, (problem, old, new))
                else:
                    step.clear(path)
        for path, (problem, old, new) in islice(wrong.items(), ALERTS_PER_RECORD_MAX):
            self.report(step, path, f"{path or 'The state'} {problem}.", {"old": old, "new": new})

    def report(self, step: AgentStep, path: str, summary: str, values: dict[str, Json]) -> None:
        step.clear(path)
        step.violate(summary, values, detail=path, path=path, lasts_us=LINGER_US)


class Transitions(_ChangeRule):
    kind = "transitions"

    def __init__(self, settings: Source) -> None:
        fields = self.read(settings, "allow", optional=("initial",))
        self.allowed = {fingerprint(old.json()): _choices(new) for old, new in fields["allow"].pairs()}
        self.initial = _choices(fields["initial"]) if "initial" in fields else None

    def judge(self, step: AgentStep, memory: None, path: str, old: Json, new: Json) -> str | None:
        if new is MISSING:
            return None
        if old is MISSING:
            allowed = self.initial is None or fingerprint(new) in self.initial
            return None if allowed else f"began as {spell(new)}, which is not allowed"
        if fingerprint(new) in self.allowed.get(fingerprint(old), ()):
            return None
        return f"went from {spell(old)} to {spell(new)}, which is not allowed"


def _choices(source: Source) -> set[bytes]:
    return {fingerprint(item.json()) for item in source.items()}


class Immutable(_ChangeRule):
    kind = "immutable"

    def __init__(self, settings: Source) -> None:
        self.read(settings)

    def judge(self, step: AgentStep, memory: None, path: str, old: Json, new: Json) -> str | None:
        if old is MISSING or old is None:
            return None
        return f"must not change, but went from {spell(old)} to {spell(new)}"


class Monotonic(_ChangeRule):
    kind = "monotonic"

    def __init__(self, settings: Source) -> None:
        fields = self.read(settings, optional=("direction",))
        direction = fields.get("direction")
        self.rising = direction is None or direction.choice(["increasing", "decreasing"]) == "increasing"

    def judge(self, step: AgentStep, memory: None, path: str, old: Json, new: Json) -> str | None:
        if old is MISSING or old is None or new is MISSING:
            return None
        low, high = (plain(old), plain(new)) if self.rising else (plain(new), plain(old))
        try:
            if len(low) <= len(high) if type(low) is type(high) is list else low <= high:
                return None
        except TypeError:
            pass  # A number that became text or null has not kept its order either.
        return f"must never {'fall' if self.rising else 'rise'}, but went from {spell(old)} to {spell(new)}"


class FlipFlop(_ChangeRule):
    kind = "flip_flop"
    PATHS_MAX = 64

    @dataclass(slots=True)
    class Memory(SteadyClock):
        # For each path: the digest of the value that it last left, and the times of its flips.
        paths: dict[str, list[Any]] = field(default_factory=dict)
        jumped: bool = False

    def __init__(self, settings: Source) -> None:
        fields = self.read(settings, optional=("flips", "within"))
        self.flips = fields["flips"].count(2) if "flips" in fields else 4
        self.within_us = fields["within"].duration_us() if "within" in fields else None

    def on_record(self, step: AgentStep, memory: Memory) -> None:
        memory.jumped = bool(self.within_us) and not memory.advance(step)
        super().on_record(step, memory)

    def judge(self, step: AgentStep, memory: Memory, path: str, old: Json, new: Json) -> str | None:
        if step.record.version == 0:
            return None
        left, times = memory.paths.pop(path, (None, []))
        old_mark, new_mark = ("" if value is MISSING else digest(value) for value in (old, new))
        times = times if left == new_mark else []
        if not memory.jumped:
            times = [*times[1 - self.flips :], memory.steady_us]
        memory.paths[path] = [old_mark, times]
        if len(memory.paths) > self.PATHS_MAX:
            del memory.paths[next(iter(memory.paths))]
        if len(times) < self.flips:
            return None
        if self.within_us and (step.record.time_unknown or times[-1] - times[0] > self.within_us):
            return None
        return f"flipped {self.flips} times between {spell(old)} and {spell(new)}"

    def report(self, step: AgentStep, path: str, summary: str, values: dict[str, Json]) -> None:
        step.violate(summary, values, detail=path, path=path, lasts_us=self.within_us or 12 * LINGER_US)


class References(Rule):
    kind = "references"

    def __init__(self, settings: Source) -> None:
        fields = settings.fields("from", "to")
        self.source, self.target = fields["from"].path(), fields["to"].path()
        self.reads = [self.source, self.target]

    def on_record(self, step: AgentStep, memory: None) -> None:
        state = step.head.state
        known: set[bytes] = set()
        for place, value in pointer.expand(state, self.target):
            value = plain(value)
            if type(value) is dict:
                # Under /users the ids are its keys, and under /users/* the key that the star stood for.
                keys = place[-1:] if self.target[-1:] == ("*",) else value
                known.update(map(_id, keys))
            else:
                known.update(map(_id, value if type(value) is list else [value]))
        for place, value in pointer.expand(state, self.source):
            value = plain(value)
            for each in value if type(value) is list else [value]:
                if each is not None and _id(each) not in known:
                    path, target = pointer.join(place), pointer.join(self.target)
                    shown = jsontext.loads(fingerprint(each))
                    summary = f"{path} names {spell(shown)}, which is not in {target}."
                    step.violate(summary, {"id": shown, "to": target}, path=shorten(path))
                    return
        step.clear()


def _id(value: Any) -> bytes:
    """The id 7 is the key "7", since JSON has no other way to write it."""
    return fingerprint(str(value) if type(value) is int else value)
