"""What Agent.guard() does beyond waiting: it logs a proposed call, and carries out a rollback."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial

from statelog._cancellation import in_thread
from statelog._control.guard import Guard
from statelog._control.listener import Listener
from statelog._control.obeying import cause_of
from statelog._control.verdicts import new_proposal
from statelog._write.proposed import ProposedCalls
from statelog._write.writer import Writer
from statelog.errors import Denied, NotDelivered, Paused, Stopped
from statelog_schemas.errors import BrokenChain, InvalidInput, NotFound, StatelogError
from statelog_schemas.messages.rulings import DirectiveJson, Subject
from statelog_schemas.record import Ref
from statelog_schemas.record.calls import CALL_KINDS, KIND_SPELLINGS
from statelog_schemas.record.cause import Cause, Causes, listed
from statelog_schemas.record.marks import PROPOSAL
from statelog_schemas.state.jsontext import Json


class AgentGuard:
    """`state_at` gives the state of an earlier version, ready to be committed."""

    def __init__(self, listener: Listener, writer: Writer, state_at: Callable[[int], Json]) -> None:
        self._writer, self._state_at = writer, state_at
        subject: Subject = {
            "agent": writer.agent_id,
            "type": writer.agent_type,
            "tags": writer.tags,
            "family": writer.family.root,
        }
        self.guard = Guard(listener, subject, partial(_note, writer))

    def run(self, causes: Causes, wait: bool, timeout: float | None) -> bool:
        before = self._begin(causes, wait)
        self._pass(timeout)
        if causes:
            self._refuse_if_rolled_back(before)
            calls, proposal = self._propose(causes, wait)
            if wait:
                try:
                    self.guard.judge(proposal)
                    self._pass(timeout)
                    self._refuse_if_rolled_back(before)
                except (Denied, Paused, Stopped) as refusal:
                    self._log_not_made(calls, refusal)
                    raise
        return self.guard.rollback_count > before

    async def arun(self, causes: Causes, wait: bool, timeout: float | None) -> bool:
        before = self._begin(causes, wait)
        await self._apass(timeout)
        if causes:
            self._refuse_if_rolled_back(before)
            calls, proposal = await in_thread(partial(self._propose, causes, wait))
            if wait:
                try:
                    await self.guard.ajudge(proposal)
                    await self._apass(timeout)
                    self._refuse_if_rolled_back(before)
                except (Denied, Paused, Stopped) as refusal:
                    await in_thread(partial(self._log_not_made, calls, refusal), must_finish=True)
                    raise
        return self.guard.rollback_count > before

    def _begin(self, causes: Causes, wait: bool) -> int:
        if wait and not causes:
            raise InvalidInput('wait=True needs the call to judge, such as Cause("tool_call", "payout").')
        for each in listed(causes):
            if not isinstance(each, Cause):
                raise InvalidInput(f"A guard takes a statelog.Cause, not {type(each).__name__}.")
            if wait and each.kind not in (*CALL_KINDS, *KIND_SPELLINGS):
                raise InvalidInput(
                    f"Rules judge only calls, and a cause of kind {each.kind!r} is none. "
                    'Give it a kind such as "tool_call" or "llm_call".'
                )
        return self.guard.rollback_count

    def _pass(self, timeout: float | None) -> None:
        while release := self.guard.wait(timeout):
            self._carry_out(release)

    async def _apass(self, timeout: float | None) -> None:
        while release := await self.guard.await_release(timeout):
            await in_thread(partial(self._carry_out, release), must_finish=True)

    def _refuse_if_rolled_back(self, before: int) -> None:
        if self.guard.rollback_count > before:
            raise Denied("The call was refused, because the agent was rolled back while it waited.", rules=[])

    def _carry_out(self, release: DirectiveJson) -> None:
        """An error that may pass, such as an outage, is raised. The next guard then tries again."""
        writer, version = self._writer, release["rollback_to"]
        assert version is not None
        # Like _note(), it takes no turn.
        with self.guard.lock, writer.lock:
            if self.guard.has_answered(release):
                return
            writer.ready()
            try:
                state, target = self._state_at(version), [Ref(writer.agent_id, version)]
                writer.commit(state, "rollback", "released", cause_of(release), parents=target)
            except (InvalidInput, NotFound, BrokenChain) as error:
                self.guard.refuse(release, str(error))
            else:
                self.guard.rolled_back(release)

    def _propose(self, causes: Causes, wait: bool) -> tuple[list[Cause], str]:
        proposal, calls = new_proposal(), list[Cause]()
        try:
            with self._writer.writing() as writer:
                proposed = writer.proposed = writer.proposed or ProposedCalls()
                calls = proposed.named(causes, writer.masker)
                writer.commit(
                    writer.live, "mutate", "proposed", calls, ext={PROPOSAL: proposal} if wait else {}
                )
        except NotDelivered:
            if not wait or self._writer.lease:  # Otherwise the wait for the verdict decides.
                raise
        return calls, proposal

    def _log_not_made(self, calls: list[Cause], refusal: StatelogError) -> None:
        with suppress(StatelogError), self._writer.writing() as writer:
            assert writer.proposed is not None
            writer.proposed.forget(calls)
            writer.commit(writer.live, "mutate", "refused", [replace(each, error=refusal) for each in calls])


def _note(writer: Writer, intent: str, cause: Cause) -> None:
    """It takes no turn, since a block of mutate() in another thread may be waiting at this very guard."""
    with writer.lock:
        writer.ready()
        writer.commit(writer.live, "mutate", intent, cause, if_full="exceed")
