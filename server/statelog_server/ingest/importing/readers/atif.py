"""The Agent Trajectory Interchange Format (ATIF), versions 1.0 to 1.7, as Harbor defines it."""

from typing import Any

from statelog_schemas.errors import InvalidInput
from statelog_schemas.record.cause import Call
from statelog_schemas.record.marks import Family
from statelog_schemas.record.model import Ref
from statelog_server.ingest.importing.conversation import Conversation
from statelog_server.ingest.importing.entries import CallRequest, CallResult, ModelReply, SourceEntry
from statelog_server.ingest.importing.fields import (
    dig,
    failure,
    name_of,
    objects,
    plain,
    text_at,
    text_of,
    typed,
    usage_of,
)
from statelog_server.ingest.importing.readers.base import FormatReader, each_numbered

NESTING_MAX = 20


class AtifReader(FormatReader):
    agent_type = "atif"

    @staticmethod
    def recognises(value: Any) -> bool:
        return text_at(value, "schema_version").startswith("ATIF-v1")

    def read(self, value: Any) -> None:
        agent, name = typed(value, "agent", dict), self.next_name()
        agent_id = name_of(value, "trajectory_id", "session_id") or name
        # Harbor's own agent says this much of a file that goes on from another, or that a sub-agent wrote.
        if type(part := dig(agent, "extra", "continuation_index")) is int and "cont-" not in agent_id:
            agent_id += f"-cont-{part}"
        if agent_id in self.conversations:
            agent_id = name
        if (parent := text_at(agent, "extra", "parent_session_id")) and parent != agent_id:
            self._steps(
                self.conversation(agent_id, _initial(value), Ref(parent, 0), Family(parent, 1)), value
            )
        else:
            self._steps(self.conversation(agent_id, _initial(value)), value)

    def _steps(self, conversation: Conversation, trajectory: dict[str, Any]) -> None:
        if conversation.family.depth > NESTING_MAX:
            raise InvalidInput(f"Sub-agents are nested more than {NESTING_MAX} deep.")
        steps, model = objects(trajectory, "steps"), text_at(trajectory, "agent", "model_name")
        inner = objects(trajectory, "subagent_trajectories")
        children = {name_of(each, "trajectory_id") or str(at): each for at, each in enumerate(inner, 1)}

        def spawn(name: str) -> None:
            child = children.pop(name)
            self._steps(self.child(conversation, name, _initial(child)), child)

        def read(step: dict[str, Any]) -> None:
            entry = _entry(step, model)
            entry.time_us = self.time(step)
            conversation.add(entry)
            for result in objects(typed(step, "observation", dict), "results"):
                for reference in objects(result, "subagent_trajectory_ref"):
                    if (name := name_of(reference, "trajectory_id")) in children:
                        spawn(name)

        each_numbered("Step", steps, read)
        for name in list(children):
            spawn(name)
        totals = typed(trajectory, "final_metrics", dict)
        usage = usage_of({key.removeprefix("total_"): figure for key, figure in totals.items()})
        # The totals include sub-agents and earlier files, so they serve only where nothing else is counted.
        if (
            usage
            and not inner
            and not any(step.get("metrics") or step.get("is_copied_context") for step in steps)
        ):
            reply = ModelReply(model=model, usage=usage, is_total=True)
            conversation.add(
                SourceEntry(intent="usage", reply=reply, time_us=self.time(steps[-1] if steps else {}))
            )


def _initial(trajectory: dict[str, Any]) -> dict[str, Any]:
    return {"agent": trajectory.get("agent"), "messages": []}


def _entry(step: dict[str, Any], model: str) -> SourceEntry:
    source, text = name_of(step, "source"), text_of(step.get("message"))
    if source not in ("system", "user", "agent"):
        raise InvalidInput('"source" is one of system, user, agent.')
    entry = SourceEntry(intent=source, message=step)
    results = objects(typed(step, "observation", dict), "results")
    if step.get("is_copied_context"):
        # It was counted in the trajectory that it comes from.
        return entry
    if source == "user":
        entry.prompt = text or step.get("message") or ""
    elif source == "system":
        entry.system = "" if results else text
    else:
        # The format has no status, so a run counts as a success once the agent has taken a step.
        entry.outcome = "succeeded"
        if step.get("llm_call_count") != 0:
            written = dig(step, "metrics", "extra", "cache_creation_input_tokens")
            usage = usage_of(step.get("metrics"), cache_write_tokens=written)
            entry.reply = ModelReply(
                model=name_of(step, "model_name") or model, output=text or None, usage=usage
            )
        _add_calls(entry, objects(step, "tool_calls"), results)
    return entry


def _add_calls(entry: SourceEntry, calls: list[dict[str, Any]], results: list[dict[str, Any]]) -> None:
    by_id = {name_of(result, "source_call_id"): result for result in results}
    unnamed = [result for result in results if not result.get("source_call_id")]
    # Results that name no call are in the order of the calls. If there are fewer, they are for the last ones.
    for call in reversed(calls):
        call_id, name = name_of(call, "tool_call_id"), name_of(call, "function_name")
        result = (by_id.pop(call_id, None) if call_id else None) or (unnamed.pop() if unnamed else {})
        outcome = _result(result)
        if results:
            output = None if outcome.error else outcome.output
            entry.whole.append(Call("tool_call", name, call_id, call.get("arguments"), outcome.error, output))
        else:
            entry.requests.append(CallRequest(name=name, id=call_id, input=call.get("arguments")))
    entry.whole.reverse()
    entry.requests.reverse()
    entry.results = [_result(result) for call_id, result in by_id.items() if call_id]


def _result(result: dict[str, Any]) -> CallResult:
    content = plain(result.get("content"))
    failed = dig(result, "extra", "is_error") or dig(result, "extra", "tool_result_is_error")
    return CallResult(
        id=name_of(result, "source_call_id"), output=content, error=failure(content) if failed else ""
    )
