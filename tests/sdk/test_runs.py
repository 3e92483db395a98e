"""Runs, calls and families with the plain SDK."""

import asyncio
import json

import pytest
from opentelemetry.sdk.trace import TracerProvider

import statelog
from statelog import Cause, Usage
from statelog_schemas.record.calls import calls_of
from statelog_schemas.record.marks import Family, run_of
from tests.support.journals import records


def marks(log, agent_id="a"):
    return [
        (mark.status, mark.error) if (mark := run_of(each.ext)) else None for each in records(log, agent_id)
    ]


def test_a_run_logs_how_it_ends_and_goes_on_after_waiting(log):
    agent = log.agent("a", initial={})
    with agent.run() as first:
        agent.record({"n": 1})
        first.wait()
    agent.record({"n": 2})
    with pytest.raises(ValueError, match="No"), agent.run(id=first.id):
        raise ValueError("No, password=hunter22")

    failed = ("failed", "ValueError: No, password=[masked]")
    assert marks(log) == [
        None,
        ("running", None),
        (None, None),
        ("waiting", None),
        None,
        ("running", None),
        failed,
    ]
    assert {each.ext["statelog.run"] for each in records(log, "a") if each.ext} == {first.id}


def test_runs_side_by_side_keep_their_own_records_and_a_cancelled_one_is_stopped(log):
    async def turn(name, seconds):
        async with agent.run(id=name):
            await both_began.wait()
            agent.record({"by": name})
            await asyncio.sleep(seconds)

    async def main():
        slow = asyncio.create_task(turn("slow", 60))
        await turn("quick", 0.05)
        slow.cancel()
        await asyncio.gather(slow, return_exceptions=True)

    agent, both_began = log.agent("a", initial={}), asyncio.Barrier(2)
    asyncio.run(main())

    changes = [
        (each.ext["statelog.run"], json.loads(each.ops[0].new)) for each in records(log, "a") if each.ops
    ]
    assert sorted(changes) == [("quick", "quick"), ("slow", "slow")]
    assert [status for status, _ in marks(log)[-2:]] == ["succeeded", "stopped"]


def test_a_call_that_a_parent_and_its_child_both_give_counts_once(log):
    answer = Cause("llm_call", "m", "c1", usage=Usage(9, 1))
    lead = log.agent("lead", initial={})
    lead.record({"n": 1}, cause=answer)
    helper = lead.spawn("helper", initial={}, cause=answer)
    helper.spawn("deep", initial={}).record({"n": 2}, cause=Cause("llm_call", "m", "c1", usage=Usage(5, 1)))

    tokens = {
        name: [call.usage.input_tokens for each in records(log, name) for call in calls_of(each)]
        for name in ("lead", "helper", "deep")
    }
    assert tokens == {"lead": [9], "helper": [], "deep": [5]}
    assert Family.of("deep", records(log, "deep")[-1].ext) == ("lead", 2)


def test_changed_metadata_is_logged_when_an_agent_resumes(log):
    for release in ("1", "1", "2"):
        log.agent("a", initial={}, metadata={"release": release}).close()
    assert [json.loads(each.anchor.metadata)["release"] for each in records(log, "a")] == ["1", "2"]


def test_the_current_span_gets_the_agent_and_version_if_asked(tmp_path):
    tracer = TracerProvider().get_tracer("test")
    for notes, expected in ((False, {}), (True, {"statelog.agent_id": "a", "statelog.version": 1})):
        with (
            statelog.Log(journal=tmp_path / str(notes), note_on_spans=notes) as log,
            tracer.start_as_current_span("s") as span,
        ):
            log.agent("a", initial={}).record({"n": 1})
        assert dict(span.attributes) == expected


@pytest.mark.parametrize(
    "figures", [{"input_tokens": -1}, {"output_tokens": 1.5}, {"cost_usd": float("nan")}, {"seconds": "1"}]
)
def test_a_usage_that_makes_no_sense_is_refused(figures):
    with pytest.raises(statelog.InvalidInput, match=next(iter(figures))):
        Usage(**figures)
