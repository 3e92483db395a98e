"""The journal's tables, and the statements that several modules share."""

import sqlite3

from statelog_schemas.times import now_us

FILE_NAME = "journal.db"
# It rises only with a change that an earlier release could not work beside. A new table is not one.
FORMAT = 1
LOSSES_MAX = 1000

# records   Every record with a seq up to progress.delivered has been sent. The later ones have
#           consecutive seqs. Records that were delivered before they came here have a negative seq.
# rejected  Sent, and refused.
# resend    Delivered once, and to be sent again, in the order of `place`, because the server lacks them.
# agents    Which Log has an agent open. It also remembers that an agent existed when no server could tell.
# ended     The agents that have ended, oldest first, with the size of their records.
# losses    Records that will never reach the log from here.
# facts     This file's random "id", the server's "epochs" that it was compared with, and for each file
#           whose records were salvaged into it, "salvaged ID" with the last seq taken.
CREATE = f"""
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS records (
    seq INTEGER PRIMARY KEY, agent_id TEXT NOT NULL, version INTEGER NOT NULL, time_us INTEGER NOT NULL,
    kind TEXT NOT NULL, anchored INTEGER NOT NULL, checkpoint TEXT, message BLOB NOT NULL,
    UNIQUE (agent_id, version)
);
CREATE TABLE IF NOT EXISTS rejected (seq INTEGER PRIMARY KEY, reason TEXT NOT NULL);
CREATE TABLE IF NOT EXISTS agents (
    agent_id TEXT PRIMARY KEY, owner TEXT, evicted INTEGER NOT NULL DEFAULT 0
) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS progress (delivered INTEGER NOT NULL);
CREATE TABLE IF NOT EXISTS resend (place INTEGER PRIMARY KEY, seq INTEGER NOT NULL UNIQUE);
CREATE TABLE IF NOT EXISTS ended (place INTEGER PRIMARY KEY, agent_id TEXT NOT NULL, bytes INTEGER NOT NULL);
CREATE TABLE IF NOT EXISTS losses (
    id INTEGER PRIMARY KEY, kind TEXT NOT NULL, agent_id TEXT, first INTEGER, last INTEGER,
    reason TEXT NOT NULL
);
CREATE TABLE IF NOT EXISTS facts (name TEXT PRIMARY KEY, value NOT NULL) WITHOUT ROWID;
INSERT INTO progress SELECT 0 WHERE NOT EXISTS (SELECT 1 FROM progress);
INSERT OR IGNORE INTO facts VALUES ('id', hex(randomblob(8)));
PRAGMA user_version = {FORMAT};
COMMIT;
"""

_INSERT = "INSERT INTO records VALUES ({}, ?, ?, ?, ?, ?, ?, ?)"
# SQLite would use a seq again once its row is trimmed, and AUTOINCREMENT writes a page more.
LAST_SEQ = "max(coalesce((SELECT max(seq) FROM records), 0), (SELECT delivered FROM progress))"
APPEND = _INSERT.format(f"{LAST_SEQ} + 1")
ADOPT = _INSERT.format("min(coalesce((SELECT min(seq) FROM records), 0), 0) - 1")
SENT = "(seq <= (SELECT delivered FROM progress) AND seq NOT IN (SELECT seq FROM rejected))"
DELIVERED = f"({SENT} AND seq NOT IN (SELECT seq FROM resend))"


def fact(connection: sqlite3.Connection, name: str) -> str | None:
    found = connection.execute("SELECT value FROM facts WHERE name = ?", (name,)).fetchall()
    return str(found[0][0]) if found else None


def note_loss(
    connection: sqlite3.Connection,
    kind: str,
    agent_id: str | None,
    versions: tuple[int, int] | None,
    reason: str,
) -> int:
    """Returns the new row's id. Ids come from the clock, so that they also rise from one file to the next."""
    added = connection.execute(
        "INSERT INTO losses SELECT max(?, coalesce(max(id), 0) + 1), ?, ?, ?, ?, ? FROM losses",
        (now_us(), kind, agent_id, *(versions or (None, None)), reason),
    )
    connection.execute(
        "DELETE FROM losses WHERE id <= (SELECT id FROM losses ORDER BY id DESC LIMIT 1 OFFSET ?)",
        (LOSSES_MAX,),
    )
    return added.lastrowid or 0
