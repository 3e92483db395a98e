"""Which version an agent had at a time, as far as the journal's own times can tell."""

from statelog._delivery.database import Database


class DoubtfulTimes(Exception):
    """The answer would rest on a record whose clock was wrong. The message names that record."""


def version_at(database: Database, agent_id: str, time_us: int, now_us: int, latest: int) -> int | None:
    """None if the journal does not reach back that far. Raises DoubtfulTimes.

    The answer rests on two records: the last one up to that time, and the next. Each must be in order with
    the records on its far side, and the second must not be dated in the future.
    """

    def first(order: str, condition: str, *parameters: int) -> tuple[int, int] | None:
        query = f"SELECT version, time_us FROM records WHERE agent_id = ? AND {condition}"
        found = database.rows(f"{query} ORDER BY version {order} LIMIT 1", agent_id, *parameters)
        return found[0] if found else None

    if time_us == now_us:
        return latest
    last = first("DESC", "time_us <= ?", time_us)
    # An earlier record that is dated in the future is the one that is wrong.
    if last and first("DESC", "version < ? AND time_us > ? AND time_us <= ?", *last, now_us):
        raise DoubtfulTimes(f"version {last[0]} is dated before an earlier one")
    if last and last[0] == latest:
        return latest
    following = first("ASC", "version = ?", last[0] + 1 if last else 0)
    if following is None:
        return None
    if following[1] > now_us:
        raise DoubtfulTimes(f"version {following[0]} is dated in the future")
    if first("ASC", "version > ? AND time_us < ?", *following):
        raise DoubtfulTimes(f"version {following[0]} is dated after a later one")
    return last[0] if last else None
