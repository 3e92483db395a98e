"""Reading the snapshot topic from a consumer of your own."""

from statelog_schemas.messages.snapshots import AgentSnapshot as Snapshot
from statelog_schemas.messages.snapshots import decode_snapshot, encode_snapshot

__all__ = ["Snapshot", "decode_snapshot", "encode_snapshot"]
