"""The requests of the walk: one entry for each route, and for each view that SQL may read.

An entry says what a team must get when it asks about its own things, and makes the requests for any Aim.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from statelog_schemas.record.framing import join_batch
from tests.support import spans
from tests.support.chains import Chain


@dataclass
class Aim:
    """The names of one team's things. `marker` is in every text that the team has written."""

    marker: str
    # These are ids that the server or a writer has made up.
    alert: str = "a" * 24
    silence: str = "5" * 12
    directive: str = "d" * 16
    trace: str = "0" * 32
    head: dict = field(default_factory=lambda: {"version": 1, "hash": "0" * 64})

    @property
    def unmarked(self):
        """The id of an agent for requests that leave the id which they give among their sender's things."""
        return spans.hex_id(self.marker)

    def __getattr__(self, thing):
        """`aim.agent` is "<marker>-agent", and so on."""
        return f"{self.marker}-{thing}"


class Visit(NamedTuple):
    # "shows": the answer has the team's marker. "answers": it succeeds, and has no text of any team.
    # "writes": it succeeds, and fails with 409 on an id that is taken. "refuses": teams get 403.
    expectation: str
    # Given whom it aims at and who sends it, the fields of each request, or its body.
    requests: Callable[[Aim, Aim], list]


def _visit(expectation):
    def make(*requests):
        """A request is its fields, or a function of the two Aims that gives them."""
        given = requests or ({},)
        return Visit(expectation, lambda at, by: [it(at, by) if callable(it) else it for it in given])

    return make


shows, answers, writes, refuses = map(_visit, ("shows", "answers", "writes", "refuses"))


def agent(**fields):
    return lambda at, by: {"agent": at.agent, **fields}


def of_type(at, by):
    return {"type": at.type}


def record_for(name, by):
    """A first record that claims an id with the sender's own type and tags."""
    claiming = Chain(
        name, {"by": by.marker}, agent_type=by.type, tags={"team": by.marker}, writer="the-holder"
    )
    return join_batch(claiming.messages)


def traced(at, by):
    """Spans in the other's trace, of the other's conversation."""
    call = spans.span(
        by.span, None, 5, 6, spans.chat(by.text, by.text, f"chat-{at.unmarked}"), trace=at.shared
    )
    return spans.export(call)


def subject(at, by):
    return {"agent": at.held, "type": by.type, "tags": {"team": by.marker}, "family": at.held}


def with_parameters(sql):
    """A query whose bound values name the things that it aims at."""

    def request(at, by):
        values = {"id": at.agent, "ids": [at.agent, at.child], "type": at.type, "path": "/status"}
        return {"sql": sql, "parameters": values | {"since": "1d ago"}, "format": "csv"}

    return request


# Each gives rows only for the agent that is named. A fence copies the first two conditions inside.
QUERIES_WITH_PARAMETERS = (
    "SELECT intent FROM mutations WHERE agent_id = {id:String} AND time > {since:DateTime}",
    "SELECT new FROM changes WHERE agent_id IN {ids:Array(String)}",
    "SELECT (SELECT max(state) FROM states WHERE agent_id = {id:String}) AS state",
    """WITH named AS (SELECT agent_id FROM agents WHERE agent_type = {type:String})
    SELECT calls.name, calls.input FROM calls JOIN named USING agent_id""",
    "SELECT value FROM field_spans(path = {path:String}) WHERE has({ids:Array(String)}, agent_id)",
)
POINTS = [
    agent(),
    agent(version=1),
    agent(at="now"),
    lambda at, by: {"agent": at.agent, "checkpoint": at.checkpoint},
    lambda at, by: {"agent": at.agent, "before_cause": at.call},
    lambda at, by: {"agent": by.agent, "before_alert": at.alert},
]
ALL_TIME = "since = '2000-01-01', until = '2100-01-01'"

# No team may read these at all.
REFUSED_VIEWS = ("access",)
PLAIN_VIEWS = (
    "mutations", "changes", "calls", "runs", "agents", "states", "snapshots", "branches", "alerts",
    "silences", "directives", "activity", "records",
)  # fmt: skip
VIEWS = {
    **{name: name for name in PLAIN_VIEWS},
    **{name: f"{name}({ALL_TIME})" for name in ("top_mutators", "hot_paths", "delta_sizes")},
    "mutation_rate": f"mutation_rate({ALL_TIME}, step_seconds = 86400)",
    "quiet_agents": "quiet_agents(since = '2100-01-01')",
    "field_spans": "field_spans(path = '/status')",
}

ROUTES = {
    # Writing
    "POST /v1/records": writes(lambda at, by: record_for(at.posted, by)),
    "POST /v1/mutations": writes(lambda at, by: {"agent": at.json, "state": {"by": by.marker}}),
    "POST /v1/traces": answers(traced),
    "POST /v1/leases": writes(lambda at, by: {"agent": at.posted, "holder": "the-holder", "wait_seconds": 0}),
    "POST /v1/leases/records": writes(lambda at, by: record_for(at.posted, by)),
    "POST /v1/leases/renew": answers(
        lambda at, by: {"leases": [{"agent": at.leased, "holder": "the-holder"}]}
    ),
    "POST /v1/leases/release": answers(lambda at, by: {"agent": at.posted, "holder": "the-holder"}),
    "POST /v1/records/compare": answers(
        lambda at, by: {"records": [{"agent_id": at.agent, **at.head}], "agents": [at.agent]}
    ),
    "POST /v1/heads": shows(lambda at, by: {"agents": [at.agent]}),
    "POST /v1/sync": answers(),
    "POST /v1/search": shows(
        lambda at, by: {"text": at.marker, "limit": 1000},
        lambda at, by: {"text": "-", "agent": at.agent},
        lambda at, by: {"text": "-", "type": at.type, "tag": [f"team={at.marker}"]},
    ),
    # One agent
    "GET /v1/replay": shows(*POINTS[:2]),
    "GET /v1/records": shows(agent()),
    "GET /v1/state": shows(*POINTS),
    "GET /v1/diff": shows(agent(**{"from": "0"})),
    "GET /v1/log": shows(agent()),
    "GET /v1/conversation": shows(agent()),
    "GET /v1/compare": shows(
        lambda at, by: {"agents": [at.agent, at.agent]}, lambda at, by: {"agents": [by.agent, at.agent]}
    ),
    "GET /v1/blame": shows(agent(path="/status")),
    "GET /v1/annotate": shows(agent()),
    "GET /v1/bisect": shows(agent(expression="state.risk > 1")),
    "GET /v1/series": answers(agent(path="/risk")),
    "GET /v1/agent": shows(agent()),
    # The fleet
    "GET /v1/agents": shows({}, of_type, lambda at, by: {"search": at.marker, "limit": 1}),
    "GET /v1/alerts": shows({}, agent(), lambda at, by: {"id": at.alert}),
    "GET /v1/alerts/groups": shows({}, agent(), lambda at, by: {"search": at.marker}),
    "GET /v1/rules": answers(),
    "GET /v1/fleet/types": shows(),
    "GET /v1/fleet/rate": shows({}, of_type),
    "GET /v1/fleet/top-mutators": shows({}, of_type),
    "GET /v1/fleet/hot-paths": shows({}, of_type),
    "GET /v1/fleet/delta-sizes": shows({}, of_type),
    "GET /v1/fleet/usage": shows({"by": "model"}, {"by": "family"}),
    "GET /v1/fleet/quiet": shows({"since": "now"}),
    "GET /v1/fleet/held": shows(lambda at, by: {"path": "/status", "value": json.dumps(at.done)}),
    "GET /v1/fleet/durations": shows({"path": "/status"}),
    "GET /v1/fleet/changed": shows(lambda at, by: {"cause": at.call}, lambda at, by: {"trace": at.trace}),
    "GET /v1/tail/records": shows({"cursor": "-1:0"}, agent(cursor="-1:0")),
    "GET /v1/tail/alerts": shows({"cursor": 0}, agent(cursor=0)),
    "GET /v1/backtest/records": shows({}, agent()),
    # On call
    "POST /v1/alerts/acknowledge": answers(lambda at, by: {"alerts": [at.alert], "reason": by.text}),
    "POST /v1/alerts/acknowledge-matching": answers(lambda at, by: {"agent": at.agent, "reason": by.text}),
    "POST /v1/silences": shows(
        lambda at, by: {"rule": "Other", "duration": "1h", "reason": by.text},
        lambda at, by: {"agent": at.agent, "duration": "1h", "reason": by.text},
    ),
    "POST /v1/silences/end": shows(lambda at, by: {"id": at.silence}),
    "GET /v1/silences": shows({"ended": True}),
    # Directives
    "POST /v1/directives": shows(
        lambda at, by: {"action": "pause", "agent": at.unmarked, "reason": by.text},
        lambda at, by: {"action": "release", "agent": at.unmarked},
    ),
    "GET /v1/directives": shows(
        {"ended": True}, lambda at, by: {"agent": at.held}, lambda at, by: {"id": at.directive}
    ),
    "GET /v1/directives/agents": shows(),
    "GET /v1/guard/marks": answers({"wait_seconds": 0}),
    "POST /v1/guard/rulings": shows(lambda at, by: {"agents": [subject(at, by)]}),
    "POST /v1/guard": shows(subject),
    "GET /v1/guard/verdict": shows(
        lambda at, by: {"agent": at.agent, "proposal": at.proposal, "wait_seconds": 0}
    ),
    # SQL
    "POST /v1/sql": shows(
        *({"sql": "SELECT * FROM mutations", "format": each} for each in ("json", "csv")),
        lambda at, by: {"sql": f"SELECT count(), max(agent_type) FROM records WHERE agent_id = '{at.agent}'"},
        *map(with_parameters, QUERIES_WITH_PARAMETERS),
    ),
    "GET /v1/schema": answers(),
    "GET /v1/cookbook": answers(),
    # Many agents
    "GET /v1/happened-before": answers(
        lambda at, by: {"agent": at.agent, "version": 0, "other": at.child, "other_version": 0}
    ),
    "GET /v1/why": shows(lambda at, by: {"agent": at.child, "version": 0}),
    "GET /v1/impact": shows(agent(version=0)),
    "GET /v1/graph": shows({}, agent()),
    "GET /v1/snapshot": shows({}, lambda at, by: {"member": at.agent}),
    "GET /v1/replicas": shows({"resource": "stock"}),
    "GET /v1/conflicts": shows({"resource": "stock"}),
    "POST /v1/resolve": answers(lambda at, by: {"agent": at.torn}),
    # Integrity
    "GET /v1/seal": answers(),
    "POST /v1/seal": refuses(),
    "GET /v1/seal/leaves": refuses(),
    "GET /v1/seal/consistency": refuses({"earlier": 1, "later": 1}),
    "GET /v1/verify": shows(agent()),
    "GET /v1/verify/derived": answers(agent()),
    "GET /v1/export": shows(agent()),
    "POST /v1/erase": refuses(lambda at, by: {"agents": [at.agent], "dry_run": True}),
    "POST /v1/expire": refuses({"before": "now", "dry_run": True}),
    # Tokens
    "POST /v1/tokens": shows(
        lambda at, by: {"name": by.made, "role": "read", "types": [by.type], "tags": [f"team={by.marker}"]}
    ),
    "POST /v1/tokens/rotate": shows(lambda at, by: {"name": at.spare}),
    "POST /v1/tokens/revoke": shows(lambda at, by: {"name": at.spare}),
    "GET /v1/tokens": shows({"ended": True}),
    "GET /v1/whoami": shows(),
    "GET /v1/access": refuses(),
    "POST /v1/access/write-off": refuses({"reason": "None is damaged."}),
    # Operations
    "GET /livez": answers(),
    "GET /healthz": answers(),
    "GET /readyz": answers(),
    "GET /v1/status": answers(),
    "GET /metrics": refuses(),
}
