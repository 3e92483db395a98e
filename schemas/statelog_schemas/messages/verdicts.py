"""Verdicts on proposed calls. avro/verdict.avsc documents each field."""

from dataclasses import dataclass, field

from statelog_schemas.messages.alerts import Alert, decode_alert, encode_alert
from statelog_schemas.messages.rulings import Denial
from statelog_schemas.record.framing import AvroFormat

VERDICT = AvroFormat("verdict")

# Nobody can ask for a proposal with a longer id, so its calls count as unguarded.
PROPOSAL_LENGTH_MAX = 64


@dataclass(frozen=True, kw_only=True)
class Verdict:
    agent_id: str
    proposal: str
    version: int
    agent_type: str = ""
    tags: dict[str, str] = field(default_factory=dict)
    denials: list[Denial] = field(default_factory=list)
    orders: list[Alert] = field(default_factory=list)


def encode_verdict(verdict: Verdict) -> bytes:
    return VERDICT.write(vars(verdict) | {"orders": list(map(encode_alert, verdict.orders))})


def decode_verdict(message: bytes) -> Verdict:
    fields = VERDICT.read(message)
    fields["orders"] = list(map(decode_alert, fields["orders"]))
    return Verdict(**fields)
