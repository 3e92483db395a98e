"""Stored history in the order of its times, as a backtest of rules takes it."""

from collections.abc import Iterator, Sequence
from itertools import islice

from statelog_history.reader import PAGE_BYTES, Reader
from statelog_schemas.record import Record, encode_record

PAGE_RECORDS = 40_000


def records_by_time(
    reader: Reader,
    *,
    agents: Sequence[str] | None = None,
    agent_type: str | None = None,
    since_us: int | None = None,
    until_us: int | None = None,
) -> Iterator[Record]:
    """The main lines of some agents or of all, for statelog_processors.backtest.backtest()."""
    entries = reader.entries(
        agents, since_us=since_us, until_us=until_us, agent_type=agent_type, by_time=True
    )
    return (entry.record for entry in entries)


def page(records: Iterator[Record], skip: int) -> list[bytes]:
    """After the first `skip` records, as many as make a fair response."""
    messages, size = [], 0
    for record in islice(records, skip, skip + PAGE_RECORDS):
        messages.append(encode_record(record))
        size += len(messages[-1])
        if size >= PAGE_BYTES:
            break
    return messages
