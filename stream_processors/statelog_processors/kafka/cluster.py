"""What a checkpoint needs of Kafka. internals.py provides it through Faust, and tests do without."""

from collections.abc import Awaitable, Mapping, Sequence
from typing import Protocol

from statelog_infra.assembler import Bookmark

# A topic's name and a partition's number.
Place = tuple[str, int]
Headers = list[tuple[str, bytes]]


class NotOwner(Exception):
    """The group has moved on, and our partitions may be another worker's."""


class Delivered(Protocol):
    offset: int


class Cluster(Protocol):
    # By topic: the largest message that it takes.
    limits: Mapping[str, int]

    async def send(
        self,
        topic: str,
        key: bytes | None,
        value: bytes | None,
        partition: int | None = None,
        headers: Headers | None = None,
    ) -> Awaitable[Delivered]:
        """Queue a message. Awaiting the result waits until the broker holds it, and raises if it will not."""

    async def commit(self, offsets: Mapping[Place, Bookmark]) -> None:
        """Raises NotOwner if the partitions are no longer this worker's."""

    async def committed(self, places: Sequence[Place]) -> dict[Place, Bookmark | None]: ...

    async def bounds(self, places: Sequence[Place]) -> dict[Place, tuple[int, int]]:
        """The first offset that each partition still holds, and the one after its last."""
