import json
from urllib.parse import urlencode

import pytest
from playwright.sync_api import expect

import statelog
from statelog import Cause
from tests.support.browser import LAPTOP, PHONE, card, watched_page
from tests.support.chains import Chain
from tests.support.programs import eventually
from tests.support.server import Server

MARKUP = '<img src=x onerror="window.ran=1"><b>&amp;?#/'


@pytest.fixture(scope="module")
def console(tmp_path_factory):
    folder = tmp_path_factory.mktemp("console")
    (folder / "rules.yml").write_text(
        "rules: [{alert: Risky, agents: {type: loan}, invariant: state.risk <= 1.0}]"
    )
    with Server(folder, "--rules", folder / "rules.yml") as server:
        with statelog.Log(server.url, journal=folder / "journal") as log:
            loan = log.agent("loan-1", type="loan", initial={"risk": 0.1, "notes": []})
            loan.record({"risk": 1.0, "notes": ["checked"]}, "scored")
            loan.checkpoint("reviewed")
            loan.record(
                {"risk": 1.5, "notes": ["checked"]}, "misread", cause=Cause("tool_call", "credit_check")
            )
            odd = log.agent(MARKUP, type=MARKUP, initial={MARKUP: MARKUP}, tags={MARKUP: MARKUP})
            for agent in (loan, odd):
                agent.share("stock", "/notes" if agent is loan else "")
            loan.record({"risk": 1.5, "notes": ["checked", MARKUP]})
            odd.record({MARKUP: MARKUP * 2}, MARKUP, cause=Cause(MARKUP, MARKUP, MARKUP, MARKUP, MARKUP))
            odd.receive(loan.send(MARKUP))
        eventually(lambda: len(statelog.History(server.url).alerts()) == 2)
        yield server


def test_from_an_alert_to_its_cause_then_scrub_blame_and_diff(page):
    page.goto("/")
    expect(card(page, "Mutations a second, by type").locator("canvas")).to_be_visible()
    page.get_by_role("link", name="Risky").click()
    expect(card(page, "Mutation 3")).to_contain_text("credit_check")
    expect(card(page, "State").locator(".changed")).to_have_text(["risk: 1.0", "risk: 1.5"])
    expect(page.get_by_text("7 records intact")).to_be_visible()

    for key in ("ArrowLeft", "ArrowLeft", "ArrowLeft", "ArrowRight"):
        page.keyboard.press(key)
    expect(card(page, "Mutation 1")).to_contain_text("scored")
    page.get_by_label("Scrub through versions").fill("3")
    page.get_by_role("button", name="risk: 1.5").click()
    expect(card(page, "Blame").locator("ins")).to_have_text(["1.5", "1.0", "0.1"])
    expect(card(page, "Blame").locator("canvas")).to_be_visible()
    page.get_by_label("Compare with").fill("0")
    page.keyboard.press("Enter")
    page.reload()
    expect(card(page, "Difference").locator("ins")).to_have_text(["1.5", '"checked"'])
    expect(card(page, "Alerts and checkpoints")).to_contain_text("Checkpoint reviewed")


def test_sql_runs_explains_a_refusal_and_downloads(page):
    page.goto("/#/sql")
    page.get_by_role("link", name="Which agents wrote the most").click()
    expect(card(page, "Result").get_by_role("link", name="loan-1")).to_be_visible()
    page.get_by_role("textbox", name="SQL").fill("SELECT '=1' AS a, 18446744073709551615 AS b")
    page.keyboard.press("Control+Enter")
    expect(card(page, "Result").get_by_role("cell")).to_have_text(["=1", "18446744073709551615"])
    with page.expect_download() as download:
        page.get_by_role("button", name="Download CSV").click()
    assert download.value.path().read_text("utf-8-sig") == "a,b\n'=1,18446744073709551615\n"
    page.get_by_role("textbox", name="SQL").fill("DROP TABLE records")
    page.get_by_role("button", name="Run").click()
    expect(page.get_by_role("alert")).to_have_text("Only a SELECT is allowed.")
    assert "400" in page.errors.pop()


@pytest.mark.parametrize("viewport", [LAPTOP, PHONE])
def test_markup_shows_as_text_and_every_page_fits(browser, console, viewport):
    with watched_page(browser, console.url, viewport=viewport) as page:
        for address, texts in (
            ("/#/", [MARKUP, "neither saw the other"]),
            (f"/#/agent?{urlencode({'id': MARKUP, 'version': 2, 'path': ''})}", [f"← {MARKUP} {MARKUP}"]),
            ("/#/graph", [MARKUP, "neither saw the other"]),
            (f"/#/sql?{urlencode({'q': 'SELECT * FROM changes'})}", [MARKUP]),
            ("/docs", ["/v1/mutations"]),
        ):
            page.goto(address)
            for text in texts:
                expect(page.locator("main")).to_contain_text(text)
            assert page.locator("main img, main b").count() == 0
            assert page.evaluate("[window.ran, document.documentElement.scrollWidth]") == [
                None,
                viewport["width"],
            ]


def test_the_graph_marks_a_conflict_and_leads_to_its_records(page):
    page.goto("/#/graph?agent=loan-1&version=6")
    expect(page.locator("path.conflict")).to_have_count(1)
    expect(page.locator("path.message")).to_have_count(1)
    page.locator("svg a.bad circle").first.click()
    expect(card(page, "Mutation 5")).to_be_visible()


def test_theme_and_an_unknown_agent(page):
    page.goto("/")
    expect(card(page, "Agents")).to_be_visible()
    light = page.evaluate("getComputedStyle(document.body).backgroundColor")
    page.get_by_label("Switch between light and dark").click()
    page.reload()
    expect(card(page, "Agents")).to_be_visible()
    assert page.evaluate("getComputedStyle(document.body).backgroundColor") != light
    page.goto("/#/agent?id=nobody")
    expect(page.get_by_role("alert")).to_contain_text("No record of agent 'nobody'")
    assert "404" in page.errors.pop()


def test_a_large_state_draws_only_what_is_near_its_change(page, console):
    state = {"orders": {f"order-{n}": {"text": "x" * 200, "status": "new"} for n in range(5000)}}
    chain = Chain("large", state)
    state["orders"]["order-4000"]["status"] = "sent"
    console.send(chain.add(state).messages)
    page.goto("/#/agent?id=large")
    expect(card(page, "State").locator(".changed")).to_have_text('status: "sent"')
    assert page.locator(".node").count() < 100


def test_a_guarded_and_empty_console_asks_for_a_token_and_shows_how_to_begin(browser, tmp_path):
    with (
        Server(tmp_path, "--admin-token", "key", token="key") as server,
        watched_page(browser, server.url) as page,
    ):
        page.goto("/")
        page.get_by_label("Token", exact=True).fill("key")
        page.keyboard.press("Enter")
        expect(page.locator("pre").first).to_contain_text(f'statelog.Log("{server.url}", token=')
        body = json.loads(page.locator("pre").nth(1).inner_text().split("'")[-2])
        server.http.request("POST", "/v1/mutations", json=body)
        expect(card(page, "Agents").get_by_role("link")).to_have_text(["first"])
        assert all("401" in error for error in page.errors)
        server.kill()
        expect(page.get_by_text("No connection")).to_be_visible()
        page.goto("about:blank")
        page.errors.clear()
