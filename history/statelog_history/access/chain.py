"""The rows of the access log, their hashes, and the check of one chain of them. No I/O.

What a request named (`target` and `detail`) enters a row's hash only through a salted hash of its own. So an
erasure can replace it, and leave the chain whole. The old salt goes too, and then the old hash tells nothing.
"""

import hashlib
import secrets
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple, Self

from statelog_schemas.times import format_us


class AccessRow(NamedTuple):
    """The columns of the table `access_log`."""

    time_us: int
    principal: str
    address: str
    action: str
    route: str
    # The HTTP status, or 0 if the server stopped before it answered.
    status: int
    requests: int
    target: str
    detail: str
    chain: str = ""
    serial: int = 0
    salt: str = ""
    # Of the content that the row was first written with.
    content_hash: str = ""
    prev_hash: str = ""
    hash: str = ""
    revision: int = 0

    def linked(self, chain: str, serial: int, prev_hash: str) -> Self:
        row = self._replace(chain=chain, serial=serial, prev_hash=prev_hash, salt=secrets.token_hex(16))
        row = row._replace(content_hash=row.actual_content_hash())
        return row._replace(hash=row.actual_hash())

    def revised(self, target: str, detail: str) -> Self:
        return self._replace(
            target=target, detail=detail, salt=secrets.token_hex(16), revision=self.revision + 1
        )

    def actual_content_hash(self) -> str:
        return _hash("statelog/access/content/1", self.salt, self.target, self.detail)

    def actual_hash(self) -> str:
        return _hash(
            "statelog/access/1", self.chain, self.serial, *self[:7], self.content_hash, self.prev_hash
        )


def _hash(*parts: object) -> str:
    """As in a record's hash, the parts are joined by a byte that UTF-8 never holds."""
    return hashlib.sha256(b"\xff".join(str(part).encode() for part in parts)).hexdigest()


@dataclass
class SealedChain:
    """What the seals say of one chain. Rows are named by their serials."""

    # The hash of each row that was the last when a seal was made.
    heads: dict[int, str] = field(default_factory=dict)
    # The last row that retention removed, and its hash.
    cut: tuple[int, str] = (0, "")
    # The hashes of the contents that erasures have given to rows.
    redactions: dict[int, set[str]] = field(default_factory=dict)
    # An admin has accepted the damage up to this row.
    written_off: int = 0

    @property
    def last(self) -> int:
        return max(self.cut[0], *self.heads, 0)

    def vouches_for_content(self, row: AccessRow) -> bool:
        actual = row.actual_content_hash()
        return actual == row.content_hash or actual in self.redactions.get(row.serial, ())


class Damage(NamedTuple):
    """`serial` is the last row that it concerns."""

    serial: int
    message: str


def damage_in(chain: str, rows: Iterable[AccessRow], sealed: SealedChain) -> Iterator[Damage]:
    """`rows` are in order. Each damaged row is named once, and the check goes on after it."""
    where = f"of the access log's chain {chain[:40]!r}"
    # The hash is None after a damaged row, which the next one need not follow from.
    serial = sealed.cut[0]
    last_hash: str | None = sealed.cut[1]
    for row in rows:
        if row.serial <= sealed.cut[0]:
            yield Damage(row.serial, f"Row {row.serial} {where} is stored, though retention removed it.")
            continue
        if row.serial > serial + 1:
            yield Damage(row.serial - 1, f"{_rows(serial + 1, row.serial - 1, where)} deleted.")
            last_hash = None
        fault = ""
        if row.actual_hash() != row.hash or not sealed.vouches_for_content(row):
            fault = "was edited"
        elif last_hash not in (None, row.prev_hash):
            fault = "does not follow from the row before it: one of the two was replaced"
        elif sealed.heads.get(row.serial, row.hash) != row.hash:
            fault = "is not the row that was sealed: the chain was rewritten there or earlier"
        if fault:
            yield Damage(row.serial, f"Row {row.serial} {where}{_dated(row)} {fault}.")
        serial, last_hash = row.serial, None if fault == "was edited" else row.hash
    if serial < sealed.last:
        yield Damage(sealed.last, f"{_rows(serial + 1, sealed.last, where)} sealed, and then cut off.")


def _rows(first: int, last: int, where: str) -> str:
    return f"Row {first} {where} was" if first == last else f"Rows {first} to {last} {where} were"


def _dated(row: AccessRow) -> str:
    try:
        return f", dated {format_us(row.time_us)},"
    except OverflowError:
        return ""
