"""Each stored record shows who delivered it, by whichever way it came."""

import json
import random
import sqlite3
from contextlib import closing

import pytest
import urllib3

import statelog
from statelog_infra.sender import Sender
from statelog_schemas.messages.principals import NAME_HEADER, PROOF_HEADER, PrincipalClaim, vouching_headers
from statelog_schemas.record import encode_record, record_hash
from statelog_schemas.record.framing import join_batch
from statelog_server.runtime.pipeline.store_writer import StoreWriter
from statelog_sinks.clickhouse.vouching import vouching_keys
from tests.support.chains import Chain
from tests.support.spans import agent, chat, export, span
from tests.support.tokens import ADMIN_TOKEN, admin_of, guarded_server, make_token

SPANS = [span("chat", "run", 1, 2, chat("Hello.", "Hi.")), span("run", None, 0, 3, agent())]


def principals(server):
    server.settle()
    query = "SELECT agent_id, groupUniqArray(principal) AS names FROM mutations GROUP BY agent_id"
    return {row["agent_id"]: sorted(row["names"]) for row in admin_of(server).sql(query)}


def post(server, path, token, **options):
    headers = {"Authorization": f"Bearer {token}", "Content-Type": "application/json"}
    assert urllib3.request("POST", server.url + path, headers=headers, **options).status == 200


def test_every_way_in_names_its_token(tmp_path, mode):
    with guarded_server(tmp_path / "server", "--write-token", "w", "--span-wait", "0s", **mode) as server:
        ways = ("sdk", "lease", "json", "otlp", "import", "late")
        tokens = {way: make_token(server, "write", f"by-{way}") for way in ways}
        with statelog.Log(server.url, token=tokens["sdk"], journal=tmp_path / "journal") as log:
            log.agent("sdk", initial={}).record({"large": random.Random(1).randbytes(1_500_000).hex()})
            assert log.flush(timeout=60)
        with statelog.Log(server.url, token=tokens["lease"], journal=None) as log:
            log.agent("lease", initial={}, exclusive=True).record({"n": 1})
        post(server, "/v1/mutations", tokens["json"], json={"agent": "json", "state": {"n": 0}})
        post(server, "/v1/mutations", "w", json={"agent": "json", "state": {"n": 1}})
        post(server, "/v1/traces", tokens["otlp"], json=export(*SPANS))
        (chat := tmp_path / "chat.json").write_text(json.dumps([{"role": "user", "content": "Hello"}]))
        assert server.cli("import", chat, STATELOG_TOKEN=tokens["import"]).returncode == 0
        twice = join_batch(Chain("twice", {}).messages)
        for token in (ADMIN_TOKEN, tokens["late"]):
            post(server, "/v1/records", token, body=twice)

        found = principals(server)
        assert {name: found.pop(name) for name in ("sdk", "lease", "json", "twice")} == {
            "sdk": ["by-sdk"],
            "lease": ["by-lease"],
            "json": ["by-json", "flag:write"],
            "twice": ["flag:admin"],
        }
        assert sorted(found.values()) == [["by-import"], ["by-otlp"]]
        admin = admin_of(server)
        assert [entry.principal for entry in admin.log("json")] == ["by-json", "flag:write"]
        assert admin.blame("json", "/n")[-1].principal == "flag:write"
        assert "by by-json" in server.cli("log", "json", STATELOG_TOKEN=ADMIN_TOKEN).stdout

        if kafka := mode.get("kafka"):
            honest, *others = (Chain(name, {}).messages[0] for name in ("plain", "says", "forges", "odd"))
            name, proof = (NAME_HEADER, b"by-sdk"), (PROOF_HEADER, bytes(16))
            headers = [[name], [name, proof], [(NAME_HEADER, b"a\n\xff"), ("other", None)]]
            sent = [(b"plain", honest), *((b"k", *each) for each in zip(others, headers, strict=True))]
            Sender(kafka).send(kafka.mutations, sent)
            found = principals(server)
            assert [found[name] for name in ("plain", "says", "forges", "odd")] == [
                ["kafka"],
                ["kafka:by-sdk"],
                ["kafka:by-sdk"],
                ["kafka:a?\ufffd"],
            ]
        admin.seal()
        assert admin.verify().problems == []


def test_a_proof_fits_one_name_one_message_and_one_key(store):
    key, headers = bytes(32), vouching_headers(bytes(32), "ops", b"message")
    assert PrincipalClaim.of(headers, b"message").principal([b"other", key]) == "ops"
    assert PrincipalClaim.of(headers, b"another").principal([key]) == "kafka:ops"
    assert PrincipalClaim.of([*headers, (NAME_HEADER, b"root")], b"message").principal([key]) == "kafka:root"
    assert PrincipalClaim.of(headers, b"message").principal(vouching_keys(store.engine)) == "kafka:ops"


def test_the_principal_is_in_neither_the_bytes_nor_the_hash():
    chain = Chain("a", {})
    chain.records[0].principal = "ops"
    assert encode_record(chain.records[0]) == chain.messages[0]
    assert record_hash(chain.records[0]) == chain.records[0].hash


@pytest.mark.parametrize("is_old", [False, True])
def test_what_a_crash_left_in_the_intake_file_keeps_its_principals(store, tmp_path, is_old):
    chain, path = Chain("a", {"n": 0}).add({"n": 1}).add({"n": 2}), tmp_path / "intake.sqlite"
    names = ["", "", ""] if is_old else ["one", "one", "two"]
    if is_old:
        with closing(sqlite3.connect(path)) as db, db:
            db.execute(
                "CREATE TABLE batches (position INTEGER PRIMARY KEY, arrival_us INTEGER, messages BLOB)"
            )
            db.execute("INSERT INTO batches VALUES (0, 1, ?)", (join_batch(chain.messages),))
    else:
        for record, name in zip(chain.records, names, strict=True):
            record.principal = name
        with closing(StoreWriter(path, store, None, lambda _: None)) as writer:
            writer.write(chain.records, chain.messages)
    StoreWriter(path, store, None, lambda _: None).close()
    assert store.engine.rows("SELECT principal FROM mutations ORDER BY version") == [[name] for name in names]
