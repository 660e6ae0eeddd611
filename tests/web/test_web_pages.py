import json
import sys
from datetime import timedelta

import httpx
import pytest

from fakes.anthropic import DIAGNOSIS, FakeAnthropic
from prefect_pulse.flows.briefing import run_briefing
from prefect_pulse.models.checks.readings import Reading
from prefect_pulse.models.common.times import DAY, HOUR, get_utc_now
from prefect_pulse.models.metrics.anomaly import ANOMALY_EVENT
from prefect_pulse.models.metrics.history import Rollup
from prefect_pulse.models.web import get_check_path
from prefect_pulse.store import events
from prefect_pulse.store.metrics import history
from prefect_pulse.tasks.brain.diagnosis import finish_without_call, run_diagnosis
from prefect_pulse.tasks.briefing.run import create_context
from prefect_pulse.tasks.notifications.dispatcher import deliver_pending
from prefect_pulse.web.overview import PAGE_SIZE
from prefect_pulse.web.pages import RANGES
from support.simulation import build_http_checks

MARKUP = '<img src=x onerror="alert(1)"> {{ 7 * 7 }}'
LOG_CHECK = '[checks.app]\ntype = "log"\npath = "app.log"\n'


def assert_no_injection(page):
    assert not page.list_attributes("onerror") and "x" not in page.list_attributes("src")


def list_badges(page):
    return [name.split()[1] for name in page.list_attributes("class") if name.startswith("badge ")]


def test_empty_pages_say_what_to_do(start_site):
    site = start_site()
    assert "No checks are configured" in site.get_page("/").text
    assert "Add a check to" in site.get_page("/").text
    assert "No incidents. One opens when" in site.get_page("/incidents").text
    assert "pulse run briefing" in site.get_page("/briefing").text
    assert "No calls this month" in site.get_page("/system").text
    for path in ("/checks/shop", "/checks/", "/incidents/1", f"/incidents/{10**30}", "/missing"):
        assert "Back to the overview" in site.get_page(path, 404).text
    for query in ("page=0", "page=-1", f"page={10**30}", "state=x", "q=%00%ff", "before=x&check=%ff"):
        site.get_page(f"/?{query}")
        site.get_page(f"/incidents?{query}")


def test_unprobed_check_is_not_ok(start_site):
    site = start_site(build_http_checks("shop"))
    assert list_badges(site.get_page("/")) == ["pending"]
    text = site.get_page("/checks/shop").text
    assert "No samples in this range" in text and "no data" in text and "100%" not in text


def test_overview_lists_failing_first_and_searches_filters_and_pages(start_site):
    names = [f"c{index:03}" for index in range(PAGE_SIZE + 5)]
    site = start_site(
        build_http_checks(*names, extra='service = "api"') + build_http_checks("z", extra='service = "mail"')
    )
    site.probe_once(**dict.fromkeys(names, "ok"), z="ok")
    assert "All checks are passing" in site.get_page("/").text
    site.probe_until_confirmed(z="error")
    page = site.get_page("/")
    assert "z is failing" in page.text and "#1 z it is error" in page.text
    assert page.check_links[:2] == ["/checks/z", "/checks/c000"] and len(page.check_links) == PAGE_SIZE
    assert len(site.get_page("/?page=2").check_links) == 6
    assert site.get_page("/?q=API+c104").check_links == ["/checks/c104"]
    assert site.get_page("/?state=failing").check_links == ["/checks/z"]
    assert "No check matches" in site.get_page("/?q=api&state=failing").text


def test_check_page_charts_each_range_with_marks(start_site):
    site = start_site(build_http_checks("shop"))
    site.probe_until_confirmed(shop=Reading(status="error", message="slow", metrics={"latency_ms": 840}))
    site.recorder.flush_states()
    with site.runtime.store.write_transaction() as db:
        old = site.now - 100 * DAY
        history.merge_rollups(db, [Rollup("shop", old, old, 1, metrics={"latency_ms": 12}, up_s=300)])
        for time, text in ((old, "old anomaly"), (site.now - HOUR / 2, "latency 840 ms")):
            events.add_event(db, ANOMALY_EVENT, "shop", text, time, metric="latency_ms")
    for label in RANGES:
        page = site.get_page(f"/checks/shop?range={label}")
        assert "max 840 ms" in page.text and "1 incident" in page.text
        # An event's row has its time before its type, as in "10:00:31 anomaly.detected".
        assert ("1 anomaly" in page.text.replace(ANOMALY_EVENT, "")) == (label != "1y")
        assert ("min 12 ms" in page.text) == ("2 anomalies" in page.text) == (label == "1y")
        assert "Incident #1 is open" in page.text and "Uptime, 365d" in page.text


def test_acknowledgement_stores_note_and_names_user(site):
    response = site.post_action("acknowledge", incident=1, note=f"On it {MARKUP}", next="/incidents/1")
    assert response.headers["location"] == "/incidents/1"
    [event] = site.find_events("incident.acknowledged")
    assert event.data["by"] == "ada"
    page = site.get_page("/incidents/1")
    assert f"shop is acknowledged by ada: no more reminders. Note: On it {MARKUP}" in page.text
    assert_no_injection(page)
    assert "acknowledge-1" not in site.get_page("/").list_attributes("id")


def test_snooze_of_incident_and_of_check_starts_and_ends(site):
    for form, path in (({"incident": 1}, "/incidents/1"), ({"check": "blog"}, "/checks/blog")):
        site.post_action("snooze", duration="4h", **form)
        assert "End snooze" in site.get_page(path).text
        site.post_action("snooze", duration="off", **form)
        assert "End snooze" not in site.get_page(path).text
    assert ["by ada" in event.text for event in site.find_events("incident.snoozed")] == [True] * 4


def test_invalid_action_changes_nothing(site):
    for form in ({}, {"check": "nope"}, {"incident": "x"}, {"incident": 1, "duration": "soon"}):
        assert site.post_action("snooze", **form).status_code == 400, form
    assert site.post_action("snooze", incident=1, duration="9999999d").status_code == 400
    assert site.post_action("restart", incident=1).status_code == 404
    assert site.post_action("acknowledge", incident=1, note="x" * 70_000).status_code == 413
    assert not site.find_events("incident")


def test_button_of_resolved_incident_does_not_act_on_newer_one(start_site):
    site = start_site(build_http_checks("shop"), age=3 * HOUR)
    site.probe_until_confirmed(shop="error")
    site.probe_until_confirmed(shop="ok")
    site.advance_clock(hours=2)
    site.probe_until_confirmed(shop="error")
    for action in ("acknowledge", "snooze"):
        response = site.post_action(action, incident=1)
        assert response.status_code == 400 and "Incident #1 is not open" in response.text
    assert not site.find_events("incident")
    page = site.get_page("/incidents/1")
    assert "Resolved" in page.text and "acknowledge" not in page.list_attributes("id")
    assert list_badges(site.get_page("/incidents?check=shop")) == ["error", "ok"]


def test_log_pattern_stays_text_and_is_muted(start_site):
    with FakeAnthropic() as llm:
        site = start_site(f'{LOG_CHECK}[brain]\nbase_url = "{llm.url}"\napi_key = "{llm.key}"')
        site.append_log_line("app", f"ERROR upload failed: {MARKUP} password=hunter22")
        run_diagnosis(site.runtime, site.diagnosis_requests[0].id)
    for path in ("/", "/checks/app"):
        page = site.get_page(path)
        assert MARKUP in page.text and "hunter22" not in page.text
        assert_no_injection(page)
    assert " ".join(DIAGNOSIS.split()) in page.text
    [pattern] = [values["value"] for _, values in page.elements if values.get("name") == "pattern"]
    site.post_action("mute", check="app", pattern=pattern)
    assert "Unmute" in site.get_page("/checks/app").text
    site.post_action("unmute", check="app", pattern=pattern)
    assert [event.data["by"] for event in site.find_events("log.muted", "log.unmuted")] == ["ada", "ada"]


def test_check_names_with_special_characters_link_to_own_pages(start_site):
    names = ["a/b", "a/../b", "..", ".", "/", "100%", "%2F", "#2", "a?b", "Zoë 1", MARKUP]
    site = start_site(build_http_checks(*(json.dumps(name) for name in names)))
    site.probe_until_confirmed(**dict.fromkeys(names, "error"))
    overview = site.get_page("/")
    assert_no_injection(overview)
    assert set(overview.check_links) == set(map(get_check_path, names))
    for name in names:
        page = site.get_page(httpx.URL(site.url).join(get_check_path(name)))
        assert page.text.startswith(f"{name}: Error")
        assert_no_injection(page)
    for incident_id in range(1, len(names) + 1):
        site.post_action("acknowledge", incident=incident_id)
        assert site.find_events("incident.acknowledged")[-1].data["incident_id"] == incident_id


def test_incident_shows_new_and_reused_diagnosis_cost_and_deliveries(start_site):
    failure = Reading(status="error", message="status 502", cause="status 502")
    with FakeAnthropic() as llm:
        brain = f'[brain]\nbase_url = "{llm.url}"\napi_key = "{llm.key}"\n'
        site = start_site(f'{build_http_checks("shop")}{brain}[channels.ops]\ntype = "terminal"')
        site.probe_until_confirmed(shop=failure)
        assert "The LLM is working on it" in site.get_page("/incidents/1").text
        run_diagnosis(site.runtime, 1)
        deliver_pending(site.runtime, timedelta(seconds=10))
        site.probe_until_confirmed(shop="ok")
        site.advance_clock(hours=2)
        site.probe_until_confirmed(shop=failure)
        assert finish_without_call(site.runtime, 2)
    first, second = (site.get_page(f"/incidents/{incident_id}").text for incident_id in (1, 2))
    cause = DIAGNOSIS.splitlines()[0]
    assert cause in first and "Cost of this incident: " in first and "Reused from" not in first
    assert cause in second and "Reused from" in second and "Cost of this incident" not in second
    assert "Sent ops shop is failing" in first and "status 502" in first
    assert cause in site.get_page("/").text
    assert "of $5.00" in site.get_page("/system").text


def test_briefing_stays_text_and_omits_private_items(start_site):
    def build_collector(name, title, extra=""):
        command = [sys.executable, "-IS", "-c", f"print({json.dumps([{'title': title}])!r})"]
        return f'[collectors.{name}]\ntype = "command"\ncommand = {json.dumps(command)}\n{extra}\n'

    title = f"Standup {MARKUP} ![a](x) [b](javascript:alert)"
    site = start_site(
        '[checks]\n[briefing]\nchannel = "me"\n[channels.me]\ntype = "terminal"\n'
        + build_collector("todo", title)
        + build_collector("inbox", "Biopsy", "private = true")
    )
    run_briefing(create_context(site.runtime))
    page = site.get_page("/briefing")
    assert "Standup <img" in page.text and "Biopsy" in site.notifications[0].message.to_plain_text()
    assert_no_injection(page)
    assert all(link.startswith(("/", "#")) for link in page.list_attributes("href"))
    for path in ("/", "/briefing", "/system"):
        assert "Biopsy" not in site.get_page(path).text


@pytest.mark.parametrize("is_stopped", [False, True], ids=["stale", "stopped"])
def test_outdated_state_is_never_ok(start_site, is_stopped):
    site = start_site(build_http_checks("shop"), age=timedelta(seconds=5) if is_stopped else HOUR)
    site.probe_once(shop="ok")
    if is_stopped:
        assert list_badges(site.get_page("/")) == ["ok"]
        site.home_lock.release_lock()
        assert "ok" not in list_badges(site.get_page("/system"))
    overview, check = site.get_page("/"), site.get_page("/checks/shop")
    assert overview.text.startswith("Pulse is stopped" if is_stopped else "No current data from 1 check")
    assert list_badges(overview) == list_badges(check) == ["stale"]
    assert ("Pulse is stopped" if is_stopped else "out of date. The check has missed") in check.text
    assert "healthy" not in check.text
    token = (site.runtime.home.path / "metrics-token").read_text().strip()
    metrics = site.anonymous_client.get("/metrics", headers={"Authorization": f"Bearer {token}"}).text
    assert 'state="stale"' in metrics and "pulse_check_up{" not in metrics


def test_system_page_shows_restarting_prefect_as_down(site):
    for event_type, is_down in (("prefect.up", False), ("prefect.restarted", True)):
        with site.runtime.store.write_transaction() as db:
            events.add_event(db, event_type, "prefect", "", get_utc_now())
        assert ("Down Prefect" in site.get_page("/system").text) == is_down


def test_public_url_path_prefixes_links_with_or_without_stripping_proxy(start_site):
    site = start_site(build_http_checks("shop"), 'public_url = "https://pulse.invalid/status/"')
    site.probe_until_confirmed(shop="error")
    for path in ("/", "/status", "/status/", "/incidents/1", "/status/incidents/1", "/status/checks/shop"):
        page = site.get_page(path)
        links = [link for name in ("href", "src", "action") for link in page.list_attributes(name)]
        assert all(link.startswith(("/status/", "#")) for link in links)
    assert site.client.get("/status/static/pulse.css").status_code == 200
    redirect = site.anonymous_client.get("/status/incidents/1", headers={"Accept": "text/html"})
    assert redirect.headers["location"] == "/status/login?next=%2Fincidents%2F1"
    response = site.post_action("acknowledge", {"Origin": "https://pulse.invalid"}, incident=1, next="/")
    assert response.headers["location"] == "/status/"


def test_notifications_link_to_incident_check_or_overview_except_for_peers(start_site):
    channels = '[channels.ops]\ntype = "terminal"\nchecks = "*"\n'
    channels += '[channels.far]\ntype = "peer"\npeer = "far"\nchecks = "*"\n'
    site = start_site(
        build_http_checks(*"abcde") + LOG_CHECK + channels, 'public_url = "https://pulse.invalid/x"'
    )
    site.probe_until_confirmed(a="error")
    site.append_log_line("app", "ERROR upload failed")
    site.probe_until_confirmed(**dict.fromkeys("bcde", "error"))
    assert [item.message.url for item in site.notifications if item.channel == "ops"] == [
        f"https://pulse.invalid/x{path}" for path in ("/incidents/1", "/checks/app", "/")
    ]
    assert [item.message.url for item in site.notifications if item.channel == "far"] == [""] * 3


def test_notification_has_no_link_without_public_url(site):
    assert [item.message.url for item in site.notifications] == [""]
