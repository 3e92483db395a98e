"""An agent's state: its tree, differences, blame, plots and branches."""

import datetime as dt
import re
from decimal import Decimal
from functools import partial

from playwright.sync_api import expect

import statelog
from statelog_schemas.times import now_us
from tests.support.browser import address, card, forgive, type_across_refresh
from tests.support.chains import Chain
from tests.support.programs import eventually

# A canvas has no text to read, so this notes what is written on it.
NOTE_LABELS = """
window.labels = new Set();
const { fillText } = CanvasRenderingContext2D.prototype;
CanvasRenderingContext2D.prototype.fillText = function (text, ...place) {
  labels.add(text);
  if (this.textAlign === "right" && place[0] < this.measureText(text).width) window.clipped = text;
  fillText.call(this, text, ...place);
};
"""


def counting(agent_id, values, **fields):
    chain = Chain(agent_id, {"n": values[0]}, **fields)
    for value in values[1:]:
        chain.add_logged({"n": value})
    return chain


def click_plot(page, across, down):
    """Click at these fractions of the plot's width and height."""
    box = (area := page.locator(".plot .u-over")).bounding_box()
    area.click(position={"x": across * box["width"], "y": down * box["height"]})


def test_typing_a_version_survives_a_refresh(page, console):
    console.send(counting("typed", range(130)).messages)
    page.goto(address("agent", id="typed"))
    type_across_refresh(page, page.get_by_label("Version", exact=True), "112")
    page.keyboard.press("Enter")
    expect(card(page, "State")).to_contain_text("n: 112")
    type_across_refresh(page, page.get_by_label("Compare with"), "104")
    page.keyboard.press("Enter")
    expect(card(page, "Difference")).to_contain_text("From version 104 to 112")
    page.goto(address("agent", id="typed", version="1x"))
    expect(page.get_by_role("alert")).to_contain_text("a version is a whole number")


def test_a_link_opens_a_deep_field_and_a_step_scrolls_to_its_change(page, console):
    orders = [{"id": n, "text": f"{n} {'x' * 250} end", "status": "new"} for n in range(3500)]
    chain = Chain("large", {"orders": orders})
    orders[3000]["status"] = "sent"
    del orders[10]
    chain.add({"orders": orders})
    orders[40]["status"] = "lost"
    console.send(chain.add({"orders": orders}).messages)

    page.goto(address("agent", id="large", version=1, path="/orders/2000/text"))
    expect(page.locator(".chosen")).to_have_text(re.compile('text: "2001 x+ end"'))
    expect(page.locator(".chosen")).to_be_in_viewport()
    expect(page.locator(".changed")).to_have_text(['status: "sent"'])
    assert page.locator(".node").count() < 100

    card(page, "Blame").get_by_role("link", name="Close").click()
    expect(page.locator(".changed")).to_be_in_viewport()
    page.keyboard.press("ArrowRight")
    expect(page.locator(".changed", has_text="lost")).to_be_in_viewport()

    # Each side marks the same order, though the list has shifted between them.
    page.goto(address("agent", id="large", version=1, **{"from": 0}))
    for path in ("/orders/10", "/orders/3000/status", "/orders/2999/status"):
        expect(page.locator(f'.changed[data-path="{path}"]')).to_have_count(1)
    expect(page.locator(".changed")).to_have_count(3)


def test_a_link_opens_a_value_that_its_version_removed(page, console):
    people = [{"name": name * 5, "mail": f"{name}@example.com"} for name in ("al", "kim", "zoe")]
    chain = Chain("forgetful", {"people": people, "note": {"to": "kim"}})
    console.send(chain.add({"people": people[::2], "note": None}).messages)
    for path, text in (("/people/1/mail", "kim@example.com"), ("/note/to", '"kim"')):
        page.goto(address("agent", id="forgetful", version=1, path=path))
        expect(page.locator(".chosen")).to_contain_text(text)
        expect(card(page, "Blame")).to_contain_text("Version 1 no longer has this value")
        expect(card(page, "Blame").locator("ins")).to_contain_text(text)
    page.goto(address("agent", id="forgetful", version=1, path="/people/1/mail", side="after"))
    expect(page.locator(".chosen")).to_contain_text("zoe@example.com")


def test_long_texts_and_many_changes_show_what_differs(page, console):
    start = "Check the applicant's income. " * 20
    chain = Chain("wordy", {"prompt": f"{start}Then refuse.", **{f"k{n}": 0 for n in range(250)}})
    chain.add({"prompt": f"{start}Then approve.", **{f"k{n}": 1 for n in range(250)}})
    console.send(chain.messages)
    page.goto(address("agent", id="wordy", path="/prompt", **{"from": 0}))
    for title in ("Blame", "Difference", "Mutation 1"):
        expect(card(page, title).locator(".text-diff del")).to_contain_text("refuse")
        expect(card(page, title).locator(".text-diff ins")).to_contain_text("approve")
    card(page, "Difference").get_by_role("button", name="Show more").click()
    expect(card(page, "Difference").locator(".entry")).to_have_count(251)


def test_values_that_json_cannot_hold_are_shown_plainly(page, console):
    state = {
        "fee": Decimal("1.50"),
        "due": dt.date(2026, 3, 1),
        "pair": (7, 8),
        "by": {4: dt.timedelta(1, 30)},
    }
    console.send(Chain("typed-values", state).add(state | {"fee": Decimal("2.75"), "pair": (7, 9)}).messages)
    page.goto(address("agent", id="typed-values", path="/fee", **{"from": 0}))
    expect(card(page, "Blame").locator("ins")).to_have_text(["2.75", "1.50"])
    expect(card(page, "Blame").locator("canvas")).to_be_visible()
    expect(card(page, "Difference").locator("ins")).to_have_text(["2.75", "[7, 9]"])
    for text in ("fee: 2.75", "due: 2026-03-01", "1: 9", "4: 1 d, 00:00:30"):
        expect(card(page, "State")).to_contain_text(text)
    expect(card(page, "Mutation 1")).to_be_visible()
    expect(page.locator("main")).not_to_contain_text("$sl:")


def test_a_plot_has_readable_labels_and_needs_no_times(page, console):
    page.add_init_script(NOTE_LABELS)
    for name, values, label in (
        ("tiny", [0.0001, 0.0003, 0.0002], "0.0003"),
        ("huge", [1_000_000, 9_000_000, 4_000_000], "5M"),
        ("close", [123_456_700, 123_456_800], "123,456,750"),
    ):
        console.send(counting(name, values, start_us=0, step_us=0, time_unknown=True).messages)
        page.goto(address("agent", id=name, path="/n"))
        expect(page.locator(".plot canvas")).to_be_visible()
        eventually(partial(page.evaluate, "(label) => labels.has(label)", label), timeout=30)
        assert page.evaluate("window.clipped") is None


def test_a_click_on_a_spike_goes_to_its_version(page, console):
    values = [n % 3 for n in range(6000)]
    values[4207] = 500
    console.send(counting("spiked", values).messages)
    page.goto(address("agent", id="spiked", path="/n"))
    click_plot(page, 0.69, 0.1)
    expect(card(page, "Mutation 4207")).to_contain_text("500")
    box = page.locator(".plot .u-over").bounding_box()
    page.mouse.move(box["x"] + 20, box["y"] + 20)
    page.mouse.down()
    page.mouse.move(box["x"] + 80, box["y"] + 20, steps=3)
    page.mouse.up()
    expect(page.locator(".plot")).to_contain_text("Only versions")
    expect(card(page, "Mutation 4207")).to_be_visible()
    page.get_by_role("button", name="Verify the chain").click()
    expect(page.get_by_text("6,000 records intact")).to_be_visible()


def test_a_plot_follows_the_item_that_blame_does(page, console):
    def cart(**prices):
        return {"cart": [{"sku": sku * 9, "price": price} for sku, price in prices.items()]}

    chain = Chain("shifting", cart(x=900, y=1))
    console.send(chain.add(cart(x=900, y=50)).add(cart(x=900, y=2)).add(cart(y=2)).messages)
    page.goto(address("agent", id="shifting", version=3, path="/cart/0/price", side="after"))
    expect(card(page, "Blame").locator("ins")).to_have_text(["2", "50", "1"])
    click_plot(page, 0.3, 0.1)
    expect(page.locator('.chosen[data-path="/cart/1/price"]')).to_have_text("price: 50")


def test_the_plot_the_blame_and_the_badge_keep_up_with_a_live_agent(page, console):
    chain = counting("live", [1, 2])
    console.send(chain.messages)
    page.goto(address("agent", id="live"))
    page.get_by_role("button", name="n: 2").click()
    expect(page.locator(".plot")).to_contain_text("Versions 0 to 1")
    expect(page.get_by_text("2 records intact")).to_be_visible()
    console.send(chain.add({"n": 3}).messages[-1:])
    expect(page.locator(".plot")).to_contain_text("Versions 0 to 2")
    expect(card(page, "Blame").locator("ins")).to_have_text(["3", "2", "1"])
    expect(page.get_by_text("3 records intact")).to_be_visible()


def test_a_branch_shows_its_own_states(page, console):
    main = counting("split", [0, 1, 2, 3])
    console.send(main.messages)
    console.send(main.branch(1).add({"n": 20}, intent="second thoughts").messages[-1:])
    page.goto(address("agent", id="split"))
    card(page, "Alerts and checkpoints").locator(".entry", has_text="Branch").get_by_role("link").click()
    expect(card(page, "Mutation 2")).to_contain_text("second thoughts")
    page.get_by_role("button", name="n: 20").click()
    expect(card(page, "Blame").locator("ins")).to_have_text(["20", "1", "0"])
    page.get_by_role("link", name="Show the main line at version 2").click()
    expect(page.locator(".chosen")).to_have_text("n: 2")
    expect(page.get_by_role("link", name="Show that branch")).to_be_visible()


def test_blame_says_that_earlier_history_has_expired(page, console):
    # Other tests' agents are dated later than this one and its cut.
    chain = counting("old", range(5), start_us=10**15)
    chain.add({"n": 4, "m": 0}, anchor_reason="size").add({"n": 4, "m": 1}, time_us=now_us())
    console.send(chain.messages)
    statelog.History(console.url).expire("2010-01-01T00:00:00Z")
    page.goto(address("agent", id="old"))
    page.get_by_role("button", name="n: 4").click()
    expect(card(page, "Blame")).to_contain_text("Earlier history, before version 5, has expired")
    page.goto(address("agent", id="old", version=2))
    expect(card(page, "State")).to_contain_text("has expired")
    forgive(page, "404")
