"""A `store` fixture that runs each test on chDB, on a ClickHouse HTTP endpoint, and on the long-term release.

Import `store`, `chdb_store`, `chdb_folder` and `clickhouse_server` where they are not plugins already.
"""

import itertools
import uuid

import pytest

from statelog_sinks.clickhouse.packing import insert_packed, pack
from statelog_sinks.clickhouse.store import Entry, Store
from tests.support.chains import START_US

_positions = itertools.count()


def entries(*groups, partition=-1):
    """Entries for chains or lists of records, at positions after all that were handed out before."""
    records = [record for group in groups for record in getattr(group, "records", group)]
    return [Entry(record, partition, next(_positions), START_US) for record in records]


def put(store, *groups, partition=-1):
    """Insert chains or lists of records as one batch, and return its alerts."""
    return store.insert(entries(*groups, partition=partition))


def put_unseen(store, *groups):
    """Write rows past the store's checks, as someone with access to ClickHouse could."""
    rows = [(each, pack(each.record)._replace(wrong_hash="")) for each in entries(*groups)]
    insert_packed(store.engine, rows)


def tamper(store, statement, parameters=None):
    """Run an ALTER TABLE ... UPDATE or DELETE, and wait for it."""
    store.engine.command(f"{statement} SETTINGS mutations_sync = 2", parameters)


def reopened(store):
    """A second Store on the same database, as another process would have."""
    return Store.open(store.location, database=store.database)


def _temporary(location, **options):
    with Store.open(location, database=f"test_{uuid.uuid4().hex[:12]}", **options) as store:
        yield store
        store.engine.command(f"DROP DATABASE {store.database} SYNC")


@pytest.fixture(scope="session")
def chdb_folder(tmp_path_factory):
    """A process can hold only one chDB folder, so every test in it must use this one."""
    from statelog_sinks.clickhouse.embedded import EmbeddedEngine

    folder = tmp_path_factory.mktemp("chdb")
    running = EmbeddedEngine(folder, None)
    yield folder
    running.close()


@pytest.fixture
def chdb_store(chdb_folder):
    """For tests to which the kind of engine makes no difference."""
    yield from _temporary(chdb_folder)


@pytest.fixture(params=["chdb", "http", "26.3"])
def store(request):
    if request.param == "chdb":
        yield from _temporary(request.getfixturevalue("chdb_folder"))
    elif request.param == "http":
        server = request.getfixturevalue("clickhouse_server")
        yield from _temporary(server.url, reader_url=server.reader_url)
    else:
        yield from _temporary(request.getfixturevalue("long_term_clickhouse").url)
