"""Results of tau-bench: a task, the conversation with a simulated user, and a reward."""

from typing import Any

from statelog_server.ingest.importing.entries import SourceEntry
from statelog_server.ingest.importing.fields import name_of, text_at, typed
from statelog_server.ingest.importing.readers.base import each_numbered
from statelog_server.ingest.importing.readers.chat import ChatReader


class TauBenchReader(ChatReader):
    agent_type = "tau-bench"

    @staticmethod
    def recognises(value: Any) -> bool:
        return type(value) is dict and {"traj", "task_id"} <= value.keys()

    def read(self, value: Any) -> None:
        info = typed(value, "info", dict)
        agent_id = f"{self.stem}/task{name_of(value, 'task_id')}-trial{name_of(value, 'trial') or 0}"
        conversation = self.conversation(agent_id, {"task": info.get("task"), "messages": []})
        messages = typed(value, "traj", list)
        each_numbered("Message", messages, lambda each: conversation.add(self.entry(conversation, each)))
        rest = {key: field for key, field in info.items() if key != "task"}
        patch = [
            {"op": "add", "path": "/reward", "value": value.get("reward")},
            {"op": "add", "path": "/info", "value": rest},
        ]
        error = text_at(info, "error")
        conversation.add(
            SourceEntry(
                intent="finished",
                patch=patch,
                status="failed" if error else "succeeded",
                error=error,
                ends_agent=True,
            )
        )
