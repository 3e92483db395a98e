"""Seals: the leaves of the log's Merkle tree, and its signed root (c2sp.org/tlog-checkpoint)."""

import hashlib
import re
import struct
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple

from statelog_schemas.proofs import merkle
from statelog_schemas.proofs.notes import BadProof, PublicKey, Signer, from_base64, split_note, to_base64
from statelog_schemas.record import ZERO_HASH
from statelog_schemas.record.main_line import Pin

SEAL_BYTES_MAX = 128 * 1024
SALT_BYTES = 32

_LEAF = struct.Struct(">B32sq32sq")
# The role is the first of the eight bytes that release 0.1 reads as the time, and does not use.
_TIME_BITS = 56
LEAF_BYTES = _LEAF.size
_CHECKPOINT = re.compile(r"(.+)\n(0|[1-9][0-9]{0,17})\n([A-Za-z0-9+/]{43}=)\n(?:.+\n)*")
_ANNEX = re.compile(r"(?m)^annex ([1-9][0-9]{0,17}) ([A-Za-z0-9+/]{43}=)$")


class LeafKind(IntEnum):
    HEAD = 1  # The agent had this record.
    CUT = 2  # Retention removed the versions before this record.
    ERASURE = 3  # All of the agent was removed.


class LeafRole(IntEnum):
    """Where the record of a HEAD leaf stood when it was sealed, or why an agent was removed."""

    UNSTATED = 0  # Sealed by release 0.1, or a cut, or an erasure that was asked for.
    MAIN = 1  # On the main line.
    BRANCH = 2  # Off it.
    ORDERED = 3  # It is an admin's resolve. The main line runs through it, whatever was sealed before.
    # Of an ERASURE leaf: it was retention that removed the agent, and the leaf names its last record.
    # Release 0.1 knows no further kinds of leaf, but reads no roles, so it takes this for an erasure.
    EXPIRED = 4


class Leaf(NamedTuple):
    kind: LeafKind
    subject: bytes
    version: int = -1
    hash: bytes = ZERO_HASH
    # When the server added the leaf, by its own clock.
    time_us: int = 0
    role: LeafRole = LeafRole.UNSTATED

    def encode(self) -> bytes:
        return _LEAF.pack(*self[:4], self.role << _TIME_BITS | self.time_us)

    @classmethod
    def decode(cls, data: bytes) -> "Leaf":
        try:
            kind, subject, version, digest, stamp = _LEAF.unpack(data)
            role, time_us = divmod(stamp, 1 << _TIME_BITS)
            return cls(LeafKind(kind), subject, version, digest, time_us, LeafRole(role))
        except (struct.error, ValueError):
            raise BadProof("A leaf is damaged, or of a kind that this release does not know.") from None


def pins_of(leaves: Iterable[Leaf]) -> list[Pin]:
    """The records that one agent's leaves, oldest first, hold on its main line."""
    pins: list[Pin] = []
    for leaf in leaves:
        if leaf.role is LeafRole.ORDERED:
            pins.clear()
        if leaf.role in (LeafRole.MAIN, LeafRole.ORDERED) or leaf.kind is LeafKind.CUT:
            pins.append(Pin(leaf.version, leaf.hash.hex()))
    return pins


def removal_of(leaves: Iterable[Leaf]) -> Leaf | None:
    """The leaf that removed a whole agent, if any did. An erasure outweighs an expiry before it."""
    removals = (leaf for leaf in leaves if leaf.kind is LeafKind.ERASURE)
    return min(removals, key=lambda leaf: leaf.role is LeafRole.EXPIRED, default=None)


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


class AnnexHead(NamedTuple):
    """The end of the annex: a hash chain beside the tree, for the access log and for who delivered what.

    A seal states it in an extension line, which release 0.1 and witnesses pass over.
    """

    size: int = 0
    hash: bytes = b""

    def extended(self, subject: bytes, entry: bytes) -> "AnnexHead":
        parts = (b"statelog/annex/1", self.hash, len(subject).to_bytes(1), subject, entry)
        return AnnexHead(self.size + 1, hashlib.sha256(b"".join(parts)).digest())

    def line(self) -> str:
        return f"annex {self.size} {to_base64(self.hash)}\n" if self.size else ""

    @classmethod
    def stated_in(cls, text: str) -> "AnnexHead":
        found = _ANNEX.search(text)
        return cls(int(found[1]), from_base64(found[2])) if found else cls()


NO_ANNEX = AnnexHead()


@dataclass(frozen=True)
class Seal:
    """A signed statement that the tree of `size` leaves has this root. `text` is the file to keep."""

    origin: str
    size: int
    root: bytes
    text: str = field(repr=False)

    @classmethod
    def sign(cls, signer: Signer, size: int, root: bytes, annex: AnnexHead = NO_ANNEX) -> "Seal":
        origin = signer.public.name
        return cls(origin, size, root, signer.sign(f"{origin}\n{size}\n{to_base64(root)}\n{annex.line()}"))

    @property
    def annex(self) -> AnnexHead:
        return AnnexHead.stated_in(split_note(self.text)[0])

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
