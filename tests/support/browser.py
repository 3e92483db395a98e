"""Chromium, with every page watched for errors and for requests that leave the server."""

from contextlib import contextmanager
from urllib.parse import urlencode

from playwright.sync_api import expect, sync_playwright

from tests.support.programs import require

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
LAPTOP, PHONE = {"width": 1440, "height": 900}, {"width": 390, "height": 844}

expect.set_options(timeout=30_000)


@contextmanager
def chromium():
    # The headless shell is Chromium without its windows, and opens a page for a third of the CPU time.
    names = ("chromium-headless-shell", "chromium", "chromium-browser", "google-chrome")
    program = require(*names, install="Chromium")
    with sync_playwright() as driver, driver.chromium.launch(executable_path=program, args=QUIET) as browser:
        yield browser


@contextmanager
def watched_page(browser, url, **options):
    """A page whose `errors` must be empty at the end."""
    with browser.new_context(base_url=url, **{"viewport": LAPTOP} | options) as context:
        page = context.new_page()
        page.errors = errors = []
        page.on("pageerror", lambda error: errors.append(str(error)))
        page.on("console", lambda message: message.type == "error" and errors.append(message.text))
        page.on(
            "request",
            lambda request: url in request.url or request.url == "about:blank" or errors.append(request.url),
        )
        yield page
        assert errors == []


def address(page, **params):
    """address("agent", id="a") is "/#/agent?id=a"."""
    return f"/#/{page}?{urlencode(params)}"


def card(page, title):
    return page.get_by_role("region", name=title, exact=True)


def type_across_refresh(page, field, text):
    """Replace a field's text key by key, and let the page refresh half way. fill() would hide a lost key."""
    field.click()
    page.keyboard.press("Control+A")
    half = len(text) // 2
    page.keyboard.type(text[:half])
    with page.expect_request_finished(lambda request: "/v1/status" in request.url):
        pass
    page.evaluate("new Promise((drawn) => requestAnimationFrame(() => requestAnimationFrame(drawn)))")
    page.keyboard.type(text[half:])


def fits_the_screen(page):
    return page.evaluate("document.documentElement.scrollWidth <= innerWidth")


def forgive(page, *texts):
    """Drop the errors that a test has caused on purpose, such as "404"."""
    page.errors[:] = [error for error in page.errors if not any(text in error for text in texts)]
