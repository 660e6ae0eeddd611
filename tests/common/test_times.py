from datetime import UTC, date, datetime, time, timedelta
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given
from hypothesis import strategies as st

from prefect_pulse.models.common.times import (
    DailyWindow,
    format_duration,
    parse_duration,
    parse_time_of_day,
    parse_zone,
)


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        ("30m", 1800),
        ("1h30m", 5400),
        ("90s", 90),
        ("2 hours", 7200),
        ("1 Hour, 5 min", 3900),
        ("1.5H", 5400),
        (45, 45),
    ],
)
def test_parse_duration_accepts_common_formats(text, seconds):
    assert parse_duration(text) == timedelta(seconds=seconds)


@pytest.mark.parametrize(
    "text", ["", "30", "soon", "-5m", "0s", "5 months", "1h x", "1,5h", True, float("nan"), 1e99]
)
def test_parse_duration_rejects_invalid_values(text):
    with pytest.raises(ValueError, match="duration"):
        parse_duration(text)


@pytest.mark.parametrize(
    ("text", "hour", "minute"),
    [
        ("9:00", 9, 0),
        ("09:00", 9, 0),
        ("9am", 9, 0),
        ("9:30 P.M.", 21, 30),
        ("12am", 0, 0),
        ("12pm", 12, 0),
        ("24:00", 0, 0),
    ],
)
def test_parse_time_of_day_accepts_common_formats(text, hour, minute):
    assert parse_time_of_day(text) == time(hour, minute)


@pytest.mark.parametrize("text", ["25:00", "24:01", "9", "13pm", "9:60", "0am"])
def test_parse_time_of_day_rejects_invalid_values(text):
    with pytest.raises(ValueError, match="not a time of day"):
        parse_time_of_day(text)


def test_parse_zone_is_case_insensitive():
    assert parse_zone("america/new york") == ZoneInfo("America/New_York")


@pytest.mark.parametrize(
    ("start", "end", "at", "active"),
    [
        ("00:00", "06:00", "00:30", True),
        ("22:00", "06:00", "23:00", True),
        ("22:00", "06:00", "05:59", True),
        ("22:00", "06:00", "06:00", False),
        ("08:00", "24:00", "23:59", True),
        ("08:00", "24:00", "00:00", False),
        ("00:00", "24:00", "12:00", True),
    ],
)
def test_daily_window_is_active_between_start_and_end(start, end, at, active):
    now = datetime.combine(date(2027, 1, 4), time.fromisoformat(at), UTC)
    assert (DailyWindow(start=start, end=end).get_end_time(now, UTC) is not None) == active


def test_daily_window_ends_by_wall_clock_across_dst_change():
    window = DailyWindow(start="22:00", end="07:00", timezone="Europe/Copenhagen")
    assert window.get_end_time(datetime(2027, 3, 27, 22, tzinfo=UTC), UTC) == datetime(
        2027, 3, 28, 5, tzinfo=UTC
    )


@given(st.integers(1, 3599))
def test_formatted_duration_round_trips(seconds):
    assert parse_duration(format_duration(timedelta(seconds=seconds))) == timedelta(seconds=seconds)
