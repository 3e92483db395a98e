"""Pausing, stopping, rolling back and releasing real agents from the browser."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
from playwright.sync_api import expect

import statelog
from statelog import Cause, Usage
from tests.console.on_call import button, confirm, open_as, rows, sign_in_at, written
from tests.support.browser import PHONE, address, card, fits_the_screen, forgive, type_across_refresh
from tests.support.programs import eventually
from tests.support.receivers import Inbox
from tests.support.tokens import ADMIN_TOKEN, admin_of, guarded_server, make_token

RULES = """
rules:
  - {alert: Overpaid, agents: {type: payer}, invariant: state.paid <= 500, action: pause}
  - {alert: Budget, budget: {cost_usd: 5, per: 1h, by: tags.customer}, action: pause}
"""


@pytest.fixture(scope="module")
def console(tmp_path_factory):
    folder = tmp_path_factory.mktemp("directives")
    (rules := folder / "rules.yml").write_text(RULES)
    with (
        Inbox() as inbox,
        guarded_server(folder, "--rules", rules, "--webhook", inbox.url) as server,
        admin_of(server) as history,
        statelog.Log(server.url, token=ADMIN_TOKEN, journal=folder / "journal") as log,
    ):
        server.inbox, server.history, server.log = inbox, history, log
        server.operator = make_token(server, "operate", "kim")
        yield server


def has_paid(console, agent_id, *amounts, type="clerk", **options):
    agent = console.log.agent(agent_id, type=type, initial={"paid": 0}, **options)
    agent.guard()
    for amount in amounts:
        agent.record({"paid": amount})
    console.log.flush()
    console.settle()
    return agent


def guard_until_held(agent, error=statelog.Paused):
    def is_held():
        with suppress(error):
            agent.guard(timeout=0.05)
            return False
        return True

    eventually(is_held)


def release_link(console, rule):
    return eventually(lambda: [it["release_link"] for it in console.inbox.alerts if it["rule"] == rule])[0]


def test_a_guarded_agent_is_paused_rolled_back_stopped_and_released(page, console):
    agent = has_paid(console, "clerk-1", 100, 200, 300)
    open_as(page, console.operator, address("agent", id="clerk-1", version=1))
    directives, dialog = card(page, "Directives"), page.get_by_role("dialog")
    button(directives, "Pause").click()
    button(dialog, "Pause").click()  # Without a reason, nothing is sent.
    type_across_refresh(page, dialog.get_by_label("Reason"), "It pays twice.")
    page.keyboard.press("ArrowLeft")
    assert console.history.directives("clerk-1") == []
    confirm(page, "Pause")
    expect(directives).to_contain_text("Told to pause, and has not obeyed yet")

    guard_until_held(agent)
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(agent.guard, timeout=120)
        expect(directives.locator("strong")).to_have_text("Paused")
        expect(directives).to_contain_text("by kim")
        expect(directives).to_contain_text("It pays twice.")
        button(directives, "Roll back to version 1 and release").click()
        expect(dialog).to_contain_text("Effects in the world, such as payments and messages, are not undone.")
        assert not waiting.done()
        confirm(page, "Roll back", "Before the second payment.")
        assert (waiting.result(), agent.state) == (True, {"paid": 100})
    expect(directives).to_contain_text("Nothing holds this agent.")

    button(directives, "Stop").click()
    confirm(page, "Stop", "Enough.")
    with pytest.raises(statelog.Stopped, match="Enough"):
        eventually(agent.guard)
    expect(directives.locator("strong")).to_have_text("Stopped")
    button(directives, "Release").click()
    confirm(page, "Release")
    eventually(lambda: agent.guard() is False, ignoring=(statelog.Stopped,))
    directives.get_by_text("Earlier orders").click()
    expect(directives.locator("details .badge:first-child")).to_have_text(
        ["release", "stop", "rollback to version 1", "pause"]
    )


def test_a_refused_rollback_leaves_an_agent_free_or_held_as_it_was(page, console):
    has_paid(console, "clerk-2", 100).close()
    agent = console.log.agent("clerk-2", validate=lambda state: state["paid"] > 0)
    open_as(page, console.operator, address("agent", id="clerk-2", version=0))
    directives = card(page, "Directives")

    def expect_refusal(fate):
        def is_shown():
            with suppress(statelog.Paused):
                agent.guard(timeout=0.05)
            return directives.get_by_text(f"refused to go back to version 0, and {fate}").is_visible()

        eventually(is_shown)

    button(directives, "Roll back to version 0").click()
    expect(page.get_by_role("dialog")).to_contain_text("Nothing holds it")
    confirm(page, "Roll back", "A try.")
    expect(button(directives, "Call off the rollback")).to_be_visible()
    expect_refusal("goes on as it was")

    console.history.pause("clerk-2", reason="Wait.")
    guard_until_held(agent)
    button(directives, "Roll back to version 0 and release").click()
    confirm(page, "Roll back", "Another try.")
    expect_refusal("stays held")
    page.reload()
    expect(directives.get_by_role("alert")).to_contain_text("stays held")
    assert agent.state == {"paid": 100}
    console.history.release("clerk-2")


def test_a_notification_leads_to_the_paused_agent_and_warns_of_too_late_a_version(page, console):
    agent = has_paid(console, "payer-1", 400, 900, type="payer")
    guard_until_held(agent)
    page.set_viewport_size(PHONE)
    sign_in_at(page, console.operator, release_link(console, "Overpaid"))
    directives = card(page, "Directives")
    expect(directives).to_contain_text("by the rule Overpaid")
    expect(button(directives, "Release")).to_be_in_viewport()
    assert fits_the_screen(page)
    button(directives, "Roll back to version 2 and release").click()
    page.get_by_role("link", name="Look at version 1").click()
    button(directives, "Roll back to version 1 and release").click()
    confirm(page, "Roll back", "Before it overpaid.")
    assert (agent.guard(timeout=60), agent.state) == (True, {"paid": 400})


def test_a_notification_of_a_wide_hold_leads_to_its_agents_and_its_release(page, console):
    one, other = (has_paid(console, name, tags={"customer": "c-9"}) for name in ("big-1", "big-2"))
    one.record({"paid": 1}, cause=Cause("llm_call", "model", usage=Usage(cost_usd=6)))
    open_as(page, console.operator, release_link(console, "Budget"))
    for agent in (one, other):
        guard_until_held(agent)
    this, agents = card(page, "This directive"), card(page, "Its agents")
    expect(this).to_contain_text("tag customer=c-9")
    expect(agents).to_contain_text("2 obeyed")
    button(rows(agents).filter(has_text="big-2"), "Release").click()
    expect(page.get_by_role("dialog")).to_contain_text("Only this agent goes on.")
    confirm(page, "Release")
    other.guard(timeout=60)
    expect(rows(agents)).to_contain_text(["big-1"])
    button(this, "Release").click()
    confirm(page, "Release", "They have paid.")
    expect(this).to_contain_text("Released by kim")
    one.guard(timeout=60)
    this.get_by_role("link", name="Budget").click()
    expect(page.locator(".alert-notice")).to_contain_text("Budget")


def test_the_page_gives_orders_shows_who_does_not_listen_and_releases_many(page, console):
    console.send(written("deaf-1", "deaf", {}))
    open_as(page, console.operator, address("directives"))
    dialog, standing = page.get_by_role("dialog"), card(page, "Standing directives")
    button(page, "Give an order").click()
    dialog.get_by_label("Target").select_option("tag")
    dialog.get_by_label("The tag").fill("deaf")
    dialog.get_by_label("Reason").fill("A bad prompt.")
    button(dialog, "Pause").click()
    expect(dialog.get_by_role("alert")).to_contain_text("A tag is written NAME=VALUE")
    forgive(page, "400")
    dialog.get_by_label("Target").select_option("type")
    confirm(page, "Pause")
    console.send(written("deaf-2", "deaf", {}))
    console.history.stop("deaf-1", family=True, reason="It spawns.")
    console.history.pause("bystander", reason="Unrelated.")

    type_across_refresh(page, page.get_by_label("Search directives"), "deaf")
    expect(rows(standing)).to_contain_text(["the family of deaf-1", "type deaf"])
    expect(rows(standing).last).to_contain_text("1 not listening")
    page.get_by_role("link", name="Held agents").click()
    expect(rows(card(page, "Held agents"))).to_contain_text(["told to stop", "told to pause not listening"])
    page.go_back()
    console.history.pause("deaf-3", reason="Soon released by another.")
    button(standing, "Release all 3").click()
    console.history.release("deaf-3")
    confirm(page, "Release")
    expect(page.locator(".receipt")).to_contain_text("Ordered the release of 2 targets.")
    expect(page.locator(".receipt")).to_contain_text("no pause or stop stands on agent 'deaf-3'")
    expect(page.locator(".receipt")).not_to_contain_text("still stands")
    forgive(page, "409")
    expect(standing).to_contain_text("Nothing fits.")
    assert "bystander" in [each["target"] for each in console.history.directives()]
    console.history.release("bystander")


@pytest.fixture(scope="module")
def two_teams_paused(console):
    console.send(written("red-1", "shared", {}, team="red") + written("blue-1", "shared", {}, team="blue"))
    console.history.pause(type="shared", reason="All of them.")
    yield
    console.history.release(type="shared")


def test_a_reader_is_told_why_the_buttons_are_off(page, console, two_teams_paused):
    open_as(page, make_token(console, "read", "auditor"), address("agent", id="blue-1"))
    directives = card(page, "Directives")
    expect(directives).to_contain_text("takes the role operate, and auditor may only read")
    expect(button(directives, "Release")).to_be_disabled()
    expect(directives.get_by_role("button", disabled=False)).to_have_count(0)


def test_a_team_sees_and_frees_only_its_own(page, console, two_teams_paused):
    open_as(page, make_token(console, "operate", tags={"team": "red"}), address("directives", tab="agents"))
    held = card(page, "Held agents")
    expect(rows(held)).to_contain_text(["red-1"])
    expect(rows(held)).to_have_count(1)
    button(held, "Release").click()
    confirm(page, "Release")
    expect(held).to_contain_text("No agent is paused or stopped.")
    assert [it["agent"] for it in console.history.held_agents() if it["type"] == "shared"] == ["blue-1"]
