"""The Alerts page in a storm of 520 alerts from three rules. Each test handles alerts of its own."""

import pytest
from playwright.sync_api import expect

from tests.console.on_call import button, confirm, open_as, rows, written
from tests.support.browser import PHONE, address, card, fits_the_screen, forgive, type_across_refresh
from tests.support.programs import eventually
from tests.support.tokens import admin_of, guarded_server, make_token

RULES = """
rules:
  - {alert: Slow, agents: {type: chat}, invariant: state.n < 5, labels: {severity: warning}}
  - {alert: Queue, agents: {type: crawler}, invariant: state.n < 5}
  - alert: Risk
    agents: {type: loan}
    invariant: state.n < 5  # A share, in tenths.
    labels: {severity: critical}
    action: pause
"""
MARKUP = '<img src=x onerror="window.ran=1">'


def offenders(agent_type, numbers):
    agents = (
        written(f"{agent_type}-{n}", agent_type, {"n": 0}, {"n": 9}, shop=f"s-{n % 5}") for n in numbers
    )
    return [message for agent in agents for message in agent]


@pytest.fixture(scope="module")
def console(tmp_path_factory):
    folder = tmp_path_factory.mktemp("alerts")
    (rules := folder / "rules.yml").write_text(RULES)
    with guarded_server(folder, "--rules", rules) as server, admin_of(server) as history:
        server.send(offenders("chat", range(458)) + offenders("crawler", range(50)))
        server.send(offenders("loan", range(12)))
        server.send(written(MARKUP, "crawler", {"n": 0}, {"n": 9}, {"n": 0}))
        eventually(lambda: sum(bool(it.outcome) for it in history.alerts(rule="Risk")) == 12)
        eventually(lambda: history.alerts(status="resolved"))
        server.rules_file, server.history = rules, history
        server.operator = make_token(server, "operate", "kim")
        yield server


def counts(console, **filters):
    return console.history.alert_groups(**filters)["counts"]


def test_a_storm_is_grouped_filtered_and_paged_and_says_what_rules_did(page, console):
    open_as(page, console.operator, address("alerts"))
    expect(page.locator(".alert-group h2").filter(has_not_text="ActionLimit")).to_have_text(
        ["Risk", "Slow", "Queue"]
    )
    risk, slow = card(page, "Risk"), card(page, "Slow")
    expect(risk).to_contain_text("critical")
    button(risk, "Risk").click()
    expect(risk.get_by_role("link", name="was paused", exact=True)).to_have_count(10)
    expect(risk.get_by_text("not paused", exact=True)).to_have_count(2)

    button(slow, "Slow").click()
    first_page = rows(slow).first.get_by_role("link").inner_text()
    button(slow, "Next").click()
    page.reload()
    expect(slow).to_contain_text("21 to 40 of 458")
    expect(slow.get_by_role("link", name=first_page, exact=True)).to_have_count(0)

    type_across_refresh(page, page.get_by_label("Search alerts"), "CHAT-457 ")
    expect(rows(slow)).to_contain_text(["chat-457 v1"])
    expect(page.get_by_label("Search alerts")).to_have_value("CHAT-457 ")
    page.get_by_role("link", name="Clear the filters").click()
    expect(page.get_by_label("Search alerts")).to_have_value("")
    page.get_by_label("Severity").select_option("critical")
    expect(page.locator(".alert-group h2").filter(has_not_text="ActionLimit")).to_have_text(["Risk"])
    page.go_back()
    page.get_by_label("Status").select_option("resolved")
    expect(page.get_by_role("group", name="All that fit")).to_contain_text("1 alert from 1 rule")
    page.set_viewport_size(PHONE)
    page.reload()
    expect(card(page, "Queue")).to_contain_text(MARKUP)
    assert fits_the_screen(page)
    assert page.locator("main img").count() == 0


def test_one_alert_and_chosen_ones_are_acknowledged_and_silenced(page, console):
    open_as(page, console.operator, address("alerts", rule="Queue", search="shop=s-1"))
    queue, dialog = card(page, "Queue"), page.get_by_role("dialog")
    one = rows(queue).filter(has_text="crawler-1 v1")
    button(one, "Acknowledge").click()
    type_across_refresh(page, dialog.get_by_label("Reason"), "Looking into it")
    confirm(page, "Acknowledge")
    expect(one).to_contain_text("Acknowledged by kim")
    [taken] = console.history.alerts(rule="Queue", handled=True)
    assert (taken.agent_id, taken.acknowledged_reason) == ("crawler-1", "Looking into it")
    button(one, "Withdraw").click()
    confirm(page, "Withdraw", "Not mine")
    expect(one).not_to_contain_text("Acknowledged")

    for name in ("crawler-6", "crawler-11"):
        queue.get_by_label(f"Choose {name} v1").check()
    button(queue, "Silence 2 chosen").click()
    dialog.get_by_label("For how long").fill("soon")
    dialog.get_by_label("Reason").fill("A deploy")
    button(dialog, "Silence").click()
    expect(dialog.get_by_role("alert")).to_contain_text("soon")
    forgive(page, "400")
    dialog.get_by_label("For how long").fill("3h")
    confirm(page, "Silence")
    page.get_by_label("Handled").select_option("yes")
    expect(rows(queue)).to_have_count(2)
    assert {it["agent_id"] for it in console.history.silences()} == {"crawler-6", "crawler-11"}

    page.get_by_role("link", name="Silences").click()
    for name in ("crawler-6", "crawler-11"):
        button(rows(card(page, "Silences")).filter(has_text=name), "End").click()
        confirm(page, "End it")
    expect(card(page, "Silences")).to_contain_text("No silence is in force.")
    page.get_by_role("link", name="Show past ones").click()
    expect(page.get_by_text("ended by kim")).to_have_count(2)


def test_all_that_fit_reach_past_the_page_and_spare_a_latecomer(page, console):
    open_as(page, console.operator, address("alerts", rule="Slow", search="shop=s-3"))
    slow = card(page, "Slow")
    rows(slow).last.get_by_role("link").focus()
    focused = page.evaluate("document.activeElement.textContent")
    console.send(offenders("chat", [1003]))
    expect(slow).to_contain_text("kept in place")
    assert page.evaluate("document.activeElement.textContent") == focused

    button(slow, "Acknowledge all 92").click()
    console.send(offenders("chat", [1008]))
    expect(slow).to_contain_text("93 unhandled")
    confirm(page, "Acknowledge", "Known")
    expect(page.get_by_text("Acknowledged 92 alerts.")).to_be_visible()
    expect(slow).to_contain_text("1 unhandled")
    assert counts(console, rule="Slow")["acknowledged"] == 92

    button(slow, "Silence all").click()
    expect(page.get_by_role("dialog").get_by_label("Tags")).to_have_value("shop=s-3")
    confirm(page, "Silence", "Their maintenance")
    expect(slow).to_contain_text("93 silenced")
    assert counts(console)["silenced"] == 93
    console.history.end_silence(console.history.silences()[0]["id"])


def test_a_reader_is_told_why_the_buttons_are_off(page, console):
    [alert] = console.history.alerts("loan-0", rule="Risk")
    open_as(page, make_token(console, "read", "auditor"), address("alerts", id=alert.id, rule="Risk"))
    expect(page.get_by_text("takes the role operate, and auditor may only read")).to_be_visible()
    expect(page.locator(".alert-notice")).to_contain_text(alert.outcome_note)
    expect(rows(card(page, "Risk"))).to_have_count(12)
    expect(page.get_by_role("button", name="Acknowledge", disabled=True)).to_have_count(14)
    expect(page.get_by_role("button", name="Silence", disabled=False)).to_have_count(0)


def test_a_team_sees_and_handles_only_its_own(page, console):
    token = make_token(console, "operate", "shop-4", tags={"shop": "s-4"})
    before = counts(console)["acknowledged"]
    open_as(page, token, address("alerts"))
    everything = page.get_by_role("group", name="All that fit")
    expect(everything).to_contain_text("103 alerts from 3 rules")
    button(everything, "Acknowledge all 103").click()
    confirm(page, "Acknowledge", "Ours")
    expect(everything).to_contain_text("103 acknowledged")
    assert counts(console)["acknowledged"] == before + 103
    button(everything, "Withdraw all").click()
    confirm(page, "Withdraw", "Not ours after all")
    page.get_by_role("link", name="Rules", exact=True).click()
    expect(card(page, "Your rules")).to_contain_text("Risk")
    expect(card(page, "Your rules")).not_to_contain_text("state.n")


def test_a_mistake_in_the_rules_file_shows_until_it_is_mended(page, console):
    open_as(page, console.operator, address("alerts", tab="rules"))
    expect(card(page, "Your rules")).to_contain_text("pause the agent")
    console.rules_file.write_text(RULES.replace("action: pause", "acton: pause"))
    notice = page.get_by_role("status").filter(has_text="are still in force")
    expect(notice).to_contain_text("acton")
    expect(card(page, "Your rules")).to_contain_text("state.n < 5  # A share, in tenths.")
    page.get_by_role("link", name="Fleet", exact=True).click()
    expect(card(page, "Firing alerts").locator(".rule-chips a")).to_contain_text(["Risk", "Slow", "Queue"])
    expect(notice).to_be_visible()
    console.rules_file.write_text(RULES)
    expect(notice).to_have_count(0)
