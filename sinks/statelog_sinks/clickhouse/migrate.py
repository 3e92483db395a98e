"""Creating and upgrading the tables.

Each file in `migrations` runs once, in order. Its statements must be safe to run again, because a
process may die between two of them, and several may start at once.
"""

import hashlib
import re
from importlib import resources
from typing import NamedTuple

from statelog_schemas.errors import SetupError
from statelog_sinks.clickhouse.derived import DERIVED
from statelog_sinks.clickhouse.engine import Engine

_FILES = resources.files(__package__)
_LEDGER = """CREATE TABLE IF NOT EXISTS migrations
(name String, applied DateTime64(6, 'UTC') DEFAULT now64(6))
ENGINE = MergeTree ORDER BY name SETTINGS fsync_after_insert = 1, fsync_part_directory = 1"""
_VIEWS = "views-"


class Migration(NamedTuple):
    name: str
    statements: list[str]


def create_database(database: str, replicated: bool = False) -> str:
    """The statement for the database. A replicated one passes every later statement on to its replicas."""
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]{0,99}", database):
        raise SetupError(f"The database name {database!r} may hold only letters, digits and underscores.")
    engine = f" ENGINE = Replicated('/clickhouse/databases/{database}', '{{shard}}', '{{replica}}')"
    return f"CREATE DATABASE IF NOT EXISTS `{database}`{engine if replicated else ''}"


def migrations(replicated: bool = False) -> list[Migration]:
    """Every step from an empty database, for running or for preview. The last one defines the views."""
    files = sorted((_FILES / "migrations").iterdir(), key=lambda file: file.name)
    steps = [Migration("0000_ledger", _statements(_LEDGER, replicated))]
    steps += [
        Migration(file.name.removesuffix(".sql"), _statements(file.read_text(encoding="utf-8"), replicated))
        for file in files
        if file.name.endswith(".sql")
    ]
    views = [
        f"CREATE MATERIALIZED VIEW IF NOT EXISTS fill_{table.name} TO {table.name} AS {table.select()}"
        for table in DERIVED
    ]
    views += _statements((_FILES / "views.sql").read_text(encoding="utf-8"), replicated)
    return [*steps, Migration(_VIEWS + hashlib.sha256("".join(views).encode()).hexdigest()[:12], views)]


def pending(engine: Engine, replicated: bool = False) -> list[Migration]:
    steps = migrations(replicated)
    if not engine.rows("EXISTS TABLE migrations")[0][0]:
        return steps
    applied = [name for (name,) in engine.rows("SELECT name FROM migrations ORDER BY applied")]
    done = {name for name in applied if not name.startswith(_VIEWS)}
    if unknown := done - {step.name for step in steps}:
        raise SetupError(f"A later release has migrated this database ({max(unknown)}). Upgrade statelog.")
    done.update([name for name in applied if name.startswith(_VIEWS)][-1:])
    return [step for step in steps if step.name not in done]


def migrate(engine: Engine, replicated: bool = False) -> None:
    for step in pending(engine, replicated):
        for statement in step.statements:
            engine.command(statement)
        engine.insert("migrations", ["name"], [[step.name]])


def _statements(text: str, replicated: bool) -> list[str]:
    """A statement ends with a semicolon at the end of a line, and a comment has a line to itself."""
    text = re.sub(r"(?m)^\s*--.*\n", "", text)
    if replicated:
        text = re.sub(r"ENGINE = (\w*MergeTree)", r"ENGINE = Replicated\1", text)
    return [statement.strip() for statement in re.split(r"(?m);\s*$", text) if statement.strip()]
