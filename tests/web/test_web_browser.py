import shutil

from playwright.sync_api import expect, sync_playwright

from prefect_pulse.models.checks.readings import Reading
from support.simulation import build_http_checks
from support.web_site import LOGIN

LONG_NAME = "x" * 100
REFRESH_INTERVAL_MS = 5000
TIMEOUT_MS = 20_000


def focus_with_tab(page, locator):
    for _ in range(30):
        page.keyboard.press("Tab")
        if locator.evaluate("element => element === document.activeElement"):
            return
    raise AssertionError(f"Tab does not reach {locator}")


def acknowledge_by_keyboard(page, site, incident_id):
    page.goto(f"{site.url}/incidents/{incident_id}")
    expect(page.get_by_label("User")).to_be_focused()
    for text, key in zip(LOGIN, ("Tab", "Enter"), strict=True):
        page.keyboard.type(text)
        page.keyboard.press(key)
    page.wait_for_url(f"{site.url}/incidents/{incident_id}")
    focus_with_tab(page, page.get_by_label("Note"))
    page.keyboard.type("On it")
    page.keyboard.press("Enter")
    expect(page.locator("#summary")).to_contain_text("acknowledged; note: On it", timeout=TIMEOUT_MS)


def test_page_works_by_keyboard_at_both_widths_and_updates_itself(start_site):
    site = start_site(
        build_http_checks("shop", '".."', "blog", extra='service = "store"') + build_http_checks(LONG_NAME)
    )
    failure = Reading(status="critical", message="y" * 500, metrics={"latency_ms": 840})
    site.probe_until_confirmed(**{"shop": failure, LONG_NAME: failure, "..": "ok", "blog": "ok"})
    requests, errors = [], []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        for incident_id, width in enumerate((390, 1280), 1):
            page = browser.new_page(viewport={"width": width, "height": 800})
            page.clock.install()
            page.on("request", lambda request: requests.append(request.url))
            page.on("pageerror", lambda error: errors.append(error))
            page.on("console", lambda message: errors.append(message.text))
            acknowledge_by_keyboard(page, site, incident_id)
            for path in ("/incidents/2", "/incidents", f"/checks/{LONG_NAME}", "/briefing", "/system", "/"):
                page.goto(site.url + path)
                assert page.evaluate("document.documentElement.scrollWidth") <= width, path
        assert [event.data["by"] for event in site.find_events("incident.acknowledged")] == ["ada", "ada"]

        page.get_by_role("link", name="..", exact=True).click()
        expect(page).to_have_title("..: OK · Pulse")
        page.goto(site.url)
        page.get_by_role("searchbox").press_sequentially("blog")
        expect(page.locator(".check-row")).to_have_count(1, timeout=TIMEOUT_MS)

        site.probe_once(blog="error")
        page.clock.fast_forward(REFRESH_INTERVAL_MS)
        expect(page.locator("h1")).to_have_text("3 checks are failing", timeout=TIMEOUT_MS)
        expect(page.get_by_role("searchbox")).to_be_focused()
        expect(page.locator("#connection-lost")).to_be_hidden()
        assert errors == []

        site.service.stop()
        page.clock.fast_forward(REFRESH_INTERVAL_MS)
        expect(page.get_by_text("This page is out of date.")).to_be_visible(timeout=TIMEOUT_MS)
        expect(page).to_have_title("Out of date · Pulse")
    assert all(url.startswith(f"{site.url}/") for url in requests)
