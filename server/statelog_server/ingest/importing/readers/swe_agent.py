"""Trajectories of SWE-agent. Each action is a record that adds a step, and sets the environment's state."""

from typing import Any

from statelog_schemas.record.cause import Call
from statelog_schemas.record.marks import RunStatus
from statelog_server.ingest.importing.entries import ModelReply, SourceEntry
from statelog_server.ingest.importing.fields import dig, embedded, objects, text_at, text_of, typed, usage_of
from statelog_server.ingest.importing.readers.base import FormatReader

# The agent was cut off by a limit or by its user. Any other exit without a submission is a failure.
_STOPS = ("cost", "context", "execution_time", "forfeit", "early_exit", "exit_command")


class SweAgentReader(FormatReader):
    agent_type = "swe-agent"

    @staticmethod
    def recognises(value: Any) -> bool:
        return (
            type(value) is dict and "trajectory" in value and bool(value.keys() & {"history", "environment"})
        )

    def read(self, value: Any) -> None:
        history, steps = objects(value, "history"), objects(value, "trajectory")
        acts = (
            at
            for at, each in enumerate(history)
            if each.get("role") == "assistant" and not each.get("is_demo")
        )
        prompt = history[: next(acts, len(history))]
        envs: list[Any] = [step.get("state") for step in steps]
        # Releases that stored a state as text took it before the action. Later ones take it after.
        envs = [
            embedded(env) for env in ([*envs, envs[-1]] if envs and type(envs[0]) is str else [None, *envs])
        ]
        initial = {"environment": value.get("environment"), "prompt": prompt, "env": envs[0], "steps": []}
        conversation = self.conversation(self.next_name(), initial)
        said = {text_at(each, "role"): text_of(each.get("content")) for each in prompt}
        conversation.add(
            SourceEntry(
                intent="user", starts_run=True, prompt=said.get("user"), system=said.get("system", "")
            )
        )
        model = text_at(embedded(value.get("replay_config")), "agent", "model", "name")
        for number, step in enumerate(steps, 1):
            action = typed(step, "action", str).strip()
            # A step may repeat the whole prompt so far, which would make the log quadratic.
            kept = {key: field for key, field in step.items() if key not in ("state", "messages", "query")}
            patch = [
                {"op": "add", "path": "/steps/-", "value": kept},
                {"op": "replace", "path": "/env", "value": envs[number]},
            ]
            reply = ModelReply(model=model, output=text_at(step, "response") or None)
            conversation.add(SourceEntry(intent="assistant", reply=reply, outcome="running"))
            usage = usage_of(None, seconds=step.get("execution_time"))
            name = (action.split() or [""])[0]
            call = Call("tool_call", name, str(number), action, output=step.get("observation"), usage=usage)
            conversation.add(SourceEntry(intent="acted", patch=patch, whole=[call] if action else []))
        # The file is saved after each step, and has an exit status only after the last.
        if (info := value.get("info")) is None or dig(info, "exit_status"):
            conversation.add(_ending(info, model))


def _ending(info: Any, model: str) -> SourceEntry:
    patch = [{"op": "add", "path": "/info", "value": info}]
    exit_status, stats = text_at(info, "exit_status"), dig(info, "model_stats")
    status: RunStatus = "stopped" if any(word in exit_status for word in _STOPS) else "failed"
    if exit_status in ("submitted", ""):
        status = "succeeded"
    usage = usage_of(
        None,
        input_tokens=dig(stats, "tokens_sent") or None,
        output_tokens=dig(stats, "tokens_received") or None,
        cost_usd=dig(stats, "instance_cost") or None,
    )
    return SourceEntry(
        intent="finished",
        patch=patch,
        reply=ModelReply(model=model, usage=usage, is_total=True) if usage else None,
        status=status,
        error="" if status == "succeeded" else exit_status,
        ends_agent=True,
    )
