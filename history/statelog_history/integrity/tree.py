"""The log's Merkle tree, in SQLite beside the keys, out of reach of whoever can write to ClickHouse."""

import sqlite3
import threading
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import orjson

from statelog_history.integrity.files import write_text
from statelog_schemas.errors import NotFound, SetupError, Unavailable
from statelog_schemas.proofs import merkle
from statelog_schemas.proofs.exports import ProvenLeaf
from statelog_schemas.proofs.notes import BadProof, Signer
from statelog_schemas.proofs.seals import AnnexHead, Leaf, LeafKind, Seal

TREE_FILE = "tree.db"
SEAL_FILE = "latest.seal"
KEY_FILE = "public.key"

_SCHEMA = """
CREATE TABLE IF NOT EXISTS leaves (position INTEGER PRIMARY KEY, leaf BLOB NOT NULL);
CREATE INDEX IF NOT EXISTS leaves_by_subject ON leaves (substr(leaf, 2, 8));
CREATE TABLE IF NOT EXISTS nodes (
    level INTEGER, position INTEGER, hash BLOB NOT NULL, PRIMARY KEY (level, position)
) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS notes (name TEXT PRIMARY KEY, json BLOB NOT NULL);
-- The digests of the tombstones that sealed erasures have made.
CREATE TABLE IF NOT EXISTS erased (digest TEXT PRIMARY KEY) WITHOUT ROWID;
-- A hash chain of JSON entries, whose end each seal states.
CREATE TABLE IF NOT EXISTS annex (position INTEGER PRIMARY KEY, subject BLOB NOT NULL, entry BLOB NOT NULL);
CREATE INDEX IF NOT EXISTS annex_by_subject ON annex (substr(subject, 1, 8));
"""


class Tree:
    """Safe to share between threads. Every leaf is under a seal by the time that anyone can read it.

    Notes are small values that must change in the same transaction as the leaves.
    """

    def __init__(self, folder: Path, signer: Signer) -> None:
        self._folder, self._signer = folder, signer
        self._lock = threading.Lock()
        folder.mkdir(parents=True, exist_ok=True)
        with self._open() as db:
            db.executescript("PRAGMA journal_mode = WAL;" + _SCHEMA)
            self.seal = self._stored_seal(db)
        self._check_published()
        write_text(folder / KEY_FILE, f"{signer.public}\n")
        write_text(folder / SEAL_FILE, self.seal.text)

    def append(
        self,
        leaves: Sequence[Leaf],
        notes: Mapping[str, Any],
        erased: Iterable[str] = (),
        annex: Sequence[tuple[bytes, Any]] = (),
    ) -> Seal:
        """Add leaves, notes and tombstones in one durable step. A seal is shown to nobody before that."""
        with self._lock:
            with self._open() as db:
                seal = self._grow(db, leaves) if leaves else self.seal
                seal = self._annexed(db, seal, annex) if annex else seal
                rows = [(name, orjson.dumps(value)) for name, value in {**notes, "seal": seal.text}.items()]
                db.executemany("INSERT OR REPLACE INTO notes VALUES (?, ?)", rows)
                db.executemany("INSERT OR IGNORE INTO erased VALUES (?)", zip(erased))
            if leaves or annex:
                self.seal = seal
                write_text(self._folder / SEAL_FILE, seal.text)
            return seal

    def note(self, name: str) -> Any:
        with self._open() as db:
            return _note(db, name)

    def seal_at(self, size: int) -> Seal:
        """The seal of an earlier size. Ed25519 gives the same signature each time."""
        with self.reading() as tree:
            return Seal.sign(self._signer, size, tree.frontier(size).root())

    @contextmanager
    def reading(self) -> Iterator["TreeReader"]:
        with self._open() as db:
            yield TreeReader(db, self.seal.size)

    def _grow(self, db: sqlite3.Connection, leaves: Sequence[Leaf]) -> Seal:
        tree = TreeReader(db, self.seal.size).frontier(self.seal.size)
        if tree.root() != self.seal.root:
            raise self._damaged("does not match its last seal")
        encoded = list(enumerate((leaf.encode() for leaf in leaves), tree.size))
        nodes = (
            (level, position >> level, node)
            for position, leaf in encoded
            for level, node in enumerate(tree.append(merkle.leaf_hash(leaf)))
            if level
        )
        db.executemany("INSERT INTO leaves VALUES (?, ?)", encoded)
        db.executemany("INSERT INTO nodes VALUES (?, ?, ?)", nodes)
        return Seal.sign(self._signer, tree.size, tree.root(), self.seal.annex)

    def _annexed(self, db: sqlite3.Connection, seal: Seal, entries: Sequence[tuple[bytes, Any]]) -> Seal:
        head = seal.annex
        for subject, value in entries:
            db.execute(
                "INSERT INTO annex VALUES (?, ?, ?)", (head.size, subject, entry := orjson.dumps(value))
            )
            head = head.extended(subject, entry)
        return Seal.sign(self._signer, seal.size, seal.root, head)

    def _stored_seal(self, db: sqlite3.Connection) -> Seal:
        if (text := _note(db, "seal")) is None:
            return Seal.sign(self._signer, 0, merkle.EMPTY_ROOT)
        try:
            return Seal.open(text, self._signer.public)
        except BadProof:
            raise self._damaged("was not sealed with this server's key") from None

    def _check_published(self) -> None:
        """A tree that lost leaves would go on to sign seals that contradict those already handed out."""
        path = self._folder / SEAL_FILE
        if path.exists() and Seal.parse(path.read_text(encoding="utf-8")).size > self.seal.size:
            raise self._damaged(f"has fewer leaves than {SEAL_FILE}")

    def _damaged(self, what: str) -> SetupError:
        return SetupError(f"The tree in {self._folder / TREE_FILE} {what}. Restore it from a backup.")

    @contextmanager
    def _open(self) -> Iterator[sqlite3.Connection]:
        try:
            with closing(sqlite3.connect(self._folder / TREE_FILE, timeout=60)) as db, db:
                db.execute("PRAGMA synchronous = FULL")
                yield db
        except sqlite3.Error as error:
            raise Unavailable(f"The tree in {self._folder / TREE_FILE} cannot be used: {error}.") from None


def _note(db: sqlite3.Connection, name: str) -> Any:
    row = db.execute("SELECT json FROM notes WHERE name = ?", (name,)).fetchone()
    return row and orjson.loads(row[0])


class TreeReader:
    """The first `size` leaves, for one thread."""

    def __init__(self, db: sqlite3.Connection, size: int) -> None:
        self._db, self._size = db, size

    def leaves(self, start: int, count: int) -> list[bytes]:
        query = "SELECT leaf FROM leaves WHERE position >= ? AND position < ? ORDER BY position LIMIT ?"
        return [leaf for (leaf,) in self._db.execute(query, (start, self._size, count))]

    def leaves_of(self, subject: bytes, size: int | None = None) -> list[bytes]:
        """One agent's leaves, oldest first."""
        return [leaf for _, leaf in self._of_subject(subject, self._size if size is None else size, "ASC")]

    def decoded_leaves_of(self, subject: bytes) -> list[Leaf]:
        return [Leaf.decode(leaf) for leaf in self.leaves_of(subject)]

    def annex_of(self, subject: bytes) -> list[Any]:
        """The annex's entries on one subject, oldest first."""
        query = "SELECT entry FROM annex WHERE substr(subject, 1, 8) = ? AND subject = ? ORDER BY position"
        return [orjson.loads(entry) for (entry,) in self._db.execute(query, (subject[:8], subject))]

    def annex_heads(self, sizes: Collection[int]) -> set[AnnexHead]:
        """The annex's ends when it had these sizes, worked out from its entries."""
        head, found = AnnexHead(), {AnnexHead()}
        query = "SELECT CAST(subject AS BLOB), CAST(entry AS BLOB) FROM annex ORDER BY position LIMIT ?"
        for subject, entry in self._db.execute(query, (max(sizes),)):
            if (head := head.extended(subject, entry)).size in sizes:
                found.add(head)
        return found

    def erased_digests(self) -> set[str]:
        return {digest for (digest,) in self._db.execute("SELECT digest FROM erased")}

    def erased_agents(self) -> int:
        query = "SELECT count(DISTINCT substr(leaf, 2, 32)) FROM leaves WHERE substr(leaf, 1, 1) = ?"
        return int(self._db.execute(query, (bytes([LeafKind.ERASURE]),)).fetchone()[0])

    def latest_leaf(self, subject: bytes) -> Leaf | None:
        row = self._of_subject(subject, self._size, "DESC LIMIT 1").fetchone()
        return Leaf.decode(row[1]) if row else None

    def proven_leaves(self, subject: bytes, size: int) -> list[ProvenLeaf]:
        return [
            ProvenLeaf(position, leaf, merkle.inclusion_proof(self._node, position, size))
            for position, leaf in self._of_subject(subject, size, "ASC")
        ]

    def frontier(self, size: int) -> merkle.Frontier:
        return merkle.Frontier.read(self._node, size)

    def consistency_proof(self, earlier: int, later: int) -> list[bytes]:
        if not 0 < earlier <= later <= self._size:
            raise NotFound(f"No proof leads from {earlier} leaves to {later}: the tree has {self._size}.")
        return merkle.consistency_proof(self._node, earlier, later)

    def _of_subject(self, subject: bytes, size: int, order: str) -> sqlite3.Cursor:
        return self._db.execute(
            "SELECT position, leaf FROM leaves WHERE substr(leaf, 2, 8) = ? AND substr(leaf, 2, 32) = ? "
            f"AND position < ? ORDER BY position {order}",
            (subject[:8], subject, size),
        )

    def _node(self, level: int, position: int) -> bytes:
        if level:
            row = self._db.execute(
                "SELECT hash FROM nodes WHERE level = ? AND position = ?", (level, position)
            )
        else:
            row = self._db.execute("SELECT leaf FROM leaves WHERE position = ?", (position,))
        if (found := row.fetchone()) is None:
            raise sqlite3.DatabaseError(f"node {position} of level {level} is missing")
        return bytes(found[0]) if level else merkle.leaf_hash(found[0])
