"""The values of the snapshot topic. avro/snapshot.avsc documents each field."""

from typing import NamedTuple

from statelog_schemas.errors import UnreadableRecord
from statelog_schemas.messages.parts import is_part
from statelog_schemas.record.framing import AvroFormat

SNAPSHOT = AvroFormat("snapshot")


class AgentSnapshot(NamedTuple):
    agent_id: str
    agent_type: str
    tags: dict[str, str]
    version: int
    hash: bytes
    time_us: int
    state: str
    state_hash: bytes
    schema_version: int
    ended: bool
    behind: bool
    position: int
    arrival_us: int
    revision: int
    memory: str
    held: list[bytes]


def encode_snapshot(snapshot: AgentSnapshot) -> bytes:
    return SNAPSHOT.write(snapshot._asdict())


def decode_snapshot(message: bytes) -> AgentSnapshot:
    if is_part(message):
        raise UnreadableRecord(
            "This is one part of a snapshot that is too large for its topic. "
            "statelog_infra.reading.latest_snapshots() puts parts together."
        )
    return AgentSnapshot(**SNAPSHOT.read(message))
