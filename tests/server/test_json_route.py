import json
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import statelog
from tests.support.disk import files_holding
from tests.support.programs import require


def post(server, **body):
    return json.loads(server.http.request("POST", "/v1/mutations", json=body))


def test_states_and_patches_with_versions_and_keys(pipeline):
    post(pipeline, agent="a", type="loan", state={"n": 0, "api_key": "sk-0001"}, expected_version=-1)
    step = {"agent": "a", "patch": [{"op": "add", "path": "/items", "value": [1]}], "idempotency_key": "k"}
    first = post(pipeline, **step, expected_version=0)
    assert (first["version"], first["logged"]) == (1, True)
    cause = {"kind": "tool_call", "name": "count", "input": {"password": "hunter22"}}
    assert post(pipeline, agent="a", state={"n": 1.0}, intent="counted", cause=cause)["version"] == 2
    assert post(pipeline, agent="a", state={"n": 1.0})["logged"] is False
    assert post(pipeline, **step, expected_version=0) == first | {"logged": False}
    for body, error, words in [
        ({**step, "patch": []}, statelog.Conflict, "another request"),
        ({"agent": "a", "state": {}, "expected_version": 1}, statelog.Conflict, "is at version 2"),
        ({"agent": "a", "patch": [{"op": "remove", "path": "/x"}]}, statelog.PatchError, "Operation 0"),
        ({"agent": "b", "patch": []}, statelog.UnknownAgent, "whole state"),
        ({"agent": "a", "stat": {}}, statelog.InvalidInput, "stat"),
    ]:
        with pytest.raises(error, match=words):
            post(pipeline, **body)
    with ThreadPoolExecutor(4) as pool:
        versions = pool.map(lambda n: post(pipeline, agent="a", state={"n": n})["version"], range(10, 14))
    assert sorted(versions) == [3, 4, 5, 6]
    history = statelog.History(pipeline.url)
    history.sync()
    assert history.state("a", 1) == {"n": 0, "api_key": statelog.Masked(), "items": [1]}
    assert history.blame("a", "/n")[1].cause.input == {"password": statelog.Masked()}
    assert [row["agent_type"] for row in history.agents()] == ["loan"]
    assert history.verify().ok


def test_the_native_producer_writes_records_that_verify(module_server):
    example = Path(__file__).parents[2] / "examples" / "native_producer.mjs"
    subprocess.run([require("node", install="Node.js"), example, module_server.url], check=True)
    history = statelog.History(module_server.url)
    [agent] = history.agents()
    assert agent["version"] > 0
    assert history.verify().ok


def test_calls_and_runs_can_be_posted_and_an_erasure_takes_the_latest_state_too(server, tmp_path):
    calls = [
        {
            "kind": "llm_call",
            "name": "gpt-4o",
            "output": "Hi",
            "usage": {"input_tokens": 9, "output_tokens": 1},
        },
        {"kind": "tool_call", "name": "pay", "input": {"n": 5}, "error": "Declined"},
    ]
    body = {
        "agent": "a",
        "state": {"who": "kim-0001"},
        "cause": calls,
        "run": {"id": "1", "status": "failed"},
    }
    server.http.request("POST", "/v1/mutations", json=body)
    history = statelog.History(server.url)

    assert history.sql("SELECT name, output, error, cost_usd > 0 AS priced FROM calls ORDER BY name") == [
        {"name": "gpt-4o", "output": '"Hi"', "error": "", "priced": 1},
        {"name": "pay", "output": "", "error": "Declined", "priced": None},
    ]
    assert history.sql("SELECT status FROM runs") == [{"status": "failed"}]
    assert history.sql("SELECT state FROM states") == [{"state": '{"who":"kim-0001"}'}]
    assert "gpt-4o" in server.cli("fleet", "usage", "--by", "model").stdout

    assert server.cli("erase", "a", "--yes", "--receipt", tmp_path / "receipt").returncode == 0
    assert history.sql("SELECT state FROM states") == []
    assert files_holding(server.data, "kim-0001") == []
