"""Runs `trainwright view` in a subprocess, and looks at it in a headless browser that cannot reach any other host."""

import contextlib
import re
import shutil
import subprocess
import sys

from playwright.sync_api import expect, sync_playwright

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
WIDE_VIEWPORT = {"width": 1360, "height": 900}
_CHROMIUM_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
_LOCAL_URL = re.compile(r"http://127\.0\.0\.1:|file:|data:")
_REFUSED_ADDRESS = re.compile(r"Failed to load resource: .* status of 40[04]")
"""Chromium logs this when the server rightly says that an address names nothing or is invalid."""


@contextlib.contextmanager
def running_viewer(home):
    """Serve a home, and yield the viewer's URL."""
    command = [sys.executable, "-m", "trainwright", "view", "--port", "0", "--home", home]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            yield re.search(r"http://\S+", server.stdout.readline())[0]
        finally:
            server.kill()


@contextlib.contextmanager
def unchecked_page():
    """Yield a Playwright page in a new browser. No asynchronous test can run in this thread until it is closed."""
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=CHROMIUM, args=_CHROMIUM_FLAGS) as browser,
    ):
        page = browser.new_page(viewport=WIDE_VIEWPORT)
        page.set_default_timeout(60_000)
        yield page


@contextlib.contextmanager
def checking(page):
    """Fail if the page logs an error or sends a request to another host during the block."""
    faults = []

    def check_console_message(message):
        if message.type == "error" and not _REFUSED_ADDRESS.match(message.text):
            faults.append(message.text)

    def check_request(request):
        if not _LOCAL_URL.match(request.url):
            faults.append(request.url)

    listeners = {"console": check_console_message, "pageerror": lambda e: faults.append(e), "request": check_request}
    for event, listener in listeners.items():
        page.on(event, listener)
    yield page
    for event, listener in listeners.items():
        page.remove_listener(event, listener)
    assert not faults, faults


@contextlib.contextmanager
def browser_page():
    """Yield a page in a new browser, under `checking`."""
    with unchecked_page() as page, checking(page):
        yield page


def card(page, title):
    """Return a locator for the section whose heading contains `title`."""
    return page.locator("section").filter(has=page.get_by_role("heading", name=title))


def fact(page, label):
    """Return a locator for the value of one of the facts at the top of a page."""
    return page.locator(".facts > div").filter(has=page.get_by_text(label, exact=True)).locator("dd")


def refresh(page):
    """Make a live page refresh as it does when the user returns to its tab, without waiting for its timer."""
    page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")


def check_back_from_a_transcript(page, meanwhile=lambda: None):
    """On an episode's page, open the last unchanged item, go back, and check that the page is as it was left."""
    page.get_by_text("scored the same").click()
    pane = page.locator("details[open] .scroll")
    last_item = pane.get_by_role("link").last
    last_item.scroll_into_view_if_needed()
    offsets = "pane => [scrollY, pane.scrollTop]"
    before = pane.evaluate(offsets)
    assert all(before)
    last_item.click()
    expect(page.locator("h1")).to_contain_text("Item")
    assert page.evaluate("scrollY") == 0
    meanwhile()
    page.go_back()
    expect(last_item).to_be_focused()
    assert pane.evaluate(offsets) == before
