import logging
import ssl
import subprocess
import sys
import threading
from contextlib import suppress
from datetime import date, timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from zoneinfo import ZoneInfo

import httpx
import pytest
import trustme
from pydantic import ValidationError

from prefect_pulse.blocks.collectors import get_collector_class
from prefect_pulse.blocks.collectors.errors import (
    CollectorError,
    CollectorTimeoutError,
    SignInExpiredError,
    TransientError,
)
from support.collector_helpers import list_titles, run_collector
from support.polling import find_free_port, wait_until


def build_event(title, start, *lines, uid=None):
    head = ["BEGIN:VEVENT", f"UID:{uid or title}", "DTSTAMP:20260101T000000Z", f"SUMMARY:{title}"]
    return "\r\n".join([*head, f"DTSTART{start}", *lines, "END:VEVENT"])


def build_calendar(*parts):
    return "\r\n".join(["BEGIN:VCALENDAR", "VERSION:2.0", "PRODID:-//tests//EN", *parts, "END:VCALENDAR", ""])


def list_times(output):
    return [(item.title, f"{item.start:%d %H:%M}", f"{item.end:%d %H:%M}") for item in output.items]


LUNCH = build_event("Lunch", ":20270104T110000Z", "DURATION:PT1H")
STANDUP = [
    build_event(
        "Standup",
        ";TZID=America/New_York:20260601T090000",
        "DURATION:PT15M",
        "RRULE:FREQ=DAILY",
        "EXDATE;TZID=America/New_York:20270105T090000",
    ),
    build_event(
        "Standup",
        ";TZID=America/New_York:20270106T110000",
        "DURATION:PT15M",
        "RECURRENCE-ID;TZID=America/New_York:20270106T090000",
    ),
    build_event(
        "Standup",
        ";TZID=America/New_York:20270107T090000",
        "RECURRENCE-ID;TZID=America/New_York:20270107T090000",
        "STATUS:CANCELLED",
    ),
]
STANDUPS = [("Standup", "04 15:00", "04 15:15"), ("Standup", "06 17:00", "06 17:15")]


@pytest.fixture
def collect_events(home):
    def collect_events(*parts, **settings):
        home.resolve_path("my.ics").write_bytes(build_calendar(*parts).encode())
        return run_collector(home, "ics", path="my.ics", **settings)

    return collect_events


def test_series_applies_exclusions_moves_and_cancellations(collect_events):
    assert list_times(collect_events(*STANDUP, days=4)) == STANDUPS


def test_series_follows_dst_of_its_zone(collect_events):
    assert list_times(collect_events(*STANDUP, day=date(2027, 3, 15))) == [
        ("Standup", "15 14:00", "15 14:15")
    ]


def test_occurrence_id_is_stable_across_days_and_moves(collect_events):
    today, moved = collect_events(*STANDUP, days=3).items
    assert today.id != moved.id
    assert [item.id for item in collect_events(STANDUP[0], day=date(2027, 1, 6)).items] == [moved.id]


@pytest.mark.parametrize("zone", ["Pacific/Kiritimati", "Pacific/Pago_Pago", "UTC"])
def test_dates_and_floating_times_use_user_time_zone(collect_events, zone):
    output = collect_events(
        build_event("Yesterday", ";VALUE=DATE:20270103"),
        build_event("Holiday", ";VALUE=DATE:20270104", "TRANSP:TRANSPARENT"),
        build_event("Trip", ";VALUE=DATE:20270102", "DTEND;VALUE=DATE:20270106"),
        build_event("Tomorrow", ";VALUE=DATE:20270105"),
        build_event("Run", ":20270104T063000", "DTEND:20270104T070000"),
        build_event("Ended at midnight", ":20270103T230000", "DTEND:20270104T000000"),
        zone=ZoneInfo(zone),
    )
    assert list_times(output) == [
        ("Trip", "02 00:00", "06 00:00"),
        ("Holiday", "04 00:00", "05 00:00"),
        ("Run", "04 06:30", "04 07:00"),
    ]
    assert [(item.all_day, item.busy) for item in output.items] == [
        (True, True),
        (True, False),
        (False, True),
    ]


def test_ics_parses_outlook_zones_and_all_day_events(collect_events):
    pacific = ";TZID=Pacific Standard Time:2027010"
    output = collect_events(
        build_event("Review", f"{pacific}4T090000", "DURATION:PT1H"),
        build_event(
            "Away", f"{pacific}4T000000", f"DTEND{pacific}5T000000", "X-MICROSOFT-CDO-ALLDAYEVENT:TRUE"
        ),
    )
    assert list_times(output) == [("Away", "04 00:00", "05 00:00"), ("Review", "04 18:00", "04 19:00")]
    assert not output.warnings


def test_time_zone_definition_can_follow_events(collect_events):
    rule = "BEGIN:STANDARD\nDTSTART:16010101T000000\nTZOFFSETFROM:+0530\nTZOFFSETTO:+0530\nEND:STANDARD"
    zone = f"BEGIN:VTIMEZONE\nTZID:Customized\n{rule}\nEND:VTIMEZONE"
    todo = "BEGIN:VTODO\nDUE:never\nEND:VTODO"
    assert list_times(
        collect_events(build_event("Call", ";TZID=Customized:20270104T120000"), todo, zone)
    ) == [("Call", "04 07:30", "04 07:30")]


@pytest.mark.parametrize("line_ending", ["\n", "\r", " \r\n", "\n\n"])
def test_concatenated_calendars_accept_any_line_ending(home, line_ending):
    text = build_calendar(LUNCH) + build_calendar(
        "X-WR-TIMEZONE:Europe/London", build_event("Tea", ":20270104T160000")
    )
    home.resolve_path("my.ics").write_bytes(text.replace("\r\n", line_ending).encode("utf-8-sig"))
    assert list_times(run_collector(home, "ics", path="my.ics")) == [
        ("Lunch", "04 12:00", "04 13:00"),
        ("Tea", "04 17:00", "04 17:00"),
    ]


def test_concatenated_calendars_accept_boms_and_reject_truncation(home):
    joined = "".join(
        f"\ufeff{build_calendar(component)}" for component in (LUNCH, build_event("Tea", ":20270104T160000"))
    )
    home.resolve_path("my.ics").write_bytes(joined.encode())
    assert list_titles(run_collector(home, "ics", path="my.ics")) == ["Lunch", "Tea"]
    home.resolve_path("my.ics").write_bytes(joined.encode()[:-20])
    with pytest.raises(TransientError, match="truncated"):
        run_collector(home, "ics", path="my.ics")


def test_malformed_event_warning_names_cause(collect_events):
    output = collect_events(build_event("Tea", ":2027-01-04 16:00"), LUNCH.removesuffix("END:VEVENT"))
    assert output.warnings == (
        "Tea was skipped: DTSTART must have the format 20270131T090000, or 20270131 for a date",
        "Lunch was skipped: it does not end with END:VEVENT",
    )


def test_old_event_is_included_if_ongoing_or_recurring(collect_events):
    start, end = ":20200104T090000Z", "DTEND:20200104T100000Z"
    output = collect_events(
        build_event("Over", start, end),
        build_event("Lease", start, "DTEND:20300101T000000Z"),
        build_event("Birthday", start, end, "RRULE:FREQ=YEARLY"),
        build_event("Reunion", start, end, "RDATE:20270104T150000Z"),
    )
    assert list_titles(output) == ["Lease", "Birthday", "Reunion"]


def test_unknown_time_zone_warns(collect_events):
    output = collect_events(build_event("Call", ";TZID=Somewhere:20270104T090000"))
    assert list_titles(output) == ["Call"]
    assert "unknown time zone Somewhere" in output.warnings[0]


@pytest.mark.parametrize(
    "invalid_lines",
    [
        [":20260104T090000Z", "RRULE:FREQ=SOMETIMES"],
        [":20260104T090000Z", "RRULE:FREQ=DAILY;INTERVAL=0"],
        [":19900104T090000Z", "RRULE:FREQ=SECONDLY"],
        [":20260104T090000Z", "RRULE:FREQ=DAILY", "EXDATE:never"],
        [":soon"],
        [":20270104T090000Z", "DURATION:an hour"],
        [":20270104T090000Z", "BEGIN:VALARM", "TRIGGER:-PT5M"],
    ],
)
def test_invalid_series_warns_and_keeps_others(collect_events, invalid_lines):
    output = collect_events(build_event("Broken", *invalid_lines), LUNCH)
    assert list_titles(output) == ["Lunch"]
    assert output.warnings[0].startswith("Broken was skipped: ")


def test_only_higher_revision_replaces_same_uid(collect_events):
    output = collect_events(
        build_event("Old", ":20270104T080000Z", "SEQUENCE:1", uid="a"),
        build_event("New", ":20270104T090000Z", "SEQUENCE:2", uid="a"),
        build_event("Paper", ":20270104T100000Z", uid="bins"),
        build_event("Glass", ":20270104T100000Z", uid="bins"),
    )
    assert list_titles(output) == ["New", "Glass", "Paper"]


def test_declined_event_is_omitted(collect_events):
    declined = build_event("Sales", ":20270104T080000Z", "ATTENDEE;PARTSTAT=DECLINED:MAILTO:Me@example.com")
    assert list_titles(collect_events(declined, me="me@example.com")) == []
    assert list_titles(collect_events(declined, me="you@example.com")) == ["Sales"]


def test_event_text_is_unescaped_and_masked(collect_events):
    lines = [
        r"DESCRIPTION:Dial in\npassword: hunter22",
        r"LOCATION:Köln\, 2",
        "ORGANIZER;CN=Ana:mailto:a@b.c",
    ]
    [item] = collect_events(build_event("Call", ":20270104T080000Z", *lines)).items
    assert (item.detail, item.where, item.who) == ("Dial in password: ***", "Köln, 2", "Ana")


@pytest.mark.parametrize(
    "settings",
    [{}, {"url": "https://a.example/x", "path": "x"}, {"url": "my.ics"}, {"path": "x", "username": "a"}],
)
def test_invalid_source_settings_are_rejected(settings):
    with pytest.raises(ValidationError):
        get_collector_class("ics")(**settings)


def test_feed_is_read_from_radicale_with_auth_and_tls(home, tmp_path):
    ca, port = trustme.CA(), find_free_port()
    ca.cert_pem.write_to_path(home.resolve_path("ca.pem"))
    ca.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem := tmp_path / "tls.pem")
    (tmp_path / "users").write_text("ana:correct-horse\n")
    (config := tmp_path / "radicale.ini").write_text(
        f"[server]\nhosts = 127.0.0.1:{port}\nssl = True\ncertificate = {pem}\nkey = {pem}\n"
        f"[auth]\ntype = htpasswd\nhtpasswd_filename = {tmp_path}/users\nhtpasswd_encryption = plain\n"
        f"delay = 0.01\n[storage]\nfilesystem_folder = {tmp_path}/data\n[logging]\nlevel = error\n"
    )
    feed = {"url": f"webcal://127.0.0.1:{port}/ana/work/", "username": "ana", "password": "correct-horse"}
    ssl_context = ssl.create_default_context(cafile=home.resolve_path("ca.pem"))

    def upload_calendar():
        with suppress(httpx.TransportError):
            url, body = f"https://127.0.0.1:{port}/ana/work/", build_calendar(*STANDUP, LUNCH)
            response = httpx.put(url, content=body, auth=("ana", "correct-horse"), verify=ssl_context)
            return response.raise_for_status()

    with subprocess.Popen([sys.executable, "-m", "radicale", "--config", config]) as server:
        try:
            wait_until(upload_calendar)
            output = run_collector(home, "ics", **feed, ca_file="ca.pem", days=4)
            assert list_times(output) == [("Lunch", "04 12:00", "04 13:00"), *STANDUPS]
            with pytest.raises(SignInExpiredError, match="401; check the username and password"):
                run_collector(home, "ics", **feed | {"password": "wrong"}, ca_file="ca.pem")
            with pytest.raises(CollectorError, match=r"certificate .* is not trusted") as raised:
                run_collector(home, "ics", **feed)
            assert not isinstance(raised.value, TransientError)
        finally:
            server.kill()


@pytest.fixture(scope="module")
def get_feed_url():
    done, complete_body = threading.Event(), build_calendar(LUNCH).encode()
    responses = {
        "moved": (302, {"Location": "/fine/s3cr3t-too"}, b""),
        "fine": (200, {}, complete_body),
        "loop": (302, {"Location": "/loop/again"}, b""),
        "busy": (429, {"Retry-After": "1.5"}, b""),
        "down": (503, {}, b""),
        "reset": (404, {}, b""),
        "portal": (200, {}, b"<html>Sign in</html>"),
        "cut": (200, {}, complete_body[:-20]),
        "huge": (200, {}, complete_body + b" " * 20_000_000),
    }

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            if (name := self.path.split("/")[1]) == "silent":
                done.wait()
                return
            status, headers, body = responses[name]
            self.send_response_only(status)
            for header in headers.items():
                self.send_header(*header)
            self.end_headers()
            with suppress(OSError):
                self.wfile.write(body)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.02]).start()
        yield lambda name: f"http://127.0.0.1:{server.server_port}/{name}/s3cr3t ü"
        done.set()
        server.shutdown()


def test_feed_redirect_is_followed_without_logging_url(home, get_feed_url, caplog):
    caplog.set_level(logging.INFO, "httpx")
    assert list_titles(run_collector(home, "ics", url=get_feed_url("moved"))) == ["Lunch"]
    assert "s3cr3t" not in caplog.text


@pytest.mark.parametrize(
    ("name", "error_class", "reason"),
    [
        ("busy", TransientError, "429"),
        ("down", TransientError, "503"),
        ("cut", TransientError, "truncated"),
        ("reset", CollectorError, "404: the URL may be wrong"),
        ("loop", CollectorError, "too many redirects"),
        ("portal", CollectorError, "invalid calendar"),
        ("huge", CollectorError, "limit of 20 MB"),
    ],
)
def test_feed_failure_maps_to_error_class_without_url(home, get_feed_url, name, error_class, reason):
    with pytest.raises(CollectorError, match=reason) as failure:
        run_collector(home, "ics", url=get_feed_url(name))
    assert type(failure.value) is error_class
    assert "s3cr3t" not in str(failure.value)
    assert getattr(failure.value, "retry_after", None) == (timedelta(seconds=1.5) if name == "busy" else None)


def test_unresponsive_server_times_out(home, get_feed_url):
    with pytest.raises(CollectorTimeoutError, match=r"timeout of 0\.3 s"):
        run_collector(home, "ics", url=get_feed_url("silent"), timeout="300ms")


def test_custom_tzid_is_scoped_to_its_feed(collect_events):
    event = build_event("Call", ';TZID="Office, main":20270104T120000', "DURATION:PT1H")
    for offset, expected_start in (("+0900", "04 04:00"), ("-0500", "04 18:00")):
        lines = ["BEGIN:VTIMEZONE", r"TZID:Office\, main", "BEGIN:STANDARD", "DTSTART:19700101T000000"]
        lines += [f"TZOFFSETFROM:{offset}", f"TZOFFSETTO:{offset}", "END:STANDARD", "END:VTIMEZONE"]
        assert list_times(collect_events(*lines, event))[0][1] == expected_start
    assert "unknown time zone Office, main" in collect_events(event).warnings[0]


@pytest.mark.parametrize("until", ["20270104", "20270104T090000"])
@pytest.mark.parametrize("zone", ["", ";TZID=America/New_York", ";TZID=Asia/Tokyo"])
@pytest.mark.parametrize("header", [(), ("X-WR-TIMEZONE:America/New_York",)])
def test_local_until_includes_last_occurrence(collect_events, until, zone, header):
    event = build_event("Daily", f"{zone}:20270101T090000", f"RRULE:FREQ=DAILY;UNTIL={until}")
    output = collect_events(*header, event, days=3)
    assert ([item.start.day for item in output.items], output.warnings) == ([4], ())


@pytest.mark.parametrize(
    "line", ["RRULE FREQ=DAILY", "EXDATE:tomorrow", "RDATE:soon", "DURATION:1h", "EXRULE:FREQ=DAILY"]
)
def test_unparsed_schedule_property_warns(collect_events, line):
    (warning,) = collect_events(build_event("Call", ":20270104T110000Z", line)).warnings
    assert line[:5] in warning


def test_unknown_zone_on_adjacent_day_warns(collect_events):
    assert (
        "unknown time zone" in collect_events(build_event("Call", ";TZID=Mars:20270103T230000")).warnings[0]
    )


def test_calendar_is_decoded_by_its_bom(home, collect_events):
    collect_events()
    calendar = build_calendar(build_event("Café", ":20270104T110000Z"))
    home.resolve_path("my.ics").write_bytes(calendar.encode("utf-16"))
    assert list_titles(run_collector(home, "ics", path="my.ics")) == ["Café"]
