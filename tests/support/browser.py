"""The system's Chromium, which can resolve no host name and so reaches only the loopback servers of the tests."""

import base64
import os
import shutil
from contextlib import contextmanager
from pathlib import Path

import pytest

TIMEOUT_MS = 240_000
_ARGUMENTS = [
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--no-proxy-server",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-domain-reliability",
    "--disable-sync",
    "--no-pings",
    "--disable-gpu",
    "--disable-audio-output",
]
_DROP_SCRIPT = """(files) => {
    const dataTransfer = new DataTransfer();
    for (const [name, base64] of files) {
        dataTransfer.items.add(new File([Uint8Array.from(atob(base64), (c) => c.charCodeAt(0))], name));
    }
    document.body.dispatchEvent(new DragEvent("drop", { dataTransfer, bubbles: true, cancelable: true }));
}"""
_APPEARANCES = {"light": ("light", 900), "dark": ("dark", 900), "narrow": ("light", 340)}


@contextmanager
def open_browser_page(*arguments):
    """Yield the page of a new browser. While it is open, this thread cannot call `asyncio.run`."""
    if not (executable_path := shutil.which("chromium")):
        pytest.skip("chromium is not installed")
    from playwright.sync_api import expect, sync_playwright

    expect.set_options(timeout=TIMEOUT_MS)
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=executable_path, args=[*_ARGUMENTS, *arguments]) as browser,
    ):
        page = browser.new_page(viewport={"width": 900, "height": 700})
        page.set_default_timeout(TIMEOUT_MS)
        page.on("dialog", lambda dialog: dialog.accept())  # A failed test may leave a recording or an upload running.
        yield page


@contextmanager
def visit_app(page, app):
    """Load the app. On exit, assert that it had no script error and requested nothing outside its URL."""
    problems = []
    listeners = {
        "pageerror": lambda error: problems.append(error),
        "request": lambda request: request.url.startswith((app.url, "data:")) or problems.append(request.url),
        "console": lambda message: "Content Security" in message.text and problems.append(message.text),
    }
    for event, listener in listeners.items():
        page.on(event, listener)
    try:
        page.goto(app.url)
        page.locator("#protect-view").wait_for()
        yield page
    finally:
        page.goto("about:blank")
        for event, listener in listeners.items():
            page.remove_listener(event, listener)
    assert problems == []


def drop_files(page, contents_by_name):
    page.evaluate(_DROP_SCRIPT, [[name, base64.b64encode(data).decode()] for name, data in contents_by_name.items()])


def check_layout(page, state_name):
    """Assert that the page fits a narrow window. With $STREAMGUARD_SCREENSHOTS, also save screenshots there."""
    directory = os.environ.get("STREAMGUARD_SCREENSHOTS")
    original_size = page.viewport_size
    for name in _APPEARANCES if directory else ["narrow"]:
        color_scheme, width = _APPEARANCES[name]
        page.emulate_media(color_scheme=color_scheme)
        page.set_viewport_size({"width": width, "height": original_size["height"]})
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        if directory:
            page.screenshot(path=Path(directory, f"{state_name}.{name}.png"), full_page=True)
    page.set_viewport_size(original_size)
