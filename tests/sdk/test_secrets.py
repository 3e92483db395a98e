import json
import random
import re

import pytest

import statelog
from statelog import adapter
from statelog_schemas.record.calls import causes_of
from statelog_schemas.record.masking import SecretMemory, streams
from tests.support.disk import files_holding
from tests.support.journals import records, replayed

SECRETS = ("sk-state-0001", "sk-nested-002", "Bearer tok-003", "078-05-1120", "sk-tool-00005", "sk-meta-0006")


def test_no_secret_reaches_the_journal(log):
    state = {"api_key": SECRETS[0], "users": [{"ssn": SECRETS[3], "name": "n"}], "password_hint": "pet"}
    agent = log.agent("a", initial=state, secrets=["/users/*/ssn"], metadata={"api_key": SECRETS[5]})
    given = {"headers": {"Authorization": SECRETS[2]}, "url": f"/search?api_key={SECRETS[4]}"}
    cause = statelog.Cause("tool_call", "fetch", input=given, error=f"the key {SECRETS[0]} was refused")
    with agent.mutate(cause=cause) as draft:
        draft["config"] = ({"llm": {"API_KEY": SECRETS[1]}},)
        draft["users"].insert(0, {"ssn": SECRETS[3], "name": "m"})
    agent.checkpoint()
    agent.undo()
    assert agent.state == state
    assert files_holding(log._delivery.journal.folder, "password_hint")
    assert files_holding(log._delivery.journal.folder, *SECRETS) == []
    agent.close()
    hidden = statelog.Masked()
    masked = {"api_key": hidden, "users": [{"ssn": hidden, "name": "n"}], "password_hint": "pet"}
    assert log.agent("a").state == replayed(log, "a")[-1] == masked


def test_a_new_secret_alone_is_no_logged_change(log):
    agent = log.agent("a", initial={"password": "first-one"})
    assert agent.record({"password": "second-one"}) == 0
    assert agent.state == {"password": "second-one"}


SECRET, KEY, EMAIL = "Zx81-hush-4417", "0123456789abcdef", "ada.lovelace@example.com"
PATTERNS = {"mask": ["card", "provider_key"], "pseudonyms": ["email"], "pseudonym_key": KEY}
ADA = statelog.pseudonym("email", EMAIL, KEY)


@pytest.fixture
def private(tmp_path):
    with statelog.Log(journal=tmp_path / "private", crash_records=False, **PATTERNS) as opened:
        yield opened


def holding(log, *texts):
    return files_holding(log._delivery.journal.folder, *texts)


def test_causes_are_masked_widely_and_alike_each_time(log):
    agent = log.agent("a", initial={}, tags={"slack_bot_token": SECRET})
    refusal = statelog.Cause("tool_call", "check", error=ValueError("Lk29-also-0093 is wrong"))
    login = statelog.Cause("tool_call", "login", input=json.dumps({"newPassword": "Lk29-also-0093"}))
    for _ in range(2):
        agent.record({}, cause=[refusal, login])
    first, second = map(causes_of, records(log, "a")[1:])
    assert first == second
    assert (first[0].error, json.loads(first[1].input)) == (
        "ValueError: [masked] is wrong",
        '{"newPassword": "[masked]"}',
    )
    assert holding(log, SECRET, "Lk29-also-0093") == []


@pytest.mark.parametrize(
    "change",
    [
        {"stripe_api_key": SECRET},
        {"config": {"refreshToken": SECRET}},
        {"said": [json.dumps({"password": SECRET})]},
    ],
)
def test_a_plain_state_resumes_whole_with_one_warning(change, log, caplog):
    agent = log.agent("a", initial={"max_tokens": 5, "api_key": SECRET})
    agent.record({"next_page_token": SECRET, "llm": {"password": SECRET, "sort_key": SECRET}})
    assert caplog.messages == []
    agent.record(change)
    log.agent("b", initial=change)
    [warning] = caplog.messages
    assert f"'/{next(iter(change))}" in warning
    assert SECRET not in warning
    agent.close()
    assert log.agent("a").state == change


@pytest.mark.parametrize(("wide", "logged"), [(True, statelog.Masked()), (False, SECRET)])
def test_a_choice_ends_the_warning(wide, logged, tmp_path, caplog):
    with statelog.Log(journal=tmp_path, wide_masking=wide) as log:
        log.agent("a", initial={"stripe_api_key": SECRET})
        assert (replayed(log, "a"), caplog.messages) == ([{"stripe_api_key": logged}], [])


def test_an_adapter_strikes_a_value_in_later_runs_and_leaves_the_past_alone(log):
    said = ["Hello.", f"Refused: {SECRET}"]
    agent = adapter.open_agent(log, "a", {"said": said[:1]})
    cause = statelog.Cause("tool_call", "login", input={"db_password": SECRET})
    adapter.write(agent, {"said": said}, adapter.Details(cause=cause))
    agent.close()
    agent = adapter.open_agent(log, "a")
    adapter.write(agent, {"said": [*said, f"Still {SECRET}"]})
    adapter.open_agent(log, "child", {"task": f"Try {SECRET}"}, adapter.Details(parents=[agent]))
    assert [op.path for each in records(log, "a") for op in each.ops] == ["/said/1", "/said/2"]
    assert holding(log, SECRET) == []


def test_what_one_process_has_struck_stays_struck_in_the_next(tmp_path):
    state = {"said": [f"Refused: {SECRET}."]}
    with statelog.Log(journal=tmp_path) as log:
        cause = statelog.Cause("tool_call", "login", input={"db_password": SECRET})
        adapter.open_agent(log, "a", state, adapter.Details(cause=cause))
    with statelog.Log(journal=tmp_path) as log:
        adapter.write(adapter.open_agent(log, "a"), {"said": [*state["said"], f"Still {SECRET}"]})
        assert replayed(log, "a")[-1] == {"said": ["Refused: [masked].", "Still [masked]"]}


def test_a_detector_is_shown_only_what_is_new(tmp_path):
    shown = []
    detector = statelog.Detector("nothing", lambda text: shown.append(text) or ())
    with statelog.Log(journal=tmp_path, mask=[detector]) as log:
        for count in range(1, 6):
            agent = adapter.open_agent(log, "a", [])
            adapter.write(agent, [f"Message {number}" for number in range(count)])
            agent.close()
    assert [each for each in shown if "Message" in each] == [f"Message {number}" for number in range(5)]


def test_a_state_from_before_the_patterns_is_masked_on_resuming(tmp_path):
    with statelog.Log(journal=tmp_path) as log:
        log.agent("a", initial=[EMAIL])
    with statelog.Log(journal=tmp_path, mask=["email"]) as log:
        assert log.agent("a").state == [EMAIL]
        assert replayed(log, "a") == [[EMAIL], ["[masked email]"]]


def test_patterns_cover_all_of_a_record_and_the_live_state_stays_whole(private):
    state = {"users": {EMAIL: {"n": 0}}, "said": [f"I am {EMAIL}."]}
    agent = private.agent("a", initial=state, tags={"user": EMAIL}, metadata={"owner": EMAIL})
    with agent.mutate(f"mail {EMAIL}", cause=statelog.Cause("tool_call", "mail", output=EMAIL)) as draft:
        draft["users"][EMAIL]["n"] = 1
        draft["said"].insert(0, "Pay with 4111-1111-1111-1111")
    assert replayed(private, "a")[-1] == {
        "users": {ADA: {"n": 1}},
        "said": ["Pay with [masked card]", f"I am {ADA}."],
    }
    agent.undo()
    assert agent.state == state
    assert holding(private, ADA)
    assert holding(private, "lovelace", "4111-", KEY) == []
    agent.close()
    assert private.agent("a").version == 2


def test_a_detector_of_ones_own(tmp_path):
    def names(text):
        if "boom" in text:
            raise ValueError(text)
        return [each.span() for each in re.finditer("(?i)ada lovelace", text)]

    person, ticket = statelog.Detector("person", names, normalise=str.lower), statelog.Detector("n", r"\d+")
    with statelog.Log(journal=tmp_path, mask=[ticket], pseudonyms=[person], pseudonym_key=KEY) as log:
        agent = log.agent("a", initial=["ADA LOVELACE has 12."])
        with pytest.raises(statelog.InvalidInput, match=r"^The detector 'person' failed with ValueError\.$"):
            agent.record(["boom"])
    with statelog.Log(journal=tmp_path, mask=[ticket], pseudonyms=[person], pseudonym_key=KEY) as log:
        log.agent("a")
        assert replayed(log, "a") == [[f"{statelog.pseudonym(person, 'Ada Lovelace', KEY)} has [masked n]."]]


@pytest.mark.parametrize("size", [1, 3, 7])
@pytest.mark.parametrize(
    ("template", "hidden", "marker"),
    [
        ("%s", EMAIL, ADA),
        ("%s", "4111 1111 1111 1111", "[masked card]"),
        ("%s", "sk-proj-" + "Qq7" * 9, "[masked provider_key]"),
        ("%s", SECRET, "[masked]"),
        ('{"password": "%s"}', "Qq7 Qq8 Qq9", "[masked]"),
        ("token=%s", "Qq7Qq8Qq9Qq", "[masked]"),
        ("redis://u:%s@db", "Qq7Qq8/q9Qq", "[masked]"),
        ("https://%s@git", "Qq7" * 9, "[masked]"),
        ("https://shop/a?sig=%s", "Qq7" * 9, "[masked]"),
        ("PASSWORD '%s'", "Qq7Qq8Qq9Qq", "[masked]"),
        ("**Password:** `%s`", "Qq7Qq8Qq9Qq", "[masked]"),
        ('[{"name": "API_KEY", "value": "%s"}]', "Qq7Qq8Qq9Qq", "[masked]"),
        ('[["X-Api-Key", "%s"]]', "Qq7Qq8Qq9Qq", "[masked]"),
    ],
)
def test_streamed_text_does_not_slip_through_in_pieces(template, hidden, marker, size, private):
    whole = f"{'So it begins. ' * 30}Use {template} now, and again {template}"
    text, expected = whole % (hidden, hidden), whole % (marker, marker)
    agent = private.agent("a", initial={"db_password": SECRET, "text": text[:400], "pieces": 0})
    for start in range(400, len(text), size):
        with agent.mutate() as state:
            state["text"] += text[start : start + size]
        with agent.mutate() as state:
            state["pieces"] += 1
    assert agent.state["text"] == text
    agent.close()
    logged = [each["text"] for each in replayed(private, "a")]
    assert logged[-1] == expected
    assert all(expected.startswith(each) for each in logged)
    assert {op.op for each in records(private, "a") for op in each.ops if op.path == "/text"} == {"append"}


@pytest.mark.parametrize("ending", ["run", "end", "stillness", "log"])
def test_a_held_end_is_logged_once_the_text_is_complete(ending, tmp_path, monkeypatch):
    with statelog.Log(journal=tmp_path, mask=["email"]) as log:
        agent = log.agent("a", initial={"said": ["It"]})
        with agent.run():
            agent.record({"said": ["It has shipped"]})
            assert replayed(log, "a")[-1] == {"said": ["It has "]}
        agent.record({"said": ["It has shipped today"]} if ending != "run" else agent.state)
        if ending == "end":
            agent.end()
        elif ending == "stillness":
            monkeypatch.setattr(streams, "STILL_US", 0)
            agent.checkpoint()
        if ending != "log":
            assert replayed(log, "a")[-1] == agent.state
    with statelog.Log(journal=tmp_path) as log:
        assert replayed(log, "a")[-1] == agent.state


@pytest.mark.parametrize("seed", range(5))
def test_masking_step_by_step_equals_masking_at_once(seed, tmp_path, monkeypatch):
    # What an agent remembers depends on its past, which the one that starts at once does not have.
    monkeypatch.setattr(SecretMemory, "learn", lambda *_: None)
    chance = random.Random(seed)
    leaves = [1, True, None, "Plain.", f"To {EMAIL}!", '{"token": "Qq7Qq8Qq9"}', ("b@example.com!",)]
    keys = ["a", "b", EMAIL, "b@example.com", "credentials", "password"]

    def value(depth=2):
        kind = chance.randrange(3) if depth else 0
        items = [value(depth - 1) for _ in range(chance.randrange(4) if kind else 0)]
        return [chance.choice(leaves), items, dict(zip(chance.sample(keys, 3), items, strict=False))][kind]

    def edit(node):
        places = list(node) if isinstance(node, dict) else list(range(len(node)))
        place = chance.choice(places) if places else None
        if places and isinstance(node[place], dict | list) and chance.random() < 0.6:
            edit(node[place])
        elif places and chance.random() < 0.3:
            del node[place]
        elif isinstance(node, dict):
            node[chance.choice(keys)] = value()
        else:
            node.insert(place or 0, value())

    with statelog.Log(journal=tmp_path, mask=["email"], secrets=["/a/0", "/b/*/a"]) as log:
        agent, state = log.agent("a", initial={}), {}
        for step in range(60):
            edit(state)
            agent.record(state)
            log.agent(f"at-{step}", initial=state)
            assert replayed(log, "a")[-1] == replayed(log, f"at-{step}")[0]
        assert holding(log, "example.com", "Qq7") == []
