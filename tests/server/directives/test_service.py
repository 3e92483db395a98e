"""The directives of a server, without HTTP: rules' orders, restarts, several servers, and tidying."""

import asyncio
import random
from contextlib import ExitStack, closing
from dataclasses import replace

import pytest

from statelog_schemas.api.directives import GetDirectives, PostDirective
from statelog_schemas.api.guarding import mark_of
from statelog_schemas.errors import Conflict, Unavailable
from statelog_schemas.messages.rulings import targets_of
from statelog_schemas.teams import WHOLE_FLEET, Team
from statelog_schemas.times import now_us
from statelog_server.control.directives import actions, ledger, marks, service
from statelog_server.control.directives.service import Directives
from tests.support.chains import Chain
from tests.support.receivers import make_alert
from tests.support.stores import put

HOUR_US = 3600 * 10**6
LIMITED = {"action_limit": 2, "action_limit_us": HOUR_US}


@pytest.fixture
def started(chdb_store, tmp_path):
    """Starts a server's directives on the one store. The same name means the same data folder."""
    with ExitStack() as stack:

        def start(name="a", is_shared=False):
            return stack.enter_context(closing(Directives(tmp_path / name, chdb_store, is_shared)))

        yield start


@pytest.fixture
def later(monkeypatch):
    def move(by_us):
        for module in (service, ledger):
            monkeypatch.setattr(module, "now_us", lambda: now_us() + by_us)

    return move


def ordering(agent_id, **fields):
    return make_alert(agent_id, **{"action": "pause", "ordered_us": now_us()} | fields)


def subject(agent, type="loan", family="", **tags):
    return {"agent": agent, "type": type, "tags": tags, "family": family or agent}


def told(directives, agent, **described):
    return directives.rulings.on([subject(agent, **described)], WHOLE_FLEET)[0]["action"]


def give(directives, action, team=WHOLE_FLEET, **target):
    return directives.orders.give(PostDirective(action=action, reason="A test.", **target), "kim", team)


def outcomes(alerts):
    return [each.outcome or each.rule for each in alerts]


def test_an_old_alert_never_pauses_a_released_agent_again(started, later):
    first, alert = started(), ordering("a")
    [acted] = first.act_on([alert])
    assert (acted.outcome, told(first, "a")) == ("paused", "pause")
    give(first, "release", agent="a")
    later(2 * HOUR_US)
    # After a restart, and on a server that has lost its data folder.
    for directives in (first, started(), started("new")):
        repeats = [replace(alert, ordered_us=now_us() + 2 * HOUR_US), replace(alert, status="resolved")]
        assert {each.directive for each in directives.act_on(repeats)} == {acted.directive}
        assert told(directives, "a") == "go"


def test_imports_and_backlogs_order_nothing_and_say_so(started):
    directives = started()
    alerts = [
        ordering("imported", notify=False),
        ordering("late", ordered_us=now_us() - actions.ORDER_AGE_MAX_US - 10**6),
        ordering("", target_kind="type", agent_type=""),
        ordering("pending", status="pending"),
        ordering("denied", action="deny", outcome="denied"),
    ]
    acted = directives.act_on(alerts)
    assert [each.outcome for each in acted] == ["skipped", "skipped", "skipped", "", "denied"]
    assert ["imported" in acted[0].outcome_note, "5 minutes" in acted[1].outcome_note] == [True, True]
    assert directives.marks.since("", WHOLE_FLEET)["marks"] == {}


def test_a_rules_limit_outlasts_a_restart_and_is_an_alert(started, later):
    first = started()
    assert outcomes(first.act_on([ordering(name, **LIMITED) for name in "ab"])) == ["paused"] * 2
    second = started()
    acted = second.act_on([ordering("c", **LIMITED), ordering("a", id="another", **LIMITED)])
    assert outcomes(acted) == ["limited", "paused", "ActionLimit"]
    assert "2 agents in 1h" in acted[0].outcome_note
    assert second.act_on([ordering("d", **LIMITED)])[1] == acted[2]
    assert told(second, "c") == "go"
    others = [ordering("c", rule="Other", **LIMITED), ordering("e", team=Team.of(["loan"]).key, **LIMITED)]
    assert outcomes(second.act_on(others)) == ["paused"] * 2

    published = []
    for moment_us in (now_us(), now_us() + HOUR_US, now_us() + HOUR_US):
        actions.resolve_limit_alerts(second._ledger, moment_us, published.extend)
    assert [(each.id, each.status) for each in published] == [(acted[2].id, "resolved")]
    later(HOUR_US)
    assert outcomes(second.act_on([ordering("c", **LIMITED | {"ordered_us": now_us() + HOUR_US})])) == [
        "paused"
    ]


def test_an_alert_on_many_agents_holds_them_within_its_team(started):
    directives, team = started(), Team.of(["loan"])
    directives.act_on(
        [
            ordering("", target_kind="tag", tags={"customer": "c-9"}, team=team.key),
            ordering("root", target_kind="family", action="stop"),
        ]
    )
    assert [told(directives, "x", type=each, customer="c-9") for each in ("loan", "other")] == ["pause", "go"]
    assert told(directives, "child", family="root") == "stop"


def test_an_order_that_cannot_be_saved_still_lets_its_alert_through(started):
    directives = started()
    directives._ledger.book._db.execute("PRAGMA query_only = ON")
    [acted] = directives.act_on([ordering("a")])
    assert (acted.outcome, "could not be saved" in acted.outcome_note) == ("skipped", True)
    with pytest.raises(Unavailable):
        give(directives, "pause", agent="a")
    assert told(directives, "a") == "go"


def test_servers_share_directives_hearings_and_cursors(started):
    one, other = started("one", is_shared=True), started("other", is_shared=True)
    [acted] = one.act_on([alert := ordering("a")])
    # A listener hears of it from one server, and asks the other too early. So the mark must change again.
    cursor = one.marks.cursor
    assert told(other, "a") == "go"
    one._ledger.push()
    assert [*one.marks.since(cursor, WHOLE_FLEET)["marks"]] == [mark_of("agent", "a")]
    assert told(other, "a") == "pause"
    assert one.marks.cursor == other.marks.cursor

    other.rulings.save_hearings()
    assert one.report(WHOLE_FLEET).directives(GetDirectives())["directives"][0]["counts"] == {"heard": 1}
    give(other, "release", agent="a")
    assert other.act_on([alert])[0].directive == acted.directive
    assert told(one, "a") == told(other, "a") == "go"


def test_a_release_does_not_lift_a_hold_that_it_could_not_know_of(started):
    one, other = started("one", is_shared=True), started("other", is_shared=True)
    give(one, "pause", agent="a")
    one.act_on([ordering("a", action="stop")])
    give(other, "release", agent="a")
    one._ledger.push()
    assert told(one, "a") == told(other, "a") == "stop"


def test_a_store_that_was_restored_gets_back_what_it_lacks(started, chdb_store):
    give(started(), "stop", agent="a")
    chdb_store.engine.command("TRUNCATE TABLE directive_log")
    started()._ledger.push()
    assert told(started("new"), "a") == "stop"


def test_marks_are_dropped_once_they_no_longer_matter(started, later, chdb_store):
    put(chdb_store, *(Chain(name, {}, agent_type="loan").records for name in ("freed", "exempt")))
    directives = started()
    for action, target in (("pause", "freed"), ("release", "freed")):
        give(directives, action, agent=target)
    give(directives, "pause", type="loan")
    give(directives, "release", agent="exempt")
    cursor = directives.marks.cursor
    later(2 * HOUR_US)
    directives._ledger.drop_spent()
    assert directives.marks.since(cursor, WHOLE_FLEET)["marks"] == {mark_of("agent", "freed"): None}
    assert [told(started(), each) for each in ("freed", "exempt")] == ["pause", "go"]
    give(directives, "release", type="loan")
    assert started().marks.since("", WHOLE_FLEET)["marks"] == {}


def test_hundreds_of_listeners_wait_without_threads_and_end_at_a_stop(started, monkeypatch):
    monkeypatch.setattr(marks, "CHANGES_KEPT", 2)
    directives = started()
    feed = directives.marks
    directives.act_on([ordering(f"agent-{number}") for number in range(2000)])

    async def listen(cause):
        waits = [asyncio.create_task(feed.wait(feed.cursor, 600)) for _ in range(500)]
        await asyncio.sleep(0)
        await asyncio.to_thread(cause)
        await asyncio.wait_for(asyncio.gather(*waits), 60)

    cursor = feed.cursor
    asyncio.run(listen(lambda: directives.act_on([ordering("one more")])))
    assert [*feed.since(cursor, WHOLE_FLEET)["marks"]] == [mark_of("agent", "one more")]
    for name in "ab":
        directives.act_on([ordering(name)])
    missed = feed.since(cursor, WHOLE_FLEET)
    assert (missed["whole"], len(missed["marks"])) == (True, 2003)
    asyncio.run(listen(feed.close))


def test_rulings_agree_with_a_plain_reading_of_all_orders(started, later, chdb_store):
    """The plain reading keeps, for each agent, the list of its holds. The server tidies and restarts."""
    agents = [
        subject(f"{kind}-{site}-{n}", kind, family=f"{kind}-{site}-0", site=site)
        for kind in "xy"
        for site in "ew"
        for n in (0, 1)
    ]
    for each in agents:
        ext = {} if each["family"] == each["agent"] else {"statelog.family": each["family"]}
        put(chdb_store, Chain(each["agent"], {}, agent_type=each["type"], tags=each["tags"], ext=ext).records)
    chance, directives, widths = random.Random(7), started(), {"agent": 0, "family": 1, "type": 2, "tag": 2}
    holds = {each["agent"]: [] for each in agents}
    later(2 * HOUR_US)
    for step in range(80):
        chosen = chance.choice(agents)
        kind, name = target = chance.choice(targets_of(chosen))
        team = chance.choice(
            [WHOLE_FLEET, WHOLE_FLEET, Team.of([chosen["type"]]), Team.of([], chosen["tags"].items())]
        )
        action = chance.choice(["pause", "stop", "release", "release", "release"])
        try:
            give(
                directives,
                action,
                team,
                **({"agent": name, "family": True} if kind == "family" else {kind: name}),
            )
        except Conflict:
            assert action == "release"
        for each in agents:
            if target in targets_of(each) and team.covers(each["type"], each["tags"]):
                own = holds[each["agent"]]
                if action == "release":
                    own[:] = [it for it in own if it[1] != target and widths[it[1][0]] <= widths[kind]]
                else:
                    own.append((action, target))
        directives._ledger.drop_spent()
        if step % 20 == 19:
            directives = started(chance.choice(["a", "b"]))
        expected = [max((action for action, _ in holds[each["agent"]]), default="go") for each in agents]
        assert [each["action"] for each in directives.rulings.on(agents, WHOLE_FLEET)] == expected, step
