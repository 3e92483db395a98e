"""One suite for all four frameworks. The models are scripts, and all else is real."""

import asyncio
import json
import sys
import threading
from dataclasses import replace
from itertools import product
from types import ModuleType

import pytest

import statelog
from tests.adapters.scenarios import ANSWERED, INPUT, LOOKUP, PAYOUT, SCENARIOS, Scenario, used
from tests.support.frameworks import FRAMEWORKS, Say, Use, driver
from tests.support.frameworks.script import SYSTEM_PROMPT
from tests.support.journals import records
from tests.support.programs import eventually, free_port

EACH_STYLE = ("failing tool", "failing model", "approval", "sub-agent")
ALL = SCENARIOS | {
    f"{name} {style}": replace(SCENARIOS[name], style=style)
    for name in EACH_STYLE
    for style in ("sync", "stream")
}
ALL["rejection"] = Scenario(
    [PAYOUT, Say("I may not.")],
    ["Pay 900.", False],
    [INPUT, ANSWERED, ("approval", "", ""), used("payout", "e"), ANSWERED],
)
ALL["unknown tool"] = Scenario(
    [Use(("teleport", {"to": "Mars"})), Say("I cannot.")],
    ["Go."],
    [INPUT, ANSWERED, used("teleport", "teleport"), ANSWERED],
)


def driver_for(framework, log, agent_id, scenario, **options):
    return driver(
        framework, log, agent_id, scenario.replies, helper=scenario.helper, style=scenario.style, **options
    )


# The OpenAI Agents SDK fails a run whose model calls an unknown tool.
CASES = [each for each in product(FRAMEWORKS, ALL) if each != ("openai_agents", "unknown tool")]


@pytest.mark.parametrize(("framework", "name"), CASES)
def test_the_same_sql_gives_exact_rows(framework, name, log, history, agent_id, no_warnings):
    ALL[name].play(driver_for(framework, log, agent_id, ALL[name]))

    ALL[name].check(history, agent_id)
    assert log.status().open_agents == 0
    assert history.sql(f"SELECT * FROM alerts WHERE agent_id LIKE '{agent_id}%' AND kind = 'unlogged'") == []


def test_calls_have_their_inputs_outputs_and_times(framework, log, history, agent_id):
    agent = driver(framework, log, agent_id, [LOOKUP, Say("It has shipped.")], tags=lambda _: {"team": "a"})
    agent.say("Where is order 7?")

    asked, first, tool, last = history.sql(
        f"SELECT * FROM calls WHERE agent_id = '{agent_id}' ORDER BY version"
    )
    assert json.loads(asked["input"]) == "Where is order 7?"
    assert (SYSTEM_PROMPT in json.loads(first["input"])["system"], last["input"]) == (True, "")
    assert (json.loads(tool["input"]), json.loads(tool["output"])) == ({"order": "7"}, "Order 7 has shipped.")
    assert json.loads(last["output"]) == "It has shipped."
    assert all(each["seconds"] > 0 and each["tags"] == {"team": "a"} for each in (first, tool, last))
    messages = history.state(agent_id)["messages"]
    assert len(messages) == 4
    assert "Order 7 has shipped." in json.dumps(messages[2])


@pytest.mark.parametrize("style", ["sync", "async"])
def test_a_call_is_in_the_journal_before_its_tool_runs(framework, style, log, agent_id):
    def lookup(order: str) -> str:
        """Say where an order is."""
        seen.append(records(log, agent_id)[-1].cause.name)
        return "Shipped."

    seen = []
    driver(framework, log, agent_id, [LOOKUP, Say("Done.")], tools=[lookup], style=style).say("Where?")
    assert seen == ["lookup"]


def test_a_run_waits_for_a_person_and_goes_on_on_another_machine(framework, log, history, agent_id, tmp_path):
    scenario = SCENARIOS["approval"]
    agent = driver_for(framework, log, agent_id, scenario)
    agent.say("Pay 900.")
    approval = f"SELECT input, output, pending FROM calls WHERE agent_id = '{agent_id}' AND kind = 'approval'"
    assert history.sql(approval) == [{"input": '{"amount":900}', "output": "", "pending": True}]
    assert history.sql(f"SELECT status FROM runs WHERE agent_id = '{agent_id}'") == [{"status": "waiting"}]

    with statelog.Log(history.url, journal=tmp_path / "elsewhere") as other:
        agent.use(other)
        agent.answer(True)

    scenario.check(history, agent_id)
    assert history.sql(approval) == [{"input": '{"amount":900}', "output": "true", "pending": False}]
    assert history.sql(f"SELECT version FROM branches WHERE agent_id = '{agent_id}'") == []


def test_an_outage_loses_no_call_even_of_a_turn_on_a_fresh_machine(
    framework, log, history, agent_id, tmp_path
):
    scenario = replace(SCENARIOS["plain"], replies=[Say("Hello."), LOOKUP, Say("It has shipped.")])
    agent = driver_for(framework, log, agent_id, scenario)
    agent.say("Hello.")
    with statelog.Log(f"http://127.0.0.1:{free_port()}", journal=tmp_path / "fresh") as cut_off:
        agent.use(cut_off)
        assert agent.say("Where is order 7?") == "It has shipped."

    with statelog.Log(history.url, journal=tmp_path / "fresh") as later:
        assert later.flush()
    scenario.check(history, agent_id)


def test_a_cancelled_run_is_stopped_and_lets_go_of_its_agent(framework, log, history, agent_id):
    def lookup(order: str) -> str:
        """Say where an order is."""
        has_begun.set()
        may_end.wait(30)
        return "Late."

    if framework == "google_adk":  # It would run a plain function in the event loop.
        blocking = lookup

        async def lookup(order: str) -> str:
            """Say where an order is."""
            return await asyncio.to_thread(blocking, order)

    async def cancel():
        task = asyncio.create_task(agent.arun("Where?"))
        await asyncio.to_thread(has_begun.wait, 30)
        task.cancel()
        asyncio.get_running_loop().call_later(0.2, may_end.set)
        await asyncio.gather(task, return_exceptions=True)

    has_begun, may_end = threading.Event(), threading.Event()
    agent = driver(framework, log, agent_id, [LOOKUP, Say("Done.")], tools=[lookup])
    asyncio.run(cancel())

    log.flush()
    assert log.status().open_agents == 0
    assert history.sql(f"SELECT status FROM runs WHERE agent_id = '{agent_id}'") == [{"status": "stopped"}]
    assert history.sql(f"SELECT name FROM calls WHERE agent_id = '{agent_id}' AND pending") == []


def unlogged(history, agent_id):
    query = f"SELECT summary FROM alerts WHERE kind = 'unlogged' AND startsWith(agent_id, '{agent_id}')"
    return eventually(lambda: history.sql(query))[0]["summary"]


def test_a_full_journal_fails_no_run_and_raises_an_alert(framework, history, agent_id, tmp_path):
    with statelog.Log(journal=tmp_path, journal_bytes_max=200_000) as small:
        agent = driver(framework, small, agent_id, [Say("x" * 300_000)])
        assert len(agent.say("Say a lot.")) == 300_000
    with statelog.Log(history.url, journal=tmp_path) as later:
        assert later.flush()

    assert "is full" in unlogged(history, agent_id)
    assert history.sql(f"SELECT status FROM runs WHERE agent_id = '{agent_id}'") == [{"status": "succeeded"}]


def test_a_broken_function_for_tags_fails_no_run_and_raises_an_alert(framework, log, history, agent_id):
    assert driver(framework, log, agent_id, [Say("Hello.")], tags=lambda _: 1 / 0).say("Hello.") == "Hello."
    assert "ZeroDivisionError" in unlogged(history, agent_id)


def test_a_run_whose_agent_another_process_has_is_logged_beside_it(
    framework, log, history, agent_id, tmp_path
):
    scenario = SCENARIOS["parallel tools"]
    with statelog.Log(history.url, journal=tmp_path / "journal") as other:
        other.agent(agent_id, initial={})
        scenario.play(driver_for(framework, log, agent_id, scenario))
    log.flush()

    assert agent_id in unlogged(history, agent_id[:100])
    [row] = history.sql(f"SELECT agent_id FROM agents WHERE startsWith(agent_id, '{agent_id[:102]}~')")
    scenario.check(history, row["agent_id"])


def test_the_journal_is_not_written_from_an_event_loop_that_forbids_it(framework, log, agent_id, monkeypatch):
    def append(*arguments):
        in_loop.append(asyncio._get_running_loop() is not None)
        return plain(*arguments)

    in_loop, plain = [], log._delivery.journal.append
    monkeypatch.setitem(sys.modules, "blockbuster", ModuleType("blockbuster"))
    monkeypatch.setattr(log._delivery.journal, "append", append)
    driver(framework, log, agent_id, [LOOKUP, Say("Done.")]).say("Where?")
    assert set(in_loop) == {False}


def test_a_closed_log_fails_no_run(framework, tmp_path, caplog):
    (log := statelog.Log(journal=tmp_path)).close()
    assert driver(framework, log, "a", [LOOKUP, Say("Done.")]).say("Where?") == "Done."
    assert caplog.text.count("The Log is closed") == 1
