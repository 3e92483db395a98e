"""Changes to records, and those that the server lacks to the server.

A record depends on nothing but the file and the options. So a second import makes the same ones, and one
of a file that has grown goes on where the first stopped.
"""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import IO

from statelog.http import Http
from statelog_schemas.errors import InvalidInput
from statelog_schemas.limits import MIB
from statelog_schemas.record import decode_batch
from statelog_schemas.record.framing import join_batch
from statelog_schemas.record.masking import Secrets
from statelog_server.ingest.changes import JsonChange, Tip, extended
from statelog_server.ingest.importing import files
from statelog_server.ingest.importing.formats import Format, Reading, parts

WRITER = "import"
BATCH_RECORDS_MAX = 5000
BATCH_BYTES_MAX = 8 * MIB
PROBLEMS_PER_FILE_MAX = 100


@dataclass(frozen=True)
class Options:
    secrets: Secrets
    format: Format | None = None
    prefix: str = ""
    agent_type: str = ""
    tags: Mapping[str, str] = field(default_factory=dict)


class Builder:
    """No I/O but reading the source. Each record goes to `emit`, and each problem to `report`."""

    def __init__(self, options: Options, emit: Callable[[Tip], None], report: Callable[[str], None]) -> None:
        self._options, self._emit, self._report = options, emit, report
        self._tips: dict[str, Tip] = {}

    def read(
        self, source: IO[bytes], file: str, stem: str, on_read: Callable[[int], None] = lambda _: None
    ) -> None:
        reading, problems, changes = Reading(stem, self._options.format), 0, 0
        try:
            for item in (part for whole in files.items(source, on_read) for part in parts(whole)):
                try:
                    for change in reading.changes(item):
                        self._apply(change)
                        changes += 1
                except InvalidInput as error:
                    self._report(f"{item.place(file)}: {error}")
                    if (problems := problems + 1) == PROBLEMS_PER_FILE_MAX:
                        raise InvalidInput(f"After {problems} problems, the rest was not read.") from None
        except InvalidInput as error:
            self._report(f"{file}: {error}")
        else:
            if not (changes or problems):
                self._report(f"{file}: It holds no state and no tool call.")
        # Files that name one agent do not continue each other, so that their order makes no difference.
        self._tips.clear()

    def _apply(self, change: JsonChange) -> None:
        options = self._options
        agent_id = options.prefix + change.agent_id
        tip, time_us = self._tips.get(agent_id, Tip()), change.fields.get("time_us")
        fields: dict[str, object] = {
            "imported": True,
            "time_unknown": time_us is None,
            "time_us": time_us or 0,
        }
        if time_us is not None and time_us < tip.head.time_us:
            fields["ext"] = {"source_time_us": str(time_us)}
        agent_type, tags = options.agent_type or change.agent_type, {**change.tags, **options.tags}
        change = replace(change, agent_id=agent_id, agent_type=agent_type, tags=tags, fields=fields)
        if (after := extended(tip, change, options.secrets, WRITER)) is not tip:
            self._tips[agent_id] = after._replace(message=b"")
            self._emit(after)


class Uploader:
    def __init__(self, http: Http, report: Callable[[str], None]) -> None:
        self._http, self._report = http, report
        self.added = self.known = 0
        self.agents: dict[str, None] = {}
        self._waiting: list[tuple[str, int, str, bytes]] = []
        self._waiting_bytes = 0
        self._refused: set[str] = set()

    def take(self, tip: Tip) -> None:
        assert tip.record is not None
        if tip.record.version == 0 and tip.record.agent_id in self.agents:
            self.flush()
            self._refused.discard(tip.record.agent_id)
        self.agents[tip.record.agent_id] = None
        self._waiting.append((tip.record.agent_id, tip.record.version, tip.record.hash.hex(), tip.message))
        self._waiting_bytes += len(tip.message)
        if len(self._waiting) >= BATCH_RECORDS_MAX or self._waiting_bytes >= BATCH_BYTES_MAX:
            self.flush()

    def flush(self) -> None:
        waiting, self._waiting, self._waiting_bytes = self._waiting, [], 0
        if not waiting:
            return
        body = {"agents": list({agent_id for agent_id, *_ in waiting})}
        heads = json.loads(self._http.request("POST", "/v1/heads", params={"fresh": "true"}, json=body))
        # A hash covers all before it, so one comparison for each agent is enough.
        shared = {
            name: (v, digest)
            for name, v, digest, _ in waiting
            if name in heads and v <= heads[name]["version"]
        }
        for agent_id, (version, digest) in shared.items():
            if agent_id not in self._refused and digest != self._stored_hash(
                agent_id, version, heads[agent_id]
            ):
                self._refused.add(agent_id)
                self._report(
                    f"Agent {agent_id!r} is stored with another history. Import it under a --prefix."
                )
        taken = [each for each in waiting if each[0] not in self._refused]
        new = [message for name, version, _, message in taken if version > shared.get(name, (-1,))[0]]
        for messages in filter(
            None, (new[:-1], new[-1:]) if sum(map(len, new)) > 2 * BATCH_BYTES_MAX else [new]
        ):
            self._http.request("POST", "/v1/records", body=join_batch(messages))
        self.added += len(new)
        self.known += len(taken) - len(new)

    def _stored_hash(self, agent_id: str, version: int, head: dict[str, object]) -> object:
        if version == head["version"]:
            return head["hash"]
        page = self._http.request(
            "GET", "/v1/records", params={"agent": agent_id, "first": version, "last": version}
        )
        return next((record.hash.hex() for record in decode_batch(page)), None)
