"""Rules on agents that work without getting anywhere. `rules.progress` has the parts that they share."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from statelog_processors.core.alerting import HOUR_US, NEVER, shorten, shown_cause
from statelog_processors.core.rule import AgentStep, Rule
from statelog_processors.rules.progress import results
from statelog_processors.rules.progress.repetition import Action, Outcome, Repetition, Stretch, is_batch
from statelog_processors.rules.progress.results import DIGEST_LENGTH, GRAPH_STEP, parsed, short_digest
from statelog_processors.rules.progress.tracker import IDS_MAX, CallNews, CallTracker, keep_latest
from statelog_processors.rules.source import Source
from statelog_schemas.record.calls import KIND_SPELLINGS, StoredCall
from statelog_schemas.record.marks import RUN, RUN_STATUS
from statelog_schemas.state.jsontext import Json

# An agent that died inside a loop must not keep its alert open for ever.
LASTS_US = 24 * HOUR_US
NAME_LENGTH_MAX = 80
NAMES_SHOWN_MAX = 5


@dataclass(slots=True)
class _CallMemory:
    tracker: CallTracker = field(default_factory=CallTracker)
    # A digest of the latest run's id.
    run: str = ""


class _CallRule(Rule):
    """Follows an agent's calls within one turn of work. A subclass judges them."""

    memory_version = 2

    def __init__(self, settings: Source) -> None:
        fields = settings.fields(optional=["repeats", "causes", "ignore"])
        self.repeats = fields["repeats"].count(2) if "repeats" in fields else 3
        self.names_causes = "causes" in fields
        self.causes = {"tool_call", "tool"}
        if "causes" in fields:
            self.causes = {item.text() for item in fields["causes"].items()}
        self.ignored = {item.text() for item in fields["ignore"].items()} if "ignore" in fields else set()

    def on_record(self, step: AgentStep, memory: Any) -> None:
        record = step.record
        if record.cause is None and not record.ext:
            return
        status = record.ext.get(RUN_STATUS)
        if status == "running" and (run := short_digest(record.ext.get(RUN))) != memory.run:
            memory.run = run
            self._start_afresh(step, memory)
        watched = [each for each in step.causes if each.stage != "echo" and self._follow(step, memory, each)]
        if watched:
            self.after_calls(step, memory, watched[-1])
        if GRAPH_STEP in record.ext and record.kind == "mutate":
            self.on_graph_step(step, memory)
        if status not in (None, "running"):
            self.on_rest(memory)
            if status != "waiting":
                step.let_run_out()

    def after_release(self, memory: Any) -> Any:
        """on_record() forgets the calls, while the tracker must still know those that are running."""
        return memory

    def _follow(self, step: AgentStep, memory: Any, cause: StoredCall) -> bool:
        """True if the cause went to on_call()."""
        kind, tracker = KIND_SPELLINGS.get(cause.kind, cause.kind), memory.tracker
        # A result of this older kind only completes a call that an earlier record has made.
        is_result = cause.kind == "tool_result" and "tool_call" in self.causes and cause.id in tracker.ids
        if cause.kind in self.causes or (is_result and (cause.output or cause.error)):
            if cause.name in self.ignored:
                self.on_other(step, memory, cause)
                return False
            mention = tracker.mention(cause, step.record.version)
            if mention.is_first or mention.is_end:
                self.on_call(step, memory, cause, mention)
                return True
        elif kind == "directive" and (cause.name in ("pause", "stop") or cause.error):
            self.forget(memory)  # The alert stays for as long as the agent is held.
        elif kind in ("user_input", "directive"):
            self._start_afresh(step, memory)
        else:
            if kind == "llm_call":
                tracker.new_turn()
            self.on_other(step, memory, cause)
        return False

    def _start_afresh(self, step: AgentStep, memory: Any) -> None:
        memory.tracker.new_turn()
        self.forget(memory)
        step.clear_all()

    def on_call(self, step: AgentStep, memory: Any, cause: StoredCall, mention: CallNews) -> None:
        """Called when a watched call is first mentioned, and when it ends. That may be one mention."""
        raise NotImplementedError

    def after_calls(self, step: AgentStep, memory: Any, last: StoredCall) -> None:
        """Called once on_call() has had all the calls of a record."""

    def on_other(self, step: AgentStep, memory: Any, cause: StoredCall) -> None:
        """Called with each cause that is not watched, such as a model call or an ignored tool."""

    def on_graph_step(self, step: AgentStep, memory: Any) -> None:
        """Called after the causes of a record that is one step of a graph."""

    def on_rest(self, memory: Any) -> None:
        """Called when a run ends or waits."""

    def forget(self, memory: Any) -> None:
        """Called at a user's input, a directive or a new run. What came before no longer counts."""
        raise NotImplementedError


class Loop(_CallRule):
    """Tool calls are judged alone, since a stuck model words each attempt anew.

    Steps of a graph, hand-overs and the model's messages are judged apart, and only while no tool is called.
    """

    kind = "loop"
    # The alert's detail for a loop of steps. That for a loop of calls is empty.
    STEPS = "steps"

    @dataclass(slots=True)
    class Memory(_CallMemory):
        calls: Repetition = field(default_factory=Repetition)
        steps: Repetition = field(default_factory=Repetition)

    def save(self, memory: Memory) -> Any:
        if not (memory.tracker.count or memory.run or memory.steps.actions):
            return None
        calls, steps = memory.calls.saved(), memory.steps.saved()
        return {"tracker": memory.tracker, "run": memory.run, "calls": calls, "steps": steps}

    def restore(self, saved: Any) -> Memory:
        saved = saved or {}
        calls, steps = (Repetition.restored(saved.get(name)) for name in ("calls", "steps"))
        return self.Memory(CallTracker.restored(saved.get("tracker")), saved.get("run", ""), calls, steps)

    def migrate(self, saved: Any, version: int) -> Any:
        """Release 0.1 counted how often the latest call had come in a row."""
        request, count = saved["call"][:DIGEST_LENGTH], min(saved["count"], self.repeats)
        actions = [[number, "", request, "", "unknown", number, number] for number in range(-count, 0)]
        return {
            "tracker": {"count": 1, "ids": {call_id: {} for call_id in saved["ids"]}},
            "calls": [actions, [[request, ""]] if count == self.repeats else []],
        }

    def forget(self, memory: Memory) -> None:
        memory.calls.forget()
        memory.steps.forget()

    def on_rest(self, memory: Memory) -> None:
        memory.calls.drop_running()

    def on_call(self, step: AgentStep, memory: Memory, cause: StoredCall, mention: CallNews) -> None:
        self._forget_steps(step, memory)
        action = self._action(cause, mention, step.record.version)
        if mention.is_first:
            memory.calls.add(action, self.repeats)
        elif mention.call.number:  # Those that release 0.1 counted have none.
            memory.calls.settle(action, self.repeats)
        if memory.calls.breaks_out(action):
            step.clear()

    def after_calls(self, step: AgentStep, memory: Memory, last: StoredCall) -> None:
        if stretch := memory.calls.stretch(self.repeats):
            self._report_calls(step, last, stretch)

    def on_other(self, step: AgentStep, memory: Memory, cause: StoredCall) -> None:
        if cause.kind == "llm_call":
            if cause.output not in ("", '""'):
                is_turn = cause.stage and results.joins_conversation(step.record)
                self._add_step(step, memory, "", short_digest(cause.output), "output" if is_turn else "said")
        elif cause.kind == "handoff" and cause.stage:
            if cause.stage != "ended":
                self._add_step(step, memory, cause.name, short_digest(parsed(cause.input)), "output")
        elif cause.kind in self.causes or cause.kind == "approval":
            self._forget_steps(step, memory)

    def on_graph_step(self, step: AgentStep, memory: Memory) -> None:
        record = step.record
        if record.intent in ("", "input", "update_state"):
            self._forget_steps(step, memory)
        elif not any(cause.kind in self.causes for cause in step.causes):
            self._add_step(
                step, memory, record.intent, results.writes_digest(record, step.head.state), "output"
            )

    @staticmethod
    def _action(cause: StoredCall, mention: CallNews, version: int) -> Action:
        call = mention.call
        request, result = call.request, ""
        outcome: Outcome = "unknown"
        if failure := results.failure_of(cause):
            result, outcome = results.failure_digest(failure)[:DIGEST_LENGTH], "failure"
        elif cause.output:
            result, outcome = short_digest(parsed(cause.output)), "output"
        elif cause.stage and not cause.input:
            # Its source records no content, so nothing says that it is like any other call.
            request = f"call {call.number}"
        ended = NEVER if cause.stage == "begun" else version if cause.stage else call.began
        name = shorten(cause.name, NAME_LENGTH_MAX)
        return Action(call.number, name, request, result, outcome, call.began, ended)

    def _report_calls(self, step: AgentStep, cause: StoredCall, stretch: Stretch) -> None:
        repeats, last = min(map(len, stretch)), stretch[0][-1]
        values: dict[str, Json]
        if len(stretch) == 1:
            ending = {"output": ", and gave the same result", "failure": ", and failed the same way"}
            summary = (
                f"{last.name or 'A tool'} was called {repeats} times in a row with the same input"
                f"{ending.get(last.outcome, '')}."
            )
            values = {"tool": last.name, "input": parsed(cause.input)}
            values |= {"output": parsed(cause.output)} if cause.output else {}
            values |= {"error": cause.error} if cause.error else {}
        else:
            names = [turns[-1].name or "a tool" for turns in stretch]
            is_known = any(turns[0].outcome != "unknown" for turns in stretch)
            summary = (
                f"The calls to {_listed(names)} were made {'together' if is_batch(stretch) else 'in turn'} "
                f"{repeats} times with the same inputs{', and gave the same results' if is_known else ''}."
            )
            values = {"tools": names}
        values |= {"repeats": repeats, "since_version": max(0, stretch[0][0].began)}
        step.violate(summary, values, lasts_us=LASTS_US, cause=shown_cause(cause))

    def _add_step(self, step: AgentStep, memory: Memory, name: str, result: str, outcome: Outcome) -> None:
        if self.names_causes or (name and name in self.ignored):
            return
        steps, version = memory.steps, step.record.version
        number, name = steps.actions[-1].number + 1 if steps.actions else 1, shorten(name, NAME_LENGTH_MAX)
        action = Action(number, name, name, result, outcome, version, version)
        steps.add(action, self.repeats)
        if steps.breaks_out(action):
            step.clear(self.STEPS)
        if outcome != "said" and (stretch := steps.stretch(self.repeats)):
            counted = [turns for turns in stretch if turns[0].outcome != "said"]
            names = [name for name in dict.fromkeys(turns[0].name for turns in counted) if name]
            repeats = min(map(len, counted))
            if names:
                what = f"{names[0]} ran" if len(names) == 1 else f"{_listed(names)} ran in turn"
                summary = f"{what} {repeats} times with the same results."
            else:
                what = "message" if len(counted) == 1 else f"{len(counted)} messages"
                summary = f"The model repeated the same {what} {repeats} times, and called no tool."
            step.violate(
                summary,
                {"steps": names, "repeats": repeats, "since_version": counted[0][0].began},
                detail=self.STEPS,
                lasts_us=LASTS_US,
            )

    def _forget_steps(self, step: AgentStep, memory: Memory) -> None:
        if memory.steps.actions:
            memory.steps.forget()
            step.clear(self.STEPS)


def _listed(names: Sequence[str]) -> str:
    """Such as "open (2), grep and ls"."""
    counted = [f"{name} ({n})" if (n := names.count(name)) > 1 else name for name in dict.fromkeys(names)]
    if len(counted) > NAMES_SHOWN_MAX:
        counted[NAMES_SHOWN_MAX - 1 :] = [f"{len(counted) - NAMES_SHOWN_MAX + 1} more"]
    return f"{', '.join(counted[:-1])} and {counted[-1]}" if len(counted) > 1 else counted[0]


@dataclass(slots=True)
class _Streak:
    failure: str
    arguments: str
    count: int = 0
    varied: bool = False
    # The latest plain cause has not failed so far. If another begins, it has succeeded.
    undecided: bool = False
    # The version of the latest failure.
    version: int = -1


class RepeatedFailure(_CallRule):
    kind = "repeated_failure"
    TOOLS_MAX = 16
    # It is healthy to try a model again a few times, so that may fail this many times as often as a tool.
    MODEL_PATIENCE = 3
    # The alert's detail for that. No tool has this name.
    MODEL = "\nmodel"
    # The end of an error says what went wrong, while its start may quote the whole input.
    ERROR_CHARACTERS_MAX = 2000

    @dataclass(slots=True)
    class Memory(_CallMemory):
        tools: dict[str, _Streak] = field(default_factory=dict)
        # By a call's number: its arguments, for an error that comes on a later record without them.
        words: dict[str, list[str]] = field(default_factory=dict)
        # The version of the latest model call or step of a graph, or -1.
        decided: int = -1
        # How many model calls in a row have failed.
        model_failures: int = 0

    def restore(self, saved: Any) -> Memory:
        memory: RepeatedFailure.Memory = super().restore(saved)
        memory.tracker = CallTracker.restored((saved or {}).get("tracker"))
        memory.tools = {name: _Streak(**streak) for name, streak in (saved or {}).get("tools", {}).items()}
        return memory

    def migrate(self, saved: Any, version: int) -> Any:
        ids = {each: {"result": "failed" * (each in saved["failed_ids"])} for each in saved["ids"]}
        return {"tracker": {"ids": ids}, "tools": saved["tools"]}

    def forget(self, memory: Memory) -> None:
        memory.tools, memory.decided, memory.model_failures = {}, -1, 0

    def on_other(self, step: AgentStep, memory: Memory, cause: StoredCall) -> None:
        if cause.kind == "llm_call":
            memory.decided = step.record.version
            if not (self.names_causes or cause.name in self.ignored or cause.stage == "begun"):
                self._on_model(step, memory, cause)

    def _on_model(self, step: AgentStep, memory: Memory, cause: StoredCall) -> None:
        memory.model_failures = count = memory.model_failures + 1 if cause.error else 0
        if not count:
            step.clear(self.MODEL)
        elif count >= self.MODEL_PATIENCE * self.repeats:
            step.violate(
                f"{count} calls of a model in a row have failed: {shorten(cause.error.strip(), 200)}",
                {"model": cause.name, "error": cause.error, "repeats": count},
                detail=self.MODEL,
                lasts_us=LASTS_US,
                cause=shown_cause(cause),
            )

    def on_graph_step(self, step: AgentStep, memory: Memory) -> None:
        memory.decided = step.record.version

    def on_call(self, step: AgentStep, memory: Memory, cause: StoredCall, mention: CallNews) -> None:
        tool, number = shorten(cause.name, NAME_LENGTH_MAX), str(mention.call.number)
        streak, failure = memory.tools.get(tool), results.failure_of(cause)
        may_yet_fail = not mention.is_end and bool(cause.id or cause.stage)
        last_succeeded = streak is not None and streak.undecided and mention.is_first
        if last_succeeded or not (failure or may_yet_fail):
            memory.tools.pop(tool, None)
            step.clear(tool)
        if may_yet_fail and not cause.stage:
            memory.words[number] = results.words_of(parsed(cause.input))
            keep_latest(memory.words, IDS_MAX // 2)
            if streak is not None:
                streak.undecided = True
            return
        words = memory.words.pop(number, None)
        if failure:
            words = words or results.words_of(parsed(cause.input))
            self._on_failure(step, memory, cause, mention, failure, words)

    def _on_failure(
        self,
        step: AgentStep,
        memory: Memory,
        cause: StoredCall,
        mention: CallNews,
        error: str,
        words: list[str],
    ) -> None:
        tool, version = shorten(cause.name, NAME_LENGTH_MAX), step.record.version
        failure = results.failure_digest(error[-self.ERROR_CHARACTERS_MAX :], words)
        streak = memory.tools.get(tool)
        if streak is None or streak.failure != failure:
            step.clear(tool)
            streak = memory.tools[tool] = _Streak(failure, mention.call.request)
            keep_latest(memory.tools, self.TOOLS_MAX)
        # Calls that were asked for together count once, since the agent had seen none of them fail.
        if cause.stage:
            is_retry = mention.call.began > streak.version and not 0 <= memory.decided < streak.version
        else:
            is_retry = version > streak.version
        streak.count += is_retry
        streak.undecided, streak.version = False, version
        streak.varied |= mention.call.request != streak.arguments
        if streak.count >= self.repeats and streak.varied:
            step.violate(
                f"{tool or 'A tool'} failed the same way {streak.count} times under changing arguments: "
                + shorten(error.strip().rpartition("\n")[2], 200),
                {"tool": cause.name, "error": error, "repeats": streak.count},
                detail=tool,
                lasts_us=LASTS_US,
                cause=shown_cause(cause),
            )
