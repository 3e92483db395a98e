"""RFC 6962 Merkle trees over SHA-256: growing one, making proofs and checking them.

A node is named by (level, index). It is the root of the 2**level leaves from index * 2**level on.
"""

import hashlib
from collections.abc import Callable, Iterable, Sequence
from functools import reduce

HASH_BYTES = 32
EMPTY_ROOT = hashlib.sha256().digest()

NodeReader = Callable[[int, int], bytes]


def leaf_hash(leaf: bytes) -> bytes:
    return hashlib.sha256(b"\x00" + leaf).digest()


def node_hash(left: bytes, right: bytes) -> bytes:
    return hashlib.sha256(b"\x01" + left + right).digest()


class Frontier:
    """The roots of a tree's full subtrees, left to right: all that is needed to add leaves to it."""

    def __init__(self, size: int = 0, hashes: Iterable[bytes] = ()) -> None:
        self.size = size
        self.hashes = list(hashes)
        if size < 0 or len(self.hashes) != size.bit_count():
            raise ValueError(f"{len(self.hashes)} subtrees cannot make a tree of {size} leaves")

    @classmethod
    def read(cls, node: NodeReader, size: int) -> "Frontier":
        return cls(size, _cover(node, 0, size))

    def append(self, hashed_leaf: bytes) -> list[bytes]:
        """Add a leaf, and return the nodes that it completes, from level 0 up."""
        completed = [hashed_leaf]
        index = self.size
        while index & 1:
            completed.append(node_hash(self.hashes.pop(), completed[-1]))
            index >>= 1
        self.hashes.append(completed[-1])
        self.size += 1
        return completed

    def root(self) -> bytes:
        return _join(self.hashes)


def inclusion_proof(node: NodeReader, index: int, size: int) -> list[bytes]:
    """The proof that leaf `index` is in the tree of the first `size` leaves."""
    proof = []
    start, end = 0, size
    while end - start > 1:
        middle = _middle(start, end)
        if index < middle:
            proof.append(_join(_cover(node, middle, end)))
            end = middle
        else:
            proof.append(_join(_cover(node, start, middle)))
            start = middle
    return proof[::-1]


def consistency_proof(node: NodeReader, old_size: int, size: int) -> list[bytes]:
    """The proof that the tree of `size` leaves begins with that of `old_size`, which is at least 1."""
    proof = []
    start, end = 0, size
    while old_size < end:
        middle = _middle(start, end)
        if old_size <= middle:
            proof.append(_join(_cover(node, middle, end)))
            end = middle
        else:
            proof.append(_join(_cover(node, start, middle)))
            start = middle
    if start:
        proof.append(_join(_cover(node, start, end)))
    return proof[::-1]


def is_included(hashed_leaf: bytes, index: int, size: int, proof: Sequence[bytes], root: bytes) -> bool:
    if not 0 <= index < size or len(hashed_leaf) != HASH_BYTES:
        return False
    sides, _ = _descend(size, lambda start, end: end - start == 1, index)
    if len(sides) != len(proof):
        return False
    found = hashed_leaf
    for on_left, sibling in zip(sides, proof, strict=True):
        found = node_hash(sibling, found) if on_left else node_hash(found, sibling)
    return found == root


def is_consistent(old_size: int, old_root: bytes, size: int, root: bytes, proof: Sequence[bytes]) -> bool:
    """Whether the later tree begins with the earlier. RFC 6962 defines no proof from an empty tree."""
    if not 0 < old_size <= size:
        return False
    sides, start = _descend(size, lambda start, end: end == old_size, old_size - 1)
    # The walk starts at the old tree's last full subtree. The proof omits it when it is the whole old tree.
    path = list(proof) if start else [old_root, *proof]
    if len(path) != len(sides) + 1:
        return False
    old = new = path[0]
    for on_left, sibling in zip(sides, path[1:], strict=True):
        if on_left:
            old, new = node_hash(sibling, old), node_hash(sibling, new)
        else:
            new = node_hash(new, sibling)
    return (old, new) == (old_root, root)


def _descend(size: int, arrived: Callable[[int, int], bool], index: int) -> tuple[list[bool], int]:
    """Walk from the root towards a leaf. Gives, bottom up, whether each sibling is on the left."""
    sides = []
    start, end = 0, size
    while not arrived(start, end):
        middle = _middle(start, end)
        sides.append(index >= middle)
        start, end = (middle, end) if index >= middle else (start, middle)
    return sides[::-1], start


def _middle(start: int, end: int) -> int:
    """A left subtree takes the largest power of two that leaves something for the right."""
    return start + (1 << ((end - start - 1).bit_length() - 1))


def _cover(node: NodeReader, start: int, end: int) -> list[bytes]:
    hashes = []
    while start < end:
        level = (end - start).bit_length() - 1
        hashes.append(node(level, start >> level))
        start += 1 << level
    return hashes


def _join(subtrees: Sequence[bytes]) -> bytes:
    return reduce(lambda right, left: node_hash(left, right), reversed(subtrees)) if subtrees else EMPTY_ROOT
