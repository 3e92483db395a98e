"""Two teams' tokens of every role walk every route and every view, and find nothing of each other."""

import json
import re
import sys
from functools import partial
from pathlib import Path
from urllib.parse import urlencode

import pytest
import urllib3

import statelog
from statelog_schemas.record.framing import join_batch
from statelog_schemas.record.marks import PROPOSAL
from tests.support import spans
from tests.support.chains import Chain
from tests.support.programs import eventually
from tests.support.tokens import admin_of, guarded_server, make_token
from tests.teams import visits
from tests.teams.visits import REFUSED_VIEWS, ROUTES, VIEWS, Aim, shows

ROLES = ("write", "read", "operate", "admin")
# One team is limited by a tag, and the other by a type.
LIMITS = {"crimson": {"tags": {"team": "crimson"}}, "azure": {"types": ["azure-type"]}}
NOBODY = Aim("nobody")
CARELESS = {"GET /careless/thoughtless", "GET /careless/forgetful"}
RULES = """
rules:
  - {alert: Risk, invariant: "!has(state.risk) || state.risk <= 1"}
  - {alert: Conflict, conflict: {}}
  - {alert: Spend, budget: {calls: 1, by: tags.customer}}
  - {alert: NoPayout, call: "call.name != 'payout'", action: deny, summary: "{agent.id} may not."}
"""
# What differs between two answers to the same request.
PASSING = re.compile(r'"(cursor|time|id|time_us|ends|starts|as_of|since|until)": ?("[^"]*"|[0-9]+)')


class World:
    def __init__(self, server):
        self.server, self.aims, self.tokens = server, {}, {}
        self._pool = urllib3.PoolManager(retries=False, timeout=120)

    def ask(self, token, route, given):
        method, path = route.split()
        headers, body = {"Authorization": f"Bearer {token}"}, None
        if isinstance(given, bytes):
            body = given
        elif method == "POST":
            body, headers["Content-Type"] = json.dumps(given), "application/json"
        else:
            path += f"?{urlencode(given, doseq=True)}"
        answer = self._pool.request(method, self.server.url + path, body=body, headers=headers)
        return answer.status, answer.data.decode(errors="replace")

    def other(self, marker):
        [aim] = (aim for name, aim in self.aims.items() if name != marker)
        return aim


def fill(world, aim, folder):
    """Have a team write one of everything, with its marker in every text."""
    server, marker = world.server, aim.marker
    tokens = world.tokens[marker] = {
        role: make_token(server, role, f"{marker}-{role}", **LIMITS[marker]) for role in ROLES
    }
    make_token(server, "read", aim.spare, **LIMITS[marker])
    own = {"type": aim.type, "tags": {"team": marker, "customer": "shared", marker: marker}}
    with statelog.Log(server.url, token=tokens["write"], journal=folder / marker) as log:
        agent = log.agent(aim.agent, initial={"status": aim.new, "risk": 0, marker: 0}, **own)
        for number in (1, 2):
            usage = statelog.Usage(input_tokens=5, output_tokens=5)
            call = statelog.Cause("llm_call", aim.model, id=aim.call, input=aim.text, usage=usage)
            agent.record({"status": aim.done, "risk": number, marker: number}, intent=aim.intent, cause=call)
        agent.checkpoint(aim.checkpoint)
        with pytest.raises(statelog.Denied):
            agent.guard(statelog.Cause("tool_call", "payout", input={"to": aim.text}), wait=True)
        agent.spawn(aim.child, initial={"status": aim.new}, **own)
        log.agent(aim.held, initial={}, **own)
        log.agent(aim.unmarked, initial={"status": aim.new}, **own)
        for name in (aim.east, aim.west):
            site = log.agent(name, initial={"stock": {"valves": "none"}}, **own)
            site.share("stock", "/stock")
            site.record({"stock": {"valves": name}})
    common = {"agent_type": aim.type, "tags": own["tags"]}
    torn = Chain(aim.torn, {}, **common).add({"n": aim.text})
    lasting = Chain(aim.split, {}, **common).add({"n": aim.text})
    rivals = [each.branch(0).add({"n": aim.rival}).messages[-1] for each in (torn, lasting)]
    aim.trace = spans.hex_id(marker, 32)
    for route, given in (
        ("POST /v1/records", join_batch([*torn.messages, *lasting.messages, *rivals])),
        ("POST /v1/records", visits.record_for(aim.posted, aim)),
        ("POST /v1/records", visits.record_for(aim.leased, aim)),
        ("POST /v1/leases", {"agent": aim.leased, "holder": "the-holder", "seconds": 600}),
        ("POST /v1/mutations", {"agent": aim.json, "state": {"n": aim.text}}),
        ("POST /v1/traces", visits.traced(aim, Aim(f"{marker}-first"))),
        ("POST /v1/traces", spans.export(spans.span("chat", None, 0, 1, spans.chat(aim.text), trace=marker))),
    ):
        assert world.ask(tokens["write"], route, given)[0] == 200, route
    with statelog.History(server.url, tokens["operate"]) as history:
        history.sync()
        [record] = history.log(aim.agent, first=1, last=1)
        [found] = history.sql(f"SELECT max(ext['{PROPOSAL}']) AS proposal FROM mutations")
        aim.proposal = found["proposal"]
        aim.head = {"version": 1, "hash": record.hash}

    def made(route, given):
        status, text = world.ask(tokens["operate"], route, given)
        assert status == 200, text
        return json.loads(text)

    aim.alert = eventually(lambda: made("GET /v1/alerts", {"rule": "Risk"})["alerts"])[0]["id"]
    for rule in ("Conflict", "Spend"):
        eventually(lambda rule=rule: made("GET /v1/alerts", {"rule": rule})["alerts"])
    made("POST /v1/alerts/acknowledge", {"alerts": [aim.alert], "reason": aim.text})
    aim.silence = made("POST /v1/silences", {"rule": "Risk", "duration": "1h", "reason": aim.text})["id"]
    aim.directive = made("POST /v1/directives", {"action": "pause", "agent": aim.held, "reason": aim.text})[
        "id"
    ]


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    folder = tmp_path_factory.mktemp("walk")
    (folder / "rules.yml").write_text(RULES)
    server = guarded_server(folder, "--rules", folder / "rules.yml", quiet=True)
    server.program = [sys.executable, str(Path(__file__).with_name("forgetful_server.py"))]
    with server:
        world = World(server)
        for marker in LIMITS:
            fill(world, world.aims.setdefault(marker, Aim(marker)), folder)
        yield world


def unasked(text, given, marker):
    """Whether an answer has the marker anywhere but in the names that the request itself gave."""
    sent = given.decode(errors="replace") if isinstance(given, bytes) else json.dumps(given)
    for name in sorted(re.findall(rf"{marker}-[a-z]+", sent), key=len, reverse=True):
        text = text.replace(name, "")
    return marker in text


def findings(world, route, visit, roles=ROLES):
    """All that is wrong with what one route gives the two teams.

    The first role that gets in sends every request, at its own team, at the other and at nobody. The roles
    after it reach the same handler, so they send only the first request, and at the other team.
    """
    found = []
    for marker, own in world.aims.items():
        other, outcomes = world.other(marker), []
        requests = list(zip(*(visit.requests(at, own) for at in (own, other, NOBODY)), strict=True))
        for role in roles:
            ask, is_first = partial(world.ask, world.tokens[marker][role], route), not outcomes
            for at_own, at_other, at_nobody in requests if is_first else requests[:1]:
                where = f"{marker}'s {role} token, {at_other if isinstance(at_other, dict) else 'a batch'}"
                answer = status, text = ask(at_other)
                if unasked(text, at_other, other.marker):
                    found.append(f"{where}: shows {other.marker}")
                if status == 403 and "needs a token with" in text:
                    break
                if visit.expectation == "writes" and status != 409:
                    found.append(f"{where}: gets {status}")
                if at_own == at_other:
                    outcomes.append((where, *answer))
                elif is_first:
                    outcomes.append((f"{where}, at its own", *ask(at_own)))
                    if other.marker in outcomes[-1][-1]:
                        found.append(f"{where}: shows {other.marker} at its own")
                    unknown = answer if visit.expectation == "writes" else ask(at_nobody)
                    if unknown is not answer and plain(answer, other) != plain(unknown, NOBODY):
                        found.append(f"{where}: gets {text[:200]}, but nobody {unknown[1][:200]}")
        found += unmet(visit.expectation, marker, outcomes)
    return found


def plain(answer, aim):
    """An answer without the names that the request gave."""
    status, text = answer
    for name in (
        aim.head["hash"],
        aim.alert,
        aim.directive,
        aim.silence,
        aim.proposal,
        aim.unmarked,
        aim.marker,
    ):
        text = text.replace(name, "")
    return status, PASSING.sub("", text)


def unmet(expectation, marker, outcomes):
    """A walk that is refused everywhere would find nothing, so each team must get its own."""
    if not outcomes:
        return [f"no token of {marker} gets in"]
    if expectation == "refuses":
        return [
            f"{where}: {status}" for where, status, text in outcomes if status != 403 or "limited" not in text
        ]
    found = [f"{where}: {status} {text[:300]}" for where, status, text in outcomes if status >= 300]
    if expectation == "shows":
        found += [
            f"{where}: lacks its own marker: {text[:300]}"
            for where, _, text in outcomes
            if marker not in text
        ]
    return found


def served_routes(world):
    paths = world.server.http.json("/openapi.json")["paths"]
    return {f"{method.upper()} {path}" for path, methods in paths.items() for method in methods}


def test_the_walk_has_requests_for_every_route_and_every_view(world):
    """If this fails for a route or a view of yours, give it a line in visits.py."""
    assert served_routes(world) - CARELESS == set(ROUTES)
    assert {view["name"] for view in world.server.http.json("/v1/schema")["tables"]} == {
        *VIEWS,
        *REFUSED_VIEWS,
    }


def test_no_request_of_the_walk_has_a_parameter_that_its_route_passes_over(world):
    paths = world.server.http.json("/openapi.json")["paths"]
    for route in (each for each in ROUTES if each.startswith("GET ")):
        known = {each["name"] for each in paths[route.split()[1]]["get"].get("parameters", ())}
        assert {name for given in ROUTES[route].requests(NOBODY, NOBODY) for name in given} <= known, route


@pytest.mark.parametrize("view", REFUSED_VIEWS)
def test_a_view_for_admins_is_refused_to_a_teams_admin(world, view):
    for tokens in world.tokens.values():
        assert world.ask(tokens["admin"], "POST /v1/sql", {"sql": f"SELECT * FROM {view}"})[0] == 403


@pytest.mark.parametrize("route", ROUTES)
def test_a_route_shows_a_team_its_own_and_nothing_of_the_other(world, route):
    assert not (found := findings(world, route, ROUTES[route])), "\n".join(found)


@pytest.mark.parametrize("view", VIEWS)
def test_a_view_shows_a_team_its_own_and_nothing_of_the_other(world, view):
    """The routes have tried each role on SQL."""
    visit = shows({"sql": f"SELECT * FROM {VIEWS[view]}"})
    assert not (found := findings(world, "POST /v1/sql", visit, roles=["read"])), "\n".join(found)


def test_the_walk_has_changed_nothing_of_the_other_team(world):
    with admin_of(world.server) as admin:
        admin.sync()
        for marker in LIMITS:
            other = world.other(marker).marker
            text = "toString((tags, ops, anchor_state, cause_input, _principal))"
            own = f"SELECT agent_id FROM records WHERE startsWith(agent_id, '{marker}')"
            assert admin.sql(f"{own} AND {text} LIKE '%{other}%'") == []


def test_the_walk_finds_a_route_that_forgets_the_limit(world):
    assert served_routes(world) - set(ROUTES) == CARELESS
    found = findings(world, "GET /careless/forgetful", shows(), roles=["read"])
    assert found == [
        "crimson's read token, {}: shows azure",
        "azure's read token, {}: shows crimson",
    ]


def test_a_route_that_says_nothing_of_teams_refuses_them(world):
    assert not findings(world, "GET /careless/thoughtless", visits.refuses())
    assert "crimson-agent" in world.server.http.json("/careless/thoughtless")
