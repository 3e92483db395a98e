"""Finding text in the log, held against a plain search of every state."""

import json
import random
import unicodedata
from dataclasses import replace
from urllib.parse import quote

import pytest

from statelog_history.queries import text_search
from statelog_history.queries.streamed_text import streaming_agents_sql
from statelog_history.queries.text_pattern import TextPattern
from statelog_history.queries.text_search import find_text
from statelog_history.reader import Reader
from statelog_schemas.errors import InvalidInput
from statelog_schemas.messages.alerts import divergence_alert
from statelog_schemas.record import Record, RecordCause, Ref, chain
from statelog_schemas.record.calls import CALLS
from statelog_schemas.state.ops import Op, apply_ops
from tests.support.chains import START_US, Chain
from tests.support.stores import put

MAIL = "kim@example.com"


def places(store, text, *conditions):
    hits = find_text(Reader(store), TextPattern(text), *conditions)
    return [(hit.agent_id, hit.version, hit.part, hit.path) + ("branch",) * hit.on_branch for hit in hits]


def apply(agent, *ops):
    """Log exactly these ops, each given as its name, path, old value and new value."""
    ops = [Op(op, path, *("" if v is None else json.dumps(v) for v in values)) for op, path, *values in ops]
    record = Record(**agent.common, time_us=agent.head.time_us + agent.step_us, ops=ops)
    agent.head, _ = chain.extend(agent.head, record, apply_ops(agent.head.state, ops))
    agent.records.append(record)
    agent.states.append(agent.head.state)
    return agent


def stream(agent, path, pieces):
    for piece in pieces:
        apply(agent, ("append", path, None, piece))
    return agent


def test_text_is_found_wherever_a_record_or_an_alert_holds_it(store):
    loud = MAIL.upper()
    calls = json.dumps([{"output": json.dumps({"to": [loud]})}, {"input": json.dumps({"cc": MAIL})}])
    tagged = Chain("tagged", {}, tags={"user": MAIL}).add({"n": 1}).add({"n": 2}, anchor_reason="size")
    main = Chain("branched", {"n": 0}).add({"n": 1})
    put(
        store,
        Chain("initial", {"a/b": [f"To {loud}."]}).add(
            {"a/b": [f"To {loud}."], "n": 1}, anchor_reason="size"
        ),
        Chain("removed", {}).add({"to": MAIL}).add({}),
        Chain("key", {"by": {}}).add({"by": {MAIL: {"n": 1}}}).add({"by": {MAIL: {"n": 2}}}),
        Chain("called", {}).add({}, cause=RecordCause(error=f"No {MAIL}"), ext={CALLS: calls, "note": MAIL}),
        Chain("child", {}).add({}, parents=[Ref(f"of-{MAIL}", 0)], intent=f"Wrote to {MAIL}"),
        Chain("near", {"a": "kim@example.org", "b": "kim", "c": "@example.com"}),
        stream(Chain("streamed", {"t": "To ki"}), "/t", ["m@", "EXAMPLE", ".com", " now"]),
        tagged,
        main,
        main.branch(0).add({"n": MAIL}),
    )
    put(store, tagged)
    alert = replace(divergence_alert("near", "test", 0, START_US), values=json.dumps({"to": MAIL}))
    store.insert_alerts([alert])
    store.engine.insert("acknowledgement_log", ["alert_id", "agent_id", "reason"], [[alert.id, "near", MAIL]])
    assert places(store, MAIL) == [
        ("branched", 1, "state", "/n", "branch"),
        ("called", 1, "output", "/to/0"),
        ("called", 1, "error", ""),
        ("called", 1, "input", "/cc"),
        ("called", 1, "metadata", "/note"),
        ("child", 1, "intent", ""),
        ("child", 1, "id", "/parents"),
        ("initial", 0, "state", "/a~1b/0"),
        ("key", 1, "state", f"/by/{MAIL}"),
        ("near", 0, "alert", "/values/to"),
        ("near", 0, "alert", "/acknowledged"),
        ("removed", 1, "state", "/to"),
        ("removed", 2, "removed", "/to"),
        ("streamed", 3, "state", "/t"),
        ("tagged", 0, "tags", "/user"),
    ]
    assert places(store, MAIL, "agent_id IN ('near', 'tagged')", "0") == [("tagged", 0, "tags", "/user")]


@pytest.mark.parametrize("text", ['Zoë "Z" O\'Neil', "Иван Петров", "C:\\\\a/b~\n😀", "100% (x)* %(y)s", "é"])
def test_every_usual_spelling_is_found_whole_and_in_pieces(chdb_store, text):
    once = json.dumps({"name": text})
    spellings = [text.swapcase(), once, json.dumps(once), once.replace("/", "\\/")]
    spellings += [unicodedata.normalize("NFD", text), quote(text, safe="\\")]
    agents = []
    for number, each in enumerate(spellings):
        agents.append(Chain(f"{number}-whole", {"t": each}))
        agents.append(stream(Chain(f"{number}-letters", {"t": ""}), "/t", each))
        for at in range(1, len(each)):
            agents.append(stream(Chain(f"{number}-at-{at}", {"t": each[:at]}), "/t", [each[at:]]))
    put(chdb_store, *agents, Chain("other", {"t": text[1:]}))
    assert {place[0] for place in places(chdb_store, text)} == {each.records[0].agent_id for each in agents}


def test_numbers_count_and_the_syntax_of_json_does_not(chdb_store):
    put(chdb_store, Chain("a", {"phone": 5551234, "text": "one\nkim", "flag": True}))
    assert places(chdb_store, "55123") == [("a", 0, "state", "/phone")]
    assert places(chdb_store, "nkim") == places(chdb_store, '"text":') == places(chdb_store, "true") == []
    assert places(chdb_store, "é" * 200) == []
    for bad, why in ((" ", "blank"), ("x" * 201, "at most 200"), ("\ud800", "surrogate")):
        with pytest.raises(InvalidInput, match=why):
            TextPattern(bad)


def random_edits(agent, chance, steps):
    for _ in range(steps):
        texts, piece = agent.head.state["texts"], "".join(chance.choices("abAB-", k=chance.randint(1, 4)))
        at, kind = chance.randrange(len(texts)), chance.random()
        path, text = f"/texts/{at}", texts[at]
        if kind < 0.1:
            apply(agent, ("add", path, None, piece))
        elif kind < 0.15 and len(texts) > 1:
            apply(agent, ("remove", path, text, None))
        elif kind < 0.2:
            apply(agent, ("replace", path, text, piece))
        elif kind < 0.3 and len(text) > 1:
            apply(agent, ("trim", path, text[-1], None))
        else:
            apply(agent, ("append", path, None, piece))
    return agent


def test_streams_that_shift_are_trimmed_and_branch_give_what_a_search_of_every_state_does(
    chdb_store, monkeypatch
):
    monkeypatch.setattr(text_search, "CANDIDATES_PER_QUERY", 40)
    chance, lines = random.Random(5), []
    for number in range(300):
        lines.append(
            main := random_edits(Chain(f"{number:03}", {"texts": ["a"]}), chance, chance.randint(2, 12))
        )
        if number % 4 == 0:
            lines.append(random_edits(main.branch(1), chance, 6))
    put(chdb_store, *lines)
    put(chdb_store, *lines[:50])
    for text in ("aab", "ab-ab", "abbaba", "-a-b", "aabbaab", "b--"):
        first = {}
        for line in lines:
            for record, state in zip(line.records, line.states, strict=True):
                if any(text in each.lower() for each in state["texts"]):
                    first[record.agent_id] = min(record.version, first.get(record.agent_id, 99))
        assert 3 < len(first) < 250
        assert {name: version for name, version, *_ in reversed(places(chdb_store, text))} == first, text


def test_pieces_after_a_gap_are_still_joined(chdb_store):
    agent = stream(Chain("a", {"t": ""}), "/t", ["lost ", "kim@", "example", ".com"])
    put(chdb_store, agent.records[:1], agent.records[2:])
    assert places(chdb_store, MAIL) == [("a", 4, "state", "/t")]


def test_an_agent_that_only_streams_like_words_is_not_replayed(chdb_store):
    words = ["m", "ail ", "kim", " at ", "example", ".com"]
    put(
        chdb_store,
        stream(Chain("a", {"t": "E"}), "/t", words),
        stream(Chain("b", {"t": "k"}), "/t", [MAIL[1:]]),
    )
    assert chdb_store.engine.rows(streaming_agents_sql(TextPattern(MAIL), "1")) == [["b"]]
