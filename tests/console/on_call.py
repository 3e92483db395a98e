"""What the tests of Alerts, Fleet and Directives share."""

import json

from playwright.sync_api import expect

from statelog_schemas.times import now_us
from tests.support.browser import forgive
from tests.support.chains import Chain


def open_as(page, token, address):
    """Open a page as somebody who has signed in before."""
    page.add_init_script(f"localStorage.setItem('statelog-token:/', {json.dumps(token)})")
    page.goto(address)


def sign_in_at(page, token, address):
    """Follow a link, and sign in on the way."""
    page.goto(address)
    page.get_by_label("Token", exact=True).fill(token)
    with page.expect_navigation():
        page.keyboard.press("Enter")
    forgive(page, "401")


def written(agent_id, agent_type, *states, ago_seconds=0, **tags):
    """The messages of an agent that has had these states."""
    start_us = now_us() - ago_seconds * 10**6
    chain = Chain(agent_id, states[0], start_us=start_us, step_us=1, agent_type=agent_type, tags=tags)
    for state in states[1:]:
        chain.add(state)
    return chain.messages


def button(within, name):
    return within.get_by_role("button", name=name, exact=True)


def rows(within):
    return within.locator("tbody tr")


def confirm(page, verb, reason=None):
    dialog = page.get_by_role("dialog")
    if reason:
        dialog.get_by_label("Reason").fill(reason)
    button(dialog, verb).click()
    expect(dialog).to_have_count(0)
