"""Rules of the kind `sql`: on a running server, and in the commands that try rules."""

import json
from pathlib import Path

import statelog
from statelog_history.sql.scheduled import _as_of
from statelog_processors.rules.kinds.queries import RowAlerts, scheduled
from statelog_processors.rules.loader import parse_rules
from tests.support.programs import eventually
from tests.support.receivers import Inbox
from tests.support.server import Server, cli

EXAMPLES = Path(__file__).parents[2] / "examples"
RULES = """
rules:
  - alert: Risky
    sql:
      every: 1s
      query: SELECT agent_id, max(c.version) AS version, argMax(toInt64(new), c.version) AS risk
        FROM changes AS c GROUP BY agent_id HAVING risk > 5
"""
SECOND_US = 10**6


def post(server, agent_id, risk):
    server.http.request(
        "POST", "/v1/mutations", json={"agent": agent_id, "state": {"risk": risk}, "tags": {"team": "x"}}
    )


def test_each_row_has_one_alert_that_outlives_a_restart_and_resolves_when_the_row_goes(tmp_path, mode):
    def heard():
        return sorted((each["rule"], each["agent_id"], each["status"]) for each in inbox.alerts)

    (rules := tmp_path / "rules.yml").write_text(RULES)
    with Inbox() as inbox, Server(tmp_path, "--rules", rules, "--webhook", inbox.url, **mode) as server:
        history = statelog.History(server.url)
        for agent_id, risk in (("a", 7), ("b", 8), ("c", 1)):
            post(server, agent_id, risk)
        eventually(lambda: len(history.alerts(status="firing")) == len(heard()) == 2)
        [alert] = history.alerts(agent_id="a")
        assert alert.summary == 'The query has a row in which agent_id is "a", version is 0, risk is 7.'
        assert (alert.tags, alert.labels) == ({"team": "x"}, {"agent_id": "a"})

        if not mode:
            server.kill()
            server.start()
        post(server, "a", 9)
        post(server, "b", 0)
        eventually(lambda: len(heard()) == 3)
        assert heard() == [("Risky", "a", "firing"), ("Risky", "b", "firing"), ("Risky", "b", "resolved")]

        rules.write_text(RULES.replace("FROM changes", "FROM file('/etc/hostname')"))
        [failure] = eventually(lambda: history.alerts(rule="RuleFailed", status="firing"))
        assert 'The query of the rule "Risky" failed.' in failure.summary
        assert history.alerts(agent_id="a")[0].status == "firing"

        rules.write_text("rules: []")
        eventually(lambda: [each.status for each in history.alerts()] == ["resolved"] * 3)
        if not mode:
            rules.write_text(RULES)
            tried = json.loads(server.cli("rules", "backtest", rules, "--json").stdout)
            assert ("a", "firing") in [(each["agent_id"], each["status"]) for each in tried]


def test_the_examples_pass_their_tests():
    done = cli("rules", "test", EXAMPLES / "fleet_rules_test.yml")
    assert (done.returncode, done.stdout.splitlines()[-1:]) == (0, ["3 passed, 0 failed."]), (
        done.stdout + done.stderr
    )


def test_check_finds_a_mistake_in_a_query(tmp_path):
    (rules := tmp_path / "rules.yml").write_text(RULES.replace("max(c.version)", "max(verzion)"))
    done = cli("rules", "check", rules)
    assert (done.returncode, 'rules.yml:6:14: rule "Risky"' in done.stderr, "verzion" in done.stderr) == (
        1,
        True,
        True,
    )


def changes(alerts):
    found, alerts.outbox = alerts.outbox, []
    return [(each.status, each.labels.get("name")) for each in found]


def test_for_and_keep_firing_for_hold_and_two_servers_agree():
    text = b"rules: [{alert: A, for: 2s, keep_firing_for: 2s, sql: {every: 1s, query: SELECT 1}}]"
    [rule], types = scheduled(parse_rules(text)), {"name": "LowCardinality(String)", "n": "UInt64"}
    one, other, seen = RowAlerts(), RowAlerts(), []
    other.judge(rule, types, [["x", 5]], SECOND_US)
    for second, rows in enumerate([[["x", 1], ["y", 1]], [["x", 2]], [["x", 3]], [], [], []], 1):
        one.judge(rule, types, rows, second * SECOND_US)
        if second == 1:
            assert one.outbox[0].id == other.outbox[0].id
        seen.append(changes(one))
    assert seen == [
        [("pending", "x"), ("pending", "y")],
        [("resolved", "y")],
        [("firing", "x")],
        [],
        [],
        [("resolved", "x")],
    ]


def test_a_backtest_sets_the_clock_of_a_query_and_leaves_its_text_alone():
    moment = "fromUnixTimestamp64Micro(toInt64(5), 'UTC')"
    assert (
        _as_of("SELECT 'now()', NOW64(6), snow() -- it's now()", 5)
        == f"SELECT 'now()', {moment}, snow() -- it's now()"
    )
