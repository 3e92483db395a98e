"""People's orders and their status, on a real server, with agents that use the SDK or plain JSON."""

import json
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

import statelog
from statelog.history.directives import NotObeyed
from statelog_schemas.api.directives import PostGuard
from statelog_schemas.api.guarding import AskRulings, AskVerdict, WatchMarks, mark_of
from statelog_schemas.api.mutations import PostMutation
from statelog_schemas.errors import Conflict, InvalidInput, NotAllowed, NotFound, UnknownAgent, UnknownVersion
from tests.support.programs import eventually
from tests.support.tokens import ADMIN_TOKEN, admin_of, guarded_server, history_as, make_token

RULES = """
rules:
  - {alert: BigPayout, call: "call.name != 'payout' || call.input.amount <= 500", action: deny}
  - {alert: Risky, invariant: "!has(state.risk) || state.risk <= 1", action: pause}
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("orders")
    (folder / "rules.yml").write_text(RULES)
    with guarded_server(folder, "--rules", folder / "rules.yml") as running:
        yield running


@pytest.fixture
def history(server):
    with admin_of(server) as opened:
        yield opened


@pytest.fixture
def log(server, tmp_path):
    with statelog.Log(server.url, token=ADMIN_TOKEN, journal=tmp_path / "journal") as opened:
        yield opened


@pytest.fixture
def name():
    """A new word, for the ids, types and tags of one test."""
    return uuid.uuid4().hex[:8]


def write(server, agent, **fields):
    return server.http.ask(PostMutation(agent=agent, **fields))["version"]


def start(server, agent, **fields):
    for number in range(3):
        write(server, agent, state={"n": number}, **fields)


def ruling(server, agent, **fields):
    return server.http.ask(PostGuard(agent=agent, **fields))


def obey(server, agent, directive, error="", **facts):
    cause = {"kind": "directive", "name": directive["action"], "id": directive["id"], "input": facts}
    return write(server, agent, cause=cause | {"error": error})


def statuses(history, directive):
    return {it["agent"]: (it["status"], it["version"]) for it in history.directive(directive["id"])["agents"]}


def test_each_status(server, history, name):
    obedient, hearing, deaf, idle, done, refusing = agents = [f"{name}-{n}" for n in range(6)]
    for agent in agents:
        start(server, agent, type=name)
    write(server, done, kind="end")
    pause = history.pause(type=name, reason="A bad release.")
    assert pause["notes"] == []
    for agent in (obedient, hearing):
        assert ruling(server, agent, type=name)["action"] == "pause"
    obey(server, obedient, pause)
    obey(server, refusing, pause, error="Not now.")
    write(server, deaf, state={"n": 9})
    assert statuses(history, pause) == {
        obedient: ("obeyed", 3),
        hearing: ("heard", None),
        deaf: ("not_listening", None),
        idle: ("idle", None),
        done: ("ended", None),
        refusing: ("refused", 3),
    }
    assert {it["agent"] for it in history.held_agents() if it["type"] == name} == set(agents) - {done}
    quiet = history.sql(
        f"SELECT agent_id FROM quiet_agents(since = '2100-01-01') WHERE agent_type = '{name}'"
    )
    assert {row["agent_id"] for row in quiet} == {hearing, deaf, idle, refusing}

    # One that is paused already has nothing more to do for a second pause, but has for a stop.
    again, stop = history.pause(obedient, reason="Again."), history.stop(obedient, reason="For good.")
    assert statuses(history, again) == {obedient: ("obeyed", 3)}
    assert statuses(history, stop) == {obedient: ("idle", None)}


def test_an_agent_that_has_not_started_is_bound_and_its_author_is_told(server, history, log, name):
    stop = history.stop(name, reason="Do not begin.", by="kim")
    assert "check the spelling" in stop["notes"][0]
    assert stop["author"].endswith("(says kim)")
    assert statuses(history, stop) == {name: ("not_started", None)}
    with pytest.raises(NotObeyed, match="has not started"):
        history.wait_until_obeyed(stop["id"], 0)
    with pytest.raises(statelog.Stopped):
        log.agent(name, initial={}).guard()
    assert history.wait_until_obeyed(stop["id"], 60)["agents"][0]["version"] == 1


def test_releasing_a_type_does_not_free_what_a_rule_has_paused(server, history, name):
    risky, plain = f"{name}-risky", f"{name}-plain"
    start(server, plain, type=name)
    write(server, risky, type=name, state={"risk": 2})
    by_rule = eventually(lambda: ruling(server, risky)["directive"])
    history.stop(type=name, reason="All of them.")
    assert ruling(server, risky)["action"] == "stop"
    assert history.release(type=name)["still_held_by"] == [by_rule]
    assert [ruling(server, each)["action"] for each in (risky, plain)] == ["pause", "go"]
    with pytest.raises(Conflict, match=f"nothing to release.*agent '{risky}'"):
        history.release(type=name)
    release = history.release(risky)
    assert release["still_held_by"] == []
    assert ruling(server, risky)["directive"]["id"] == release["id"]
    rows = history.sql(f"SELECT standing, ended_by FROM directives WHERE id = '{by_rule['id']}'")
    assert rows == [{"standing": False, "ended_by": release["id"]}]


def test_one_agent_is_released_from_a_wide_hold_until_the_next(server, history, name):
    one, other = f"{name}-1", f"{name}-2"
    for agent in (one, other):
        start(server, agent, tags={"customer": name})
    pause = history.pause(tag={"customer": name}, reason="Over budget.")
    [note] = history.release(one)["notes"]
    assert f"also exempts agent '{one}' from the pause of tag 'customer={name}'" in note
    assert [ruling(server, each)["action"] for each in (one, other)] == ["go", "pause"]
    assert [*statuses(history, pause)] == [other]
    assert history.directives(one) == []
    history.pause(tag=f"customer={name}", reason="Again.")
    assert ruling(server, one)["action"] == "pause"


def test_a_release_names_the_holds_on_the_agents_sub_agents(server, history, name):
    start(server, name, tags={"team": name})
    start(server, f"{name}/ours", tags={"team": name})
    start(server, f"{name}/theirs", tags={"team": "other"})
    for each in ("ours", "theirs"):
        history.pause(f"{name}/{each}", reason="It loops.")
    with pytest.raises(Conflict, match=f"sub-agents are held .*{name}/ours.*{name}/theirs"):
        history.release(name)
    with history_as(server, "operate", tags={"team": name}) as team:
        [note] = team.release(name, rollback_to=0)["notes"]
    assert (f"{name}/ours" in note, "theirs" in note) == (True, False)


def test_an_order_takes_an_id_or_none(history, log, name):
    assert history.pause(None, type=name, reason="All.")["target_kind"] == "type"
    with pytest.raises(InvalidInput, match="an agent's id, not Agent"):
        history.release(log.agent(name, initial={}))


def test_a_family_is_named_by_any_member_and_none_slips_out_by_what_it_says(server, history, log, name):
    root = log.agent(name, initial={})
    child = root.spawn(f"{name}-child", initial={})
    child.spawn(f"{name}-grandchild", initial={})
    log.flush()
    pause = history.pause(child.id, family=True, reason="They spawn without end.")
    assert (pause["target_kind"], pause["target"]) == ("family", name)
    assert len(statuses(history, pause)) == 3
    assert ruling(server, f"{name}-grandchild", type="innocent")["action"] == "pause"
    assert ruling(server, f"{name}-unborn", family=name)["action"] == "pause"
    history.release(name, family=True)
    assert ruling(server, f"{name}-grandchild")["action"] == "go"


def test_an_agent_in_another_language_waits_and_rolls_back(server, history, name):
    start(server, name)
    obey(server, name, pause := history.pause(name, reason="Look at it."))
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(ruling, server, name, wait_seconds=20)
        eventually(lambda: statuses(history, pause))
        release = history.release(name, rollback_to=1)
        told = waiting.result()
    assert (told["action"], told["rollback"]["id"], told["rollback_state"]) == ("go", release["id"], {"n": 1})
    assert told["if_refused"]["id"] == pause["id"]
    assert name in [each["agent"] for each in history.held_agents()]
    cause = {"kind": "directive", "name": "release", "id": release["id"]}
    write(server, name, kind="rollback", state=told["rollback_state"], cause=cause)
    assert ruling(server, name)["rollback"] is None
    assert (statuses(history, release), history.directives(name)) == ({name: ("obeyed", 4)}, [])
    assert history.state(name) == {"n": 1}


def test_an_agent_in_another_language_has_a_call_judged(server, name):
    start(server, name)
    for amount, verdict in ((900, "deny"), (20, "allow")):
        cause = {"kind": "tool_call", "name": "payout", "id": verdict, "input": {"amount": amount}}
        write(server, name, cause=cause, proposal=verdict)
        assert (
            server.http.ask(AskVerdict(agent=name, proposal=verdict, wait_seconds=20))["verdict"] == verdict
        )
    with pytest.raises(InvalidInput, match="needs a cause"):
        write(server, name, proposal="empty")


def test_a_refused_rollback_counts_as_never_given(server, history, name):
    start(server, name)
    stop = history.stop(name, reason="Wrong.")
    release = history.release(name, rollback_to=0)
    obey(server, name, release, error="That state is invalid.")
    assert ruling(server, name)["directive"]["id"] == stop["id"]
    with pytest.raises(NotObeyed, match="nothing has changed: That state is invalid"):
        history.wait_until_obeyed(release["id"], 60)
    assert [each["id"] for each in history.directives(name)] == [stop["id"]]

    history.release(name, rollback_to=1)
    assert history.release(name)["notes"] == ["This replaces a rollback to version 1."]
    told = ruling(server, name)
    assert (told["action"], told["rollback"]) == ("go", None)


def test_an_agent_that_nothing_holds_is_rolled_back_at_its_next_guard(server, history, log, name):
    with pytest.raises(UnknownAgent, match="no record to go back to"):
        history.release(name, rollback_to=0)
    agent = log.agent(name, initial={"n": 0})
    agent.record({"n": 1})
    log.flush()
    with pytest.raises(UnknownVersion, match=r"2.*Nothing was released or rolled back"):
        history.release(name, rollback_to=2)
    assert history.directives(name, ended=True) == []

    # One that is still to come can be called off.
    history.release(name, rollback_to=1)
    assert history.release(name)["notes"] == ["This replaces a rollback to version 1."]
    assert ruling(server, name)["rollback"] is None

    release = history.release(name, rollback_to=0)
    assert "Nothing holds the agent" in release["notes"][0]
    assert statuses(history, release) == {name: ("idle", None)}
    agent.record({"n": 2})
    log.flush()
    assert statuses(history, release) == {name: ("not_listening", None)}
    assert name not in [each["agent"] for each in history.held_agents()]
    eventually(agent.guard)
    assert (agent.state, agent.guard()) == ({"n": 0}, False)
    assert history.wait_until_obeyed(release["id"], 60)["agents"][0]["version"] == 3

    # One that refuses was never held, and so goes on.
    obey(server, name, history.release(name, rollback_to=1), error="Not now.")
    assert ruling(server, name)["action"] == "go"


def test_a_rollback_that_cannot_be_is_refused_and_the_agent_stays_held(server, history, name):
    start(server, name, type=name)
    pause = history.pause(name, reason="Wrong.")
    with pytest.raises(UnknownVersion, match=r"99.*Nothing was released"):
        history.release(name, rollback_to=99)
    for wide in ({"type": name}, {"agent": name, "family": True}, {"tag": "a=b"}):
        with pytest.raises(InvalidInput, match="for one agent"):
            history.release(rollback_to=0, **wide)
    obey(server, name, pause, cannot_roll_back="Its framework keeps the conversation.")
    with pytest.raises(Conflict, match=r"cannot roll back: Its framework keeps the conversation\. Nothing"):
        history.release(name, rollback_to=0)
    assert ruling(server, name)["action"] == "pause"


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({}, "exactly one"),
        ({"agent": "a", "type": "b"}, "exactly one"),
        ({"type": "b", "family": True}, "A family is named"),
        ({"tag": "customer"}, "NAME=VALUE"),
        ({"tag": {"a": "1", "b": "2"}}, "one tag"),
        ({"agent": "a", "reason": " "}, "Give a reason"),
        ({"agent": "a", "wait": True}, "seconds"),
        ({"agent": "a" * 513}, "512"),
        ({"agent": "\ud800"}, "(?i)unicode|surrogate"),
    ],
)
def test_an_order_that_makes_no_sense_says_why(history, given, words):
    with pytest.raises(InvalidInput, match=words):
        history.pause(**{"reason": "Why not."} | given)


def test_a_listener_is_woken_with_the_change_alone(server, history, name):
    cursor = server.http.ask(WatchMarks())["cursor"]
    assert server.http.ask(WatchMarks(cursor=cursor)) == {"cursor": cursor, "whole": False, "marks": {}}
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(server.http.ask, WatchMarks(cursor=cursor, wait_seconds=20))
        history.stop(name, reason="Now.")
        answer = waiting.result()
    assert {key: mark["action"] for key, mark in answer["marks"].items()} == {mark_of("agent", name): "stop"}
    assert server.http.ask(WatchMarks(cursor="from another life", wait_seconds=20))["whole"]


def test_a_team_holds_frees_and_sees_only_its_own(server, history, name):
    ours, theirs = f"{name}-ours", f"{name}-theirs"
    start(server, ours, type=name, tags={"team": name})
    start(server, theirs, type=name, tags={"team": "other"})
    team = history_as(server, "operate", tags={"team": name})

    team.pause(type=name, reason="Ours alone.")
    assert "Your team has no agent" in team.stop(theirs, reason="Not ours.")["notes"][0]
    assert [ruling(server, each)["action"] for each in (ours, theirs)] == ["pause", "go"]

    wide, own = history.stop(type=name, reason="Everyone."), history.pause(theirs, reason="A secret.")
    assert "A secret" not in json.dumps([team.directives(ended=True), team.held_agents()])
    assert "A secret" not in json.dumps(team.sql("SELECT reason FROM directives"))
    assert [*statuses(team, wide)] == [ours]
    with pytest.raises(NotFound):
        team.directive(own["id"])
    assert team.release(type=name)["still_held_by"] == team.release(theirs)["still_held_by"] == []
    assert [ruling(server, each)["action"] for each in (ours, theirs)] == ["go", "stop"]
    assert {each["id"] for each in history.directives(theirs)} == {wide["id"], own["id"]}

    writer = statelog.History(server.url, make_token(server, "write", tags={"team": name}))
    subject = {"agent": theirs, "type": "", "tags": {"team": name}, "family": theirs}
    assert writer.ask(AskRulings(agents=[subject]))["rulings"][0]["directive"] is None
    with pytest.raises(NotAllowed):
        team.pause(tag="team=other", reason="Theirs.")
    for weak in (writer, history_as(server, "read")):
        with pytest.raises(NotAllowed, match="operate"):
            weak.release(ours)


def test_the_list_of_alerts_says_what_a_rule_did(server, history, name):
    write(server, name, state={"risk": 2})
    eventually(lambda: history.alerts(name))
    assert "firing, paused" in server.cli("alerts", name, "--token", ADMIN_TOKEN).stdout


def test_the_commands(server, log, name):
    def run(*words, fails=False):
        left_over = {"STATELOG_TYPE": "set for another command", "STATELOG_ROLLBACK_TO": "0"}
        done = server.cli(*words, "--token", ADMIN_TOKEN, **left_over)
        assert bool(done.returncode) == fails, done.stderr
        return done.stdout + done.stderr

    agent = log.agent(f"{name}\x1b[2J", type=name, initial={"paid": 0})
    agent.record({"paid": 100})
    log.flush()
    assert "is idle" in run("pause", agent.id, "--reason", "Paid twice.", "--wait", "0.1s", fails=True)
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(agent.guard, timeout=120)
        assert "1 obeyed" in run("pause", "--type", name, "--reason", "All.", "--wait", "1m")
        listed = run("directives", "--held")
        assert "obeyed at version" in listed
        assert "\x1b" not in listed
        assert "Still held by the pause of agent" in run("release", "--type", name)
        assert "not undone" in run("release", agent.id, "--rollback-to", "0", "--wait", "1m")
        assert waiting.result() is True
    assert agent.state == {"paid": 0}
    past = json.loads(run("directives", agent.id, "--ended", "--json"))
    assert [each["action"] for each in past] == ["release", "release", "pause", "pause"]
    assert "nothing to release" in run("release", agent.id, fails=True)
    assert "one target" in run("stop", "--tag", "a=1", "--tag", "b=2", "--reason", "Both.", fails=True)


def test_an_order_that_is_tried_again_under_its_key_is_given_once(history, log, name):
    agent = log.agent(name, initial={"n": 0})
    agent.record({"n": 1})
    assert log.flush()

    def roll_back(key):
        return history.release(name, rollback_to=0, idempotency_key=key)

    with ThreadPoolExecutor(4) as pool:
        [first] = {each["id"] for each in pool.map(roll_back, ["once"] * 4)}
    eventually(agent.guard)
    agent.record({"n": 2})
    again = roll_back("once")
    assert (again["id"], "given before" in again["notes"][0]) == (first, True)
    assert [each["id"] for each in history.directives(name, ended=True)] == [first]
    assert first not in (
        roll_back("other")["id"],
        history.pause(name, reason="Wait.", idempotency_key="once")["id"],
    )
