"""What the visits to the status page share."""

import re

from playwright.sync_api import Locator, Page, expect

MARKUP = '<img src=x onerror="alert(1)">'


def rows(page: Page, section: str) -> Locator:
    return page.locator(f"#{section} tbody tr")


def shows(row: Locator, *parts: str) -> None:
    expect(row).to_contain_text(re.compile(".*".join(map(re.escape, parts)), re.DOTALL))


def sign_in(page: Page, token: str) -> None:
    expect(page.get_by_label("Token")).to_be_focused()
    page.keyboard.type(f"{token}\n")
    expect(page.locator("#tiles")).to_be_visible()


def pause(page: Page, button: Locator, what: str, reason: str) -> None:
    button.click()
    dialog = page.get_by_role("dialog")
    dialog.get_by_label("What to pause").select_option(label=what)
    dialog.get_by_label("For how long").select_option(label="30 minutes")
    dialog.get_by_label("Reason").fill(reason)
    dialog.get_by_label("Reason").press("Enter")
    expect(dialog).to_be_hidden()
    shows(rows(page, "pauses").filter(has_text=reason).first, "Operator", reason, "m")


def updates(page: Page, count: int) -> None:
    """Waits until the list of pauses has come `count` more times."""
    for _ in range(count):
        page.wait_for_event("requestfinished", lambda it: "v1/pauses?" in it.url)
