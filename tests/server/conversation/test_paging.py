"""Pages of a conversation from a real store: their seams, following, and history that is gone or forged."""

import pytest

import statelog
from statelog_history.reader import Reader
from statelog_schemas.api.conversation import GetConversation
from statelog_schemas.errors import BrokenChain, InvalidInput, UnknownAgent, UnknownVersion
from statelog_schemas.prices import Prices
from statelog_server.conversation.paging import CONTEXT_RECORDS, conversation_page
from tests.server.conversation.test_storyline import reply, shown, user
from tests.support.chains import Chain
from tests.support.conversations import items_of, outline
from tests.support.stores import put, tamper


def long_chat(turns, anchor_at=None):
    """Each turn has a question, a tool's request and result, and an answer that is streamed."""
    log, messages = Chain("a", {"messages": [], "turn": 0}), []
    for turn in range(turns):
        call = {"id": "same", "function": {"name": "count", "arguments": f'{{"to": {turn}}}'}}
        result = {"role": "tool", "tool_call_id": "same", "content": f"Counted to {turn}."}
        for message in (user(f"Question {turn}"), reply(None, tool_calls=[call]), result, reply("")):
            messages = [*messages, message]
            reason = "size" if len(log.records) == anchor_at else ""
            log.add({"messages": messages, "turn": turn}, anchor_reason=reason)
        for words in range(1, 6):
            messages = [*messages[:-1], reply(f"The answer {turn} goes on. " * words)]
            log.add({"messages": messages, "turn": turn})
    return log


def page(store, **fields):
    return conversation_page(Reader(store), GetConversation(agent="a", **fields), Prices())


def test_pages_in_either_direction_add_up_to_the_whole(store):
    put(store, log := long_chat(CONTEXT_RECORDS // 3))
    whole, latest = shown(log), log.head.version
    assert len(whole) == 1 + 3 * (CONTEXT_RECORDS // 3)

    backward, last = {}, latest
    while last >= 0:
        found = page(store, last=last, limit=41)
        assert sum(step["version"] >= found["first"] for step in found["steps"]) <= 41
        backward, last = {step["version"]: step for step in found["steps"]} | backward, found["first"] - 1
    forward, first = {}, 0
    while first <= latest:
        # These end anywhere, as those of a live agent do.
        found = page(store, first=first, last=first + 60, newest=False)
        forward, first = forward | {step["version"]: step for step in found["steps"]}, found["last"] + 1
    for steps in (backward, forward):
        assert [steps[version] for version in sorted(steps)] == whole


def test_following_sends_only_what_is_new_or_revised(chdb_store):
    log = long_chat(3)
    put(chdb_store, log.records[:21])
    assert outline(page(chdb_store)["steps"])[-1] == ("count", "pending", "")
    assert page(chdb_store, first=21, newest=False)["steps"] == []
    put(chdb_store, log.records[21:24])
    found = page(chdb_store, first=21, newest=False)
    assert [step["version"] for step in found["steps"]] == [20, 22]
    assert outline(found["steps"])[1:] == [
        *(("count", "succeeded", "Counted to 2."), ("assistant", "The answer 2 goes on. "))
    ]


def test_expired_history_begins_with_what_the_state_still_held(chdb_store):
    # This is what a retention cut leaves: the records from an anchor on.
    put(chdb_store, long_chat(3, anchor_at=10).records[10:])
    found = page(chdb_store)
    assert (found["earliest"], found["first"], found["steps"][0]["version"]) == (10, 10, 10)
    assert outline(found["steps"]) == outline(shown(long_chat(3)))
    with pytest.raises(UnknownVersion, match="expired"):
        page(chdb_store, last=9)


@pytest.mark.parametrize("damage", ["UPDATE intent = 'x'", "DELETE"])
def test_a_forged_or_missing_record_is_an_error(chdb_store, damage):
    put(chdb_store, long_chat(2))
    tamper(chdb_store, f"ALTER TABLE records {damage} WHERE version = 3")
    with pytest.raises(BrokenChain) as broken:
        page(chdb_store)
    assert broken.value.version == 3


def test_the_client_on_a_program_of_the_plain_sdk(server, tmp_path, monkeypatch):
    monkeypatch.setattr("statelog.history.conversation.PAGE_VERSIONS", 25)
    history = statelog.History(server.url)
    with statelog.Log(server.url, journal=tmp_path / "journal") as log:
        log.agent("billing", initial={})
        agent = log.agent("chat", initial={"messages": []})
        with agent.run(cause=statelog.Cause("user_input", input="What are the fees?")):
            used = statelog.Usage(input_tokens=900, output_tokens=40, seconds=1.2)
            agent.record(
                {"messages": ["Two percent."]}, cause=statelog.Cause("llm_call", "gpt-4o", usage=used)
            )
            agent.record(
                {"messages": ["Two percent."], "with": "billing"}, cause=statelog.Cause("handoff", "billing")
            )
    server.send(long_chat(20).messages)

    steps = history.conversation("chat")
    assert outline(steps) == [
        *(("run", "started"), ("user", "What are the fees?"), ("assistant", "Two percent.")),
        *(("handoff", "billing"), ("run", "succeeded")),
    ]
    assert items_of(steps, "handoff")[0]["agents"] == ["billing"]
    [row] = history.sql("SELECT cost_usd FROM calls WHERE kind = 'llm_call'")
    assert items_of(steps, "message")[1]["usage"]["cost_usd"] == pytest.approx(row["cost_usd"])

    whole = history.conversation("a")
    assert len(whole) == 61
    assert history.conversation("a", limit=7) == whole[-7:]
    assert history.conversation("a", first=whole[-1]["last_version"] + 1) == []
    with pytest.raises(InvalidInput, match="at least 1"):
        history.conversation("a", limit=0)
    history.erase(["chat"])
    with pytest.raises(UnknownAgent):
        history.conversation("chat")
