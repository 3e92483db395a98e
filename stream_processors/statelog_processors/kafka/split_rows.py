"""Rows that are too large for their changelog, and so are in parts.

The last part has the row's own key, and replaces the earlier row at compaction. The others have side keys,
which stay until somebody deletes them. So the owner of a partition knows every side key in its changelogs.
"""

from statelog_infra.assembler import Assembler
from statelog_schemas.messages.parts import decode_part, encode_part, is_part, own_key, room, side_key, split


class SplitRows:
    """For one partition of one changelog."""

    def __init__(self) -> None:
        # By a row's key: the side keys that are in the changelog, and those that its value needs.
        self._present: dict[bytes, set[bytes]] = {}
        self._needed: dict[bytes, set[bytes]] = {}
        self._assembler = Assembler(expires=False)

    def encode(
        self, key: bytes, value: bytes | None, limit_bytes: int
    ) -> tuple[list[tuple[bytes, bytes]], bytes | None, list[bytes]]:
        """The side messages for a row, the value for its own key, and the side keys to delete after those."""
        obsolete = sorted(self._present.pop(key, ()))
        self._needed.pop(key, None)
        if value is None or len(value) <= room(limit_bytes, key):
            return [], value, obsolete
        *parts, last = split(value, key)
        sides = [(side_key(key, part.attempt, part.index), encode_part(part)) for part in parts]
        self._present[key], self._needed[key] = {name for name, _ in sides}, {name for name, _ in sides}
        return sides, encode_part(last), obsolete

    def note_side(self, key: bytes, value: bytes | None) -> None:
        """Take in that the changelog has this message under a side key."""
        present = self._present.setdefault(own_key(key), set())
        if value:
            present.add(key)
        else:
            present.discard(key)
        if not present:
            del self._present[own_key(key)]

    def join(self, offset: int, key: bytes, value: bytes) -> bytes | None:
        """Take a part while the table is restored. Returns the row's value, if this completes it."""
        return self._assembler.add(offset, 0, key, value) if is_part(value) else None

    def note_row(self, key: bytes, message: bytes | None) -> None:
        """Say that the table has taken its row from this message under the row's own key."""
        self._needed.pop(key, None)
        if message and is_part(message):
            last = decode_part(message)
            self._needed[key] = {side_key(key, last.attempt, index) for index in range(last.index)}

    def has_sides(self, key: bytes) -> bool:
        return key in self._present

    def finish_restoring(self) -> list[bytes]:
        """Returns the keys of the rows that have too many side keys, as after a crash, or too few."""
        self._assembler.close()
        self._assembler.take_broken()
        keys = self._present.keys() | self._needed.keys()
        return [key for key in keys if self._present.get(key, set()) != self._needed.get(key, set())]
