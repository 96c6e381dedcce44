"""Visits that read the page."""

import os
import re
import signal
from pathlib import Path

from common import MARKUP, rows, shows, updates
from playwright.sync_api import Page, expect

AXE = Path(__file__).parents[2] / "target/tools/npm/node_modules/axe-core/axe.min.js"
# How long a figure is depends on the moment of the visit, so each gets more digits than it can have.
LENGTHEN_FIGURES = """(cells) => {
    for (const cell of cells) {
        const texts = document.createTreeWalker(cell, NodeFilter.SHOW_TEXT);
        for (let text; (text = texts.nextNode()); )
            if (!text.parentElement.closest("time"))
                text.data = text.data.replace(/\\b\\d[\\d.,]*/g, "88,888");
    }
}"""


def fits_every_width(page: Page) -> None:
    """The page does not scroll sideways, and no cell runs into its neighbour."""
    page.locator("td").evaluate_all(LENGTHEN_FIGURES)
    for width in (320, 360, 390, 768, 900, 1280):
        page.set_viewport_size({"width": width, "height": 800})
        too_wide = page.locator("td").evaluate_all(
            "(all) => all.filter((it) => it.scrollWidth > it.clientWidth)"
            ".map((it) => it.innerText)"
        )
        assert not too_wide, (width, too_wide)
        assert page.evaluate("document.documentElement.scrollWidth") <= width, width


def looks(page: Page) -> None:
    first = rows(page, "budgets").first
    shows(
        first,
        "acme",
        "daily",
        "provider's limit",
        "65 by our count",
        "20 by theirs",
        "35 used",
    )
    shows(first, "Runs out in", "resets in", "export", "/min", "orders", "/min")
    assert first.locator(".plot path").get_attribute("d")
    shows(rows(page, "budgets").filter(has_text="projects"), "our own budget")
    shows(rows(page, "spenders").first, "export", "30 requests", "30%")
    shows(rows(page, "budgets").filter(has_text="initech"), "Paused")
    expect(page.locator("main")).not_to_contain_text("1 requests")
    shows(rows(page, "queues").first, "billing", "initech", "a pause", "2")
    shows(
        rows(page, "incidents").first, "globex", "429, Retry-After: 2h", "needs review"
    )
    since = rows(page, "pauses").filter(has_text="a long reason").locator("time > *")
    assert since.last.evaluate("(time) => time.offsetHeight") < 30, "more than one line"

    # With the updates off, only the countdown itself can move.
    page.get_by_label("Live").uncheck()
    timer = rows(page, "pauses").filter(has_text="migration").get_by_role("timer")
    for _ in range(2):
        expect(timer).not_to_have_text(timer.inner_text())

    expect(page.locator("body")).to_have_css("background-color", "rgb(244, 245, 247)")
    page.emulate_media(color_scheme="dark")
    expect(page.locator("body")).to_have_css("background-color", "rgb(13, 16, 20)")
    fits_every_width(page)


def markup(page: Page) -> None:
    for section in ("pauses", "budgets", "spenders", "incidents"):
        expect(page.locator(f"#{section}")).to_contain_text(MARKUP)
    page.get_by_label("Filter").fill("onerror")
    expect(rows(page, "budgets")).to_have_count(1)
    page.reload()
    expect(page.get_by_label("Filter")).to_have_value("onerror")
    shows(rows(page, "budgets"), f"project {MARKUP}")
    expect(page.locator("main img")).to_have_count(0)


def outage(page: Page) -> None:
    shows(page.locator("#alarms"), "Outage: erp at localhost", "down for", "(500)")
    shows(rows(page, "providers").first, "erp", "Down", "next probe in")
    expect(page.locator("#pauses")).not_to_contain_text("erp")


def watched(page: Page) -> None:
    lines = page.locator("#watched p")
    shows(lines, "watched is only watched", "1 would have been refused")
    expect(lines).to_have_count(1)
    shows(rows(page, "providers").first, "Only watched", "refused (denied: 1)")
    page.context.grant_permissions(["clipboard-read"])
    page.get_by_role("link", name="See the suggested policy").click()
    expect(page.locator("pre")).to_contain_text("providers:")
    page.get_by_role("button", name="Copy").click()
    copied = page.evaluate("navigator.clipboard.readText()")
    assert copied.strip() == page.locator("pre").inner_text().strip(), copied


def figures(page: Page) -> None:
    budgets = rows(page, "budgets")
    shows(budgets.filter(has_text="points"), "100 by our count", "Spent", "300 points")
    shows(budgets.filter(has_text="monthly"), "4,999,863 by our count", "137 used")
    shows(budgets.filter(has_text="fresh"), "Too early to tell")
    expect(page.locator("#tiles div").last).to_have_text("Deferred, waiting200")
    expect(page.locator("#queues")).not_to_contain_text("No call is waiting")
    expect(rows(page, "waiting")).to_have_count(5)


def hang(page: Page, gateway: str) -> None:
    # The page's clock stands still but for the five seconds, so a busy machine changes nothing.
    page.clock.install()
    page.reload()
    updates(page, 1)
    page.clock.pause_at(page.evaluate("Date.now()") / 1000 + 10)
    page.get_by_role("checkbox").uncheck()
    with page.expect_request_finished(lambda it: "v1/incidents?" in it.url):
        page.get_by_role("checkbox").check()
    expect(page.locator("#live-label")).to_have_text("Live")
    os.kill(int(gateway), signal.SIGSTOP)
    page.clock.run_for(5000)
    shows(page.locator("#alarms"), "Not up to date", "The last update was at", ":")
    expect(page.locator("#live-label")).to_have_text("Stale")
    os.kill(int(gateway), signal.SIGCONT)
    expect(page.locator("#alarms")).to_be_empty()


def no_store(page: Page) -> None:
    for section in ("pauses", "budgets", "spenders", "incidents"):
        expect(page.locator(f"#{section}")).to_contain_text("Cannot be shown")
    expect(page.locator("#tiles")).to_contain_text("Unknown")


def failover(page: Page, primary: str) -> None:
    shows(rows(page, "pauses"), "audit")
    os.kill(int(primary), signal.SIGKILL)
    expect(page.locator("#alarms")).to_contain_text("The store cannot be used")
    shows(rows(page, "pauses"), "audit")
    expect(page.locator("#alarms")).not_to_contain_text("The store cannot be used")
    shows(rows(page, "budgets"), "9 by our count", "Paused")
    page.get_by_role("button", name="Resume").click()
    page.keyboard.type("over\n")
    expect(page.locator("#pauses")).to_contain_text("Nothing is paused")


def accessible(page: Page) -> None:
    page.evaluate(AXE.read_text())

    def check(what: str) -> None:
        expect(page.locator(".stale")).to_have_count(0)
        found = page.evaluate("axe.run().then((result) => result.violations)")
        nodes = [(it["id"], it["nodes"][0]["html"]) for it in found]
        assert not nodes, (what, nodes)

    # No time is today's, so each is shown at its longest: with its date.
    page.clock.set_fixed_time("2020-01-01T00:00:00Z")
    expect(page.locator("#incidents time").first).to_contain_text(re.compile(r"\d{4}"))
    page.get_by_role("checkbox").uncheck()
    for place, sign in [
        ("view=", "#waiting tbody tr"),
        ("provider=api&account=acme", "#usage tbody tr"),
        ("view=usage", "#usage tbody tr"),
        ("view=suggestion", "pre:not(:empty)"),
    ]:
        page.evaluate("(place) => { location.hash = place }", place)
        expect(page.locator(sign).first).to_be_visible()
        page.emulate_media(color_scheme="dark")
        page.set_viewport_size({"width": 1280, "height": 900})
        check(f"{place}, dark")
        page.emulate_media(color_scheme="light")
        page.set_viewport_size({"width": 360, "height": 800})
        check(f"{place}, on a phone")
        heights = page.locator("button:visible").evaluate_all(
            "(all) => all.map((button) => button.offsetHeight)"
        )
        assert min(heights) >= 44, (place, heights)
        fits_every_width(page)
    page.get_by_role("link", name="Status").click()
    page.get_by_role("button", name="Pause").first.click()
    check("a dialog")
