"""Visits that change something."""

from common import MARKUP, pause, rows, shows, sign_in, updates
from playwright.sync_api import Page, expect


def keyboard(page: Page) -> None:
    page.keyboard.press("/")
    page.keyboard.type("INITECH")
    expect(rows(page, "pauses")).to_have_count(1)
    expect(page.locator("#incidents")).to_contain_text("Nothing fits the filter")
    # Past the two other controls, Sign out, and the row's two links.
    for _ in range(6):
        page.keyboard.press("Tab")
    button = page.get_by_role("button", name="Resume api · initech")
    expect(button).to_be_focused()
    # Two updates later, the focus is still there.
    updates(page, 2)
    page.keyboard.press("Enter")
    page.keyboard.press("Escape")
    expect(button).to_be_focused()
    page.keyboard.press("Enter")
    page.keyboard.type("it is done\n")
    expect(button).to_have_count(0)
    expect(page.get_by_role("heading", name="Pauses")).to_be_focused()
    expect(rows(page, "queues")).to_have_count(0)


def force(page: Page) -> None:
    """The account is throttled, and also paused by an operator."""
    button = page.get_by_role("button", name="Resume api · globex (throttled)")
    button.dblclick()
    dialog = page.get_by_role("dialog")
    dialog.get_by_role("button", name="Resume").press("Enter")
    expect(dialog.locator("input:invalid")).to_be_focused()
    dialog.get_by_label("End the wait that the provider asked for").check()
    sent: list[str] = []
    page.on("request", lambda request: sent.append(request.url))
    dialog.get_by_role("button", name="Resume").dblclick()
    expect(dialog).to_be_hidden()
    expect(button).to_have_count(0)
    shows(rows(page, "pauses").filter(has_text="globex"), "do NOT resume")
    assert sum(url.endswith("/resume") for url in sent) == 1, sent


def pausing(page: Page) -> None:
    spender = rows(page, "spenders").filter(has_text="export").first
    pause(
        page,
        spender.get_by_role("button"),
        "caller export at every provider",
        "runaway",
    )
    budget = rows(page, "budgets").filter(has_text="hooli")
    pause(page, budget.get_by_role("button"), "account hooli at api", "leaked")
    shows(budget, "Paused")
    budget.get_by_role("button").press("Enter")
    expect(page.get_by_role("dialog")).to_contain_text(
        "replaces a pause whose reason is: leaked"
    )


def pausing_a_provider(page: Page) -> None:
    pause(
        page, rows(page, "providers").get_by_role("button"), "all calls to api", "audit"
    )


def forgetting(page: Page) -> None:
    for name, figure in [("acme", "by theirs"), ("watched", "9 requests")]:
        row = rows(page, "budgets").filter(has_text=name).first
        shows(row, figure)
        row.get_by_role("button", name="Forget").press("Enter")
        page.get_by_role("dialog").get_by_role("combobox").select_option(index=0)
        page.get_by_role("dialog").get_by_role("button", name="Forget").press("Enter")
        expect(
            rows(page, "budgets").filter(has_text=name).filter(has_text=figure)
        ).to_have_count(0)


def deferred(page: Page) -> None:
    shows(rows(page, "backlogs"), "api", "1", "1h")
    calls = rows(page, "calls")
    expect(calls).to_have_count(2)
    shows(
        calls.first,
        "POST",
        MARKUP,
        "failed",
        "status 429 after 1 attempt",
        "throttled the call",
    )
    expect(calls.first.locator("time")).to_have_count(2)
    expect(page.locator("#incidents")).not_to_contain_text("defer")

    # The second click comes when the next row has taken the place of the first.
    box = calls.first.get_by_role("button", name="Dismiss").bounding_box()
    assert box
    page.set_viewport_size({"width": 1280, "height": int(box["y"]) + 300})
    page.mouse.move(box["x"] + 9, box["y"] + 9)
    for clicks in (1, 2):
        page.mouse.down(click_count=clicks)
        page.mouse.up(click_count=clicks)
        expect(calls).to_have_count(1)
    updates(page, 2)
    page.get_by_role("button", name="Dismiss").press("Enter")
    expect(page.locator("#calls")).to_be_hidden()
    expect(page.get_by_role("heading", name="Deferred calls that wait")).to_be_focused()


def reader(page: Page) -> None:
    expect(rows(page, "pauses")).to_have_count(2)
    expect(page.locator("main tbody button")).to_have_count(0)
    expect(page.locator("header")).to_contain_text("read only")
    page.context.set_offline(True)
    expect(page.locator("#alarms")).to_contain_text("Not up to date")
    page.context.set_offline(False)
    expect(page.locator("#alarms")).to_be_empty()


def session(page: Page, token: str) -> None:
    page.get_by_role("button", name="Sign out").click()
    expect(page.get_by_label("Token")).to_be_focused()
    expect(page.locator("body")).not_to_contain_text("acme")
    for wrong, answer in [("wrong", "was refused"), ("a\x01b", "control character")]:
        page.get_by_label("Token").fill(wrong)
        page.keyboard.press("Enter")
        expect(page.locator("#login")).to_contain_text(answer)
    sign_in(page, token)

    # As if the token had been changed in the policy.
    page.get_by_role("button", name="Resume").first.click()
    page.evaluate("sessionStorage.setItem(sessionStorage.key(0), 'outdated')")
    expect(page.get_by_role("dialog")).to_be_hidden()
    expect(page.get_by_label("Token")).to_be_focused()
