"""What workers tell the rules that span agents. avro/summary.avsc documents each field."""

from typing import NamedTuple

from statelog_schemas.errors import InvalidInput
from statelog_schemas.record.framing import AvroFormat
from statelog_schemas.state import jsontext
from statelog_schemas.state.jsontext import Json

SUMMARY = AvroFormat("summary")

# The position and arrival time of the record that a fact comes from, and the rule's own part.
Fact = tuple[int, int, Json]
# In place of a rule, this marks the server's order to erase agents. No rule has an empty key.
ERASURE = ""


class Summary(NamedTuple):
    rule: str
    group: str
    source: int
    facts: list[Fact]
    erased: list[str]


def erasure_order(agent_id: str) -> Summary:
    """Send it with the agent's id as its key, so that it reaches the worker which has the agent."""
    return Summary(ERASURE, "", -1, [], [agent_id])


def encode_summary(summary: Summary) -> bytes:
    return SUMMARY.write(summary._asdict() | {"facts": jsontext.dumps(summary.facts)})


def decode_summary(message: bytes) -> Summary:
    fields = SUMMARY.read(message)
    facts = fields["facts"] = jsontext.loads(fields["facts"])
    if type(facts) is not list or not all(
        type(each) is list and len(each) == 3 and type(each[0]) is type(each[1]) is int for each in facts
    ):
        raise InvalidInput("The facts of the summary are not a list of [position, arrival time, fact].")
    return Summary(**fields)
