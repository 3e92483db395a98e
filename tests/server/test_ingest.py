import pytest

from statelog import History
from statelog_schemas.errors import UnknownAgent, UnreadableRecord
from statelog_schemas.record import Record, encode_record
from tests.support.chains import Chain
from tests.support.server import Server


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("ingest")) as running:
        yield running


@pytest.mark.parametrize("bad", [b"garbage", encode_record(Record(agent_id="a", kind="erase", time_us=1))])
def test_a_request_with_a_bad_record_is_refused_whole(server, bad):
    with pytest.raises(UnreadableRecord) as refusal:
        server.send([*Chain("refused", {}).messages, bad])
    assert refusal.value.index == 1
    with pytest.raises(UnknownAgent):
        History(server.url).state("refused")
