"""Rules on an agent's tool calls. Records that share a cause id are one call."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from statelog_processors.core.alerting import HOUR_US, shorten
from statelog_processors.core.rule import AgentStep, Rule, digest
from statelog_processors.rules.source import Source
from statelog_schemas.errors import InvalidInput
from statelog_schemas.record.calls import StoredCall, causes_of
from statelog_schemas.state import jsontext
from statelog_schemas.state.jsontext import Json

# Calls made side by side return in any order, so more than the last id is needed.
RECENT_CALLS = 8
# An agent that died inside a loop must not keep its alert open for ever.
LASTS_US = 24 * HOUR_US


def _arguments(cause: StoredCall) -> Json:
    try:
        return jsontext.loads(cause.input) if cause.input else None
    except InvalidInput:
        return cause.input


class _CallRule(Rule):
    def __init__(self, settings: Source) -> None:
        fields = settings.fields(optional=["repeats", "causes", "ignore"])
        self.repeats = fields["repeats"].count(2) if "repeats" in fields else 3
        self.causes = {"tool_call", "tool"}
        if "causes" in fields:
            self.causes = {item.text() for item in fields["causes"].items()}
        self.ignored = {item.text() for item in fields["ignore"].items()} if "ignore" in fields else set()

    def on_record(self, step: AgentStep, memory: Any) -> None:
        for cause in causes_of(step.record):
            if cause.kind in self.causes and cause.name not in self.ignored and cause.stage != "echo":
                # An adapter's key tells calls apart even where their ids are the same.
                self.on_call(step, memory, cause._replace(id=cause.key) if cause.stage else cause)

    def on_call(self, step: AgentStep, memory: Any, cause: StoredCall) -> None:
        raise NotImplementedError

    @staticmethod
    def is_new(cause: StoredCall, ids: list[str]) -> bool:
        if not cause.id:
            return True
        if (call := cause.id if len(cause.id) <= 40 else digest(cause.id)) in ids:
            return False
        ids.append(call)
        del ids[:-RECENT_CALLS]
        return True


class Loop(_CallRule):
    kind = "loop"

    @dataclass(slots=True)
    class Memory:
        call: str = ""
        count: int = 0
        ids: list[str] = field(default_factory=list)

    def on_call(self, step: AgentStep, memory: Memory, cause: StoredCall) -> None:
        if not self.is_new(cause, memory.ids):
            return
        arguments = _arguments(cause)
        call = digest((cause.name, arguments))
        if call != memory.call:
            memory.call, memory.count = call, 1
            step.clear()
            return
        memory.count += 1
        if memory.count >= self.repeats:
            step.violate(
                f"{shorten(cause.name, 80) or 'A tool'} was called {memory.count} times in a row "
                "with the same input.",
                {"tool": cause.name, "input": arguments, "repeats": memory.count},
                lasts_us=LASTS_US,
            )


@dataclass(slots=True)
class _Streak:
    failure: str
    arguments: str
    count: int = 0
    varied: bool = False
    # The latest call has not failed so far. If another begins, it has succeeded.
    undecided: bool = False


class RepeatedFailure(_CallRule):
    kind = "repeated_failure"
    TOOLS_MAX = 16
    ERROR_CHARACTERS_MAX = 2000
    # Addresses, request ids and times differ between two failures of one sort.
    _INCIDENTAL = re.compile(
        r"0x[0-9a-f]+|\b[0-9a-f][0-9a-f-]{11,}\b|\d{4}-\d\d-\d\d[T ][\d:.]+|\d+\.\d+ ?m?s\b"
    )

    @dataclass(slots=True)
    class Memory:
        tools: dict[str, _Streak] = field(default_factory=dict)
        ids: list[str] = field(default_factory=list)
        failed_ids: list[str] = field(default_factory=list)
        # The arguments of recent calls, for errors that come on a later record without them.
        words: dict[str, list[str]] = field(default_factory=dict)

    def restore(self, saved: Any) -> Memory:
        memory: RepeatedFailure.Memory = super().restore(saved)
        memory.tools = {name: _Streak(**streak) for name, streak in (saved or {}).get("tools", {}).items()}
        return memory

    def on_call(self, step: AgentStep, memory: Memory, cause: StoredCall) -> None:
        tool = shorten(cause.name, 80)
        streak = memory.tools.get(tool)
        if self.is_new(cause, memory.ids):
            memory.words[cause.id[:80]] = [
                digest(cause.input),
                *sorted(_words(_arguments(cause)), key=len)[-16:],
            ]
            _trim(memory.words, RECENT_CALLS)
            if streak is not None and (streak.undecided or not (cause.id or cause.error)):
                del memory.tools[tool]
                step.clear(tool)
                streak = None
            elif streak is not None:
                streak.undecided = True
        if not cause.error or not self.is_new(cause, memory.failed_ids):
            return
        arguments, *words = memory.words.get(cause.id[:80], [""])
        failure = self._failure(cause.error, words)
        if streak is None or streak.failure != failure:
            step.clear(tool)
            streak = memory.tools[tool] = _Streak(failure, arguments)
            _trim(memory.tools, self.TOOLS_MAX)
        streak.count += 1
        streak.undecided = False
        streak.varied |= arguments != streak.arguments
        if streak.count >= self.repeats and streak.varied:
            step.violate(
                f"{tool or 'A tool'} failed the same way {streak.count} times under changing arguments.",
                {"tool": cause.name, "error": cause.error, "repeats": streak.count},
                detail=tool,
                lasts_us=LASTS_US,
            )

    def _failure(self, error: str, words: list[str]) -> str:
        """What is left of an error without the arguments that it quotes."""
        error = self._INCIDENTAL.sub("_", error[-self.ERROR_CHARACTERS_MAX :])
        quoted = {self._INCIDENTAL.sub("_", word) for word in words}
        for word in sorted(quoted, key=lambda word: (-len(word), word)):
            start = error.find(word)
            while start >= 0:
                end = start + len(word)
                if not (error[start - 1 : start].isalnum() or error[end : end + 1].isalnum()):
                    error, end = f"{error[:start]}_{error[end:]}", start + 1
                start = error.find(word, end)
        return digest(error)


def _words(value: Json, depth: int = 0) -> Iterator[str]:
    if type(value) in (dict, list) and depth < 8:
        for item in value.values() if type(value) is dict else value:
            yield from _words(item, depth + 1)
    elif type(value) in (str, int, float):
        text = str(value)
        yield from (word for word in dict.fromkeys([text, *text.split()[:16]]) if 0 < len(word) <= 200)


def _trim(newest_last: dict[str, Any], size: int) -> None:
    while len(newest_last) > size:
        del newest_last[next(iter(newest_last))]
