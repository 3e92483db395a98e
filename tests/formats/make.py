"""Writes a sample of each stored format: python -m tests.formats.make FOLDER

For each release, add a folder and keep the old ones: every later release must open them all.
The signing key inside a sample guards nothing else.
"""

import shutil
import sys
import tempfile
from pathlib import Path

import statelog
from statelog_processors.core.stage import NoTable
from statelog_processors.core.stages import Stages
from statelog_processors.rules.loader import load_rules
from statelog_schemas.messages.alerts import encode_alert
from statelog_schemas.messages.dead_letters import DeadLetter, encode_dead_letter
from statelog_schemas.messages.summaries import encode_summary
from statelog_schemas.record import decode_record
from statelog_schemas.record.framing import join_batch
from tests.support import journals
from tests.support.server import Server, cli

STATE = {"stock": {"bolts": 7}, "seen": {(1, 2.0)}, "raw": b"\xff", "big": 2**70}


def write_journal(folder):
    with statelog.Log(journal=folder) as log:
        east, west = (
            log.agent(name, type="site", initial={"stock": {"bolts": 10}}) for name in ("east", "west")
        )
        one, other = (each.share("inventory", "/stock", merge={"": "counter"}) for each in (east, west))
        east.record(
            {**STATE, "stock": {"bolts": 9}}, "picked", cause=statelog.Cause("tool_call", "pick", "1", [1])
        )
        west.record({"stock": {"bolts": 8}})
        one.merge(other.deltas())
        east.checkpoint("merged")
        log.agent("erased", initial={})
        (folder / "token.txt").write_text(west.send(task="count"))
    return [message for name in ("east", "west", "erased") for message in journals.messages(folder, name)]


def write_topics(folder, messages):
    stages = Stages(load_rules(None), NoTable())
    for position, record in enumerate(map(decode_record, messages)):
        stages.agents.process(record, position, record.time_us)
    summaries = stages.agents.take_summaries()
    for summary in summaries:
        stages.groups.process(summary, 0, 0)
    topics = {
        "mutations": messages,
        "summaries": map(encode_summary, summaries),
        "alerts": map(encode_alert, stages.take_alerts()),
        "snapshots": [stages.agents.encode(each).value for each in stages.agents.live.values()],
        "groups": [stages.groups.encode(each).value for each in stages.groups.live.values()],
        "dead-letters": [encode_dead_letter(DeadLetter("statelog.mutations", 1, 2, 3, "Why.", b"k", b"v"))],
    }
    for name, values in topics.items():
        (folder / f"{name}.batch").write_bytes(join_batch(values))


def main(folder, scratch):
    folder.mkdir()
    messages = write_journal(scratch)
    for name in ("journal.db", "token.txt"):
        shutil.copy(scratch / name, folder)
    write_topics(folder, messages)
    with Server(scratch, quiet=True) as server:
        server.send(messages)
        for command in (
            ["stop", "west", "--reason", "It miscounts."],
            ["silence", "add", "--rule", "Loop", "--for", "1h", "--reason", "It is known."],
            ["token", "create", "agents", "--role", "write"],
            ["erase", "erased", "--yes", "--receipt", folder / "erasure.receipt"],
            ["seal", "--output", folder / "log.seal"],
            ["export", "east", "--output", folder / "east.statelog"],
        ):
            server.cli(*command).check_returncode()
        (folder / "log.key").write_text(server.cli("public-key").stdout)
        server.stop()
    cli("backup", folder / "data.tar.gz", "--data", server.data).check_returncode()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(sys.argv[1]).resolve(), Path(temporary))
