from datetime import datetime, timedelta

import pytest
from login_helpers import list_titles, make_context, make_paste_prompt, parse_berlin_time

from fakes.accounts import install_ca
from fakes.google import GMAIL_SCOPE, FakeGoogle
from fakes.server import Response
from prefect_pulse.blocks.collectors.errors import CollectorError, SignInExpiredError, TransientError
from prefect_pulse.blocks.collectors.gworkspace import GWorkspaceCollector
from prefect_pulse.models.common.times import MINUTE, get_utc_now

HOUR = ("2027-01-04T04:00:00-05:00", "2027-01-04T05:00:00-05:00")


@pytest.fixture
def google(tmp_path, monkeypatch):
    install_ca(tmp_path, monkeypatch)
    monkeypatch.delenv("GOOGLE_CLIENT_SECRET", raising=False)
    with FakeGoogle() as google:
        yield google


@pytest.fixture
def collect_items(google, home):
    def collect_items(prompt=None, **settings):
        collector = GWorkspaceCollector(**google.settings | settings)
        collector.log_in(make_context(home), prompt or make_paste_prompt(google.build_redirect_url))
        return collector.collect_items(make_context(home))

    return collect_items


def test_prompted_client_secret_is_reused_for_refresh(google, collect_items):
    google.lifetime = 1
    collect_items(
        make_paste_prompt(lambda url: google.build_redirect_url(url) if url else google.client_secret),
        client_secret=None,
    )
    assert len(google.find_requests("/token")) == 2


def test_wrong_client_secret_is_reported(collect_items):
    with pytest.raises(CollectorError, match="check client_id and client_secret"):
        collect_items(client_secret="GOCSPX-wrong")


def test_denied_scope_is_reported(google, collect_items):
    google.denied_scopes = {GMAIL_SCOPE}
    with pytest.raises(CollectorError, match=r"gmail\.readonly was not granted"):
        collect_items()


def test_device_code_is_rejected_with_hint(collect_items):
    with pytest.raises(CollectorError, match="--no-browser"):
        collect_items(make_paste_prompt(str, device_code=True))


def test_reauthentication_error_is_expired_sign_in(google, collect_items, home):
    collect_items()
    google.access_tokens.clear()
    error_body = {
        "error": "invalid_grant",
        "error_subtype": "invalid_rapt",
        "error_description": "reauth error",
    }
    google.faults["/token"] = Response(error_body, 400)
    with pytest.raises(SignInExpiredError, match="pulse login work"):
        GWorkspaceCollector(**google.settings).collect_items(make_context(home))


def test_google_parses_events_and_skips_cancelled_or_declined(google, collect_items):
    details = {"description": "<b>Q&amp;A</b><br>if a < b", "organizer": {"email": "g@example.com"}}
    google.add_event("Review", *HOUR, attendees=[{"responseStatus": "declined"}], **details)
    google.add_event(None, *HOUR, transparency="transparent")
    google.add_event("Cancelled", *HOUR, status="cancelled")
    google.add_event("Declined", *HOUR, attendees=[{"self": True, "responseStatus": "declined"}])
    google.add_event("Home", "2027-01-04", "2027-01-05", eventType="workingLocation")
    review, untitled = collect_items().items
    assert (review.start, review.end) == (
        parse_berlin_time("2027-01-04T10:00"),
        parse_berlin_time("2027-01-04T11:00"),
    )
    assert (review.detail, review.who, review.busy) == ("Q&A if a < b", "g@example.com", True)
    assert (untitled.title, untitled.busy) == ("(no title)", False)


def test_google_selects_calendars_by_id_and_deduplicates(google, collect_items):
    holidays = "en.german#holiday@group.v.calendar.google.com"
    google.add_event("Meeting", *HOUR, id="shared")
    google.add_event("Meeting", *HOUR, calendar=holidays, id="shared")
    google.add_event("Holiday", *HOUR, calendar=holidays)
    assert list_titles(collect_items(calendars=["primary", holidays])) == ["Meeting", "Holiday"]
    with pytest.raises(CollectorError, match="no calendar with the id 'Family'"):
        collect_items(calendars="Family")


def test_google_pagination_continues_after_short_or_empty_page(google, collect_items):
    google.empty_first_page, google.max_page_size = True, 2
    for number in range(5):
        google.add_event(f"Slot {number}", *HOUR)
        google.add_mail(f"Mail {number}", HOUR[0])
    assert len(collect_items().items) == 10


def test_gmail_lists_unread_and_starred_inbox_mail(google, collect_items):
    google.add_mail("", "2027-01-04T07:00Z", ["INBOX", "UNREAD", "CATEGORY_PROMOTIONS"], text="It's <new>")
    google.add_mail("Starred", "2027-01-04T06:00Z", ["INBOX", "STARRED"])
    google.add_mail("Read", "2027-01-04T05:00Z", ["INBOX"])
    google.add_mail("Archived", "2027-01-04T04:00Z", ["UNREAD"])
    rows = [(item.title, item.priority, item.bulk, item.detail) for item in collect_items().items]
    assert rows == [("(no subject)", "normal", True, ""), ("Starred", "high", False, "")]
    first, _, last = collect_items(unread_only=False, preview=True).items
    assert (first.detail, first.start, last.title) == (
        "It's <new>",
        parse_berlin_time("2027-01-04T08:00"),
        "Read",
    )


def test_gmail_skips_message_deleted_mid_run(google, collect_items):
    google.faults[google.add_mail("Gone", HOUR[1])] = google.build_error(404, "notFound", "Not Found")
    google.add_mail("Here", HOUR[0])
    assert list_titles(collect_items()) == ["Here"]


def test_rate_limit_403_retries_after_one_minute(google, collect_items):
    google.add_mail("Contract", HOUR[0])
    google.quota = 10
    with pytest.raises(TransientError, match="User Rate Limit Exceeded") as raised:
        collect_items()
    assert raised.value.retry_after == MINUTE


def test_gmail_retry_time_is_parsed_from_message(google, collect_items):
    message = f"User-rate limit exceeded.  Retry after {get_utc_now() + 15 * MINUTE:%Y-%m-%dT%H:%M:%S}.000Z"
    google.faults["/messages"] = google.build_error(429, "rateLimitExceeded", message)
    with pytest.raises(TransientError) as raised:
        collect_items()
    assert timedelta(minutes=10) < raised.value.retry_after <= timedelta(minutes=15)


@pytest.mark.parametrize(
    ("reason", "error_class"),
    [
        ("accessNotConfigured", CollectorError),
        ("dailyLimitExceeded", CollectorError),
        ("insufficientPermissions", SignInExpiredError),
    ],
)
def test_other_403_errors_are_permanent(google, collect_items, reason, error_class):
    google.faults["/messages"] = google.build_error(403, reason, "Google's explanation")
    with pytest.raises(CollectorError, match="Google's explanation") as raised:
        collect_items()
    assert type(raised.value) is error_class


def test_exhausted_gmail_quota_keeps_events_and_newest_mail(google, collect_items):
    google.add_event("Stand-up", *HOUR)
    for number in range(320):
        google.add_mail(f"Mail {number}", (datetime.fromisoformat(HOUR[0]) - number * MINUTE).isoformat())
    output = collect_items()
    event, *mail = list_titles(output)
    assert event == "Stand-up" and 296 <= len(mail) <= 299
    assert mail == [f"Mail {number}" for number in range(len(mail))]
    assert output.warnings[0].startswith(f"{320 - len(mail)} older messages could not be read")


@pytest.mark.parametrize("route", ["/messages", "/events"])
def test_object_that_is_not_a_page_is_not_an_empty_result(google, collect_items, route):
    google.faults[route] = Response({"status": "maintenance"})
    with pytest.raises(TransientError, match="without a result list"):
        collect_items()


def test_empty_gmail_message_is_counted_in_warning(google, collect_items):
    google.faults[google.add_mail("Empty", HOUR[0])] = Response({})
    assert collect_items().warnings == ("1 message could not be read.",)
