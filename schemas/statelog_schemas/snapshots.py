"""The values of the snapshot topic. avro/snapshot.avsc documents each field."""

from typing import NamedTuple

from statelog_schemas.framing import AvroFormat

SNAPSHOT = AvroFormat("snapshot")


class Snapshot(NamedTuple):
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


def encode_snapshot(snapshot: Snapshot) -> bytes:
    return SNAPSHOT.write(snapshot._asdict())


def decode_snapshot(message: bytes) -> Snapshot:
    return Snapshot(**SNAPSHOT.read(message))
