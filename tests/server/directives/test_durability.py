"""Directives through outages, kills, backups and erasures, with real servers."""

import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

import statelog
from statelog_history.admin.backup import back_up, restore
from statelog_schemas.api.directives import PostGuard
from statelog_schemas.api.guarding import WatchMarks
from statelog_schemas.api.mutations import PostMutation
from statelog_schemas.errors import Conflict, Unavailable
from tests.support.clickhouse import ClickHouseServer
from tests.support.programs import eventually
from tests.support.server import Server

RULES = 'rules: [{alert: Risky, invariant: "!has(state.risk) || state.risk <= 1", action: stop}]'


def told(server, agent, **fields):
    return server.http.ask(PostGuard(agent=agent, **fields))["action"]


def files_with(folder, word):
    return [path for path in folder.rglob("*") if path.is_file() and word.encode() in path.read_bytes()]


def test_orders_get_through_while_clickhouse_is_away_and_reach_another_server(tmp_path):
    (rules := tmp_path / "rules.yml").write_text(RULES)
    with (
        ClickHouseServer(tmp_path / "clickhouse") as clickhouse,
        Server(tmp_path / "one", "--clickhouse", clickhouse.url, "--rules", rules) as server,
        statelog.History(server.url) as history,
    ):
        for name in ("by-hand", "by-rule"):
            server.http.ask(PostMutation(agent=name, state={"risk": 0}))
        server.settle()
        history.pause(tag="customer=c-9", reason="So that rulings want to read the log.")

        clickhouse.process.send_signal(signal.SIGSTOP)
        assert "does not answer" in history.pause("by-hand", reason="It hangs.")["notes"][0]
        assert told(server, "by-hand") == "pause"
        server.http.ask(PostMutation(agent="by-rule", state={"risk": 2}))
        eventually(lambda: told(server, "by-rule") == "stop")
        clickhouse.kill()
        with pytest.raises(Unavailable, match="Nothing was released"):
            history.release("by-hand", rollback_to=0)
        history.release(tag="customer=c-9")

        server.kill()
        clickhouse.start()
        server.start()
        with Server(tmp_path / "other", "--clickhouse", clickhouse.url) as other:
            eventually(lambda: [told(other, each) for each in ("by-hand", "by-rule")] == ["pause", "stop"])
            assert told(other, "new", tags={"customer": "c-9"}) == "go"
            with ThreadPoolExecutor(1) as pool:
                waiting = pool.submit(eventually, lambda: told(other, "by-hand", wait_seconds=20) == "go")
                history.release("by-hand")
                waiting.result()


def test_a_backup_keeps_directives_and_an_erasure_leaves_nothing_of_them(tmp_path):
    with Server(tmp_path / "old") as server, statelog.History(server.url) as history:
        for name, customer in (("kim-thread", "kim-customer"), ("stays", "lee")):
            server.http.ask(PostMutation(agent=name, state={}, tags={"customer": customer, "plan": "gold"}))
            history.pause(name, reason=f"Asked by {customer}.")
            history.pause(tag={"customer": customer}, reason=f"Asked by {customer}.")
            told(server, name)
        history.stop(tag="plan=gold", reason="Both have this tag.")
        cursor = server.http.ask(WatchMarks())["cursor"]
        with ThreadPoolExecutor(1) as pool:
            waiting = pool.submit(server.http.ask, WatchMarks(cursor=cursor, wait_seconds=20))
            history.directives()
            server.stop()
            # A request that the server had not answered in time would have been cut off.
            assert waiting.result()["marks"] == {}
    back_up(server.data, archive := tmp_path / "backup.tar.gz")
    restore(archive, tmp_path / "new" / "data")

    with Server(tmp_path / "new") as server, statelog.History(server.url) as history:
        assert len(history.directives()) == 5
        assert files_with(server.data, "kim-customer")
        history.erase(["kim-thread"])
        targets = {each["target"] for each in history.directives(ended=True)}
        assert targets == {"stays", "customer=lee", "plan=gold"}
        assert {row["target"] for row in history.sql("SELECT target FROM directives")} == targets
        assert files_with(server.data, "kim-") == []
        with pytest.raises(Conflict, match="removed"):
            history.pause("kim-thread", reason="Too late.")
