import re

import pytest

import statelog
from tests.adapters.orders import Bank, Operator
from tests.support.frameworks import FRAMEWORKS


@pytest.fixture(params=FRAMEWORKS)
def framework(request):
    return request.param


@pytest.fixture
def agent_id(request):
    """Tests that share a server keep apart by this."""
    return re.sub(r"\W+", "-", request.node.name)


@pytest.fixture
def log(module_server, tmp_path):
    with statelog.Log(module_server.url, journal=tmp_path / "journal", crash_records=False) as opened:
        yield opened


@pytest.fixture
def history(module_server):
    """Each query sees all that was delivered before it."""

    class Fresh(statelog.History):
        url = module_server.url

        def sql(self, query):
            self.sync()
            return super().sql(query)

    return Fresh(module_server.url)


@pytest.fixture
def no_warnings(caplog):
    yield
    assert [each.getMessage() for each in caplog.get_records("call") if each.name == "statelog"] == []


@pytest.fixture
def bank():
    return Bank()


@pytest.fixture
def operator(log, history, agent_id):
    return Operator(log, history, agent_id)
