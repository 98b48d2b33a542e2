"""Runs `trainwright view` in a subprocess, and a headless browser that cannot reach any other host."""

import contextlib
import re
import shutil
import subprocess
import sys

from playwright.sync_api import sync_playwright

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
_CHROMIUM_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
_LOCAL_URL = re.compile(r"http://127\.0\.0\.1:|file:|data:")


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
def browser_page():
    """Yield a Playwright page. On exit, fail if the page logged an error or sent a request to another host."""
    faults = []

    def check_console_message(message):
        if message.type == "error":
            faults.append(message.text)

    def check_request(request):
        if not _LOCAL_URL.match(request.url):
            faults.append(request.url)

    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=CHROMIUM, args=_CHROMIUM_FLAGS) as browser,
    ):
        page = browser.new_page(viewport={"width": 1360, "height": 900})
        page.set_default_timeout(60_000)
        page.on("console", check_console_message)
        page.on("pageerror", lambda error: faults.append(error))
        page.on("request", check_request)
        yield page
    assert not faults, faults
