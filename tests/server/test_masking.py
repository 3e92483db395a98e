"""A secret sent by the JSON route, as spans or in a file to import is in none of a server's files."""

import json

import pytest

import statelog
from statelog_server.ingest.importing.formats import Format
from tests.server.importing import samples
from tests.server.importing.reading import lines
from tests.server.test_import import imported
from tests.server.test_json_route import post
from tests.support import spans
from tests.support.disk import files_holding
from tests.support.server import Server

SECRET, EMAIL, KEY = "Zx81-hush-4417", "ada.lovelace@example.com", "0123456789abcdef"
ADA = statelog.pseudonym("email", EMAIL, KEY)
OPTIONS = ("--pseudonym", "email", "--pseudonym-key", KEY, "--mask", "ticket=T-[0-9]{6}")
ARGUMENTS = {"db_password": SECRET, "user": EMAIL}
REFUSAL = f"{SECRET!r} is wrong for T-123456."
TALK = [
    {"role": "user", "content": "Sign in."},
    {"role": "assistant", "tool_calls": [samples.function("a", "login", **ARGUMENTS)]},
    {"role": "tool", "tool_call_id": "a", "content": REFUSAL},
]
LOGIN = spans.tool("login", json.dumps(ARGUMENTS))


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    options = (*OPTIONS, "--secret", "prompt", "--not-secret", "share_token")
    with Server(tmp_path_factory.mktemp("server"), *options) as running:
        yield running


def stored(server, agent_prefix):
    """All that the agents' records say, once it is certain that no file holds what was planted."""
    server.settle()
    assert files_holding(server.data, "hush", "lovelace", "T-123456", KEY) == []
    history = statelog.History(server.url)
    found = history.sql(f"SELECT * FROM mutations WHERE startsWith(agent_id, '{agent_prefix}')")
    return json.dumps(found, default=str)


def test_the_json_route(server):
    state = {"messages": TALK[:2], "share_token": "open-0001", "credentials": {"id": "hush-0001"}}
    first = {"agent": "json", "state": state, "tags": {"user": EMAIL}, "idempotency_key": "k"}
    answer = post(server, **first)
    patch = [
        {"op": "add", "path": "/messages/-", "value": TALK[2]},
        {"op": "add", "path": "/credentials/other", "value": "hush-0002"},
    ]
    post(server, agent="json", patch=patch, cause={"kind": "tool_call", "name": "login", "error": REFUSAL})
    assert post(server, **first) == answer | {"logged": False}
    assert "'[masked]' is wrong for [masked ticket]." in stored(server, "json")
    history = statelog.History(server.url)
    assert history.state("json")["share_token"] == "open-0001"
    name = server.cli("pseudonym", "email", EMAIL.upper(), STATELOG_PSEUDONYM_KEY=KEY).stdout.strip()
    assert history.sql(f"SELECT agent_id FROM agents WHERE tags['user'] = '{name}'") == [{"agent_id": "json"}]


def test_idempotency_keys_that_hold_personal_data_are_hidden_and_stay_apart(server):
    first, second = (
        {"agent": "keyed", "state": {}, "idempotency_key": f"{EMAIL} T-12345{n}"} for n in (6, 7)
    )
    answers = [post(server, **each) for each in (first, second, first)]
    assert [(each["version"], each["logged"]) for each in answers] == [(0, True), (1, True), (0, False)]
    assert "[key " in stored(server, "keyed")


def test_the_access_log_has_the_servers_patterns_masked(server):
    history = statelog.History(server.url)
    history.sql(f"SELECT 'password=1', '{EMAIL}', {{ticket:String}}", {"ticket": "T-123456"})
    assert history.access(action="query")[-1]["detail"] == {
        "sql": f"SELECT 'password=1', '{ADA}', {{ticket:String}}",
        "parameters": {"ticket": "[masked ticket]"},
    }
    stored(server, "nobody")


def test_the_json_route_masks_a_match_that_has_clearly_begun(server):
    text = "Write to grace@example.org or pay with 4111."
    for end in range(len(text) + 1):
        post(server, agent="growing", state={"text": text[:end]})
    assert "grace@" not in stored(server, "growing")
    grace = statelog.pseudonym("email", "grace@example.org", KEY)
    assert statelog.History(server.url).state("growing") == {"text": f"Write to {grace} or pay with 4111."}


def test_spans_in_any_order_and_in_several_requests(server):
    root = spans.agent(conversation="traced") | {"user.id": EMAIL}
    model = spans.span("model", "root", 3, 4, spans.chat("Well?", REFUSAL))
    assert spans.post(server, spans.export(model, spans.span("tool", "root", 1, 2, LOGIN))).status == 200
    spans.post(server, spans.export(spans.span("root", None, 0, 5, root, error=REFUSAL)))
    later = spans.span("later", None, 6, 7, spans.chat(f"Why {SECRET}?", "So.", "traced"), trace="next")
    spans.post(server, spans.export(later))
    found = stored(server, "traced")
    assert all(each in found for each in (ADA, "Why [masked]?", "'[masked]' is wrong for [masked ticket]."))


def planted(value):
    """A sample in which each tool is given the secret, and whatever is said afterwards quotes it."""
    has_planted = False

    def walk(node, key=""):
        nonlocal has_planted
        if key in ("arguments", "args", "input") and isinstance(node, dict) and "messages" not in node:
            has_planted = True
            return {**node, **ARGUMENTS}
        if key in ("arguments", "args") and isinstance(node, str):
            has_planted = True
            return json.dumps({**json.loads(node), **ARGUMENTS})
        if isinstance(node, dict):
            return {name: walk(item, name) for name, item in node.items()}
        if isinstance(node, list):
            return [walk(item) for item in node]
        is_said = isinstance(node, str) and key in ("content", "text", "output", "message", "errorMessage")
        return f"{node} {REFUSAL}" if is_said and has_planted else node

    return walk(value)


def streamed_arguments():
    text = json.dumps(ARGUMENTS)
    pieces = [samples.event("TOOL_CALL_ARGS", toolCallId="a", delta=each) for each in text]
    return [
        samples.event("RUN_STARTED", threadId="t", runId="r"),
        samples.event("TOOL_CALL_START", toolCallId="a", toolCallName="login"),
        *pieces,
        samples.event("TOOL_CALL_END", toolCallId="a"),
        samples.event("TOOL_CALL_RESULT", toolCallId="a", content=REFUSAL),
        samples.event("RUN_FINISHED"),
    ]


def files():
    found = {name: lines(planted(items)) for name, items in samples.GROWING.items()}
    documents = {name: planted(each) for name, each in samples.DOCUMENTS.items()}
    failure = {"author": "a", "content": {"role": "model", "parts": [{"text": "Not Qq7-hush-0099."}]}}
    documents["adk"]["state"]["stripe_api_key"] = "Qq7-hush-0099"
    documents["adk"]["events"].append(failure)
    step = {"action": f"login --password {SECRET} {EMAIL}", "observation": REFUSAL}
    documents["swe-agent"] = {"environment": "e", "history": [], "trajectory": [step]}
    documents["tau-bench"] = {"task_id": 1, "traj": TALK}
    documents["otlp"] = spans.export(spans.span("tool", None, 1, 2, LOGIN, error=REFUSAL))
    return {
        **found,
        **{name: json.dumps(each).encode() for name, each in documents.items()},
        "ag-ui": lines(streamed_arguments()),
        "states": lines([{"login": json.dumps(ARGUMENTS)}, {"error": REFUSAL}]),
        "changes": lines([{"state": {}, "cause": {"input": ARGUMENTS}}, {"state": {"error": REFUSAL}}]),
    }


def test_each_format_of_import(server, tmp_path):
    for name, content in files().items():
        (tmp_path / name).mkdir()
        (tmp_path / name / f"{name}.json").write_bytes(content)
    formats = set()
    # Some samples name the same agent, so they cannot be imported at once.
    for prefix, names in [("one/", files().keys() - {"adk", "ag-ui"}), ("two/", {"adk", "ag-ui"})]:
        arguments = (*(tmp_path / name for name in names), "--prefix", prefix, *OPTIONS)
        first = imported(server, *arguments)
        formats |= set(first["formats"].values())
        again = imported(server, *arguments)
        assert (again["added"], again["known"], again["notes"]) == (0, first["added"], first["notes"])
        assert ADA in stored(server, prefix)
    assert formats == set(Format)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("import", "-", "--mask", "mail"), "no pattern 'mail'"),
        (("import", "-", "--mask", "id=[0-9"), "no regular expression"),
        (("import", "-", "--pseudonym", "email"), "need a key"),
        (("pseudonym", "email", "ada", "--pseudonym-key", KEY), "not one match"),
    ],
)
def test_a_bad_option_is_named(arguments, message, server):
    done = server.cli(*arguments)
    assert (done.returncode, message in done.stderr) == (1, True)
