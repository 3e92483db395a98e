"""Signing in, the first visit, and a server that hangs or goes away."""

import json
import shlex

import psutil
import pytest
from playwright.sync_api import expect

from tests.support.browser import address, card, forgive
from tests.support.chains import Chain
from tests.support.server import cli
from tests.support.tokens import admin_of, guarded_server, make_token


@pytest.fixture(scope="module")
def console(tmp_path_factory):
    with guarded_server(tmp_path_factory.mktemp("session")) as server:
        yield server


def sign_in(page, secret):
    page.get_by_label("Token", exact=True).fill(secret)
    page.keyboard.press("Enter")


def test_one_sign_in_serves_all_tabs_and_a_refusal_gives_its_reason(page, console):
    page.goto("/#/graph")
    sign_in(page, "no-such-token")
    expect(page.get_by_role("alert")).to_have_text("This server does not know that token.")
    sign_in(page, make_token(console, "write", "agents"))
    expect(page.get_by_role("alert")).to_contain_text("agents has the write role, which cannot read")
    page.get_by_label("Token", exact=True).clear()
    page.keyboard.type(secret := make_token(console, "read", "kim"))
    page.keyboard.press("Enter")
    expect(card(page, "Causal graph")).to_be_visible()

    other = page.context.new_page()
    other.goto("/#/sql")
    expect(other.locator("header")).to_contain_text("kim")
    other.get_by_role("button", name="Sign out").click()
    for tab in (other, page):
        expect(card(tab, "Sign in")).to_be_visible()
    other.close()

    sign_in(page, secret)
    expect(card(page, "Causal graph")).to_be_visible()
    with admin_of(console) as admin:
        admin.revoke_token("kim")
    expect(card(page, "Sign in").get_by_role("alert")).to_contain_text("revoked")
    forgive(page, "401")


def test_the_lines_of_the_welcome_page_work(page, console, tmp_path):
    page.goto("/")
    # A team of its own is empty, whatever other tests have written.
    sign_in(page, make_token(console, "read", types=["demo"]))
    expect(page.locator("pre")).to_have_count(3)
    secret = make_token(console, "write")
    python, curl, importing = (
        text.replace("WRITE_TOKEN", secret) for text in page.locator("pre").all_inner_texts()
    )

    (runs := tmp_path / "runs").mkdir()
    (runs / "chat.json").write_text(json.dumps([{"role": "user", "content": "Hello"}]))
    imported = cli(*(runs if word == "runs/" else word for word in shlex.split(importing)[1:]))
    assert imported.returncode == 0, imported.stderr
    assert f"Bearer {secret}" in curl
    exec(python.replace("token=", f"journal={str(tmp_path / 'journal')!r}, token="), {})
    console.http.request("POST", "/v1/mutations", json=json.loads(curl.split("'")[-2]))
    expect(card(page, "Agents").get_by_role("link")).to_have_text(["first"])
    forgive(page, "401")


def test_a_frozen_server_is_not_live(page, console):
    console.send(Chain("watched", {}).messages)
    page.goto("/")
    sign_in(page, make_token(console, "read"))
    expect(card(page, "Agents")).to_contain_text("watched")
    expect(page.get_by_text("● Live")).to_be_visible()
    process = psutil.Process(console.process.pid)
    process.suspend()
    try:
        expect(page.get_by_text("No connection")).to_be_visible()
        expect(page.locator(".connection")).to_contain_text("What you see is at least")
    finally:
        process.resume()
    expect(page.get_by_text("● Live")).to_be_visible()
    forgive(page, "401")


def test_a_step_without_a_server_is_made_when_it_is_back(page, console):
    console.send(Chain("stepped", {"n": 0}).add({"n": 1}).messages)
    page.goto(address("agent", id="stepped"))
    sign_in(page, make_token(console, "read"))
    expect(card(page, "State")).to_contain_text("n: 1")
    console.kill()
    page.keyboard.press("ArrowLeft")
    expect(card(page, "State").get_by_role("alert")).to_contain_text("The server does not answer")
    console.start()
    expect(card(page, "State")).to_contain_text("n: 0")
    expect(page.get_by_role("alert")).to_have_count(0)
    forgive(page, "401", "net::ERR_")
