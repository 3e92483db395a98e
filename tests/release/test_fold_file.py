"""The fold's file as the first release left it, in the middle of every kind of trouble."""

import hashlib
import json
from contextlib import closing
from dataclasses import replace

import pytest

from statelog_schemas.record import Record, encode_record
from tests.support.audited import counting
from tests.support.chains import START_US, Chain
from tests.support.folding import Folding

pytestmark = pytest.mark.timeout(900)

RULES = """rules:
  - {alert: Fast, agents: {id: fast}, rate: {above: 5, per: 10s}}
  - {alert: Small, invariant: "!has(state.n) || state.n < 100"}
"""
OLD_FOLD = """
import json, pathlib, sys
from statelog_processors.local import LocalProcessor
from statelog_schemas.record import decode_record

folder = pathlib.Path(sys.argv[1])
processor = LocalProcessor(folder, folder / "rules.yml")
for position, message in enumerate(json.loads((folder / "records.json").read_text())):
    processor.process(decode_record(bytes.fromhex(message)), position, int(sys.argv[2]))
print(json.dumps([(each.rule, each.id) for each in processor.take_alerts()]))
processor.save(everything=True)
"""


def test_windows_alerts_gaps_branches_and_erasures_carry_over(release, tmp_path):
    fast, gapped, forked, erased = (
        counting(name, 5, step_us=1000) for name in ("fast", "gap", "fork", "gone")
    )
    rival, high, robbed = forked.branch(2).add({"n": -1}), Chain("high", {"n": 100}), counting("robbed", 1)
    stray = Chain("robbed", {}, writer="stranger")
    stray.head = replace(stray.head, version=10**12)
    text = "the same words " * 100_000
    ended = Chain("ended", {"text": text}).add({"text": text}, kind="end")
    messages = [
        *fast.messages[:4], *gapped.messages[:2], *gapped.messages[3:], *forked.messages, rival.messages[-1],
        *high.messages, *robbed.messages, stray.add({}, anchor_reason="size").messages[-1], *ended.messages,
        *erased.messages, encode_record(Record(agent_id="gone", kind="erase", time_us=START_US)),
    ]  # fmt: skip
    (tmp_path / "rules.yml").write_text(RULES)
    (tmp_path / "records.json").write_text(json.dumps([message.hex() for message in messages]))
    (tmp_path / "old.py").write_text(OLD_FOLD)
    opened = dict(release.run(tmp_path / "old.py", tmp_path, START_US))
    file, plain_hash = tmp_path / "snapshots.sqlite", hashlib.sha256(b"gone").hexdigest().encode()
    assert plain_hash in b"".join(each.read_bytes() for each in tmp_path.glob("snapshots.*"))

    with closing(Folding(tmp_path, RULES)) as fold:
        fold.position = len(messages)
        assert fold.feed(*fast.records[4:]) == [("Fast", "firing", 5)]
        assert fold.feed(high.add({"n": 1}).records[-1]) == [("Small", "resolved", 0)]
        assert fold.alerts[-1].id == opened["Small"]
        assert (fold.feed(gapped.records[2]), fold.state("gap")) == ([], {"n": 5})
        assert fold.feed(*rival.add({"n": 100}, anchor_reason="size").records) == [("Small", "firing", 4)]
        assert fold.state("fork") == {"n": 5}
        fold.feed(robbed.add({"n": 2}, anchor_reason="size").records[-1])
        assert fold.state("robbed") == {"n": 2}
        assert fold.feed(ended.add({"text": text, "n": 100}).records[-1]) == [("Small", "firing", 2)]
        fold.restart()
        fold.feed(*erased.records)
        assert fold.agent("gone") is None
        assert fold.wait(60) == [("Fast", "resolved", 5)]
    assert plain_hash not in file.read_bytes()
    assert file.stat().st_size < len(text) / 10
