from playwright.sync_api import expect

from tests.support.browser import card
from tests.support.chains import Chain


def test_a_search_ignores_case_and_outlives_a_reload(page, console):
    console.send([*Chain("loan-1", {}).messages, *Chain("chat-1", {}).messages])
    page.goto("/")
    page.get_by_label("Search agents").press_sequentially("LOAN-")
    expect(card(page, "Agents").get_by_role("link")).to_have_text(["loan-1"])
    page.reload()
    expect(page.get_by_label("Search agents")).to_have_value("LOAN-")
