"""Searching a real server: from the console, from Python and from the command line."""

import json
from datetime import UTC, datetime, timedelta

import pytest
from playwright.sync_api import expect

import statelog
from statelog_history.queries.word_index import BACKLOG_RECORDS_MIN
from tests.support.audited import counting
from tests.support.browser import PHONE, address, card, fits_the_screen, forgive, type_across_refresh
from tests.support.chains import Chain
from tests.support.programs import eventually

MAIL = "kim@example.com"
KEY = "a key of sixteen bytes or more"


@pytest.fixture(scope="module")
def console(module_server, tmp_path_factory):
    server, folder = module_server, tmp_path_factory.mktemp("journals")
    with statelog.Log(server.url, journal=folder / "plain") as log:
        initial = {"customer": {"mail": MAIL}, "said": "The answer is streamed in pieces. " * 3}
        agent = log.agent("mailer", type="support", tags={"customer": "c-9"}, initial=initial)
        for piece in ("<b>\x1b[31m KIM@EX", "AMPLE", ".COM"):
            with agent.mutate() as state:
                state["said"] += piece
        with agent.mutate(cause=statelog.Cause("tool_call", "send", input={"to": [MAIL]})) as state:
            del state["customer"]
    with statelog.Log(server.url, journal=folder / "keyed", pseudonyms=["email"], pseudonym_key=KEY) as log:
        log.agent("discreet", initial={"mail": MAIL})
    main = Chain("branched", {"n": 0}).add({"n": 1}).add({"n": 2})
    many = Chain("many", {"rows": [f"row {number} of 120" for number in range(120)]})
    server.send([*main.messages, *many.messages, *counting("long", BACKLOG_RECORDS_MIN).messages])
    server.send(main.branch(0).add({"n": "sidetracked"}).messages)
    return server


@pytest.fixture
def history(console):
    with statelog.History(console.url) as opened:
        yield opened


def places(hits):
    return [(hit.agent_id, hit.version, hit.part, hit.path) for hit in hits]


def test_python_finds_filters_and_pages(history):
    hits = history.search(MAIL)
    assert places(hits) == [
        ("mailer", 0, "state", "/customer/mail"),
        ("mailer", 3, "state", "/said"),
        ("mailer", 4, "removed", "/customer/mail"),
        ("mailer", 4, "input", "/to/0"),
    ]
    assert (hits[1].matched, hits[3].call_name, hits[0].agent_type) == (MAIL.upper(), "send", "support")
    assert hits.next is None and abs(hits[0].time - datetime.now(UTC)) < timedelta(hours=1)
    first = history.search(MAIL, type="support", tags={"customer": "c-9"}, since="1h ago", limit=3)
    assert first + history.search(MAIL, cursor=first.next) == hits
    assert history.search(MAIL, until=hits[0].time, agent_id="mailer", parts=["state"]) == hits[:1]
    assert history.search(MAIL, type="other") == history.search("kim%com") == []
    assert places(history.search(statelog.pseudonym("email", MAIL, KEY))) == [
        ("discreet", 0, "state", "/mail")
    ]


@pytest.mark.parametrize(
    ("given", "why"),
    [
        ({"text": " "}, "blank"),
        ({"text": "x" * 201}, "at most 200"),
        ({"cursor": "nonsense"}, "cursor"),
        ({"parts": ["tags"]}, "removed"),
        ({"since": "yesterday-ish"}, "yesterday-ish"),
        ({"limit": 0}, "at least 1"),
    ],
)
def test_bad_input_is_named(history, given, why):
    with pytest.raises(statelog.InvalidInput, match=why):
        history.search(**{"text": MAIL} | given)


def test_the_command_prints_logged_text_as_text(console):
    shown = console.cli("search", MAIL, "--tag", "customer=c-9", "-n", "3")
    assert "/customer/mail" in shown.stdout and "\\u001b[31m KIM@EXAMPLE.COM" in shown.stdout
    rest = console.cli("search", MAIL, "--json", "--cursor", shown.stderr.split()[-1])
    assert [hit["call_name"] for hit in json.loads(rest.stdout)] == ["send"]


def test_the_access_log_has_the_search_but_not_its_text(history):
    history.search("somebody-erased-long-ago", agent_id="many")
    rows = history.sql("SELECT action, target, detail FROM access WHERE route = 'POST /v1/search'")
    assert ("query", "many") in [(row["action"], row["target"]) for row in rows]
    assert "somebody" not in str(rows) and "kim" not in str(rows)


def test_a_hit_opens_at_its_version_and_field(page):
    page.goto("/")
    page.get_by_role("navigation").get_by_role("link", name="Search").click()
    type_across_refresh(page, page.get_by_label("Text to find"), MAIL)
    page.get_by_label("Tag").fill("customer=c-9")
    page.get_by_role("button", name="Search").click()
    hits = card(page, "mailer").locator(".search-hit")
    expect(hits.locator("mark")).to_have_text([MAIL, MAIL.upper(), MAIL])
    expect(hits.nth(1)).to_contain_text("<b>")
    assert hits.last.get_attribute("href") == "#/agent?id=mailer&version=4"
    for at in (0, 2):
        hits.nth(at).click()
        expect(page.locator(".node.chosen").first).to_contain_text(MAIL)
        page.go_back()
    expect(page.get_by_label("Text to find")).to_have_value(MAIL)
    page.get_by_label("Where to look").select_option("removed")
    expect(page.get_by_text("1 hit in 1 agent.")).to_be_visible()
    page.goto(address("search", q="SIDETRACKED"))
    card(page, "branched").get_by_text("on a branch").click()
    expect(page.locator(".node.chosen").first).to_contain_text("sidetracked")


def test_pages_of_hits_fit_a_phone_and_a_refusal_is_shown(page):
    page.set_viewport_size(PHONE)
    page.goto(address("search", q="of 120"))
    for first in ("row 50 of", "row 100 of"):
        page.get_by_role("button", name="Next page").click()
        expect(page.locator(".search-hit").first).to_contain_text(first)
    expect(page.get_by_text("20 hits in 1 agent on this page.")).to_be_visible()
    assert fits_the_screen(page)
    page.get_by_label("Tag").fill("no value")
    page.keyboard.press("Enter")
    expect(page.get_by_role("alert")).to_contain_text("NAME=VALUE")
    forgive(page, "400")


def test_the_server_indexes_by_itself(console, history):
    eventually(lambda: list((console.data / "clickhouse").glob("*/*/word_index/all_*")))
    assert len(history.search(MAIL)) == 4
