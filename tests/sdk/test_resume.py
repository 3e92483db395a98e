import logging

import pytest

import statelog
from tests.support.programs import eventually, free_port
from tests.support.server import Server


def test_both_sides_of_a_fork_load_cold_on_another_machine(module_server, tmp_path):
    with statelog.Log(module_server.url, journal=tmp_path / "here") as log:
        agent = log.agent("stem", type="loan", initial={"items": [1]}, tags={"customer": "c"})
        agent.record({"items": [1, 2]})
        agent.fork("twig", version=0).record({"items": [1, "twig"]})
        agent.record({"items": [1, 2, "stem"]})
        assert log.flush()
    with statelog.Log(module_server.url, journal=tmp_path / "there") as log:
        stem, twig = (log.agent(name, resume="require") for name in ("stem", "twig"))
        assert (stem.state, twig.state) == ({"items": [1, 2, "stem"]}, {"items": [1, "twig"]})
        assert (twig.type, twig.tags, twig.parent) == ("loan", {"customer": "c"}, ("stem", 0))
        stem.undo()
        assert stem.state == {"items": [1, 2]}
        with pytest.raises(statelog.AgentExists):
            twig.fork("stem")


def test_an_ended_agent_is_reopened_and_an_unknown_one_is_an_error(module_server, tmp_path):
    with statelog.Log(module_server.url, journal=tmp_path) as log:
        agent = log.agent("ended", initial={"n": 0})
        agent.end()
        with pytest.raises(statelog.Closed):
            agent.record({"n": 1})
        assert log.flush()
        assert log.agent("ended").record({"n": 1}) == 2
        for options in ({}, {"initial": {}, "resume": "require"}):
            with pytest.raises(statelog.UnknownAgent):
                log.agent("nobody", **options)


def test_a_second_writer_on_one_journal_is_refused(tmp_path):
    with statelog.Log(journal=tmp_path) as first, statelog.Log(journal=tmp_path) as second:
        agent = first.agent("a", initial={"n": 0})
        with pytest.raises(statelog.AgentBusy):
            second.agent("a")
        agent.close()
        second.agent("a").record({"n": 1})
        with pytest.raises(statelog.Closed):
            agent.record({"n": 2})


def test_two_machines_that_write_one_version_are_both_kept_and_alerted(pipeline, tmp_path):
    with (
        statelog.Log(pipeline.url, journal=tmp_path / "one") as one,
        statelog.Log(pipeline.url, journal=tmp_path / "two") as two,
    ):
        first = one.agent("a", initial={"n": 0})
        for n in range(1, 6):
            first.record({"n": n})
        assert one.flush()
        second = two.agent("a", resume="require")
        assert second.version == 5
        for log, agent, n in ((two, second, "second"), (one, first, "woke up")):
            agent.record({"n": n})
            assert log.flush()
    history = statelog.History(pipeline.url)
    history.sync()
    assert history.state("a") == {"n": "second"}
    assert history.sql("SELECT version FROM branches") == [{"version": 6}]
    [alert] = eventually(history.alerts)
    assert (alert.rule, alert.agent_id, alert.version) == ("Divergence", "a", 6)


def test_without_the_server_an_agent_starts_anew_only_if_it_can(tmp_path, caplog):
    with statelog.Log(f"http://127.0.0.1:{free_port()}", journal=tmp_path, close_timeout_seconds=0) as log:
        with pytest.raises(statelog.Unavailable, match="cannot be resumed"):
            log.agent("a")
        agents = [log.agent(f"a{number}", initial={}) for number in range(5)]
        for number in range(200):
            agents[0].record({"n": number})
        assert not log.flush(0.5)
    warnings = [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]
    assert len(warnings) == 2
    assert any("starts anew" in text for text in warnings)


@pytest.mark.kafka
def test_an_agent_never_resumes_behind_a_sink_that_lags(tmp_path, kafka, clickhouse_server):
    store = ["--clickhouse", clickhouse_server.url, "--database", "lagging_sink"]
    with Server(tmp_path, *store, "--no-worker", kafka=kafka) as server:
        with statelog.Log(server.url, journal=tmp_path / "here") as log:
            agent = log.agent("a", initial={"n": 0})
            assert log.flush()
            server.settle()
            server.stop()
            server.arguments.append("--no-sink")
            server.start()
            agent.record({"n": 1})
            assert log.flush()
        with statelog.Log(server.url, journal=tmp_path / "there", resume_timeout_seconds=1) as log:
            with pytest.raises(statelog.Unavailable, match="cannot be resumed"):
                log.agent("a", initial={})
            server.kill()
            server.arguments.pop()
            server.start()
            assert log.agent("a").state == {"n": 1}
