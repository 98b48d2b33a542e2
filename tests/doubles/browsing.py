"""`trainwright view` in a process of its own, and a headless browser that may ask for nothing else."""

import contextlib
import re
import shutil
import subprocess
import sys

from playwright.sync_api import sync_playwright

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
_QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
_OWN = re.compile(r"http://127\.0\.0\.1:|file:|data:")


@contextlib.contextmanager
def viewing(home):
    command = [sys.executable, "-m", "trainwright", "view", "--port", "0", "--home", home]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            yield re.search(r"http://\S+", server.stdout.readline())[0]
        finally:
            server.kill()


@contextlib.contextmanager
def browser_page():
    """It fails on leaving if the console had an error, or another host was asked for."""
    faults = []
    with sync_playwright() as playwright:
        arguments = [*_QUIET, "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
        with playwright.chromium.launch(executable_path=CHROMIUM, args=arguments) as browser:
            page = browser.new_page(viewport={"width": 1360, "height": 900})
            page.set_default_timeout(60_000)
            page.on("console", lambda message: message.type == "error" and faults.append(message.text))
            page.on("pageerror", lambda error: faults.append(error))
            page.on("request", lambda request: _OWN.match(request.url) or faults.append(request.url))
            yield page
    assert not faults, faults
