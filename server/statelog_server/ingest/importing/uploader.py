"""The server's side of an import: what it has of the agents, and sending it the records that it lacks."""

import json
from collections.abc import Callable, Collection
from typing import Any

from statelog import History
from statelog.http import Http
from statelog_schemas.limits import AGENT_ID_BYTES_MAX, MIB
from statelog_schemas.record import decode_batch
from statelog_schemas.record.framing import join_batch
from statelog_server.ingest.changes import Tip
from statelog_server.ingest.importing.conversation import CUT
from statelog_server.ingest.importing.stored import ImportedAgent

BATCH_RECORDS_MAX = 5000
BATCH_BYTES_MAX = 8 * MIB
# So many ids of the greatest length still fit into one query.
AGENTS_PER_QUERY_MAX = 200


class Uploader:
    def __init__(self, http: Http, history: History, report: Callable[[str], None]) -> None:
        self._http, self._history, self._report = http, history, report
        self._has_synced = False
        self.added = self.known = 0
        self.agents: dict[str, None] = {}
        self._waiting: list[tuple[str, int, str, bytes]] = []
        self._waiting_bytes = 0
        self._refused: set[str] = set()

    def look_up(self, agent_ids: Collection[str], versions: Collection[int]) -> dict[str, ImportedAgent]:
        # An id that no record can have is reported when its record is built.
        ids = [name for name in agent_ids if _may_be_stored(name)]
        if any(name in self.agents for name in ids):
            self.flush()
            self._has_synced = False
        found: dict[str, ImportedAgent] = {}
        for start in range(0, len(ids), AGENTS_PER_QUERY_MAX):
            if heads := self._heads(ids[start : start + AGENTS_PER_QUERY_MAX]):
                found |= self._details(heads, versions)
        return found

    def first_state(self, agent_id: str) -> Any:
        return self._history.state(agent_id, version=0)

    def sync(self) -> None:
        """Wait until all that the server has taken can be read."""
        self._http.request("POST", "/v1/sync", params={"timeout_seconds": 120})
        self._has_synced = True

    def _heads(self, agent_ids: list[str]) -> Any:
        body = {"agents": agent_ids}
        return json.loads(self._http.request("POST", "/v1/heads", params={"fresh": "true"}, json=body))

    def _details(self, heads: dict[str, Any], versions: Collection[int]) -> dict[str, ImportedAgent]:
        if not self._has_synced:
            self.sync()
        names = ", ".join(f"unhex('{name.encode().hex()}')" for name in heads)
        rows = self._history.sql(
            f"SELECT agent_id, version, hash, ext['{CUT}'] AS cut FROM mutations WHERE agent_id IN ({names}) "
            f"AND (cut != '' OR version IN ({', '.join(map(str, {0, *versions}))}))"
        )
        hashes: dict[str, dict[int, str]] = {name: {} for name in heads}
        cuts: dict[str, set[int]] = {name: set() for name in heads}
        for row in rows:
            hashes[row["agent_id"]][int(row["version"])] = row["hash"]
            if row["cut"].isdecimal():
                cuts[row["agent_id"]].add(int(row["cut"]))
        return {name: ImportedAgent(heads[name]["version"], hashes[name], cuts[name]) for name in heads}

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
        heads = self._heads(list({agent_id for agent_id, *_ in waiting}))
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


def _may_be_stored(agent_id: str) -> bool:
    try:
        return 0 < len(agent_id.encode()) <= AGENT_ID_BYTES_MAX
    except UnicodeEncodeError:
        return False
