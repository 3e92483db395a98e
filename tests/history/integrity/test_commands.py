"""The commands, against `statelog serve` as a process."""

import json

import pytest

import statelog
from statelog.http import Http
from statelog_schemas.errors import NotAllowed
from tests.support.audited import counting
from tests.support.chains import Chain
from tests.support.disk import files_holding
from tests.support.programs import eventually
from tests.support.server import Server, cli

SECRET = "Zq7-Wintermute"


def output(done, status=0):
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout + done.stderr


def test_seal_verify_export_back_up_and_restore(server, tmp_path):
    chain = counting("loan/17", 3)
    server.send(chain.messages)
    seal, key, export, archive = (tmp_path / name for name in ("a.seal", "a.key", "a.statelog", "a.tar.gz"))
    output(server.cli("seal", "--output", seal))
    key.write_text(output(server.cli("public-key")))
    output(server.cli("export", "loan/17", "--output", export))
    lines = output(cli("verify-export", export, "--key", key, "--seal", seal, "--records")).splitlines()
    assert [json.loads(line)["hash"] for line in lines] == [record.hash.hex() for record in chain.records]

    assert "Stop it first" in output(cli("backup", archive, "--data", server.data), 1)
    server.stop()
    output(cli("backup", archive, "--data", server.data))
    server.data.rename(tmp_path / "moved")
    copy = Server(tmp_path / "copy")
    output(cli("restore", archive, "--data", copy.data))
    with copy:
        copy.send(chain.add({"n": 4}).messages)
        assert "OK: 5 records of 1 agent" in output(copy.cli("verify", "--seal", seal, "--key", key))
        copy.send(chain.branch(1).add({"n": 20}).messages)
        assert "version 2 of agent 'loan/17'" in output(copy.cli("verify", "loan/17"), 1)


def test_erasure_reaches_the_whole_data_folder(pipeline, tmp_path):
    history = statelog.History(pipeline.url)
    other = counting("other", 2)
    customer = Chain(f"id-{SECRET}", {"name": SECRET}, tags={"customer": SECRET}).add(
        {SECRET: 1}, intent=SECRET
    )
    messages = other.messages + customer.messages + customer.branch(0).add({"name": SECRET * 2}).messages[1:]
    pipeline.send(messages)
    eventually(history.alerts)
    if not pipeline.kafka:
        eventually(
            lambda: {"clickhouse", "fold"} <= {p.parts[0] for p in files_holding(pipeline.data, SECRET)}
        )

    erase = ("erase", "--tag", f"customer={SECRET}", "--receipt", tmp_path / "receipt")
    assert "Add --yes" in output(pipeline.cli(*erase, input=""), 1)
    assert "Erased 1 agent, with 3 records" in output(pipeline.cli(*erase, "--yes"))
    assert files_holding(pipeline.data, SECRET) == []
    receipt = output(cli("verify-receipt", tmp_path / "receipt", "--key", history.public_key()))
    assert f"id-{SECRET}" in receipt
    assert ("mutations" in receipt and "until about" in receipt) == bool(pipeline.kafka)

    pipeline.stop()
    pipeline.start()
    pipeline.send(messages + other.add({"n": 3}).messages)
    history.seal()
    result = history.verify()
    assert (result.problems, result.records, result.unsealed_records, result.erased_agents) == ([], 4, 0, 1)
    assert history.alerts() == []
    pipeline.stop()
    assert files_holding(pipeline.data, SECRET) == []


def test_timers_seal_and_expire_and_only_an_admin_may_do_so(tmp_path):
    options = ("--seal-every", "1s", "--retention", "1s", "--read-token", "r", "--write-token", "w")
    with Server(tmp_path, *options, token="w") as server:
        server.send(counting("old", 5, anchors=[3], start_us=10**15).messages)
        history = statelog.History(server.url, token="r")
        # Records that arrive as a round begins may be cut before they are sealed.
        eventually(lambda: (result := history.verify()).cut_agents and not result.unsealed_records)
        result = history.verify()
        assert (result.problems, result.records, result.unsealed_records) == ([], 3, 0)
        assert history.state("old", version=3) == {"n": 3}
        for token in "rw":
            for path, body in (("seal", None), ("erase", {"agents": ["old"]}), ("expire", {"before": "now"})):
                with pytest.raises(NotAllowed, match="admin"):
                    Http(server.url, token).request("POST", f"/v1/{path}", json=body)
