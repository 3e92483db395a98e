"""The context manager behind Agent.run()."""

import os
from functools import partial
from typing import Self

from statelog._cancellation import in_thread
from statelog._write import scopes
from statelog._write.crash import is_ordered
from statelog._write.writer import Writer
from statelog.cause import Causes
from statelog_schemas.errors import StatelogError
from statelog_schemas.record.marks import RunMark, RunStatus


class Run:
    """One turn of an agent's work. Records that are written while it lasts carry its `id`."""

    def __init__(self, writer: Writer, run_id: str, intent: str, cause: Causes) -> None:
        self._writer, self._intent, self._cause = writer, intent, cause
        self._scope = scopes.RunScope(RunMark(run_id or os.urandom(8).hex()))
        self._status: RunStatus = "succeeded"

    @property
    def id(self) -> str:
        return self._scope.mark.id

    def wait(self) -> None:
        """Leave the block as `waiting`, as for a person's answer. A later run(id) goes on with it."""
        self._status = "waiting"

    def __enter__(self) -> Self:
        self._log("running", self._intent, self._cause)
        return self._entered()

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        self._leave()
        self._end(error)

    async def __aenter__(self) -> Self:
        await in_thread(partial(self._log, "running", self._intent, self._cause))
        return self._entered()

    async def __aexit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        self._leave()
        if isinstance(error, GeneratorExit):  # A coroutine that is being destroyed cannot await anything.
            self._end(error)
        else:
            await in_thread(partial(self._end, error), must_finish=True)

    def _entered(self) -> Self:
        with self._writer.lock:
            self._writer.runs = (*self._writer.runs, self._scope)
        scopes.enter(self._scope)
        return self

    def _leave(self) -> None:
        with self._writer.lock:
            self._writer.runs = tuple(each for each in self._writer.runs if each is not self._scope)
        scopes.leave(self._scope)

    def _end(self, error: BaseException | None) -> None:
        if error is None:
            self._log(self._status, f"run_{self._status}")
            return
        status: RunStatus = "failed" if isinstance(error, Exception) and not is_ordered(error) else "stopped"
        try:
            self._log(status, f"run_{status}", error=error)
        except StatelogError as failure:  # The program's own error is the one to be seen.
            error.add_note(f"statelog could not log the end of the run. {failure}")

    def _log(
        self, status: RunStatus, intent: str, cause: Causes = None, error: BaseException | None = None
    ) -> None:
        with self._writer.writing() as writer:
            writer.commit(writer.live, "mutate", intent, cause, run=RunMark(self.id, status, error))
