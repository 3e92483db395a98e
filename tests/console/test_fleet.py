from contextlib import suppress

import pytest
from playwright.sync_api import expect

import statelog
from statelog import Cause, Usage
from statelog_schemas.times import format_us, now_us
from tests.console.on_call import button, open_as, rows, written
from tests.support.browser import PHONE, address, card, fits_the_screen, type_across_refresh
from tests.support.chains import Chain
from tests.support.programs import eventually
from tests.support.tokens import ADMIN_TOKEN, admin_of, guarded_server, make_token

RULES = "{rules: [{alert: Risky, agents: {type: loan}, invariant: state.risk < 5}]}"
# These differ only in the middle, where a cut would fall.
LONG_IDS = [
    f"production/europe-west/support-desk/{n}/conversations/a-long-ending-that-they-share" for n in "ab"
]
HOUR_US = 3600 * 10**6
TOKENS = Usage(input_tokens=1000, output_tokens=50)


def run_once(log, agent_id, agent_type, model, usage, fails=False):
    agent = log.agent(agent_id, type=agent_type, initial={"n": 0}, tags={"plan": agent_id})
    with suppress(ValueError), agent.run():
        agent.record({"n": 1}, cause=Cause("llm_call", model, usage=usage))
        if fails:
            raise ValueError("No answer.")


@pytest.fixture(scope="module")
def console(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fleet")
    (rules := folder / "rules.yml").write_text(RULES)
    with guarded_server(folder, "--rules", rules) as server, admin_of(server) as history:
        agents = [
            *(written(f"chat-{n}", "chat", {}, customer=f"c-{n}") for n in range(30)),
            *(written(name, "desk", {}) for name in LONG_IDS),
            written("loan-1", "loan", {"risk": 0}, {"risk": 9}, ago_seconds=3600),
        ]
        server.send([message for agent in agents for message in agent])
        with statelog.Log(server.url, token=ADMIN_TOKEN, journal=folder / "journal") as log:
            run_once(log, "paid", "writer", "priced", Usage(input_tokens=900, output_tokens=40, cost_usd=1.5))
            run_once(log, "free", "writer", "ollama/llama3", TOKENS, fails=True)
            run_once(log, "trial", "editor", "ollama/llama3", TOKENS)
        server.settle()
        eventually(history.alerts)
        history.stop("chat-7", reason="It is rude.")
        server.reader = make_token(server, "read")
        yield server


def test_cost_tokens_and_failed_runs_say_what_is_unknown(page, console):
    open_as(page, console.reader, "/")
    usage = card(page, "Cost, tokens and runs")

    def expect_sums(*wanted):
        expect(rows(usage).locator("td:is(:nth-child(-n+3), [data-label='Failed runs'])")).to_have_text(
            [cell for row in wanted for cell in row]
        )

    expect_sums(("writer", "≥ $1.50", "1,900", "1 of 2"), ("editor", "unknown", "1,000", "0 of 1"))
    expect(page.locator(".tile", has_text="Cost in range")).to_contain_text("2 calls without a price")
    usage.get_by_role("link", name="By model").click()
    expect_sums(("priced", "$1.50", "900", "0 of 1"), ("ollama/llama3", "unknown", "2,000", "1 of 2"))
    usage.get_by_role("link", name="By tag").click()
    usage.get_by_label("Order of the sums").select_option("failed_runs")
    expect(rows(usage).first).to_contain_text("plan=free")
    usage.get_by_role("link", name="plan=free").click()
    expect(card(page, "Agents").get_by_role("link")).to_have_text(["free"])
    expect(card(page, "Agents").get_by_role("link")).to_be_in_viewport()


def test_a_short_range_keeps_older_alerts_that_still_fire_and_their_types(page, console):
    open_as(page, console.reader, address("", range="5m", alerts="all"))
    page.get_by_label("Agent type").select_option("loan")
    expect(card(page, "Agents").get_by_role("link")).to_have_text(["loan-1"])
    expect(card(page, "Alerts in range")).to_contain_text("Risky")
    expect(card(page, "Mutations a second, by type")).to_contain_text("No mutation in this range")
    page.get_by_label("Time range").select_option("all")
    expect(card(page, "Mutations a second, by type").locator("canvas")).to_be_visible()


def test_a_search_finds_what_the_console_prints_and_agrees_with_its_box(page, console):
    open_as(page, console.reader, "/")
    box, found = page.get_by_label("Search agents"), card(page, "Agents").get_by_role("link")
    for text, agent_id in (("customer=c-9", "chat-9"), ("CHAT-12 ", "chat-12")):
        type_across_refresh(page, box, text)
        expect(found).to_have_text([agent_id])
        expect(box).to_have_value(text)
    page.get_by_role("link", name="Fleet", exact=True).click()
    expect(found).to_have_count(25)
    expect(box).to_have_value("")
    page.go_back()
    expect(found).to_have_text(["chat-12"])
    expect(box).to_have_value("CHAT-12 ")


def test_the_list_keeps_the_place_and_the_focus(page, console):
    # The cards above the list are still loading when it is left, and are taller on the way back.
    page.route("**/v1/fleet/**", lambda route: None)
    open_as(page, console.reader, address("", type="chat"))
    agents = card(page, "Agents")
    expect(rows(agents)).to_have_count(25)
    last = agents.get_by_role("link", name=agents.get_by_role("link").last.inner_text(), exact=True)
    last.click()
    page.unroute("**/v1/fleet/**")
    expect(card(page, "Directives")).to_be_visible()
    page.go_back()
    expect(last).to_be_attached()
    expect(page.locator(".loading")).to_have_count(0)
    expect(last).to_be_in_viewport()
    last.focus()
    console.send(written("chat-new", "chat", {}))
    expect(agents).to_contain_text("kept in place")
    expect(last).to_be_focused()
    button(agents, "Show the latest").click()
    expect(agents.get_by_role("link").first).to_have_text("chat-new")


def test_on_a_phone_long_ids_differ_and_held_agents_stand_out(page, console):
    page.set_viewport_size(PHONE)
    open_as(page, console.reader, address("", search="production"))
    expect(card(page, "Agents").get_by_role("link")).to_contain_text(["desk/b/", "desk/a/"])
    expect(rows(card(page, "Paused and stopped"))).to_contain_text(["It is rude."])
    expect(rows(card(page, "Cost, tokens and runs"))).to_have_count(2)
    assert fits_the_screen(page)
    assert page.evaluate(
        "[...document.querySelectorAll('.scroll')].every((it) => it.scrollWidth <= it.clientWidth)"
    )
    page.get_by_label("Search agents").fill("chat-7")
    expect(rows(card(page, "Agents"))).to_contain_text(["told to stop"])
    page.get_by_role("link", name="Paused or stopped").click()
    expect(rows(card(page, "Held agents"))).to_contain_text(["chat-7"])


def test_a_team_gets_only_its_own_types_sums_and_alerts(page, console):
    open_as(page, make_token(console, "read", types=["editor"]), "/")
    expect(page.get_by_label("Agent type").locator("option")).to_have_text(["All types", "editor"])
    expect(page.locator(".tile", has_text="Cost in range").locator("strong")).to_have_text("unknown")
    expect(page.locator(".tile", has_text="Paused or stopped").locator("strong")).to_have_text("0")
    expect(card(page, "Firing alerts")).to_contain_text("Nothing is firing.")


def test_a_steady_rate_is_steady_up_to_its_newest_point(page, console):
    """Five records a second, of which those of the last second have not arrived."""
    start_us = (now_us() // HOUR_US - 2) * HOUR_US
    chain = Chain("steady", {"n": 0}, start_us=start_us, step_us=200_000, agent_type="steady")
    for n in range(1, 5 * 64):
        chain.add({"n": n})
    console.send(chain.messages)
    open_as(page, console.reader, "/")
    for step_seconds, points in ((2, 31), (10, 6), (40, 2)):
        times = {"since": format_us(start_us), "until": format_us(start_us + 65 * 10**6)}
        rates = page.evaluate(
            """async (params) => {
                const { request } = await import("/console/js/lib/api.js");
                const { rateSeries } = await import("/console/js/pages/fleet/rate.js");
                return rateSeries(await request("v1/fleet/rate", { params }), true).columns[1];
            }""",
            times | {"type": "steady", "step_seconds": step_seconds},
        )
        assert rates == pytest.approx([5] * points, rel=0.05)
