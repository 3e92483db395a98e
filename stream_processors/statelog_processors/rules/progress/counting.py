"""Counts each of an agent's calls once, and its usage once, however many records mention it."""

from dataclasses import dataclass, field

from statelog_processors.rules.progress.tracker import CallTracker
from statelog_schemas.record.calls import StoredCall
from statelog_schemas.record.cause import Usage

CALLS_REMEMBERED = 256


@dataclass(slots=True)
class CallCounter:
    tracker: CallTracker = field(default_factory=CallTracker)
    # The numbers of the latest plain causes whose usage has been counted. They may be mentioned again.
    counted: list[int] = field(default_factory=list)

    def count(self, call: StoredCall, version: int) -> tuple[bool, Usage | None]:
        """Whether this mention adds a model or tool call, and the usage that it adds."""
        # An adapter's call needs no memory, and so counts rightly even if its end arrives before its start.
        number, is_first = 0, call.stage != "ended"
        if not call.stage:
            known, is_first, _ = self.tracker.mention(call, version, wary=True)
            number = known.number if call.id else 0
            if is_first and call.kind in ("llm_call", "user_input"):
                self.tracker.new_turn(wary=True)
        usage = call.usage
        is_known = usage and not (usage.input_tokens is usage.output_tokens is usage.cost_usd is None)
        if not is_known or number in self.counted:
            usage = None
        elif number:
            self.counted = [*self.counted[1 - CALLS_REMEMBERED :], number]
        return is_first and call.kind in ("llm_call", "tool_call"), usage
