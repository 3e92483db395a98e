import dataclasses
import json

import pytest

from statelog_schemas.errors import BrokenChain, InvalidInput, LimitExceeded, UnreadableRecord
from statelog_schemas.limits import STATE_BYTES_MAX
from statelog_schemas.record import (
    MUTATION,
    RecordCause,
    Ref,
    chain,
    decode_batch,
    decode_record,
    framing,
    record_hash,
)
from statelog_schemas.state.ops import Op
from tests.support.chains import Chain


def full_chain():
    return Chain("a", {"n": 0}, tags={"customer": "c-9"}).add(
        {"n": 1},
        intent="counted",
        cause=RecordCause("tool_call", "count", "call_1", "{}", "late"),
        ext={"k": "v"},
        clock={"b": 3},
        parents=[Ref("b", 3)],
        resources={"stock": "/n"},
    )


def test_a_record_survives_both_framings_and_a_batch():
    written = full_chain()
    assert decode_record(framing.confluent_framed(written.messages[1], 7)) == written.records[1]
    assert decode_batch(framing.join_batch(written.messages)) == written.records


def altered(value):
    """Every way to change one leaf of a field."""
    if isinstance(value, bool):
        yield not value
    elif isinstance(value, int | str):
        yield value + type(value)(1)
    elif isinstance(value, bytes):
        yield b"\1" * 32
    elif isinstance(value, dict):
        yield from ({key: other} for key, item in value.items() for other in altered(item))
        yield {key + "x": item for key, item in value.items()}
    elif isinstance(value, list):
        yield from ([other] for other in altered(value[0]))
        yield []
    else:
        for name in value._fields:
            yield from (value._replace(**{name: other}) for other in altered(getattr(value, name)))


def test_the_hash_covers_every_field():
    record = full_chain().records[1]
    names = [field["name"] for field in json.loads(MUTATION.text)["fields"] if field["name"] != "hash"]
    for name in names:
        for value in altered(getattr(record, name)):
            assert record_hash(dataclasses.replace(record, **{name: value})) != record.hash, (name, value)


@pytest.mark.parametrize(
    ("problem", "changes"),
    [
        ("gap", {"version": 2}),
        ("link", {"prev_hash": b"\1" * 32}),
        ("op", {"ops": [Op("replace", "/n", "5", "1")]}),
        ("anchor", {"ops": [Op("replace", "/n", "0", "2")]}),
        ("hash", {"intent": "edited"}),
    ],
)
def test_a_broken_record_is_named(problem, changes):
    first, second = full_chain().records
    second = dataclasses.replace(second, **changes)
    if problem != "hash":
        second.hash = record_hash(second)
    with pytest.raises(BrokenChain) as broken:
        chain.replay([first, second])
    assert (broken.value.problem, broken.value.version) == (problem, 1)


def test_a_reader_reaches_the_writers_head_from_any_anchor():
    written = Chain("a", {"items": []})
    for count in range(1, 200):
        written.add({"items": [f"{n:0500}" for n in range(count)]})
    anchors = [record.version for record in written.records if record.anchor]
    assert 2 < len(anchors) < 6
    for version in anchors:
        assert chain.replay(written.records[version:]) == written.head


def test_time_never_goes_back():
    written = Chain("a", 0).add(1, time_us=5)
    assert written.records[1].time_us == written.records[0].time_us


def test_a_state_at_the_limit_can_be_replaced_whole_but_not_exceeded():
    written = Chain("a", "x" * (STATE_BYTES_MAX - 2)).add("y" * (STATE_BYTES_MAX - 2))
    assert chain.replay(map(decode_record, written.messages)).state[0] == "y"
    with pytest.raises(LimitExceeded):
        written.add("y" * (STATE_BYTES_MAX - 1))


@pytest.mark.parametrize(
    "fields", [{"intent": "\ud800"}, {"intent": 5}, {"agent_id": ""}, {"time_us": 2**62}]
)
def test_a_record_that_readers_would_refuse_is_not_written(fields):
    with pytest.raises(InvalidInput):
        Chain("a", 0).add(1, **fields)


@pytest.mark.parametrize(
    "damage", [lambda m: b"", lambda m: b"{}", lambda m: m[:-1], lambda m: m + b"x", lambda m: m[:4] + m[5:]]
)
def test_damaged_bytes_are_unreadable_with_their_place(damage):
    good = full_chain().messages
    with pytest.raises(UnreadableRecord) as refusal:
        decode_batch(framing.join_batch([good[0], damage(good[1])]))
    assert refusal.value.index == 1
