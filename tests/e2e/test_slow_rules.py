"""A rule or an expression that would never end, against a real server in both modes."""

from concurrent.futures import ThreadPoolExecutor

import pytest

import statelog
from statelog_schemas.errors import LimitExceeded
from statelog_schemas.times import now_us
from tests.support.chains import Chain
from tests.support.programs import eventually
from tests.support.server import Server

LOOPS = "state.items.exists(a, state.items.exists(b, state.items.exists(c, a + b + c < 0)))"
RULES = rf"""
time_limit: 0.3s
rules:
  - {{alert: Name, schema: {{properties: {{name: {{pattern: '^(\w+\s?)*$'}}}}}}}}
  - {{alert: Items, invariant: '!{LOOPS}'}}
  - {{alert: Spins, python: 'checks:spin'}}
"""
MODULE = """
def spin(state, previous, mutation):
    while len(state["items"]) > 1:
        pass
    return "It is wrong."
"""


def test_each_is_cut_off_and_the_rest_goes_on(tmp_path, mode):
    (tmp_path / "rules.yml").write_text(RULES)
    (tmp_path / "checks.py").write_text(MODULE)
    hard = Chain("hard", {"name": "a" * 44 + "!", "items": list(range(1000))}, start_us=now_us())
    wrong = Chain("wrong", {"name": "!", "items": [-1]}, start_us=now_us())
    with Server(tmp_path / "server", "--rules", tmp_path / "rules.yml", **mode) as server:
        server.send(hard.messages + wrong.messages)
        history = statelog.History(server.url)
        eventually(lambda: len(history.alerts()) == 6, timeout=120)
        assert sorted((alert.agent_id, alert.rule) for alert in history.alerts()) == [
            *3 * [("hard", "RuleFailed")],
            *(("wrong", name) for name in ("Items", "Name", "Spins")),
        ]


def test_bisect_is_cut_off_in_several_requests_at_once(server):
    server.send(
        Chain("hard", {"items": list(range(1000))}).messages + Chain("easy", {"items": [-1]}).messages
    )
    history = statelog.History(server.url)
    with ThreadPoolExecutor(2) as threads:
        slow = [threads.submit(statelog.History(server.url).bisect, "hard", LOOPS) for _ in range(2)]
        server.send(Chain("meanwhile", {"n": 1}).messages)
        for each in slow:
            with pytest.raises(LimitExceeded, match="too slow at version 0"):
                each.result()
    assert history.state("meanwhile") == {"n": 1}
    assert history.bisect("easy", LOOPS).version == 0
