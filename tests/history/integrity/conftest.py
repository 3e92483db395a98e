import pytest

from tests.support.audited import audited


@pytest.fixture
def log(chdb_store, tmp_path):
    with audited(chdb_store, tmp_path) as running:
        yield running


@pytest.fixture
def either_log(store, tmp_path, monkeypatch):
    """On chDB, and on a ClickHouse server."""
    monkeypatch.setattr("statelog_history.integrity.derived.SINK_SECONDS", 0)
    with audited(store, tmp_path) as running:
        yield running
