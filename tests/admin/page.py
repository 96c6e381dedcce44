"""Visits the status page in Chromium: page.py VISIT URL TOKEN. tests/e2e/scene.rs sets the scene."""

import re
import shutil
import sys
from collections.abc import Callable

from playwright.sync_api import Locator, Page, expect, sync_playwright

TIMEOUT_MS = 40_000
MARKUP = '<img src=x onerror="alert(1)">'
# Chromium must call nothing but the gateway.
FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


def rows(page: Page, section: str) -> Locator:
    return page.locator(f"#{section} tbody tr")


def shows(row: Locator, *parts: str) -> None:
    expect(row).to_contain_text(re.compile(".*".join(map(re.escape, parts)), re.DOTALL))


def looks(page: Page) -> None:
    first = rows(page, "budgets").first
    shows(first, "acme", "daily", "provider's limit", "65 by our count", "20 by theirs")
    shows(first, "Runs out in", "resets in", "export", "86%", "orders", "14%")
    assert first.locator(".plot path").get_attribute("d")
    shows(
        rows(page, "budgets").filter(has_text="projects"), "our own budget", "Has room"
    )
    shows(rows(page, "spenders").first, "export", "30 requests", "30%")
    shows(rows(page, "queues").first, "billing", "initech", "a pause", "2")
    shows(
        rows(page, "incidents").first, "globex", "429, Retry-After: 2h", "needs review"
    )

    # With the updates off, only the countdown itself can move.
    page.get_by_label("Live").uncheck()
    timer = rows(page, "pauses").filter(has_text="migration").get_by_role("timer")
    for _ in range(2):
        expect(timer).not_to_have_text(timer.inner_text())

    expect(page.locator("body")).to_have_css("background-color", "rgb(244, 245, 247)")
    page.emulate_media(color_scheme="dark")
    expect(page.locator("body")).to_have_css("background-color", "rgb(13, 16, 20)")
    for width in (320, 390, 768, 900):
        page.set_viewport_size({"width": width, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") <= width, width


def markup(page: Page) -> None:
    for section in ("pauses", "budgets", "spenders", "incidents"):
        expect(page.locator(f"#{section}")).to_contain_text(MARKUP)
    page.get_by_label("Filter").fill("onerror")
    expect(rows(page, "budgets")).to_have_count(1)
    page.reload()
    expect(page.get_by_label("Filter")).to_have_value("onerror")
    shows(rows(page, "budgets"), f"project {MARKUP}")
    expect(page.locator("main img")).to_have_count(0)


def keyboard(page: Page) -> None:
    page.keyboard.press("/")
    page.keyboard.type("INITECH")
    expect(rows(page, "pauses")).to_have_count(1)
    expect(page.locator("#incidents")).to_contain_text("Nothing fits the filter")
    page.keyboard.press("Tab")
    page.keyboard.press("Tab")
    button = page.get_by_role("button", name="Resume api · initech")
    expect(button).to_be_focused()
    # Two updates later, the focus is still there.
    for _ in range(2):
        page.wait_for_event(
            "requestfinished", lambda request: "v1/pauses?" in request.url
        )
    page.keyboard.press("Enter")
    page.keyboard.press("Escape")
    expect(button).to_be_focused()
    page.keyboard.press("Enter")
    page.keyboard.type("it is done\n")
    expect(button).to_have_count(0)
    expect(page.get_by_role("heading", name="Pauses")).to_be_focused()
    expect(rows(page, "queues")).to_have_count(0)


def force(page: Page) -> None:
    button = page.get_by_role("button", name="Resume api · globex")
    button.click()
    dialog = page.get_by_role("dialog")
    dialog.get_by_role("button", name="Resume").click()
    expect(dialog.locator("input:invalid")).to_be_focused()
    dialog.get_by_label("End the wait that the provider asked for").check()
    dialog.get_by_role("button", name="Resume").click()
    expect(dialog).to_be_hidden()
    expect(button).to_have_count(0)


def reader(page: Page) -> None:
    expect(rows(page, "pauses")).to_have_count(2)
    expect(page.locator("#pauses tbody button")).to_have_count(0)
    expect(page.locator("header")).to_contain_text("read only")
    page.context.set_offline(True)
    expect(page.locator("#alarms")).to_contain_text("Not up to date")
    page.context.set_offline(False)
    expect(page.locator("#alarms")).to_be_empty()


def outage(page: Page) -> None:
    shows(page.locator("#alarms"), "Outage: erp at localhost", "down for", "(500)")
    expect(page.locator("#pauses")).not_to_contain_text("erp")


def watched(page: Page) -> None:
    lines = page.locator("#watched p")
    shows(lines, "watched is only watched", "1 would have been refused")
    expect(lines).to_have_count(1)


def crowd(page: Page) -> None:
    budgets = page.locator("#budgets")
    expect(budgets).to_contain_text("25 of 10,005")
    shows(rows(page, "budgets").first, "acme", "daily", "Runs out in")
    assert page.locator("*").count() < 3000
    budgets.get_by_role("button", name="Next").click()
    expect(budgets).not_to_contain_text("acme")
    expect(rows(page, "budgets")).to_have_count(25)
    budgets.get_by_role("button", name="Previous").click()
    expect(budgets).to_contain_text("acme")
    page.get_by_label("Filter").fill("initech")
    expect(rows(page, "budgets")).to_have_count(1)


def deferred(page: Page) -> None:
    shows(rows(page, "backlogs"), "api", "1", "1h")
    shows(rows(page, "calls"), "POST", MARKUP, "failed", "throttled the call")
    page.set_viewport_size({"width": 320, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") <= 320
    page.get_by_role("button", name="Dismiss").click()
    expect(page.locator("#calls")).to_be_hidden()


def main(name: str, url: str, token: str) -> None:
    visits: list[Callable[[Page], None]] = [
        looks,
        markup,
        keyboard,
        force,
        reader,
        outage,
        watched,
        crowd,
        deferred,
    ]
    [visit] = [visit for visit in visits if visit.__name__ == name]
    chromium = shutil.which("chromium") or sys.exit(
        "chromium is not on PATH; run tests/run"
    )
    expect.set_options(timeout=TIMEOUT_MS)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=FLAGS)
        page = browser.new_page(viewport={"width": 1280, "height": 900})
        page.set_default_timeout(TIMEOUT_MS)
        requests: list[str] = []
        messages: list[str] = []
        page.on("request", lambda request: requests.append(request.url))
        page.on("pageerror", lambda error: messages.append(error.message))
        page.on("console", lambda message: messages.append(message.text))

        page.goto(url)
        expect(page.get_by_label("Token")).to_be_focused()
        page.keyboard.type("wrong\n")
        expect(page.locator("#login")).to_contain_text("That token was refused")
        page.keyboard.type(f"{token}\n")
        expect(rows(page, "budgets").first).to_be_visible()
        visit(page)

        assert all(each.startswith(url) and token not in each for each in requests), (
            requests
        )
        assert all("401" in each or "DISCONNECTED" in each for each in messages), (
            messages
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
