"""What an earlier release stored still opens whole. make.py wrote the samples."""

import shutil
from pathlib import Path

import pytest

import statelog
from statelog.history.integrity import verify_export, verify_receipt
from statelog_processors.core.agent_format import decode_agent
from statelog_processors.core.stage import NoTable
from statelog_processors.core.stages import Stages
from statelog_processors.rules.loader import load_rules
from statelog_schemas.messages.alerts import decode_alert
from statelog_schemas.messages.dead_letters import decode_dead_letter
from statelog_schemas.messages.summaries import decode_summary
from statelog_schemas.record import chain, decode_record
from statelog_schemas.record.framing import split_batch
from statelog_schemas.state import values
from tests.formats.make import STATE
from tests.support.server import Server, cli

pytestmark = pytest.mark.parametrize(
    "sample", sorted(Path(__file__).parent.glob("[0-9]*")), ids=lambda path: path.name
)


def test_topics(sample):
    def read(name, decode):
        return [decode(message) for message in split_batch((sample / f"{name}.batch").read_bytes())]

    head = chain.replay(each for each in read("mutations", decode_record) if each.agent_id == "east")
    assert values.decode(head.state) == STATE
    assert read("snapshots", decode_agent)[0].fold.head == head
    assert [(each.rule, each.status) for each in read("alerts", decode_alert)][-1] == ("Conflict", "resolved")
    assert {each.group for each in read("summaries", decode_summary)} > {"site", "inventory"}
    rules = load_rules(None)
    for group in read("groups", Stages(rules, NoTable()).groups.decode):
        assert rules.by_key[group.rule_key].group_rule.restore(group.memory)
    assert [each.value for each in read("dead-letters", decode_dead_letter)] == [b"v"]


def test_a_journal_and_a_token(sample, tmp_path):
    shutil.copy(sample / "journal.db", tmp_path)
    with statelog.Log(journal=tmp_path) as log:
        east = log.agent("east")
        assert east.state == STATE
        assert east.share("inventory", "/stock", merge={"": "counter"}).seen == {"east": 2, "west": 2}
        assert east.receive((sample / "token.txt").read_text()) == 5


def test_a_data_folder_a_seal_an_export_and_a_receipt(sample, tmp_path):
    key, seal = sample / "log.key", sample / "log.seal"
    assert verify_export(sample / "east.statelog", key, seal=seal).ok
    assert verify_receipt(sample / "erasure.receipt", key).records == 1
    server = Server(tmp_path)
    assert cli("restore", sample / "data.tar.gz", "--data", server.data).returncode == 0
    with server:
        history = statelog.History(server.url)
        assert history.state("east", checkpoint="merged") == STATE
        result = history.verify(seal=seal, key=key)
        assert (result.problems, result.agents, result.erased_agents) == ([], 2, 1)
        if sample.name != "1":
            assert [(each["action"], each["target"]) for each in history.directives()] == [("stop", "west")]
            assert history.sql("SELECT rule FROM silences") == [{"rule": "Loop"}]
            assert history.sql("SELECT count() AS n FROM access WHERE action = 'export'") == [{"n": 1}]
            assert [each["name"] for each in history.tokens()] == ["agents"]
