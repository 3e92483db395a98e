"""Seals: the leaves of the log's Merkle tree, and its signed root (c2sp.org/tlog-checkpoint)."""

import hashlib
import re
import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple

from statelog_schemas.proofs import merkle
from statelog_schemas.proofs.notes import BadProof, PublicKey, Signer, from_base64, split_note, to_base64
from statelog_schemas.record import ZERO_HASH

SEAL_BYTES_MAX = 128 * 1024
SALT_BYTES = 32

_LEAF = struct.Struct(">B32sq32sq")
LEAF_BYTES = _LEAF.size
_CHECKPOINT = re.compile(r"(.+)\n(0|[1-9][0-9]{0,17})\n([A-Za-z0-9+/]{43}=)\n(?:.+\n)*")


class LeafKind(IntEnum):
    HEAD = 1  # The agent had this record.
    CUT = 2  # Retention removed the versions before this record.
    ERASURE = 3  # All of the agent was removed.


class Leaf(NamedTuple):
    kind: LeafKind
    subject: bytes
    version: int = -1
    hash: bytes = ZERO_HASH
    # When the server added the leaf, by its own clock.
    time_us: int = 0

    def encode(self) -> bytes:
        return _LEAF.pack(*self)

    @classmethod
    def decode(cls, data: bytes) -> "Leaf":
        try:
            kind, *rest = _LEAF.unpack(data)
            return cls(LeafKind(kind), *rest)
        except (struct.error, ValueError):
            raise BadProof("A leaf is damaged, or of a kind that this release does not know.") from None


def split_leaves(data: bytes) -> Iterator[bytes]:
    return (data[start : start + LEAF_BYTES] for start in range(0, len(data), LEAF_BYTES))


def subject_of(agent_id: str, salt: bytes) -> bytes:
    """What stands for an agent in the tree.

    The salt is a keyed hash of the id. Showing it ties one agent to its leaves, and tells nothing
    of the key or of other agents.
    """
    if len(salt) != SALT_BYTES:
        raise BadProof(f"A salt has {SALT_BYTES} bytes.")
    return hashlib.sha256(b"statelog/subject/1" + salt + agent_id.encode()).digest()


def fold_leaf(digest: bytes, leaf: bytes) -> bytes:
    """A running digest of one agent's leaves, from b"". Two sides compare it to know they saw the same."""
    return hashlib.sha256(digest + leaf).digest()


@dataclass(frozen=True)
class Seal:
    """A signed statement that the tree of `size` leaves has this root. `text` is the file to keep."""

    origin: str
    size: int
    root: bytes
    text: str = field(repr=False)

    @classmethod
    def sign(cls, signer: Signer, size: int, root: bytes) -> "Seal":
        origin = signer.public.name
        return cls(origin, size, root, signer.sign(f"{origin}\n{size}\n{to_base64(root)}\n"))

    @classmethod
    def parse(cls, note: str) -> "Seal":
        """Read a seal without checking its signature."""
        if len(note) > SEAL_BYTES_MAX:
            raise BadProof(f"A seal has at most {SEAL_BYTES_MAX:,} bytes.")
        if not (match := _CHECKPOINT.fullmatch(split_note(note)[0])):
            raise BadProof("This is not a seal: its lines must be the log's name, a size and a root hash.")
        return cls(match[1], int(match[2]), from_base64(match[3]), note)

    @classmethod
    def open(cls, note: str, key: PublicKey) -> "Seal":
        """Read a seal, and raise BadProof unless the key signed it."""
        seal = cls.parse(note)
        key.open(note)
        if seal.origin != key.name:
            raise BadProof(f"The seal is of the log {seal.origin!r}, and the key of {key.name!r}.")
        return seal

    def includes(self, leaf: bytes, index: int, proof: Sequence[bytes]) -> bool:
        return merkle.is_included(merkle.leaf_hash(leaf), index, self.size, proof, self.root)

    def extends(self, earlier: "Seal", proof: Sequence[bytes]) -> bool:
        if earlier.size == 0:
            return earlier.root == merkle.EMPTY_ROOT
        return merkle.is_consistent(earlier.size, earlier.root, self.size, self.root, proof)
