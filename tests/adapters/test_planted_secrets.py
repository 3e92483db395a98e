"""A secret that passes through a real framework reaches neither the journal nor the server's files."""

import json

import pytest
from opentelemetry.sdk.trace.export import SimpleSpanProcessor

import statelog
from tests.adapters.test_over_otlp import exporter, traced
from tests.support.disk import files_holding
from tests.support.frameworks import Say, Use, driver

PASSWORD, REFRESH, EMAIL, KEY = 'Zx81"hush-4417', "rt-55aa-hush-90", "ada.lovelace@example.com", "k" * 16


def login(user: str, db_password: str) -> dict:
    """Sign in."""
    return {"user": user, "refreshToken": REFRESH, "next_page_token": "page-0002"}


def unlock(passphrase: str) -> str:
    """Open the safe."""
    raise ValueError(f"{passphrase!r} is wrong, and so is {REFRESH}.")


def converse(framework, log, agent_id):
    replies = [
        Use(("login", {"user": EMAIL, "db_password": PASSWORD})),
        Use(("unlock", {"passphrase": PASSWORD})),
        Say(f"I tried {PASSWORD}."),
        Use(("research", {"request": f"Look up {REFRESH}."})),
        Say("Nobody knows."),
    ]
    helper = [Say(f"Nothing on {REFRESH}.")]
    agent = driver(framework, log, agent_id, replies, tools=(login, unlock), helper=helper)
    agent.say(f"I am {EMAIL}.")
    agent.say("Ask around.")


def check(history, agent_id, server):
    query = f"SELECT * FROM calls WHERE agent_id = '{agent_id}' AND kind = 'tool_call' ORDER BY version"
    signed_in, refused, _ = history.sql(query)
    assert "db_password" in signed_in["input"]
    assert "page-0002" in signed_in["output"]
    assert "'[masked]' is wrong, and so is [masked]." in refused["error"]
    assert files_holding(server.data, "page-0002")
    assert files_holding(server.data, "hush") == []
    return json.loads(signed_in["input"])


def test_from_an_adapter(framework, module_server, history, agent_id, tmp_path, no_warnings):
    with statelog.Log(module_server.url, journal=tmp_path, pseudonyms=["email"], pseudonym_key=KEY) as log:
        converse(framework, log, agent_id)
        assert files_holding(tmp_path, "page-0002")
        assert files_holding(tmp_path, "hush", "lovelace", KEY) == []
    assert check(history, agent_id, module_server)["user"] == statelog.pseudonym("email", EMAIL, KEY)
    rewrites = f"SELECT * FROM mutations WHERE agent_id = '{agent_id}' AND kind = 'migrate'"
    assert history.sql(rewrites) == []


def test_from_an_adapter_with_no_options(framework, log, module_server, history, agent_id, tmp_path):
    converse(framework, log, agent_id)
    assert files_holding(tmp_path, "hush") == []
    assert check(history, agent_id, module_server)["user"] == EMAIL


@pytest.mark.parametrize("traced_framework", ["pydantic_ai", "langgraph"])
def test_over_otlp(traced_framework, module_server, history, agent_id):
    with traced(traced_framework, SimpleSpanProcessor(exporter(module_server))):
        converse(traced_framework, None, agent_id)
    assert check(history, agent_id, module_server)["user"] == EMAIL
