"""The server is restored from a backup, or has erased or expired what a journal delivered."""

import json
import shutil
from contextlib import ExitStack

import pytest

import statelog
from statelog.http import Http
from statelog_schemas.api.ingest import CompareRecords, PostRecords
from statelog_schemas.record.framing import join_batch
from tests.support import journals
from tests.support.chains import Chain
from tests.support.programs import eventually
from tests.support.server import Server

pytestmark = pytest.mark.timeout(600)


def count_to(agent, last):
    for number in range(agent.version + 1, last + 1):
        agent.record({"n": number})


def straight_to(kafka):
    return {"kafka": kafka.bootstrap, "kafka_prefix": kafka.prefix}


def restart(server, between=lambda: None):
    server.settle()
    server.stop()
    between()
    server.start()


def is_whole(history, name, last):
    history.sync()
    return [history.state(name, version) for version in (10, 11, 24, last)] == [
        {"n": n} for n in (10, 11, 24, last)
    ]


@pytest.fixture
def requests(monkeypatch):
    """Each request that this process makes, as its method and path."""
    made, request = [], Http.request

    def noted(self, method, path, **options):
        made.append(f"{method} {path}")
        return request(self, method, path, **options)

    monkeypatch.setattr(Http, "request", noted)
    return made


def test_the_gap_after_a_restore_refills_from_the_journals(tmp_path, mode):
    """In Kafka mode the Logs write straight to Kafka, except for `over_http`."""
    direct = straight_to(mode["kafka"]) if mode else {}
    names = ["writes", "over_http", "resumes", "idles", "is_gone", "ended", "trimmed", "overtaken"]
    options = dict.fromkeys(names, direct) | {
        "over_http": {},
        "trimmed": {**direct, "history_versions": 0},
    }
    with (
        Server(tmp_path / "server", *(["--no-worker"] if mode else []), **mode) as server,
        ExitStack() as stack,
    ):
        history = statelog.History(server.url)

        def opened(name, folder=None):
            return stack.enter_context(
                statelog.Log(server.url, journal=tmp_path / (folder or name), **options[name])
            )

        def restore():
            shutil.rmtree(server.data)
            (tmp_path / "backup").rename(server.data)

        logs = {name: opened(name) for name in names}
        agents = {name: log.agent(name, initial={"n": 0}, resume="never") for name, log in logs.items()}
        for last, step in (
            (10, lambda: shutil.copytree(server.data, tmp_path / "backup", symlinks=True)),
            (25, restore),
        ):
            if last == 25:
                count_to(agents["trimmed"], 19)
                agents["trimmed"].checkpoint()
            for name in names:
                count_to(agents[name], last)
                assert logs[name].flush(60)
            if last == 25:
                agents["ended"].end()
                for name in ("resumes", "is_gone", "ended", "trimmed", "overtaken"):
                    assert logs[name].flush(60)
                    logs[name].close()
            restart(server, step)

        for name in ("writes", "over_http"):
            count_to(agents[name], 27)
            assert logs[name].flush(60)
            assert is_whole(history, name, 27)

        assert (log := opened("resumes")).agent("resumes", resume="require").state == {"n": 25}
        assert log.flush(60) and is_whole(history, "resumes", 25)

        flags = ["--kafka", direct["kafka"], "--kafka-prefix", direct["kafka_prefix"]] if mode else []
        # The Log's own check may find the same 15 records missing. The server drops what comes twice.
        assert (
            15
            <= json.loads(server.cli("ship", tmp_path / "is_gone", "--json", *flags).stdout)["shipped"]
            <= 30
        )
        assert is_whole(history, "is_gone", 25)
        assert opened("ended").flush(60) and is_whole(history, "ended", 25)

        assert not (log := opened("trimmed")).flush(60)
        assert [loss[:4] for loss in log.status().lost] == [("gap", "trimmed", 11, 19)]
        history.sync()
        assert log.agent("trimmed").state == history.state("trimmed") == {"n": 25}

        # Another machine goes on from the restored version. Both lines end up on the server.
        elsewhere = opened("overtaken", "elsewhere")
        for number in range(15):
            elsewhere.agent("overtaken").record({"n": f"other {number}"})
        assert elsewhere.flush(60)
        assert (log := opened("overtaken")).agent("overtaken").state == {"n": "other 14"}
        assert log.flush(60)
        history.sync()
        assert history.sql("SELECT count() AS n FROM branches WHERE agent_id = 'overtaken'") == [{"n": 15}]

        eventually(lambda: is_whole(history, "idles", 25), ignoring=(statelog.UnknownVersion,))


def test_nothing_is_sent_again_that_is_on_a_branch_erased_or_expired(tmp_path, requests):
    with Server(tmp_path / "server") as server:
        history = statelog.History(server.url)
        with (
            statelog.Log(server.url, journal=tmp_path / "winner") as winner,
            statelog.Log(server.url, journal=tmp_path / "journal") as log,
        ):
            agents = {name: log.agent(name, initial={"n": 0}) for name in ("loser", "erased", "expired")}
            assert log.flush()
            winner.agent("loser").record({"n": "won"})
            assert winner.flush()
            for agent in agents.values():
                count_to(agent, 5)
            agents["expired"].checkpoint()
            assert log.flush()
        history.erase(["erased"])
        assert server.cli("expire", "now", "--yes").returncode == 0
        assert history.sql("SELECT min(version) AS v FROM mutations WHERE agent_id = 'expired'") == [{"v": 6}]
        restart(server)
        for comparisons in (3, 1):
            requests.clear()
            with statelog.Log(server.url, journal=tmp_path / "journal") as log:
                assert (log.flush(), log.status().lost) == (True, [])
            # The second Log only asks for the epoch, unless the machine stalls and it asks again.
            assert set(requests) == {"POST /v1/records/compare"}
            assert len(requests) in (comparisons, comparisons + 1)
        assert journals.messages(tmp_path / "journal", "erased") == []


def test_a_log_that_writes_over_http_asks_nothing_more(module_server, tmp_path, requests):
    with statelog.Log(module_server.url, journal=tmp_path, durability="delivered") as log:
        count_to(log.agent("steady", initial={"n": 0}, resume="never"), 5)
    assert requests == ["POST /v1/records"] * 6


def test_ended_agents_are_kept_only_within_their_share_of_the_journal(module_server, tmp_path):
    with statelog.Log(module_server.url, journal=tmp_path, journal_bytes_max=1_600_000) as log:
        for number in range(30):
            log.agent(f"ended-{number}", initial={"text": "x" * 10_000}, resume="never").end()
        assert log.flush()
        eventually(lambda: not journals.messages(log, "ended-19"))
        assert len(journals.messages(log, "ended-29")) == 2


def test_the_server_names_its_gaps_and_what_it_lacks(module_server):
    chain = Chain("compared", {"n": 0})
    [chain.add({"n": number}) for number in range(1, 9)]
    module_server.send([chain.messages[version] for version in (2, 3, 6)])
    names = [{"agent_id": "compared", "version": v, "hash": chain.records[v].hash.hex()} for v in (3, 4, 8)]
    answer = module_server.http.ask(CompareRecords(records=names))
    assert (answer["absent"], answer["gaps"]) == (names[1:], {"compared": [[0, 1], [4, 5], [7, 8]]})
    odd = [{"agent_id": "compared", "version": 2**63 - 1, "hash": "z" * 99}]
    with pytest.raises(statelog.InvalidInput, match="hash"):
        module_server.http.ask(CompareRecords(records=odd))


def test_a_writer_to_an_erased_id_is_told(tmp_path, mode, caplog):
    with Server(tmp_path / "server", **mode) as server, ExitStack() as stack:
        routes = {"http": {}, **({"kafka": straight_to(mode["kafka"])} if mode else {})}
        logs = {
            f"{route}-{durability}": stack.enter_context(
                statelog.Log(
                    server.url, journal=tmp_path / route / durability, durability=durability, **options
                )
            )
            for route, options in routes.items()
            for durability in ("delivered", "process")
        }
        agents = {name: log.agent(name, initial={"n": 0}) for name, log in logs.items()}
        assert all(log.flush(60) for log in logs.values())
        server.settle()
        (history := statelog.History(server.url)).erase(list(logs))
        for name, log in logs.items():
            bystander = log.agent(f"beside {name}", initial={})
            for number in (1, 2):
                if log.durability == "delivered":
                    with pytest.raises(statelog.AgentErased, match=f"Version {number} .* was erased"):
                        agents[name].record({"n": number})
                else:
                    agents[name].record({"n": number})
                bystander.record({"n": number})
                assert not log.flush(60)
            status = log.status()
            assert [(loss.kind, loss.agent_id, loss.last) for loss in status.lost] == [("erased", name, 2)]
            assert (status.pending, "was erased" in status.error) == (0, True)
            assert caplog.text.count(f"agent {name!r} are lost") == 1
            eventually(lambda: not journals.messages(log, name))  # noqa: B023
            history.sync()
            assert history.state(bystander.id) == {"n": 2}
        answer = server.http.ask(PostRecords(body=join_batch(Chain("http-process", {}).messages)))
        assert (answer["accepted"], answer["erased"]) == (1, ["http-process"])


def test_machines_that_took_turns_refill_a_restored_server_between_them(server, tmp_path):
    def turn(machine, last, checkpoints=(), **options):
        with statelog.Log(server.url, journal=tmp_path / machine) as log:
            agent = log.agent("chat", initial={"n": 0}, **options)
            for number in range(agent.version + 1, last + 1):
                agent.checkpoint("saved") if number in checkpoints else agent.record({"n": number})

    turn("a", 1)
    restart(server, lambda: shutil.copytree(server.data, tmp_path / "backup", symlinks=True))
    turn("a", 5, checkpoints=[3])
    turn("b", 12, checkpoints=[8])
    turn("c", 16, checkpoints=[13])
    turn("a", 18, exclusive=True)
    turn("b", 20)

    def restore():
        shutil.rmtree(server.data)
        shutil.copytree(tmp_path / "backup", server.data, symlinks=True)

    restart(server, restore)
    for machine in "abc":
        server.cli("ship", tmp_path / machine)
    history = statelog.History(server.url)
    assert [record.version for record in history.records("chat")] == list(range(21))
    assert history.verify().ok


def test_a_journal_that_lacks_other_machines_turns_asks_the_server_for_a_checkpoint(module_server, tmp_path):
    with (
        statelog.Log(module_server.url, journal=tmp_path / "a") as one,
        statelog.Log(module_server.url, journal=tmp_path / "b") as two,
    ):
        for log, names in ((one, ["saved"]), (two, ["saved", "other"])):
            agent = log.agent("named", initial={})
            for name in names:
                agent.record({"at": agent.version})
                agent.checkpoint(name)
            agent.close()
        (agent := one.agent("named")).rollback(checkpoint="saved")
        assert agent.state == {"at": 2}
        agent.rollback(version=1)
        assert agent.state == {"at": 0}
