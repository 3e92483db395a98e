"""Whatever the input, a reader gives an answer or one of our errors."""

import io
import json
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from statelog_processors.core.backtest import backtest
from statelog_processors.rules.loader import load_rules, parse_rules
from statelog_processors.rules.source import RulesError
from statelog_schemas.errors import PatchError, UnreadableRecord
from statelog_schemas.record import RecordCause, Ref, decode_any, decode_record, envelope_problem, record_hash
from statelog_schemas.record.framing import confluent_framed
from statelog_schemas.record.masking import Secrets
from statelog_schemas.record.plain_avro import read_plain
from statelog_schemas.state import pointer
from statelog_server.ingest.importing.formats import Format
from statelog_server.ingest.importing.importer import Builder, Options
from tests.server.test_import import ANTHROPIC, CHANGES, OPENAI
from tests.support.chains import Chain

RULES = (Path(__file__).parents[1] / "processors/kinds.yml").read_bytes().replace(b"python:", b"immutable:")
CHAIN = (
    Chain("é", {"n": 0, "s": "x" * 70}, tags={"a": "b"})
    .add({"n": 1, "s": "x" * 200}, intent="i" * 70, cause=RecordCause("tool_call", "t", "1", "{}"))
    .add({"s": ""}, tags={}, imported=True)
    .add({"s": ""}, ext={"k": "v", "\x02": "w"}, clock={"o": 1, "\x02": -70}, parents=[Ref("o", 9000)])
    .add({"s": "é" * 30}, kind="end", resources={"r": "/s"})
)
MESSAGES = [*CHAIN.messages, confluent_framed(CHAIN.messages[1], 7)]


@st.composite
def damaged(draw, samples, pieces):
    content = draw(st.sampled_from(samples))
    for _ in range(draw(st.integers(0, 3))):
        at = draw(st.integers(0, len(content)))
        content = content[:at] + draw(pieces) + content[at + draw(st.integers(0, 2)) :]
    return content


def outcome(decode, message):
    try:
        record = decode(message)
    except UnreadableRecord:
        return None
    return None if envelope_problem(record) else record


def test_every_changed_byte_reads_as_fastavro_reads_it():
    for message in MESSAGES:
        assert decode_record(message) == decode_any(message)
        assert read_plain(message) is not None
        for at in range(len(message) - 60):
            for byte in (0, 1, 2, 3, 4, 30, 127, 128, 255):
                changed = message[:at] + bytes([byte]) + message[at + 1 :]
                assert outcome(decode_record, changed) == outcome(decode_any, changed), (at, byte)


@settings(max_examples=1000)
@given(damaged(MESSAGES, st.binary(max_size=3) | st.just(b"\xfe" * 9 + b"\x01")))
def test_the_decoder_and_the_fold(message):
    record = outcome(decode_record, message)
    assert record == outcome(decode_any, message)
    if record is not None:
        record.hash = record_hash(record)
        assert all(alert.rule != "RuleFailed" for alert in backtest(DEFAULTS, [CHAIN.records[0], record]))


DEFAULTS = load_rules(None)


@given(st.text("/~01a*-\0é", max_size=12))
def test_the_path_parser(path):
    with suppress(PatchError):
        assert pointer.join(pointer.parse(path)) == path


@settings(max_examples=300)
@given(
    damaged(
        [b"rules:\n" + line for line in RULES.splitlines() if line.startswith(b"  - {")],
        st.sampled_from(
            [
                b"{",
                b"}",
                b"[",
                b"]",
                b":",
                b",",
                b"*a",
                b"&a ",
                b"!!",
                b"'",
                b"-1",
                b"1e999",
                b"\xff",
                b"\n",
                b"~",
                b"",
            ]
        ),
    )
)
def test_the_rules_loader(content):
    try:
        assert parse_rules(content).rules
    except RulesError as mistake:
        assert mistake.line >= 1


EVENTS = [
    {"type": "RUN_STARTED", "threadId": "t"},
    {"type": "STATE_SNAPSHOT", "snapshot": {}, "timestamp": 5},
]
EVENTS += [
    {"type": f"TOOL_CALL_{step}", "toolCallId": "c", "delta": "{}"} for step in ("START", "ARGS", "END")
]
DOCUMENTS = [
    [json.loads(line) | {"cause": {"name": "t"}, "tags": {"a": "b"}} for line in CHANGES.splitlines()],
    {"messages": OPENAI, "id": "c", "created": 1772355660},
    ANTHROPIC,
    {"task_id": 1, "traj": OPENAI, "info": {"task": {}}},
    {"history": OPENAI, "trajectory": [{"action": "ls", "state": "{}"}], "environment": "e"},
    [*EVENTS, {"type": "STATE_DELTA", "delta": [{"op": "add", "path": "/a", "value": 1}]}],
]
ODD_VALUES = [None, True, -1, 1e300, float("nan"), "", "\ud800", "9" * 30, [], [None], {}, {"role": 1}]


def variations(value):
    """The value with one part of it replaced, in every way."""
    yield from ODD_VALUES
    if type(value) is dict:
        yield from ({**value, key: other} for key, item in value.items() for other in variations(item))
    elif type(value) is list:
        for at, item in enumerate(value):
            yield from ([*value[:at], other, *value[at + 1 :]] for other in variations(item))


def imported(content, chosen=None):
    results = []
    Builder(Options(Secrets(["password"]), chosen), results.append, results.append).read(
        io.BytesIO(content), "f", "s"
    )
    return results


@pytest.mark.parametrize("document", DOCUMENTS)
def test_the_importers_on_odd_values(document):
    assert not any(type(each) is str for each in imported(json.dumps(document).encode()))
    assert all(imported(json.dumps(variation).encode()) for variation in variations(document))
    assert all(
        imported(json.dumps(value).encode(), chosen) for chosen in Format for value in (document, *ODD_VALUES)
    )


@settings(max_examples=300)
@given(damaged([CHANGES.encode(), json.dumps(OPENAI, indent=1).encode()], st.binary(max_size=2)))
def test_the_importers_on_damaged_files(content):
    assert imported(content)
