"""An agent as a conversation, two runs side by side, and the text diff that both use."""

import re

import pytest
from playwright.sync_api import expect

import statelog
from statelog import Cause, Usage
from tests.server.conversation.test_paging import long_chat
from tests.support.browser import PHONE, address, card, fits_the_screen, forgive, type_across_refresh
from tests.support.conversations import png

MARKUP = "<img src=x onerror=alert(1)>"
PLAN = "Look the order up. " * 40
LONG = long_chat(36)
LIVE_VERSIONS = 9 * 34 + 1


def support(log, name, stock):
    agent = log.agent(name, initial={"messages": [], "plan": PLAN + "Then refund it."})
    pictures = [f"data:image/png;base64,{png()}", "https://pictures.invalid/a.png"]
    content = [{"type": "text", "text": MARKUP}, *({"type": "image_url", "image_url": it} for it in pictures)]
    with agent.run():
        with agent.mutate(cause=Cause("user_input")) as state:
            state["messages"].append({"role": "user", "content": content})
        used = Usage(input_tokens=1900, output_tokens=40, cost_usd=0.25, seconds=1.5)
        with agent.mutate(cause=Cause("llm_call", "gpt-4o", usage=used)) as state:
            state["messages"].append(
                {"role": "assistant", "reasoning": "It is crushed.", "content": "Sorry."}
            )
            state["plan"] = PLAN + "Then replace it."
        with agent.mutate(cause=Cause("tool_call", "count", output=f"There are {stock} left.")) as state:
            state["stock"] = stock
        agent.record(agent.state, cause=Cause("tool_call", "ship", input={"to": "Kim"}, error="No courier."))
        agent.record(agent.state, cause=Cause("tool_call", "read", output="words " * 5000 + "The end."))
        agent.record(agent.state, cause=Cause("handoff", "plain"))


@pytest.fixture(scope="module")
def console(module_server, tmp_path_factory):
    with statelog.Log(module_server.url, journal=tmp_path_factory.mktemp("chat") / "journal") as log:
        log.agent("plain", initial={"risk": 0}).record({"risk": 1}, cause=Cause("tool_call", "check"))
        support(log, "good", 3)
        support(log, "bad", 0)
        streaming = log.agent("streaming", initial={"messages": []})
        for count in (1, 2, 3):
            streaming.record({"messages": [{"role": "assistant", "content": "So it goes on. " * 9 * count}]})
    module_server.send(LONG.messages[:LIVE_VERSIONS])
    return module_server


def step(page, version):
    return page.locator(f'.step[data-version="{version}"]')


def test_a_conversation_shows_each_kind_of_thing_and_fetches_nothing(page):
    page.goto(address("agent", id="good"))
    expect(step(page, 2)).to_contain_text(MARKUP)
    expect(step(page, 2)).to_contain_text("https://pictures.invalid/a.png (not fetched)")
    expect(page.locator(".conversation img")).to_have_js_property("naturalWidth", 96)
    for text in ("It is crushed.", "1,900 in · 40 out · $0.25 · 1.5 s", "unchanged characters"):
        expect(step(page, 3)).to_contain_text(text)
    expect(step(page, 3).locator("del, ins")).to_have_text(["refund", "replace"])
    expect(step(page, 5)).to_contain_text(re.compile("ship.*failed.*Kim.*No courier."))
    step(page, 6).get_by_role("button", name="Load it in full").click()
    step(page, 6).get_by_role("button", name=re.compile(r"29,\d+ more characters")).click()
    expect(step(page, 6)).to_contain_text("The end.")
    page.set_viewport_size(PHONE)
    assert fits_the_screen(page)

    step(page, 7).get_by_role("link", name="plain").click()
    expect(card(page, "State")).to_contain_text("risk")
    page.get_by_role("link", name="Conversation").click()
    expect(step(page, 1)).to_contain_text("check")


def test_a_step_leads_to_its_version_and_its_state(page):
    page.goto(address("agent", id="good"))
    step(page, 4).get_by_text("There are 3 left.").click()
    expect(page).to_have_url(re.compile("version=4$"))
    expect(page.get_by_role("button", name="Roll back to version 4")).to_be_visible()
    step(page, 3).get_by_role("link", name="/plan").click()
    expect(card(page, "Mutation 3")).to_be_visible()
    page.go_back()
    expect(step(page, 3)).to_have_class(re.compile("chosen"))

    page.goto(address("agent", id="good", version=4, path="/stock"))
    card(page, "Blame").get_by_role("link", name="Close").click()
    expect(card(page, "Blame")).to_be_hidden()
    expect(card(page, "Mutation 4")).to_be_visible()


def test_a_version_inside_a_stream_is_told_from_the_streams_end(page):
    page.goto(address("agent", id="streaming", version=2))
    expect(page.get_by_text("Version 2 is part-way through")).to_contain_text("as of version 3")


def test_a_long_live_conversation_keeps_the_readers_place(page, console):
    # Turn n has its question at version 9n + 1, and its tool's result at 9n + 3.
    page.goto(address("agent", id="a", version=9 * 20 + 3))
    expect(page.locator(".step.chosen")).to_contain_text("Counted to 20.")
    expect(page.locator(".step.chosen")).to_be_in_viewport()
    page.get_by_role("button", name="Earlier steps").scroll_into_view_if_needed()
    top = step(page, page.locator(".step").first.get_attribute("data-version"))
    place = top.bounding_box()["y"]
    page.get_by_role("button", name="Earlier steps").click()
    expect(page.get_by_text("Question 0", exact=True)).to_be_attached()
    assert top.bounding_box()["y"] == pytest.approx(place, abs=2)

    page.get_by_role("button", name="Latest").click()
    expect(page.get_by_text("The answer 33 goes on.")).to_be_in_viewport()
    console.send(LONG.messages[LIVE_VERSIONS : LIVE_VERSIONS + 2])
    asked = step(page, LIVE_VERSIONS + 1)
    expect(asked.get_by_text("pending")).to_be_in_viewport()

    read = page.get_by_text("Question 28", exact=True)
    read.scroll_into_view_if_needed()
    place = read.bounding_box()["y"]
    console.send(LONG.messages[LIVE_VERSIONS + 2 :])
    expect(asked).to_contain_text("Counted to 34.")
    expect(page.get_by_text("The answer 35 goes on.")).to_be_attached()
    assert read.bounding_box()["y"] == pytest.approx(place, abs=2)


def test_two_runs_side_by_side(page):
    page.goto(address("agent", id="good"))
    page.get_by_role("link", name="Compare", exact=True).click()
    type_across_refresh(page, page.get_by_label("Agent B"), "bad")
    page.keyboard.press("Enter")
    expect(page).to_have_url(re.compile(r"#/compare\?a=good&b=bad$"))
    expect(page.get_by_text("They part at")).to_have_text("They part at version 4 of A and version 4 of B.")
    expect(page.locator(".parting").locator("del, ins")).to_have_text(["3", "0"])
    expect(card(page, "States when they parted")).to_contain_text(re.compile(r"/stock\s*3 → 0"))
    page.set_viewport_size(PHONE)
    assert fits_the_screen(page)

    page.get_by_label("Run of B").fill("7")
    page.keyboard.press("Enter")
    expect(page.get_by_role("alert")).to_contain_text("has no run '7'")
    forgive(page, "404")
    page.goto(address("compare", a="good", b="bad"))
    page.locator(".parting").get_by_role("link", name="B v4").click()
    expect(page.locator(".step.chosen")).to_contain_text("There are 0 left.")


def test_the_pieces_of_a_text_diff_add_up_to_both_texts(page):
    page.goto("/")
    found = page.evaluate(
        """async () => {
        const { textPieces } = await import("./console/js/components/text-pieces.js");
        let seed = 1;
        const drawn = (below) => (seed = (seed * 48271) % 2147483647) % below;
        const parts = ["a", "bb", " ", "\\n", "😀", "😁", "\\r\\n", "."];
        const text = () => Array.from({ length: drawn(9) }, () => parts[drawn(8)]).join("");
        const pairs = Array.from({ length: 1000 }, () => [text(), text()])
            .map(([start, end]) => [start + text() + end, start + text() + end]);
        const lines = Array.from({ length: 30000 }, (_, n) => `This is line ${n} of a long text.\\n`);
        pairs.push([lines.join(""), lines.with(15000, "This is line 15000 of a short text.\\n").join("")]);
        const without = (pieces, kind) => pieces.filter((it) => it.kind !== kind).map((it) => it.text);
        const wrong = pairs.filter(([before, after]) => {
            const pieces = textPieces(before, after);
            return without(pieces, "added").join("") !== before
                || without(pieces, "removed").join("") !== after
                || pieces.some((it) => !it.text.isWellFormed());
        });
        return { wrong: wrong.slice(0, 3), changed: without(textPieces(...pairs.at(-1)), "same") };
    }"""
    )
    assert found == {"wrong": [], "changed": ["long", "short"]}
