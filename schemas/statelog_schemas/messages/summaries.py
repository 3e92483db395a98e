"""What workers tell the rules that span agents. avro/summary.avsc documents each field."""

from typing import NamedTuple

from statelog_schemas.record.framing import AvroFormat
from statelog_schemas.state import jsontext
from statelog_schemas.state.jsontext import Json

SUMMARY = AvroFormat("summary")

# The position and arrival time of the record that a fact comes from, and the rule's own part.
Fact = tuple[int, int, Json]


class Summary(NamedTuple):
    rule: str
    group: str
    source: int
    facts: list[Fact]
    erased: list[str]


def encode_summary(summary: Summary) -> bytes:
    return SUMMARY.write(summary._asdict() | {"facts": jsontext.dumps(summary.facts)})


def decode_summary(message: bytes) -> Summary:
    fields = SUMMARY.read(message)
    return Summary(**fields | {"facts": jsontext.loads(fields["facts"])})
