"""The browser page that the tests of one file share, since a new page takes over a second to load Plotly."""

import pytest
from playwright.sync_api import expect

from browsing import WIDE_VIEWPORT, checking, unchecked_page

expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def shared_page():
    with unchecked_page() as page:
        yield page


@pytest.fixture
def page(shared_page):
    with checking(shared_page):
        yield shared_page
    shared_page.context.set_offline(False)
    shared_page.set_viewport_size(WIDE_VIEWPORT)
    if shared_page.url != "about:blank":  # The next test must not find the elements that this one has used.
        shared_page.evaluate("location.hash = '#/nothing'")
        expect(shared_page.locator(".notice")).to_have_text("There is no such page.")
