"""Visits the status page: page.py BROWSER URL TOKEN VISIT [ARGUMENT].

VISIT names a function, as in `acting.pausing`. tests/e2e/status_page.rs sets the scene.
"""

import importlib
import shutil
import sys

from common import sign_in
from playwright.sync_api import Browser, Playwright, expect, sync_playwright

TIMEOUT_MS = 40_000
# A browser must call nothing but the gateway.
CHROMIUM_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
FIREFOX_SETTINGS: dict[str, str | float | bool] = {"network.dns.disabled": True}


def launch(playwright: Playwright, name: str) -> Browser:
    path = shutil.which(name) or sys.exit(f"{name} is not on PATH; run tests/run")
    if name == "chromium":
        return playwright.chromium.launch(executable_path=path, args=CHROMIUM_FLAGS)
    # This channel drives an ordinary Firefox, and not Playwright's own build.
    return playwright.firefox.launch(
        channel="moz-firefox", executable_path=path, firefox_user_prefs=FIREFOX_SETTINGS
    )


def main(browser: str, url: str, token: str, visit: str, *arguments: str) -> None:
    module, function = visit.split(".")
    expect.set_options(timeout=TIMEOUT_MS)
    with sync_playwright() as playwright:
        page = launch(playwright, browser).new_page(
            viewport={"width": 1280, "height": 900},
            # Firefox cannot be told to emulate these.
            color_scheme="null",
            reduced_motion="null",
            forced_colors="null",
            contrast="null",
        )
        page.set_default_timeout(TIMEOUT_MS)
        requests: list[str] = []
        messages: list[str] = []
        page.on("request", lambda request: requests.append(request.url))
        page.on("pageerror", lambda error: messages.append(error.message))
        page.on("console", lambda message: messages.append(message.text))

        page.goto(url)
        sign_in(page, token)
        getattr(importlib.import_module(module), function)(page, *arguments)

        assert all(each.startswith(url) and token not in each for each in requests), (
            requests
        )
        expected = ("401", "503", "DISCONNECTED")
        assert all(any(it in each for it in expected) for each in messages), messages


if __name__ == "__main__":
    main(*sys.argv[1:])
