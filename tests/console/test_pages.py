import re
from urllib.parse import urlencode

import pytest
from playwright.sync_api import expect

import statelog
from statelog import Cause
from statelog_schemas.record import RecordCause
from tests.support import talk
from tests.support.browser import LAPTOP, PHONE, address, card, forgive, type_across_refresh, watched_page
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
    page.goto("/#/agent?id=loan-1")
    card(page, "Alerts and checkpoints").locator(".entry", has_text="Risky").get_by_role("link").click()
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


def test_sql_runs_downloads_what_it_shows_and_explains_a_refusal(page):
    page.goto("/#/sql")
    editor, digits = page.get_by_role("textbox", name="SQL"), "12345678901234567890.123456789"
    editor.fill(
        f"SELECT '=1,' AS a, 18446744073709551615 AS b, toDecimal128('{digits}', 9) AS c, rand() AS d"
    )
    page.keyboard.press("Control+Enter")
    cells = card(page, "Result").get_by_role("cell")
    expect(cells).to_have_text(["=1,", "18446744073709551615", digits, re.compile(r"\d+")])
    editor.fill("DROP TABLE records")
    expect(card(page, "Result")).to_contain_text("has been edited since this result")
    with page.expect_download() as download:
        page.get_by_role("button", name="Download CSV").click()
    row = f'"\'=1,",18446744073709551615,{digits},{cells.last.inner_text()}'
    assert download.value.path().read_text("utf-8-sig") == f"a,b,c,d\n{row}\n"
    page.get_by_role("button", name="Run").click()
    expect(page.get_by_role("alert")).to_have_text("Only a SELECT is allowed.")
    forgive(page, "400")


def test_an_unrun_query_survives_a_refresh_a_recipe_and_a_reload(page):
    page.goto("/#/sql")
    editor = page.get_by_role("textbox", name="SQL")
    type_across_refresh(page, editor, "SELECT\n41 + 1")
    recipe = page.get_by_role("link", name="Which agents wrote the most")
    for go_back in (page.get_by_role("link", name="Back to the query").click, page.go_back):
        recipe.click()
        expect(card(page, "Result").get_by_role("link", name="loan-1")).to_be_visible()
        expect(editor).to_have_value(re.compile("top_mutators"))
        go_back()
        expect(editor).to_have_value("SELECT\n41 + 1")
    page.reload()
    page.get_by_role("button", name="Run").click()
    expect(card(page, "Result").get_by_role("cell")).to_have_text(["42"])


def test_back_returns_to_a_row_far_down(page):
    page.goto(address("sql", q="SELECT 'loan-1' AS agent_id, arrayJoin(range(200)) AS n"))
    row = card(page, "Result").get_by_role("link").nth(150)
    row.click()
    expect(card(page, "State")).to_be_visible()
    page.go_back()
    expect(row).to_be_in_viewport()


@pytest.mark.parametrize("viewport", [LAPTOP, PHONE])
def test_markup_shows_as_text_and_every_page_fits(browser, console, viewport):
    with watched_page(browser, console.url, viewport=viewport) as page:
        for place, texts in (
            ("/#/", [MARKUP]),
            (f"/#/agent?{urlencode({'id': MARKUP, 'version': 2, 'path': ''})}", [f"← {MARKUP} {MARKUP}"]),
            ("/#/graph", [MARKUP, "neither saw the other"]),
            (f"/#/sql?{urlencode({'q': 'SELECT * FROM changes'})}", [MARKUP]),
            ("/docs", ["/v1/mutations"]),
        ):
            page.goto(place)
            for text in texts:
                expect(page.locator("main")).to_contain_text(text)
            assert page.locator("main img, main b").count() == 0
            assert page.evaluate("[window.ran, document.documentElement.scrollWidth]") == [
                None,
                viewport["width"],
            ]


def test_a_conflict_leads_to_each_side_at_its_version(page):
    page.goto("/#/graph")
    type_across_refresh(page, page.get_by_label("Agent", exact=True), "loan-1 ")
    page.keyboard.press("Enter")
    expect(page.get_by_role("heading", name="Around loan-1")).to_be_visible()
    expect(page.locator("path.conflict")).to_have_count(1)
    expect(page.locator("path.message")).to_have_count(1)
    card(page, "Conflicts").get_by_role("link", name=MARKUP).click()
    expect(card(page, "Mutation 2")).to_contain_text(MARKUP)
    page.locator("main").get_by_role("link", name="loan-1").click()
    expect(card(page, "Mutation 5")).to_contain_text("/notes/1")


def test_the_graph_marks_what_it_leaves_out_and_leads_on(page, console):
    ids = [f"{'production/' * 5}{name}{'/conversation' * 5}" for name in ("source", "target")]
    source, target = (Chain(agent_id, {}) for agent_id in ids)
    talk.tell(source, target)
    talk.step(target, intent="fetched", cause=RecordCause("tool_call", "fetch"))
    talk.step(target, cause=talk.USER_INPUT)
    for _ in range(8):
        talk.step(target, cause=RecordCause("tool_call", "lookup"))
    console.send([*source.messages, *target.messages])
    page.goto(address("graph", agent=ids[1], version=11))
    expect(page.get_by_role("link", name="3 versions left out. Go on from version 6")).to_be_visible()
    page.get_by_role("link", name="Go on from version 2.").click()
    expect(page.get_by_role("heading", level=1)).to_contain_text(" v2")
    expect(page.locator(".lanes li")).to_have_text([re.compile("source"), re.compile("target")])
    page.locator("svg a.chosen circle").click()
    expect(card(page, "Mutation 2")).to_contain_text("fetched")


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
