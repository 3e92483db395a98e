"""Turns the steps of one run into records. Only the sequencer's jobs may call what is here."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from itertools import islice
from weakref import WeakValueDictionary

from statelog.adapter import Call, Details, RunMark, WritableKind
from statelog.agent import Agent
from statelog.integrations.recording import calls
from statelog.integrations.recording.calls import CallMention, OpenCall, Unfinished
from statelog.integrations.recording.open_agent import OpenAgent
from statelog_schemas.record.marks import RunStatus, run_of
from statelog_schemas.state import jsontext
from statelog_schemas.state.jsontext import Json
from statelog_schemas.state.pointer import MISSING

# How many records that are of no run may lie between two runs, for the later one to find the earlier.
SEARCHED_VERSIONS_MAX = 50
NO_ANSWER = "The run did not go on to this call's end."

_under_way: "WeakValueDictionary[str, RunWriter]" = WeakValueDictionary()


@dataclass(kw_only=True)
class RunStep:
    state: Json = MISSING
    intent: str = ""
    mentions: Sequence[CallMention] = ()
    ext: Mapping[str, str] = field(default_factory=dict)
    status: RunStatus | None = None
    error: str | BaseException | None = None
    # The calls that go on when a waiting run does.
    still_open: Sequence[OpenCall] = ()
    unlogged: str = ""
    proposal: str = ""
    kind: WritableKind = "mutate"
    time: datetime = field(default_factory=lambda: datetime.now(UTC))


class RunWriter:
    """With `resumes`, it goes on with the agent's waiting run, if there is one."""

    def __init__(self, target: OpenAgent, parent: OpenAgent | None, resumes: bool, is_run: bool) -> None:
        self.target, self._parent, self._resumes = target, parent, resumes
        self.run_id = os.urandom(8).hex() if is_run else ""
        # What the run had not finished when it waited, and has not come back to yet.
        self.unfinished: list[Unfinished] = []
        # Called before the first record, if the agent has a past.
        self.on_resume: Callable[[OpenAgent], object] | None = None
        # By the id of a proposal, why its record could not be written whole, or "".
        self.proposals: dict[str, str] = {}
        self._has_looked_back = self._has_begun = self._has_told_of_loss = False
        _under_way[self.run_id] = self

    def write(self, step: RunStep) -> None:
        """Never raises."""
        faults = self.target.faults
        untold, trouble = faults.untold(), ""
        try:
            self._write(replace(step, unlogged=f"{step.unlogged} {untold}".strip()) if untold else step)
        except Exception as error:
            self._tell_of_loss(step, trouble := faults.warn(error))
        else:
            self._has_begun, self._has_told_of_loss = True, False
            if untold:
                faults.told(untold)
        if step.proposal:
            given = [each.call.input for each in step.mentions if each.is_proposed]
            is_whole = all(map(self.target.keeps_whole, given))
            self.proposals[step.proposal] = trouble or ("" if is_whole else "Its arguments are too large.")

    def write_aside(self, state: Json, details: Details, kind: WritableKind) -> None:
        """A record that belongs to the run only if that has begun. Never raises."""
        if self._has_begun:
            details = replace(details, run=self._mark(RunStep()))
        elif self.target.agent is None:
            details = replace(details, parents=[*self._parents(), *details.parents], ext=_unique(details.ext))
        try:
            self.target.write(state, details, kind)
        except Exception as error:
            self.target.faults.keep(self.target.id, self.target.faults.warn(error))

    def leave(self) -> None:
        _under_way.pop(self.run_id, None)

    def _write(self, step: RunStep) -> None:
        target = self.target
        if not self._has_looked_back:
            is_new = target.start(step.state, replace(self._details(step), parents=self._parents()))
            self._has_looked_back = True
            if is_new:
                return target.write(MISSING, Details(), "end") if step.kind == "end" else None
            self._meet_last_run()
            if self.on_resume:
                self.on_resume(target)
        return target.write(step.state, self._details(step), step.kind)

    def _parents(self) -> list[Agent]:
        return [self._parent.last_agent] if self._parent and self._parent.last_agent else []

    def _details(self, step: RunStep) -> Details:
        found = [call for each in step.mentions if (call := each.as_call(self.unfinished))]
        ext = step.ext
        if step.status == "waiting":
            still_open = [(each.kind, each.name, each.id or "", each.key) for each in step.still_open]
            ext = {**ext, calls.UNFINISHED: jsontext.dumps([*map(list, (*self.unfinished, *still_open))])}
        elif step.status:
            found += _given_up(self.unfinished)
        return Details(
            intent=step.intent,
            cause=found or None,
            run=self._mark(step),
            ext=ext,
            unlogged=step.unlogged,
            time=step.time,
            proposal=step.proposal,
        )

    def _mark(self, step: RunStep) -> RunMark | None:
        status = step.status or (None if self._has_begun else "running")
        return RunMark(self.run_id, status, step.error) if self.run_id else None

    def _meet_last_run(self) -> None:
        """Go on with a run that waits, or else log the end of one that will never log its own."""
        recent = islice(self.target.recent_extensions(), SEARCHED_VERSIONS_MAX if self.run_id else 0)
        last, ext = next(((mark, ext) for _, ext in recent if (mark := run_of(ext))), (None, {}))
        if last is None or last.status in ("succeeded", "failed", "stopped"):
            return
        if last.status != "waiting":
            if last.id not in _under_way:
                mark = RunMark(
                    last.id, "failed", "The run's end was never logged. Its process may have died."
                )
                self.target.write(MISSING, Details(intent="run_failed", run=mark))
        elif self._resumes:
            self.leave()
            self.run_id, self.unfinished, _under_way[last.id] = last.id, calls.unfinished_in(ext), self
        else:
            mark = RunMark(last.id, "stopped", "Another run began before this one had its answer.")
            given_up = _given_up(calls.unfinished_in(ext))
            self.target.write(MISSING, Details(intent="run_stopped", cause=given_up or None, run=mark))

    def _tell_of_loss(self, step: RunStep, reason: str) -> None:
        """A bare record fits even into a full journal. One is written for a series of losses."""
        if self._has_told_of_loss and not step.status:
            return
        try:
            if self.target.agent is None:
                self.target.faults.keep(self.target.id, reason)
            else:
                self.target.write(MISSING, Details(intent="unlogged", run=self._mark(step), unlogged=reason))
                self._has_begun = self._has_told_of_loss = True
        except Exception:
            self.target.faults.keep(self.target.id, reason)


def _unique(ext: Mapping[str, str]) -> dict[str, str]:
    """A record without a run needs another mark, by which to tell whether it has become its agent's first."""
    return {**ext, "opening": os.urandom(4).hex()}


def _given_up(unfinished: Sequence[Unfinished]) -> list[Call]:
    return [
        Call(each.kind, each.name, each.id, error=NO_ANSWER, stage="ended", key=each.key)
        for each in unfinished
        if each.kind != calls.CHILD
    ]
