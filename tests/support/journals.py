"""What a journal holds, read from its file as another process would."""

import sqlite3
from contextlib import closing

from statelog_schemas.record import chain, decode_record
from statelog_schemas.state import values


def messages(log, agent_id):
    folder = log._delivery.journal.folder if hasattr(log, "_delivery") else log
    with closing(sqlite3.connect(folder / "journal.db")) as database:
        query = "SELECT message FROM records WHERE agent_id = ? ORDER BY version"
        return [message for (message,) in database.execute(query, (agent_id,))]


def records(log, agent_id):
    return [decode_record(message) for message in messages(log, agent_id)]


def replayed(log, agent_id):
    """Every version's state, from the journal's records alone."""
    head, states = chain.Head(), []
    for record in records(log, agent_id):
        head = chain.advance(head, record)
        states.append(values.decode(head.state))
    return states
