"""The ClickHouse user that docs/audit/teams.md gives a team, on a real server."""

import re
from contextlib import closing
from pathlib import Path

import pytest

from statelog_schemas.errors import SetupError
from statelog_sinks.clickhouse.engine import QueryFailed, ServerEngine
from statelog_sinks.clickhouse.store import Store
from tests.support.chains import Chain
from tests.support.clickhouse import USERS_XML, ClickHouseServer
from tests.support.stores import put


def test_the_documented_user_reads_only_its_teams_agents(tmp_path):
    [user] = re.findall(
        r"```xml\n(.*?)```", (Path(__file__).parents[2] / "docs/audit/teams.md").read_text(), re.DOTALL
    )
    with (
        ClickHouseServer(tmp_path, users_xml=USERS_XML.replace("</users>", f"{user}</users>")) as server,
        Store.open(server.url) as store,
    ):
        store.engine.command("SYSTEM STOP MERGES owners")
        ours, theirs = (
            Chain(team, {"n": 0}, tags={"team": team}).add({"n": 1}) for team in ("payments", "other")
        )
        put(store, ours, theirs, ours.branch(0).add({"n": 2}), theirs.branch(0).add({"n": 2}))
        put(store, ours, Chain("x", {}, agent_type="no base64!"))
        put(store, theirs.add({"n": 3}, tags={"team": "payments"}).records[-1:])
        with closing(
            ServerEngine(f"http://payments:choose-one@127.0.0.1:{server.port}", "statelog")
        ) as engine:
            for view in ("mutations", "changes", "snapshots", "branches", "records"):
                assert engine.rows(f"SELECT DISTINCT agent_id FROM {view}") == [["payments"]]
            # The page warns of this.
            with pytest.raises(QueryFailed, match="no base64"):
                engine.rows("SELECT base64Decode(agent_type) FROM records")
            with pytest.raises(SetupError):
                engine.rows("SELECT * FROM heads")
        assert store.engine.rows("SELECT uniqExact(agent_id) FROM records") == [[3]]
