"""The record, which is one change to one agent: its fields, its bytes, and the chain that records form."""

from statelog_schemas.record.encoding import (
    MUTATION,
    decode_any,
    decode_batch,
    decode_record,
    encode_record,
    envelope_problem,
    receive_batch,
    receive_record,
)
from statelog_schemas.record.model import ZERO_HASH, Anchor, Kind, Record, RecordCause, Ref, record_hash

__all__ = [
    "MUTATION", "ZERO_HASH", "Anchor", "Kind", "Record", "RecordCause", "Ref", "decode_any", "decode_batch",
    "decode_record", "encode_record", "envelope_problem", "receive_batch", "receive_record", "record_hash",
]  # fmt: skip
