"""A file's tests share one browser and one server. A file with its own data overrides `console`."""

import pytest

from tests.support.browser import chromium, watched_page


@pytest.fixture(scope="module")
def browser():
    # Not for the session: while Playwright runs, no other test of this process can start an event loop.
    with chromium() as launched:
        yield launched


@pytest.fixture(scope="module")
def console(module_server):
    return module_server


@pytest.fixture
def page(browser, console):
    with watched_page(browser, console.url) as opened:
        yield opened
