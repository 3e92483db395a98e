"""The export file: one agent's records with the proofs that tie them to a seal.

After the first line come frames of a kind (one byte), a length (four, big-endian) and a body: one
header, the agent's leaves, its records in order of version, and an end mark. Nothing is compressed,
so the work of checking a file is bounded by its size.

An export of a range of versions has a first line of its own, and its header says what it discloses.
"""

import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

import orjson

from statelog_schemas.errors import UnreadableRecord
from statelog_schemas.limits import MIB, RECORD_BYTES_MAX, VERSION_MAX
from statelog_schemas.proofs.audit import (
    AgentAudit,
    PlacedRecord,
    Problem,
    Verification,
    not_in_seal,
    notices_since,
)
from statelog_schemas.proofs.merkle import HASH_BYTES
from statelog_schemas.proofs.notes import BadProof, PublicKey, from_base64, to_base64
from statelog_schemas.proofs.ranges import Disclosure, RangeAudit
from statelog_schemas.proofs.seals import LEAF_BYTES, Leaf, Seal, subject_of
from statelog_schemas.record import Record, decode_record, encode_record
from statelog_schemas.state.jsontext import Json

MAGIC = b"statelog export 1\n"
RANGE_MAGIC = b"statelog export 2\n"
MEDIA_TYPE = "application/vnd.statelog.export"

_FRAME = struct.Struct(">cI")
_INDEX = struct.Struct(">q")
_ORDER = struct.Struct(">qq")
_HEADER, _LEAF, _RECORD, _END = b"H", b"L", b"R", b"E"
END_MARK = _FRAME.pack(_END, 0)
_BODY_BYTES_MAX = {
    _HEADER: MIB,
    _LEAF: _INDEX.size + LEAF_BYTES + 64 * HASH_BYTES,
    _RECORD: _ORDER.size + RECORD_BYTES_MAX,
    _END: 0,
}

Read = Callable[[int], bytes]


class ProvenLeaf(NamedTuple):
    position: int
    leaf: bytes
    proof: Sequence[bytes]


class Header(NamedTuple):
    agent_id: str
    salt: bytes
    seal: str
    # The proof that `seal` extends an earlier seal of `earlier_size` leaves, where one was asked for.
    earlier_size: int = 0
    consistency: Sequence[bytes] = ()
    # For a range, its Disclosure as JSON. That names the first and the last version.
    discloses: dict[str, Any] | None = None


@dataclass
class ExportVerification(Verification):
    agent_id: str = ""
    first_version: int = 0
    last_version: int = -1
    # The last version that the auditor's own, earlier seal covers.
    earlier_seal_version: int | None = None
    # For a range: the state before its first version, in logged form, and what else the file shows.
    opening_state: Json = None
    disclosure: Disclosure | None = None


def write_export(
    header: Header, leaves: Iterable[ProvenLeaf], records: Iterable[PlacedRecord]
) -> Iterator[bytes]:
    spelled = {"salt": to_base64(header.salt), "consistency": [to_base64(h) for h in header.consistency]}
    fields = {name: value for name, value in header._asdict().items() if value is not None}
    yield (RANGE_MAGIC if header.discloses else MAGIC) + _frame(_HEADER, orjson.dumps(fields | spelled))
    for position, leaf, proof in leaves:
        yield _frame(_LEAF, _INDEX.pack(position) + leaf + b"".join(proof))
    for order, record in records:
        yield _frame(_RECORD, _ORDER.pack(*order) + encode_record(record))
    yield END_MARK


def read_records(read: Read) -> Iterator[Record]:
    """The records of an export, unchecked."""
    return (logged.record for logged in _Frames(read).skip_to_records())


def check_export(read: Read, key: PublicKey, earlier: Seal | None = None) -> ExportVerification:
    """Check an export as it is read. Raises BadProof if it is malformed or its seal is not the key's."""
    frames = _Frames(read)
    header = frames.header()
    seal = Seal.open(header.seal, key)
    subject = subject_of(header.agent_id, header.salt)
    result = ExportVerification(agents=1, agent_id=header.agent_id, seal_size=seal.size, key_given=True)
    if earlier and (problem := _inconsistency(header, seal, earlier)):
        result.problems.append(Problem("seal", problem))

    leaves: dict[int, Leaf] = {}
    for position, data, proof in frames.leaves():
        leaf = Leaf.decode(data)
        if leaf.subject != subject or position in leaves or not seal.includes(data, position, proof):
            raise BadProof(f"The seal does not hold leaf {position} for agent {header.agent_id!r}.")
        leaves[position] = leaf
    if not leaves:
        raise BadProof("The export has no leaves, so nothing ties it to its seal.")

    kept = sum(position < earlier.size for position in leaves) if earlier else 0
    if earlier and not kept:
        result.problems.append(not_in_seal(header.agent_id))
    in_order = [leaves[at] for at in sorted(leaves)]
    if header.discloses:
        return _check_range(result, header.discloses, in_order, frames.records(), kept)
    audit = AgentAudit(header.agent_id, in_order, frames.records(), kept)
    result.problems += audit.problems
    result.notices += audit.notices
    if not audit.problems and (audit.unsealed_records or not audit.records):
        message = f"The export holds {audit.unsealed_records:,} records that its seal does not cover."
        result.problems.append(Problem("seal", message, header.agent_id))
    result.records, result.unsealed_records = audit.records, audit.unsealed_records
    result.first_version, result.last_version = audit.first_version, audit.last_version
    result.cut_agents, result.resolved_divergences = int(audit.cut is not None), audit.resolved_divergences
    result.earlier_seal_version = audit.earlier_version
    return result


def _check_range(
    result: ExportVerification,
    said: dict[str, Any],
    leaves: list[Leaf],
    records: Iterator[PlacedRecord],
    kept: int,
) -> ExportVerification:
    first, last = result.first_version, result.last_version = said["first"], said["last"]
    audit = RangeAudit(result.agent_id, first, last, leaves, (each.record for each in records), kept)
    result.problems += audit.problems
    if audit.disclosure and not audit.problems and asdict(audit.disclosure) != said:
        message = "What the export says that it discloses is not what it holds."
        result.problems.append(Problem("disclosure", message, result.agent_id))
    result.notices += notices_since(result.agent_id, leaves[kept:]) if kept else ()
    result.records, result.disclosure = last - first + 1, audit.disclosure
    if result.ok:
        result.opening_state, result.earlier_seal_version = audit.opening_state, audit.earlier_version
    return result


def _inconsistency(header: Header, seal: Seal, earlier: Seal) -> str | None:
    if earlier.size not in (0, seal.size, header.earlier_size):
        return (
            f"The export has no proof that leads from your seal of {earlier.size:,} leaves to its own of "
            f"{seal.size:,}. Ask for an export that is made with your seal."
        )
    if not seal.extends(earlier, header.consistency if earlier.size < seal.size else ()):
        return "The export's seal does not extend yours: the tree was rewritten."
    return None


def _checked_range(said: Any) -> dict[str, Any]:
    first, last = said["first"], said["last"]
    if not (type(first) is type(last) is int and 0 <= first <= last <= VERSION_MAX):
        raise BadProof("The export's header names no range of versions.")
    return dict(said)


def _frame(kind: bytes, body: bytes) -> bytes:
    return _FRAME.pack(kind, len(body)) + body


class _Frames:
    """Reads the parts of an export in their order, one frame ahead."""

    def __init__(self, read: Read) -> None:
        self._read = read
        self._magic = read(len(MAGIC))
        if self._magic not in (MAGIC, RANGE_MAGIC):
            raise BadProof("This is not a statelog export. If the file is compressed, unpack it first.")
        self._advance()

    def header(self) -> Header:
        try:
            fields = orjson.loads(next(self._bodies(_HEADER)))
            header = Header(
                fields["agent_id"],
                from_base64(fields["salt"]),
                fields["seal"],
                fields["earlier_size"],
                [from_base64(item) for item in fields["consistency"]],
                _checked_range(fields["discloses"]) if self._magic == RANGE_MAGIC else None,
            )
            if (type(header.agent_id), type(header.seal), type(header.earlier_size)) == (str, str, int):
                return header
        except BadProof:
            raise
        except (StopIteration, KeyError, TypeError, ValueError):
            pass
        raise BadProof("The export's header is damaged.")

    def leaves(self) -> Iterator[ProvenLeaf]:
        start = _INDEX.size + LEAF_BYTES
        for body in self._bodies(_LEAF):
            proof = [body[at : at + HASH_BYTES] for at in range(start, len(body), HASH_BYTES)]
            yield ProvenLeaf(int.from_bytes(body[: _INDEX.size]), body[_INDEX.size : start], proof)

    def records(self) -> Iterator[PlacedRecord]:
        for count, body in enumerate(self._bodies(_RECORD), 1):
            try:
                record = decode_record(body[_ORDER.size :])
            except UnreadableRecord as error:
                raise BadProof(f"Record {count} of the export is unreadable. {error}") from None
            yield PlacedRecord(_ORDER.unpack_from(body), record)
        if self._kind != _END or self._read(1):
            raise BadProof("The export's parts are out of order, or something follows its end.")

    def skip_to_records(self) -> Iterator[PlacedRecord]:
        self.header()
        for _ in self.leaves():
            pass
        return self.records()

    def _bodies(self, kind: bytes) -> Iterator[bytes]:
        while self._kind == kind:
            body = self._body
            self._advance()
            yield body

    def _advance(self) -> None:
        self._kind, length = _FRAME.unpack(self._exactly(_FRAME.size))
        if length > _BODY_BYTES_MAX.get(self._kind, -1):
            raise BadProof(f"The export has a part of {length:,} bytes that is unknown or past its limit.")
        self._body = self._exactly(length)

    def _exactly(self, length: int) -> bytes:
        if len(data := self._read(length)) != length:
            raise BadProof("The export ends early. It was cut short, or is still being written.")
        return data
