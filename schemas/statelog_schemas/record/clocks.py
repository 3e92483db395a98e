"""Vector clocks, and the token that carries one from agent to agent.

A clock holds, for each other agent, the latest version of it that has been seen. An agent's own
entry is its version, so one that talks to nobody has an empty clock.

A large clock is passed on by reference: the receiver notes only the sender's version, and a reader looks up
what the sender had seen by then. Otherwise a lead that hears from n helpers and talks to each would store
n * n entries. Replicas compare clocks with no reader at hand, so a clock that may name one is always whole.
"""

import base64
import zlib
from collections.abc import Mapping
from typing import NamedTuple

from statelog_schemas.errors import InvalidInput
from statelog_schemas.limits import AGENT_ID_BYTES_MAX, MIB
from statelog_schemas.record.marks import Family
from statelog_schemas.state import jsontext
from statelog_schemas.state.jsontext import Json

Clock = Mapping[str, int]

TOKEN_PREFIX = "sl1."
TOKEN_BYTES_MAX = 8 * MIB
PASSED_ENTRIES_MAX = 100

# Keys of a record's `ext`. A send may name its task. A first record that took a token says so, as its
# kind cannot.
TASK = "task"
RECEIVED = "received"
# A key of `ext`, and of an anchor's metadata: the agent has heard from a replica, however indirectly.
NEAR_REPLICA = "statelog.near_replica"
# The same in a token: white space after its JSON, which earlier releases pass over.
_NEAR_REPLICA_MARK = b" "


class Stamp(NamedTuple):
    """A record's place among all agents."""

    agent_id: str
    version: int
    clock: Clock
    # The agent is a replica of a shared resource, or has heard from one.
    near_replica: bool = False
    # That of a spawned agent, for any that it spawns in turn.
    family: Family | None = None

    def passed_on(self) -> "Stamp":
        """What another agent gets to know of it."""
        return self if self.near_replica or len(self.clock) <= PASSED_ENTRIES_MAX else self._replace(clock={})

    def has_seen(self, agent_id: str, version: int) -> bool:
        return version <= (self.version if agent_id == self.agent_id else self.clock.get(agent_id, -1))

    def news_for(self, agent_id: str, known: Clock) -> dict[str, int]:
        """The entries that this advances in an agent's clock."""
        entries = {**self.clock, self.agent_id: self.version}
        return {
            name: seen for name, seen in entries.items() if name != agent_id and seen > known.get(name, -1)
        }


def encode_token(stamp: Stamp, task: str = "") -> str:
    """ASCII that needs no escaping in JSON, a header or a URL. zlib's checksum shows any damage."""
    text = jsontext.dumps([*stamp[:3], task]).encode()
    packed = zlib.compress(text + _NEAR_REPLICA_MARK * stamp.near_replica)
    if stamp.family and stamp.family.depth:
        packed += zlib.compress(jsontext.dumps([*stamp.family]).encode())  # Earlier releases stop before it.
    return TOKEN_PREFIX + base64.urlsafe_b64encode(packed).decode().rstrip("=")


def decode_token(token: object) -> tuple[Stamp, str]:
    if not isinstance(token, str):
        raise InvalidInput(f"A token is the string that send() returned, not {type(token).__name__}.")
    text = token.strip()
    if not text.startswith(TOKEN_PREFIX) or len(text) > TOKEN_BYTES_MAX:
        raise InvalidInput(f"{text[:40]!r} is not a token. One from send() begins with {TOKEN_PREFIX!r}.")
    unpacker = zlib.decompressobj()
    try:
        packed = base64.urlsafe_b64decode(text.removeprefix(TOKEN_PREFIX) + "==")
        unpacked = unpacker.decompress(packed, TOKEN_BYTES_MAX)
        agent_id, version, clock, task = jsontext.loads(unpacked)
        if unpacker.eof and is_clock(clock) and is_clock({agent_id: version}) and type(task) is str:
            family = _family_in(unpacker.unused_data) if unpacker.unused_data else None
            return Stamp(agent_id, version, clock, unpacked.endswith(_NEAR_REPLICA_MARK), family), task
    except (ValueError, TypeError, zlib.error):
        pass
    raise InvalidInput("The token was cut or changed on its way. Pass on what send() returned as it is.")


def _family_in(packed: bytes) -> Family:
    unpacker = zlib.decompressobj()
    root, depth = jsontext.loads(unpacker.decompress(packed, TOKEN_BYTES_MAX))
    if not (unpacker.eof and is_clock({root: depth})):
        raise ValueError("not a family")
    return Family(root, depth)


def is_clock(value: Json) -> bool:
    return type(value) is dict and all(
        type(name) is str
        and 0 < len(name.encode()) <= AGENT_ID_BYTES_MAX
        and type(version) is int
        and 0 <= version < 2**63
        for name, version in value.items()
    )
