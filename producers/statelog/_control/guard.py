"""One agent's guard: it waits while a directive holds the agent, and logs that it obeys."""

import logging
import math
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from statelog._cancellation import Abandoned, in_thread
from statelog._control import verdicts
from statelog._control.listener import FREE, Listener
from statelog._control.obeying import cause_of, described, obeyed
from statelog.errors import Closed, Denied, Paused, Stopped
from statelog_schemas.errors import InvalidInput, StatelogError
from statelog_schemas.messages.rulings import DirectiveJson, Ruling, Subject
from statelog_schemas.record.cause import Cause

# Logs a directive's cause under an intent.
Note = Callable[[str, Cause], object]

logger = logging.getLogger("statelog")


class _Blocked(NamedTuple):
    """Why a guard cannot pass yet. Without either field, an answer from the server is on its way."""

    pause: DirectiveJson | None = None
    trouble: str = ""


class _Passage:
    """One caller's way through a guard."""

    def __init__(self, timeout: float | None, rollbacks: int) -> None:
        if not (timeout is None or (isinstance(timeout, int | float) and timeout >= 0)):
            raise InvalidInput(f"A guard's timeout is a number of seconds from 0 up, not {timeout!r}.")
        self.deadline = math.inf if timeout is None else time.monotonic() + timeout
        self.rollbacks = rollbacks
        self.answer_due = math.inf


class Guard:
    """Thread-safe. With a reason in `cannot_roll_back`, it refuses every rollback by itself."""

    def __init__(
        self,
        listener: Listener,
        subject: Subject,
        note: Note,
        cannot_roll_back: str = "",
        resume: Callable[[], object] | None = None,
    ) -> None:
        self._listener, self._note, self.cannot_roll_back = listener, note, cannot_roll_back
        self._resume = resume
        self._agent_id, self._standing = subject["agent"], listener.follow(subject)
        self._needs_server = listener.delivery.options.when_unanswered == "refuse"
        self.lock = threading.RLock()
        # The latest ruling that has let the agent pass, with nothing left to do about it.
        self._passed: Ruling | None = FREE
        # The pause or stop that was last logged, until its release is.
        self._hold: DirectiveJson | None = None
        # By the id of a release: whether its rollback was carried out, or refused.
        self._is_done: dict[str, bool] = {}
        self._rollbacks: list[DirectiveJson] = []

    @property
    def is_clear(self) -> bool:
        """Whether wait() would return at once, with nothing to do."""
        standing, listener = self._standing, self._listener
        return (
            standing.answered == standing.changes
            and standing.ruling is self._passed
            and time.time() < listener.settled_until
            and not (self._needs_server and listener.error)
        )

    @property
    def rollback_count(self) -> int:
        return len(self._rollbacks)

    def wait(self, timeout: float | None = None) -> DirectiveJson | None:
        """Wait while the agent is paused. Raises Stopped, or Paused once `timeout` has passed.

        It returns a release if the caller must now carry out its rollback, or if another caller has done so
        meanwhile. Answer the first with rolled_back() or refuse(), and then wait again.
        """
        passage, changed = _Passage(timeout, self.rollback_count), threading.Event()
        if self.is_clear:
            return None
        with self._listener.waking(self._standing, changed.set):
            while isinstance(found := self._look(passage), _Blocked):
                changed.wait(self._seconds_left(found, passage))
                changed.clear()
        return found

    async def await_release(self, timeout: float | None = None) -> DirectiveJson | None:
        """wait(), without holding up the event loop or a thread."""
        import asyncio

        passage, changed, loop = (
            _Passage(timeout, self.rollback_count),
            asyncio.Event(),
            asyncio.get_running_loop(),
        )
        if self.is_clear:
            return None

        def wake() -> None:
            with suppress(RuntimeError):  # The loop was closed without ending this task.
                loop.call_soon_threadsafe(changed.set)

        with self._listener.waking(self._standing, wake):
            while isinstance(found := await in_thread(partial(self._look, passage)), _Blocked):
                with suppress(TimeoutError):
                    async with asyncio.timeout(self._seconds_left(found, passage)):
                        await changed.wait()
                changed.clear()
        return found

    def has_answered(self, release: DirectiveJson) -> bool:
        """Whether the rollback was carried out or refused already."""
        return release["id"] in self._is_done

    def rolled_back(self, release: DirectiveJson) -> Cause:
        """Say that the state is restored. Returns the cause for the record of kind `rollback`."""
        with self.lock:
            if not self.has_answered(release):
                self._is_done[release["id"]], self._hold = True, None
                self._rollbacks.append(release)
        self._listener.wake(self._standing)
        return cause_of(release)

    def refuse(self, release: DirectiveJson, why: str) -> None:
        """Log that the rollback cannot be done. Whatever held the agent goes on holding it."""
        with self.lock:
            if not self.has_answered(release):
                self._log("rollback_refused", cause_of(release, error=why))
                self._is_done[release["id"]] = False
        self._listener.wake(self._standing)

    def judge(self, proposal: str, agent_id: str | None = None) -> None:
        """Wait for the verdict on a proposal that is in the journal. Raises Denied.

        Call wait() afterwards, since the proposal may have set off a pause.
        """

        def going_unjudged(why: str) -> None:
            # The rules will judge the proposal later, and their alert cannot tell that it came too late.
            self._log("unjudged", Cause("verdict", "unanswered", proposal, output=why))

        is_held = False
        try:
            is_held = verdicts.judge(self._listener, agent_id or self._agent_id, proposal, going_unjudged)
        except Denied as denial:
            is_held = denial.facts.pop("held", False)
            raise
        finally:
            if is_held:
                self._listener.ask_again(self._standing)

    async def ajudge(self, proposal: str, agent_id: str | None = None) -> None:
        await in_thread(partial(self.judge, proposal, agent_id), waits_for_others=True)

    def _look(self, passage: _Passage) -> _Blocked | DirectiveJson | None:
        listener, standing = self._listener, self._standing
        listener.connection()
        with listener.lock:
            ruling, is_current, error = standing.ruling, standing.answered == standing.changes, listener.error
            if time.time() >= listener.settled_until or not (is_current or standing.is_unanswered):
                return _Blocked()
            is_named = any(mark["action"] != "release" for mark in standing.marks)
        with self.lock:
            found = self._obey(ruling)
            if found is None and self.rollback_count > passage.rollbacks:
                return self._rollbacks[-1]
        if found is None and is_named and not is_current:
            return _Blocked(trouble="A directive names it, and the server has not said what it orders.")
        return _Blocked(trouble=error) if found is None and error and self._needs_server else found

    def _obey(self, ruling: Ruling) -> _Blocked | DirectiveJson | None:
        if ruling is self._passed:
            return None
        hold = None if ruling["action"] == "go" else ruling["directive"]
        if self._resume and (ruling["rollback"] or (ruling["directive"] and not hold)):
            with suppress(StatelogError):
                self._resume()
        if release := ruling["rollback"]:
            self._recall(release)
            if self.cannot_roll_back:
                self.refuse(release, self.cannot_roll_back)
            if not self.has_answered(release):
                return release
            hold = hold if self._is_done[release["id"]] else ruling["if_refused"]
        if hold is None:
            if (freeing := ruling["directive"]) and not self.has_answered(freeing) and self._was_held():
                self._log("released", cause_of(freeing))
            self._hold, self._passed = None, ruling
            return None
        is_stop = hold["action"] == "stop"
        if self._hold is None or self._hold["id"] != hold["id"]:
            self._log(
                "stopped" if is_stop else "paused", cause_of(hold, cannot_roll_back=self.cannot_roll_back)
            )
            self._hold, self._passed = hold, None
        if is_stop:
            message = f"Agent {self._agent_id!r} was stopped {described(hold)}"
            raise Stopped(message, agent_id=self._agent_id, directive=hold)
        return _Blocked(hold)

    def _recall(self, release: DirectiveJson) -> None:
        """An earlier process may have answered a rollback in a record that the server has not stored yet."""
        if not self.has_answered(release):
            for cause in obeyed(self._listener.delivery.journal, self._agent_id):
                if cause.id == release["id"]:
                    self._is_done[cause.id] = not cause.error

    def _was_held(self) -> bool:
        if self._hold is not None:
            return True
        last = next(
            (each for each in obeyed(self._listener.delivery.journal, self._agent_id) if not each.error), None
        )
        return last is not None and last.name != "release"

    def _log(self, intent: str, cause: Cause) -> None:
        try:
            self._note(intent, cause)
        except Abandoned:
            raise
        except StatelogError as error:  # An order binds even where it cannot be logged.
            logger.error("Agent %r could not log the step %r at its guard. %s", self._agent_id, intent, error)
        if shipper := self._listener.delivery.shipper:
            shipper.hurry()

    def _seconds_left(self, blocked: _Blocked, passage: _Passage) -> float | None:
        """How long to wait for news. The wait for an answer has a limit of its own."""
        if self._listener.is_closed:
            raise Closed(f"The Log of agent {self._agent_id!r} was closed.", agent_id=self._agent_id)
        now = time.monotonic()
        if blocked == _Blocked() and self._hold is None:
            patience = self._listener.delivery.options.resume_timeout_seconds
            passage.answer_due = min(passage.answer_due, now + patience)
            if now >= passage.answer_due:
                self._listener.give_up(self._standing)
            return max(0.0, passage.answer_due - now)
        passage.answer_due = math.inf
        if now < passage.deadline:
            return None if passage.deadline == math.inf else passage.deadline - now
        pause = blocked.pause or self._hold
        why = f"is paused {described(pause)}" if pause else f"must wait for the server. {blocked.trouble}"
        raise Paused(f"Agent {self._agent_id!r} {why}", agent_id=self._agent_id, directive=pause)
