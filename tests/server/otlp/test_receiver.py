"""Spans during an outage of the pipeline, which is played."""

import threading
from contextlib import closing

from statelog_schemas.errors import Unavailable
from statelog_schemas.record.calls import calls_of
from statelog_server.ingest.active import ActiveAgents
from statelog_server.ingest.otlp import spans_in_json
from statelog_server.ingest.otlp.buffer import SpanBuffer
from statelog_server.runtime.span_receiver import SpanReceiver
from tests.support.programs import eventually
from tests.support.spans import chat, export, span


class FailingPipeline:
    """While it is away it keeps what it is given, and cannot say so."""

    def __init__(self, active):
        self.active, self.is_away, self.records = active, True, []

    def ingest(self, records, messages):
        self.records += records
        if self.is_away:
            raise Unavailable("The broker did not answer.")
        self.active.note(records)

    def wait_stored(self, timeout_seconds):
        pass

    def publish(self, alerts):
        raise AssertionError(alerts)


def test_spans_are_taken_during_an_outage_and_then_logged_once(tmp_path, chdb_store):
    with closing(SpanBuffer(tmp_path / "spans")) as buffer:
        (active := ActiveAgents(chdb_store, sees_all=True)).learn_ids()
        pipeline, stopping = FailingPipeline(active), threading.Event()
        receiver = SpanReceiver(buffer, pipeline, chdb_store, active, wait_us=0)
        (thread := threading.Thread(target=receiver.run, args=[stopping])).start()
        try:
            for n in range(3):
                receiver.take(
                    spans_in_json(export(span("c", None, n, n + 1, chat(conversation="a"), trace=f"{n}")))
                )
            assert not receiver.wait_logged(60)
            pipeline.is_away = False
            eventually(lambda: receiver.wait_logged(60))
        finally:
            stopping.set()
            thread.join()

    distinct = list({record.hash: record for record in pipeline.records}.values())
    assert len(distinct) < len(pipeline.records)
    assert [record.version for record in distinct] == list(range(9))
    assert [call.kind for record in distinct for call in calls_of(record)] == ["user_input", "llm_call"] * 3
