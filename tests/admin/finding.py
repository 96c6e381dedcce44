"""Visits that look for something."""

from common import pause, rows, shows
from playwright.sync_api import Page, expect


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


def related(page: Page) -> None:
    """The whole provider is paused, and the account umbrella has deferred calls."""
    page.get_by_label("Filter").fill("acme")
    expect(rows(page, "pauses")).to_have_count(1)
    shows(rows(page, "pauses"), "whole provider", "audit")
    page.evaluate("location.hash = 'filter=export'")
    expect(page.get_by_label("Filter")).to_have_value("export")
    expect(rows(page, "budgets")).to_have_count(2)
    shows(rows(page, "budgets").first, "acme", "daily")

    page.get_by_label("Filter").fill("umbrella-key")
    expect(page.locator("#subject-title")).to_contain_text("at api")
    for section in ("pauses", "backlogs", "calls", "waiting", "incidents"):
        expect(rows(page, section).first).to_be_visible()
    expect(page.locator("main")).not_to_contain_text("acme")


def by_key(page: Page) -> None:
    sent: list[str] = []
    page.on("request", lambda request: sent.append(request.url))
    page.get_by_label("Filter").fill("sk-unused-0123456789abcdef-key")
    expect(page.locator("#search-note")).to_contain_text("looks like an API key")
    sent.append(page.url)
    page.get_by_label("Filter").fill("Bearer acme-key")
    expect(page.locator("#subject-title")).to_have_text("account acme at api")
    expect(page.get_by_label("Filter")).to_have_value("")
    page.get_by_role("button", name="Find by key").click()
    page.get_by_label("API key").fill("globex-key")
    page.keyboard.press("Enter")
    expect(page.locator("#subject-title")).to_have_text("account globex at api")
    assert not any("-key" in url for url in [*sent, page.url]), sent


def views(page: Page) -> None:
    rows(page, "budgets").get_by_role("link", name="acme").click()
    expect(page.locator("#subject-title")).to_have_text("account acme at api")
    shows(rows(page, "budgets"), "daily", "typed")
    expect(page.locator("#pauses")).to_contain_text("Nothing is paused")
    shows(rows(page, "usage").first, "export", "30")
    expect(page.locator("#usage svg rect").first).to_be_visible()

    rows(page, "usage").get_by_role("link", name="orders").click()
    expect(page.locator("#subject-title")).to_have_text("caller orders")
    shows(rows(page, "incidents"), "globex")
    shows(rows(page, "pauses"), "globex", "Throttled")
    rows(page, "pauses").get_by_role("link", name="api").click()
    expect(page.locator("#subject-title")).to_have_text("provider api")
    shows(rows(page, "queues"), "billing")
    page.go_back()
    button = page.locator(".subject").get_by_role("button")
    expect(page.locator("#subject-title")).to_have_text("caller orders")
    pause(page, button, "caller orders at every provider", "runaway")


def usage(page: Page) -> None:
    page.get_by_role("link", name="Usage").click()
    shows(rows(page, "usage").first, "api", "38")
    page.get_by_label("Group by").select_option("caller")
    shows(rows(page, "usage").first, "export", "30")
    page.get_by_label("Then by").select_option("account")
    shows(rows(page, "usage").first, "export", "acme", "30")
    expect(page.locator(".legend > span")).to_have_text(["export", "orders"])
    with page.expect_download() as download:
        page.get_by_role("button", name="Download CSV").click()
    lines = download.value.path().read_text().splitlines()
    assert lines[0].startswith("caller,account,calls"), lines
    assert any(line.startswith("export,acme,30,") for line in lines), lines
    page.get_by_label("Period").select_option(label="Last month")
    expect(page.locator("#usage")).to_contain_text("No calls in this period")
