import os
import shutil
import subprocess
import sys

import pytest
from filelock import FileLock
from playwright.sync_api import expect, sync_playwright

expect.set_options(timeout=30_000)

# Chromium without its windows. The whole browser builds a toolbar for each test, even when it is headless.
SHELL = "chromium-headless-shell"


def find_chromium():
    """Return the machine's browser, or install Debian's. None means that Playwright downloaded its own."""
    for name in (os.environ.get("CHROMIUM"), SHELL, "chromium", "google-chrome"):
        if name and (path := shutil.which(name)):
            return path
    if shutil.which("apt-get") and os.geteuid() == 0:
        quiet = os.environ | {"DEBIAN_FRONTEND": "noninteractive"}
        for words in (["update"], ["install", "--yes", "--no-install-recommends", SHELL]):
            subprocess.run(
                ["apt-get", "-qq", "-o", "DPkg::Lock::Timeout=120", *words], env=quiet, check=False
            )
        if path := shutil.which(SHELL):
            return path
    subprocess.run([sys.executable, "-m", "playwright", "install", "chromium"], check=True)
    return None


# Not for the whole session: while Playwright runs, this thread can start no other event loop.
@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    with FileLock(tmp_path_factory.getbasetemp().parent / "chromium.lock"):  # one test process installs it
        path = find_chromium()
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=["--disable-quic", "--disable-gpu"])


@pytest.fixture
def visit(browser, service):
    """Opens the console. The test fails on any script error, and on any request to a third host."""
    contexts, faults = [], []
    ours = ("data:", "blob:", "http://127.0.0.1:")

    def watch(page):
        page.on("pageerror", faults.append)
        page.on("console", lambda message: "Content Security" in message.text and faults.append(message.text))
        page.on("request", lambda request: request.url.startswith(ours) or faults.append(request.url))

    def open_console(key=service.key, cluster=service, **options):
        contexts.append(browser.new_context(permissions=["clipboard-read", "clipboard-write"], **options))
        contexts[-1].on("page", watch)
        page = contexts[-1].new_page()
        page.goto(cluster.url)
        if key:
            expect(page.get_by_role("dialog", name="API key")).to_be_visible()
            page.keyboard.insert_text(key)
            page.keyboard.press("Enter")
        return page

    yield open_console
    for context in contexts:
        context.close()
    assert faults == []
