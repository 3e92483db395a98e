"""Which open blocks a thread or task is inside."""

from contextvars import ContextVar

from statelog_schemas.record.marks import RunMark
from statelog_schemas.state.jsontext import Json
from statelog_schemas.state.ops import Op

# Tasks started in a block inherit these.
inside: ContextVar[tuple[object, ...]] = ContextVar("statelog_blocks", default=())


def enter(block: object) -> None:
    inside.set((*inside.get(), block))


def leave(block: object) -> None:
    inside.set(tuple(each for each in inside.get() if each is not block))


class TransactionScope:
    """What a writer knows of an open transaction."""

    def __init__(self) -> None:
        # The live states before and after each change from outside the transaction, and its ops.
        self.others: list[tuple[Json, Json, list[Op]]] = []
        self.has_failed = False


class RunScope:
    """What a writer knows of an open run."""

    def __init__(self, mark: RunMark) -> None:
        self.mark = mark
