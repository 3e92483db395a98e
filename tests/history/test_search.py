"""Searching states and calls, with and without the word index, held against a plain look at every state."""

import json
import random
import re
import unicodedata
from dataclasses import replace
from urllib.parse import quote

import pytest

from statelog_history.admin.policies import Policies
from statelog_history.auditor import Auditor
from statelog_history.queries import search as searching
from statelog_history.queries import word_index
from statelog_history.queries.search import SearchFilter, search
from statelog_history.queries.text_pattern import TextPattern
from statelog_history.queries.word_index import WordIndexer, backlog, candidates
from statelog_history.reader import Reader
from statelog_schemas.record import RecordCause
from statelog_schemas.record.calls import CALLS
from statelog_schemas.teams import Team
from statelog_sinks.clickhouse.limited import TeamStores
from tests.history.test_text_search import random_edits, stream
from tests.support.chains import START_US, Chain
from tests.support.stores import put

MAIL = "kim@example.com"
WORDS = [MAIL, MAIL.upper(), "Zoë Ünal", "ZOË ÜNAL", '50%_"off"\\n', "one\ntwo", "4711", *"abcdefghijkl"]


def found(store, text, limit=1000, **filters):
    hits, cursor = [], None
    while True:
        page = search(Reader(store), text, SearchFilter(**filters), limit, cursor)
        hits += [(hit["agent_id"], hit["version"], hit["part"], hit["path"]) for hit in page["hits"]]
        if not (cursor := page["next"]):
            return hits


def index(store):
    WordIndexer(store).catch_up()
    assert backlog(store.engine, "1") == []


def generated(name, chance):
    """An agent that sets, removes, pushes, streams and calls. It has anchors, and may span several blocks."""

    def text():
        return f"{chance.random()} {' '.join(chance.choices(WORDS, k=2))}".replace("4711", "x4711")

    def value():
        return chance.choice([text(), text(), 147110, {chance.choice(WORDS): [text()]}])

    agent, unsent = Chain(name, {"fields": {"first": value()}, "list": [], "said": "." * 80}), ""
    for version in range(1, chance.choice([5, 20, 140])):
        state, kind, cause = json.loads(json.dumps(agent.states[-1])), chance.random(), None
        if kind < 0.1:
            state["fields"].setdefault(chance.choice(WORDS), value())
        elif kind < 0.15 and len(state["fields"]) > 1:
            del state["fields"][chance.choice(sorted(state["fields"]))]
        elif kind < 0.2:
            state["list"].append(value())
        elif kind < 0.25:
            state["note"] = f"{chr(0x4E00 + version)} {text()}"
        elif kind < 0.3:
            cause = RecordCause("tool_call", "send", "", json.dumps({"to": value()}), text())
        else:
            unsent, cut = unsent or text()[-20:], chance.randint(1, 6)
            state["said"], unsent = state["said"] + unsent[:cut], unsent[cut:]
        agent.add(state, cause=cause, anchor_reason="size" * (chance.random() < 0.1))
    return agent


def holding(value, text, path="", key=""):
    """By path, each string, number or key that holds the text."""
    own = "" if isinstance(value, dict | list) else str(value)
    places = {path: own if text in own.lower() else key} if text in f"{own}\0{key}".lower() else {}
    if isinstance(value, dict):
        for name, each in value.items():
            places |= holding(each, text, f"{path}/{name}", name)
    elif isinstance(value, list):
        for at, each in enumerate(value):
            places |= holding(each, text, f"{path}/{at}")
    return places


def plainly(agent, text):
    before = {}
    for record, state in zip(agent.records, agent.states, strict=True):
        now, places = holding(state, text), []
        for path, whole in now.items():
            old = before.get(path, "")
            if not whole.startswith(old) or whole.lower().count(text) > old.lower().count(text):
                places.append(("state", path))
        places += [("removed", path) for path in before if path not in now]
        if record.cause:
            places += [("input", path) for path in holding(json.loads(record.cause.input), text)]
            places += [("error", path) for path in holding(record.cause.error, text)]
        yield from ((record.agent_id, record.version, *place) for place in places)
        before = now


def test_generated_histories_give_what_a_look_at_every_state_does_however_far_the_index_lags(
    chdb_store, monkeypatch
):
    store, chance = chdb_store, random.Random(19)
    monkeypatch.setattr(word_index, "AGENTS_PER_SLICE", 9)
    agents = [generated(f"{number:02}", chance) for number in range(16)]

    def check(*texts):
        for text in texts:
            expected = sorted(hit for agent in agents for hit in plainly(agent, text))
            assert len(expected) > 10
            assert sorted(found(store, text)) == expected, text

    cuts = [chance.randint(1, len(agent.records)) for agent in agents]
    put(store, *(agent.records[:cut] for agent, cut in zip(agents, cuts, strict=True)))
    index(store)
    put(store, *(agent.records[cut:] for agent, cut in zip(agents, cuts, strict=True)), *agents[:2])
    check(MAIL, "zoë ünal")
    index(store)
    check(MAIL, "zoë ünal", '50%_"off"\\n', "one\ntwo", "x4711")
    whole = found(store, MAIL)
    assert found(store, MAIL, limit=len(whole) // 3) == whole == sorted(whole, key=lambda hit: hit[:2])


def test_streams_that_shift_and_branch_are_found_through_the_index(chdb_store):
    chance, lines = random.Random(7), []
    for number in range(60):
        main = random_edits(Chain(f"{number:02}", {"texts": ["a"]}), chance, chance.choice([4, 12, 80]))
        lines += [main, random_edits(main.branch(1), chance, 6)] if number % 6 == 0 else [main]
    put(chdb_store, *(line.records[:3] for line in lines[::2]))
    index(chdb_store)
    put(chdb_store, *lines)
    index(chdb_store)
    for text in ("ab-ab", "abbaba", "aabbaab"):
        first = {}
        for line in lines:
            for record, state in zip(line.records, line.states, strict=True):
                if any(text in each.lower() for each in state["texts"]):
                    first[record.agent_id] = min(record.version, first.get(record.agent_id, 99))
        assert 3 < len(first) < 50
        assert {name: version for name, version, *_ in reversed(found(chdb_store, text))} == first, text


def test_the_index_passes_every_usual_spelling_and_little_else(chdb_store):
    texts = ['Zoë "Z" O\'Neil', "Иван Петров", "ΟΔΟΣ", "東京都", "C:\\a/b~\n😀", "100% (x)* %(y)s", MAIL]
    spelled = {}
    for number, text in enumerate(texts):
        once = json.dumps({"name": text})
        ways = [text.swapcase(), once, json.dumps(once), unicodedata.normalize("NFD", text)]
        ways += [quote(text, safe="\\"), re.sub("@", r"\\u0040", text)]
        spelled[text] = [Chain(f"{number}-{at}", {"t": f"x{each}x"}) for at, each in enumerate(ways)]
        put(chdb_store, *spelled[text])
    put(chdb_store, stream(Chain("near", {"t": "Kim, of example.com, wrote "}), "/t", ["more", " text"]))
    index(chdb_store)
    for text, agents in spelled.items():
        ranges, streaming = candidates(chdb_store.engine, TextPattern(text), "1")
        assert ({each.agent_id for each in ranges}, streaming) == (
            {a.common["agent_id"] for a in agents},
            set(),
        )


def test_hits_are_where_the_text_came_and_went_on_each_engine_and_for_a_team(store):
    def call(stage, **more):
        cause = RecordCause("tool_call", "send", "c1", json.dumps({"to": MAIL}))
        return {"cause": cause, "ext": {CALLS: json.dumps([{"stage": stage, "key": "k", **more}])}}

    shifted = Chain("shifted", {"to": [MAIL]}).add({"to": ["a", MAIL]}, anchor_reason="size")
    main = Chain("branched", {"n": 0}).add({"n": 1})
    forged = replace(main.branch(1).add({"n": MAIL}).records[-1], intent="changed")
    put(
        store,
        shifted.add({"to": ["a"]}),
        Chain("called", {}, tags={"team": "a"})
        .add({}, **call("begun"))
        .add({}, **call("ended", output=json.dumps([MAIL])), intent=MAIL),
        Chain("keyed", {"by": {}, "list": [*"ab"]}).add({"by": {MAIL: 0, "2": 0}, "list": [*"abc"]}),
        stream(Chain("streamed", {"t": "To ki"}, agent_type="mailer"), "/t", ["m@", "EXAMPLE", ".com", "!"]),
        main,
        [forged],
    )
    index(store)
    put(store, main.branch(0).add({"n": MAIL}))
    called = [("called", 1, "input", "/to"), ("called", 2, "output", "/0")]
    streamed = [("streamed", 3, "state", "/t")]
    assert found(store, MAIL) == [
        ("branched", 1, "state", "/n"),
        *called,
        ("keyed", 1, "state", f"/by/{MAIL}"),
        ("shifted", 0, "state", "/to/0"),
        ("shifted", 2, "removed", "/to/1"),
        *streamed,
    ]
    assert found(store, "2", agent_id="keyed") == [("keyed", 1, "state", "/by/2")]
    assert found(store, MAIL, tags={"team": "a"}, limit=1) == called
    assert (
        found(store, MAIL, since_us=START_US + 2_000_000, parts=["state", "output"]) == called[1:] + streamed
    )
    assert found(TeamStores(store).of(Team.of(types=["mailer"])), MAIL) == streamed


def test_an_anchor_counts_only_while_the_records_before_it_are_missing(chdb_store):
    agent = Chain("a", {}).add({"to": MAIL}).add({"to": MAIL, "n": 1}).add({"to": MAIL}, anchor_reason="size")
    put(chdb_store, agent.records[:1], agent.records[2:])
    index(chdb_store)
    assert found(chdb_store, MAIL) == [("a", 3, "state", "/to")]
    put(chdb_store, agent.records[1:2])
    assert found(chdb_store, MAIL) == [("a", 1, "state", "/to")]


def test_a_slow_page_ends_early_and_the_next_goes_on(chdb_store, monkeypatch):
    monkeypatch.setattr(searching, "PAGE_SECONDS", 0)
    monkeypatch.setattr(searching, "VERSIONS_AT_FIRST", 1)
    put(chdb_store, *(Chain(name, {"to": MAIL}) for name in "ab"))
    assert len(search(Reader(chdb_store), MAIL, SearchFilter(), 10)["hits"]) == 1
    assert [hit[0] for hit in found(chdb_store, MAIL)] == ["a", "b"]


@pytest.mark.parametrize("cut", [64, 70])
def test_what_retention_cuts_leaves_the_index_and_what_stays_is_found(chdb_store, tmp_path, cut):
    store, agent = chdb_store, Chain("a", {"stays": MAIL, "n": "begun"})
    for version in range(1, 80):
        state = {"stays": MAIL, "n": "cutaway" if version == cut - 2 else version}
        agent.add(state, anchor_reason="size" * (version == cut))
    put(store, agent)
    index(store)
    auditor = Auditor(store, tmp_path / "keys", tmp_path / "seals")
    auditor.expire(
        Policies().with_default(START_US + 90_000_000), lambda _: None, lambda: None, lambda _: set()
    )
    assert "cutaway" not in str(store.engine.rows("SELECT * FROM word_index"))
    for _ in range(2):
        assert (found(store, MAIL), found(store, "cutaway")) == ([("a", cut, "state", "/stays")], [])
        index(store)


def test_an_erasure_reaches_the_index_and_rows_that_are_being_made(chdb_store, tmp_path, monkeypatch):
    store, auditor = chdb_store, Auditor(chdb_store, tmp_path / "keys", tmp_path / "seals")
    put(store, stream(Chain("indexed", {"to": MAIL}), "/to", [" and ", MAIL]))
    index(store)
    put(store, Chain("under way", {"to": MAIL}), Chain("stays", {"to": "lee"}))
    write = WordIndexer._write

    def erase_first(indexer, rows):
        auditor.erase(["indexed", "under way"], {}, lambda _: None)
        write(indexer, rows)

    monkeypatch.setattr(WordIndexer, "_write", erase_first)
    index(store)
    assert store.engine.rows("SELECT agent_id FROM word_index") == [["stays"]]
    assert found(store, MAIL) == []


@pytest.mark.parametrize(("held", "text"), [("Αθήνας", "ΑΘΉΝΑΣ"), ("ΟΔΟΣ", "οδος"), ("izmir", "İZMİR")])
def test_a_letter_with_more_than_two_cases_is_found_in_each_spelling(chdb_store, held, text):
    spellings = {"plain": held, "escaped": json.dumps(held), "quoted": quote(held)}
    put(chdb_store, *(Chain(name, {"city": each}) for name, each in spellings.items()))
    wanted = [(name, 0, "state", "/city") for name in sorted(spellings)]
    assert found(chdb_store, text) == wanted
    index(chdb_store)
    assert found(chdb_store, text) == wanted


def test_a_short_stream_is_a_hit_only_where_a_piece_completes_the_text(chdb_store):
    agent = Chain("short", {"said": ""})
    for piece in ("a se", "cret", " is", " a sec", "ret", "!", " secret"):
        agent.add({"said": agent.states[-1]["said"] + piece})
    put(chdb_store, agent)
    assert [version for _, version, *_ in found(chdb_store, "secret")] == [2, 5, 7]
