"""Behavior shared by the Microsoft and Google collectors: sign-in, tokens and errors."""

import logging
import stat
from dataclasses import replace
from datetime import timedelta
from urllib.parse import parse_qs, urlsplit
from zoneinfo import ZoneInfo

import httpx
import pytest
from login_helpers import list_titles, make_browser_prompt, make_context, make_paste_prompt, parse_berlin_time
from pydantic import ValidationError

from fakes.accounts import install_ca
from fakes.google import FakeGoogle
from fakes.graph import FakeGraph
from fakes.server import FakeServer, Response
from prefect_pulse.blocks.collectors import api, login_prompt
from prefect_pulse.blocks.collectors.errors import (
    CollectorError,
    CollectorTimeoutError,
    SignInExpiredError,
    TransientError,
)
from prefect_pulse.blocks.collectors.gworkspace import GWorkspaceCollector
from prefect_pulse.blocks.collectors.m365 import M365Collector
from prefect_pulse.blocks.collectors.tokens import StoredCredentials, TokenStore


@pytest.fixture(
    params=[(FakeGraph, M365Collector), (FakeGoogle, GWorkspaceCollector)], ids=["m365", "gworkspace"]
)
def service(request, tmp_path, monkeypatch):
    fake_class, collector_class = request.param
    install_ca(tmp_path, monkeypatch)
    with fake_class() as service:
        service.build_collector = lambda **settings: collector_class(**service.settings | settings)
        service.add_event("Stand-up", "2027-01-04T08:00:00Z", "2027-01-04T08:15:00Z")
        yield service


@pytest.fixture
def context(home):
    return make_context(home)


@pytest.fixture
def collect_items(service, context):
    service.build_collector().log_in(context, make_paste_prompt(service.build_redirect_url))
    service.requests.clear()
    return lambda **settings: service.build_collector(**settings).collect_items(context)


def test_browser_sign_in_uses_read_only_scopes_and_private_token_file(service, context):
    service.build_collector().log_in(context, make_browser_prompt(service))
    assert list_titles(service.build_collector().collect_items(context)) == ["Stand-up"]
    scopes = set(service.consent["scope"].split()) - {"openid", "profile", "offline_access"}
    assert len(scopes) == 2 and all(scope.endswith(("readonly", ".Read", ".ReadBasic")) for scope in scopes)
    [file] = (context.home.path / "tokens").iterdir()
    assert [stat.S_IMODE(row.stat().st_mode) for row in (file, file.parent)] == [0o600, 0o700]
    assert {row.method for row in service.requests if "token" not in row.path} == {"GET"}


def test_redirect_listener_ignores_unrelated_requests(service, context):
    statuses = []

    def open_browser(auth_url):
        [target] = parse_qs(urlsplit(auth_url).query)["redirect_uri"]
        statuses.extend(httpx.get(target + path).status_code for path in ("/favicon.ico", "/?code=1&state=2"))
        service.open_browser(auth_url)

    service.build_collector().log_in(
        context, replace(make_browser_prompt(service), open_browser=open_browser)
    )
    assert statuses == [404, 404]


def test_sign_in_times_out(service, context, monkeypatch):
    monkeypatch.setattr(login_prompt, "LOGIN_TIMEOUT", timedelta())
    with pytest.raises(CollectorError, match="sign-in timed out"):
        service.build_collector().log_in(context, replace(make_browser_prompt(service), open_browser=len))


def test_failed_sign_in_keeps_previous_credentials(service, context, collect_items):
    for pasted in ("", "http://[", "http://localhost:1/?code=1&state=of-another-sign-in"):
        with pytest.raises(CollectorError, match="not the redirect URL"):
            service.build_collector().log_in(context, make_paste_prompt(lambda _, pasted=pasted: pasted))
    service.consents = False
    with pytest.raises(CollectorError, match="refused: access_denied"):
        service.build_collector().log_in(context, make_paste_prompt(service.build_redirect_url))
    assert list_titles(collect_items()) == ["Stand-up"]


def test_preflight_names_login_command_without_network(service, context):
    with pytest.raises(SignInExpiredError, match="not signed in: run `pulse login work`"):
        service.build_collector().run_preflight(context)
    assert not service.requests


def test_corrupt_token_file_requires_sign_in(collect_items, home):
    (home.path / "tokens/work.json").write_bytes(b"\xff{")
    with pytest.raises(SignInExpiredError, match="pulse login work"):
        collect_items()


def test_tokens_are_not_sent_after_base_url_change(service, collect_items):
    with type(service)() as other, pytest.raises(SignInExpiredError, match="settings have changed"):
        collect_items(base_url=other.url)
    assert not other.requests


def test_mail_scope_is_requested_only_if_enabled(service, context):
    service.build_collector(mail=False).log_in(context, make_paste_prompt(service.build_redirect_url))
    assert "mail" not in service.consent["scope"].lower()
    assert list_titles(service.build_collector(mail=False).collect_items(context)) == ["Stand-up"]
    with pytest.raises(SignInExpiredError, match="settings have changed"):
        service.build_collector().run_preflight(context)


def test_expiring_token_is_refreshed_and_saved(service, context):
    service.lifetime = 1
    service.build_collector().log_in(context, make_paste_prompt(service.build_redirect_url))
    service.lifetime = 3599
    service.access_tokens.clear()
    service.requests.clear()
    for _ in range(2):
        assert list_titles(service.build_collector().collect_items(context)) == ["Stand-up"]
    assert len(service.find_requests("/token")) == 1
    assert len(service.find_requests("/calendar")) == 2
    assert service.secrets[-1] in TokenStore(context.home, "work").load_credentials().secret


def test_token_rejected_mid_run_is_refreshed(service, collect_items):
    service.add_mail("Contract", "2027-01-04T07:00:00Z")
    service.faults["/messages"] = service.build_error(401, "authError", "Invalid Credentials")
    assert list_titles(collect_items()) == ["Stand-up", "Contract"]
    assert len(service.find_requests("/token")) == 1


def test_expired_sign_in_is_reported_and_fixed_by_login(service, context, collect_items):
    service.revoke_tokens()
    with pytest.raises(SignInExpiredError, match="the sign-in has expired: run `pulse login work`"):
        collect_items()
    service.build_collector().log_in(context, make_paste_prompt(service.build_redirect_url))
    assert list_titles(collect_items()) == ["Stand-up"]


@pytest.mark.parametrize("fault", [None, Response("<html>", 200), Response("", 429, {"Retry-After": 7})])
def test_token_endpoint_failure_is_transient(service, collect_items, fault):
    service.access_tokens.clear()
    service.faults["/token"] = fault
    with pytest.raises(TransientError) as raised:
        collect_items()
    assert raised.value.retry_after == (timedelta(seconds=7) if fault and fault.headers else None)
    assert list_titles(collect_items()) == ["Stand-up"]


@pytest.mark.parametrize("fault", [None, Response("<html>"), Response([]), Response("Bad Gateway", 502)])
def test_invalid_response_is_transient_error(service, collect_items, fault):
    service.faults["/calendar"] = fault
    with pytest.raises(TransientError):
        collect_items()


def test_hanging_service_times_out(service, collect_items):
    service.handle_api_request = lambda request: service.stopping.wait() and None
    with pytest.raises(CollectorTimeoutError):
        collect_items(timeout=timedelta(seconds=0.1))


def test_api_client_does_not_follow_redirect(service, collect_items):
    with FakeServer() as other, pytest.raises(CollectorError, match="302"):
        service.faults["/calendar"] = Response("", 302, {"Location": other.url})
        collect_items()
    assert not other.requests


def test_tokens_never_appear_in_logs_or_errors(service, context, caplog, capsys):
    caplog.set_level(logging.DEBUG)
    collector = service.build_collector()
    collector.log_in(context, make_browser_prompt(service))
    [access], [refresh] = service.access_tokens, service.refresh_tokens
    service.faults["/calendar"] = service.build_error(400, "badRequest", f"What is {access}?")
    with pytest.raises(CollectorError, match="What is") as first:
        collector.collect_items(context)
    service.access_tokens.clear()
    service.faults["/token"] = service.build_oauth_error("invalid_request", f"What is {refresh}?")
    with pytest.raises(CollectorError, match="What is") as second:
        collector.collect_items(context)
    collector.collect_items(context)
    credentials = collector.load_credentials(context)
    all_output = f"{caplog.text} {capsys.readouterr()} {first.value} {second.value} {credentials!r}"
    assert not [secret for secret in service.secrets if secret in all_output]


def test_untrusted_certificate_is_permanent_error(collect_items, monkeypatch):
    monkeypatch.delenv("SSL_CERT_FILE")
    with pytest.raises(CollectorError, match="not trusted") as raised:
        collect_items()
    assert not isinstance(raised.value, TransientError)


def test_events_paginate_up_to_max_pages(service, collect_items, monkeypatch):
    for number in range(600):
        service.add_event(f"Slot {number}", "2027-01-04T09:00:00Z", "2027-01-04T10:00:00Z")
    assert len(collect_items().items) == 601
    monkeypatch.setattr(api, "MAX_PAGES", 2)
    with pytest.raises(CollectorError, match="limit of 2 pages"):
        collect_items()


def test_event_range_uses_user_time_zone(service, collect_items):
    service.add_event("Ended at midnight", "2027-01-03T22:00:00Z", "2027-01-03T23:00:00Z")
    service.add_event("At midnight", "2027-01-03T23:00:00Z", "2027-01-03T23:00:00Z")
    service.add_event("Tomorrow", "2027-01-04T23:00:00Z", "2027-01-04T23:30:00Z")
    starts_by_title = {item.title: item.start for item in collect_items().items}
    assert starts_by_title == {
        "At midnight": parse_berlin_time("2027-01-04"),
        "Stand-up": parse_berlin_time("2027-01-04T09:00"),
    }
    assert "Tomorrow" in list_titles(collect_items(days=2))


@pytest.mark.parametrize("zone", ["Pacific/Kiritimati", "America/Los_Angeles"])
def test_all_day_event_keeps_date_in_any_zone(service, collect_items, home, zone):
    for day in (3, 4, 5):
        service.add_event(f"Day {day}", f"2027-01-0{day}", f"2027-01-0{day + 1}")
    context = make_context(home, ZoneInfo(zone))
    [event] = [item for item in service.build_collector().collect_items(context).items if item.all_day]
    assert (event.title, event.start, event.end) == ("Day 4", context.get_midnight(), context.get_midnight(1))


def test_malformed_event_is_counted_and_skipped(service, collect_items):
    service.add_event("Odd", "2027-01-04T09:00:00Z", "2027-01-04T10:00:00Z")
    del next(iter(service.calendars.values()))[-1]["id"]
    output = collect_items()
    assert (list_titles(output), output.warnings) == (["Stand-up"], ("1 event could not be read.",))


def test_max_mail_keeps_newest_and_warns(service, collect_items):
    for hour in range(6):
        service.add_mail(f"At {hour}", f"2027-01-04T0{hour}:00:00Z")
    output = collect_items(calendar=False, max_mail=5)
    assert list_titles(output) == ["At 5", "At 4", "At 3", "At 2", "At 1"]
    assert output.warnings == ("Older mail was omitted: max_mail is 5.",)
    assert not collect_items(calendar=False, max_mail=6).warnings


def test_mail_range_starts_at_user_midnight(service, collect_items):
    service.add_mail("In time", "2026-12-31T23:00:00Z")
    service.add_mail("Too old", "2026-12-31T22:59:59Z")
    assert list_titles(collect_items(calendar=False)) == ["In time"]


@pytest.mark.parametrize("collector_class", [M365Collector, GWorkspaceCollector])
def test_invalid_account_settings_are_rejected(collector_class):
    assert collector_class(client_id="app").private
    with pytest.raises(ValidationError, match="nothing to read"):
        collector_class(client_id="app", calendar=False, mail=False)
    with pytest.raises(ValidationError, match="https://"):
        collector_class(client_id="app", base_url="http://gateway.example")


def test_refresh_does_not_overwrite_newer_sign_in_or_sign_out(home):
    tokens, old, new = (
        TokenStore(home, "work"),
        StoredCredentials(issuer="", secret="old"),
        StoredCredentials(issuer="", secret="new"),
    )
    tokens.save_credentials(new)
    tokens.update_secret(old, "refreshed")
    assert tokens.load_credentials() == new
    assert tokens.delete_credentials()
    tokens.update_secret(new, "refreshed")
    assert tokens.load_credentials() is None
