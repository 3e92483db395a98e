"""How the name of whoever delivered a record travels through Kafka, in two headers.

Any producer can set a header. So a server adds a proof, which is keyed and fits only that name with those
bytes. A name without a true proof is stored behind "kafka:", and no name that a server checks begins so.
"""

import hashlib
import hmac
from collections.abc import Iterable, Sequence
from typing import NamedTuple, Self

NAME_HEADER, PROOF_HEADER = "statelog-principal", "statelog-proof"
# The principal of a record that went straight to Kafka, and of one that the server made of its own accord.
DIRECT, SERVER = "kafka", "statelog"
NAME_BYTES_MAX = 300

Headers = Sequence[tuple[str, str | bytes | None]]


def vouching_headers(key: bytes, principal: str, message: bytes) -> Headers:
    name = principal.encode()
    return [(NAME_HEADER, name), (PROOF_HEADER, _proof(key, name, hashlib.sha256(message).digest()))]


class PrincipalClaim(NamedTuple):
    """What a message's headers say. `digest` is that of the whole message."""

    name: bytes
    proof: bytes
    digest: bytes

    @classmethod
    def of(cls, headers: Headers, message: bytes) -> Self | None:
        found = {name: value for name, value in headers if isinstance(value, bytes)}
        if not (name := found.get(NAME_HEADER)):
            return None
        return cls(name[:NAME_BYTES_MAX], found.get(PROOF_HEADER, b""), hashlib.sha256(message).digest())

    def is_proven(self, keys: Iterable[bytes]) -> bool:
        return any(hmac.compare_digest(self.proof, _proof(key, self.name, self.digest)) for key in keys)

    def principal(self, keys: Iterable[bytes]) -> str:
        name = self.name.decode(errors="replace")
        if self.is_proven(keys):
            return name
        return unproven("".join(each if each.isprintable() else "?" for each in name))


def unproven(name: str) -> str:
    return f"{DIRECT}:{name}"


def _proof(key: bytes, name: bytes, digest: bytes) -> bytes:
    return hashlib.blake2b(digest + name, key=key, digest_size=16).digest()
