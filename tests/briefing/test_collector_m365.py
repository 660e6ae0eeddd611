from datetime import timedelta

import pytest
from login_helpers import list_titles, make_context, make_paste_prompt, parse_berlin_time

from fakes.accounts import install_ca
from fakes.graph import FakeGraph
from fakes.server import Response
from prefect_pulse.blocks.collectors.errors import CollectorError, TransientError
from prefect_pulse.blocks.collectors.login_prompt import LoginPrompt
from prefect_pulse.blocks.collectors.m365 import M365Collector

HOUR = ("2027-01-04T09:00", "2027-01-04T10:00")


@pytest.fixture
def graph(tmp_path, monkeypatch):
    install_ca(tmp_path, monkeypatch)
    with FakeGraph() as graph:
        yield graph


@pytest.fixture
def collect_items(graph, home):
    def collect_items(prompt=None, **settings):
        collector = M365Collector(**graph.settings | settings)
        collector.log_in(make_context(home), prompt or make_paste_prompt(graph.build_redirect_url))
        return collector.collect_items(make_context(home))

    return collect_items


def test_device_code_is_printed_and_polled(graph, collect_items):
    printed, graph.pending_polls = [], 2
    graph.add_event("Review", *HOUR)
    assert list_titles(collect_items(LoginPrompt(printed.append, input, input, device_code=True))) == [
        "Review"
    ]
    assert "FJ3K9QLMN" in printed[0]


def test_blocked_device_code_error_has_hint(graph, collect_items):
    graph.security_defaults = True
    with pytest.raises(CollectorError, match="sign in without --device-code"):
        collect_items(LoginPrompt(print, input, input, device_code=True))
    assert collect_items().items == ()


def test_wrong_client_id_or_tenant_is_reported(collect_items):
    with pytest.raises(CollectorError, match="check client_id and tenant"):
        collect_items(LoginPrompt(print, input, input, device_code=True), client_id="another")
    with pytest.raises(CollectorError, match=r"Tenant 'nowhere\.example' not found"):
        collect_items(tenant="nowhere.example")


def test_m365_parses_events_and_skips_cancelled_or_declined(graph, collect_items):
    graph.add_event("Review", *HOUR, location={"displayName": "Room 4"}, bodyPreview="Bring\r\nfigures")
    graph.add_event(None, *HOUR, showAs="free", location=None, organizer=None)
    graph.add_event("Cancelled", *HOUR, isCancelled=True)
    graph.add_event("Declined", *HOUR, responseStatus={"response": "declined"})
    review, untitled = collect_items().items
    assert (review.start, review.end) == (
        parse_berlin_time("2027-01-04T10:00"),
        parse_berlin_time("2027-01-04T11:00"),
    )
    assert (review.where, review.detail, review.busy) == ("Room 4", "Bring figures", True)
    assert review.who == "Grace Hopper <grace@example.com>"
    assert (untitled.title, untitled.busy) == ("(no title)", False)


def test_all_day_event_converted_to_utc_keeps_date(graph, collect_items):
    graph.add_event("Holiday", "2027-01-03T23:00", "2027-01-04T23:00", isAllDay=True)
    [event] = collect_items().items
    assert (event.start, event.end) == (parse_berlin_time("2027-01-04"), parse_berlin_time("2027-01-05"))


def test_m365_selects_calendars_by_name(graph, collect_items):
    graph.add_event("Mine", *HOUR)
    graph.add_event("Pager", *HOUR, calendar="On call")
    assert list_titles(collect_items(calendars="on call")) == ["Pager"]
    with pytest.raises(CollectorError, match="did you mean 'On call'"):
        collect_items(calendars=["Oncall"])


def test_m365_lists_unread_and_flagged_inbox_mail(graph, collect_items):
    graph.add_mail("Unread", "2027-01-04T07:00:00Z", inferenceClassification="other", **{"from": None})
    graph.add_mail("Flagged", "2027-01-04T06:00:00Z", isRead=True, flag={"flagStatus": "flagged"})
    graph.add_mail("Read", "2027-01-04T05:00:00Z", isRead=True)
    graph.add_mail("Deleted", "2027-01-04T04:00:00Z", mailbox="deleted")
    rows = [(item.title, item.priority, item.bulk) for item in collect_items().items]
    assert rows == [("Unread", "normal", True), ("Flagged", "high", False)]
    assert list_titles(collect_items(unread_only=False)) == ["Unread", "Flagged", "Read"]


def test_mail_body_scope_requires_preview(graph, collect_items):
    graph.add_mail("Contract", "2027-01-04T07:00:00Z", bodyPreview="Please sign")
    assert collect_items().items[0].detail == ""
    assert "Mail.Read" not in graph.consent["scope"].split()
    assert collect_items(preview=True).items[0].detail == "Please sign"


def test_m365_paginates_mail_with_immutable_ids(graph, collect_items):
    for number in range(250):
        graph.add_mail(f"Mail {number}", "2027-01-04T07:00:00Z")
    assert len(collect_items().items) == 250
    preferences = [request.headers["Prefer"] for request in graph.find_requests("/messages")]
    assert ["ImmutableId" in preference for preference in preferences] == [True] * 3


def test_pagination_link_to_other_host_is_not_followed(graph, collect_items):
    for number in range(101):
        graph.add_event(f"Slot {number}", *HOUR)
    with FakeGraph() as other:
        for host in (
            other.url,
            f"{graph.url}@127.0.0.1:{other.port}",
            f"http://127.0.0.1:{graph.port}",
        ):
            graph.next_link_base = host
            with pytest.raises(CollectorError, match="another host"):
                collect_items()
    assert not other.requests


def test_pagination_loop_raises_transient_error(graph, collect_items):
    graph._get_page = lambda *_: Response({"value": [], "@odata.nextLink": f"{graph.url}/v1.0/me/calendars"})
    with pytest.raises(TransientError, match="pagination loop"):
        collect_items()


def test_rate_limit_keeps_fractional_retry_after(graph, collect_items):
    graph.quota = 1
    with pytest.raises(TransientError) as raised:
        collect_items()
    assert raised.value.retry_after == timedelta(seconds=2.128)


def test_missing_permission_is_permanent_error(graph, collect_items):
    graph.faults["/messages"] = graph.build_error(403, "ErrorAccessDenied", "Access is denied.")
    with pytest.raises(CollectorError, match=r"Access is denied\. Check the app's permissions") as raised:
        collect_items()
    assert type(raised.value) is CollectorError
