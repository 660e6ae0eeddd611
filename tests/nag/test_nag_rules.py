from datetime import UTC, datetime, timedelta
from itertools import pairwise
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given
from hypothesis import strategies as st

from prefect_pulse.models.chat.commands import Verb, parse_command
from prefect_pulse.models.common.base import PulseError
from prefect_pulse.models.common.times import DAY, HOUR, MINUTE, DailyWindow
from prefect_pulse.models.nag.commitments import Commitment, DueDate
from prefect_pulse.models.nag.due_dates import is_due_date, parse_due, split_due
from prefect_pulse.models.nag.reminders import (
    DEFAULT_QUIET_HOURS,
    get_next_reminder,
    get_urgency,
    is_due,
    mark_reminded,
)

BERLIN = ZoneInfo("Europe/Berlin")
TUESDAY = datetime(2027, 1, 5, 10, tzinfo=BERLIN).astimezone(UTC)


@pytest.mark.parametrize(
    ("expected", "spellings"),
    {
        "Friday 8 January 2027": "friday|FRI|by Friday|this friday|in 3 days|3d|end of the week|2027-01-08|"
        "8 jan|Jan 8th|January 8, 2027|fri 8 jan|the 8th|8th of January|2027/1/8|friday midnight",
        "Tuesday 5 January 2027": "today|tuesday|5 jan|EOD|5th",
        "Friday 15 January 2027": "next friday|friday next week|15/01|1/15|15.1.|15.01.27|01/15/2027",
        "Wednesday 6 January 2027, 15:00": "tomorrow 3pm|3 PM tomorrow|wed at 15:00|2027-01-06 15:00|"
        "2027-01-06T14:00:00Z|tomorrow afternoon|6 jan, 3pm|at 3pm on wednesday",
        "Wednesday 6 January 2027, 09:00": "9am|at 9:00|in 23 hours",
        "Tuesday 12 January 2027, 09:00": "tuesday 9am",
        "Tuesday 5 January 2027, 11:00": "in an hour|1h|60 minutes|11:00",
        "Tuesday 5 January 2027, 20:00": "tonight|tonight at 8pm",
        "Sunday 31 January 2027": "end of month",
        "Friday 5 March 2027": "in 2 months",
        "Tuesday 2 February 2027": "02/02",
        "Monday 4 January 2027": "yesterday",
    }.items(),
)
def test_parse_due_accepts_natural_formats(expected, spellings):
    parsed = {text: parse_due(text, TUESDAY, BERLIN).format_date(BERLIN) for text in spellings.split("|")}
    assert parsed == dict.fromkeys(parsed, expected)


@pytest.mark.parametrize(
    ("raw_text", "expected_error"),
    [
        ("01/02", "'01/02' is ambiguous: it could be 1 February 2027 or 2 January 2028"),
        ("3.4.2027 9am", "3 April 2027 or 4 March 2027"),
        ("monday 8 jan", "8 January 2027 is a Friday"),
        ("friday at 9", "ambiguous: write the time as 9am or 9pm"),
        ("2099-01-01", "ten years"),
        *((text, "not a date") for text in ("", "soon", "15", "march", "feb 30", "x" * 9999)),
    ],
    ids=lambda text: text[:20],
)
def test_parse_due_rejects_ambiguous_and_invalid_dates(raw_text, expected_error):
    with pytest.raises(PulseError, match=expected_error):
        parse_due(raw_text, TUESDAY, BERLIN)


@given(
    st.lists(
        st.sampled_from(
            [
                "in",
                "0",
                "1",
                "31",
                "99",
                "9999",
                "/",
                "-",
                ".",
                ":",
                "am",
                "next",
                "fri",
                "jan",
                "days",
                "at",
                "th",
            ]
            + [" "] * 6
        )
    )
)
def test_parse_due_returns_date_or_raises_pulse_error(tokens):
    try:
        assert abs(parse_due("".join(tokens), TUESDAY, BERLIN).due_at - TUESDAY) < 3661 * DAY
    except PulseError as error:
        assert any(text in str(error) for text in ("not a date", "ambiguous", "ten years"))


@pytest.mark.parametrize("suffix", [" by friday", " --due friday", " —due=friday", " on Friday", ", due fri"])
def test_split_due_separates_text_and_date(suffix):
    for text in ("stop by the bank", '"stop by the bank"'):
        parsed_text, due = split_due(text + suffix, TUESDAY, BERLIN)
        assert (parsed_text, due.format_date(BERLIN)) == ("stop by the bank", "Friday 8 January 2027")


def test_parse_command_distinguishes_nag_commands_from_pause_and_questions():
    def parse_verb(text):
        command = parse_command(text, names=[], deployments=["nag"])
        return command and command.verb

    assert parse_verb("nag off") is parse_verb("pause nag") is Verb.PAUSE
    assert parse_verb("/nag@pulse_bot list") is parse_verb("nag") is Verb.NAG_LIST
    assert (
        parse_verb("nag add turn the lights off by 9pm")
        is parse_verb("Remind me to call tomorrow")
        is Verb.NAG_ADD
    )
    assert (
        parse_verb("nag done 3?")
        is parse_verb("remind me what happened")
        is parse_verb("done with lunch")
        is None
    )


def iter_reminders(commitment, until, quiet=DEFAULT_QUIET_HOURS, zone=BERLIN):
    while (timestamp := get_next_reminder(commitment, quiet, zone)) <= until:
        yield timestamp, commitment
        commitment = mark_reminded(commitment, timestamp)


def list_reminder_hours(due, days):
    commitment = Commitment(text="x", created_at=TUESDAY, **parse_due(due, TUESDAY, BERLIN).model_dump())
    return [f"{at.astimezone(BERLIN):%d %H}" for at, _ in iter_reminders(commitment, TUESDAY + days * DAY)]


def test_reminder_frequency_increases_toward_due_date():
    before, on_the_day = ["08 08", "12 08", "14 08"], ["15 08", "15 14", "15 18"]
    assert list_reminder_hours("15 jan", 12) == [
        *before,
        *on_the_day,
        "16 08",
        "16 12",
        "16 16",
        "16 20",
        "17 08",
    ]


def test_deadline_in_quiet_hours_is_reminded_previous_evening():
    assert list_reminder_hours("tomorrow 6am", 1) == ["05 20", "06 08"]


MINUTES = st.integers(0, 20_000).map(lambda minutes: minutes * MINUTE)
QUIET = st.sampled_from(
    [DEFAULT_QUIET_HOURS, DailyWindow(start="23:30", end="6:15"), DailyWindow(start="9:00", end="17:00")]
)
ZONES = st.sampled_from([BERLIN, ZoneInfo("America/New_York"), ZoneInfo("Australia/Lord_Howe")])


@given(MINUTES, MINUTES, MINUTES, st.booleans(), QUIET, ZONES)
def test_reminder_schedule_invariants_hold_across_dst_changes(start, lead, sleep, all_day, quiet, zone):
    created = datetime(2027, 3, 10, tzinfo=UTC) + 2 * start
    at = created + lead - DAY
    due = DueDate.from_day(at.astimezone(zone).date(), zone) if all_day else DueDate(due_at=at)
    commitment = Commitment(text="x", created_at=created, **due.model_dump())
    steps = list(iter_reminders(commitment, max(due.due_at, created) + 4 * DAY, quiet, zone))
    timestamps = [timestamp for timestamp, _ in steps]

    assert timestamps[0] >= created and not any(
        quiet.get_end_time(timestamp, zone) for timestamp in timestamps
    )
    assert all(
        is_due(state, at, quiet, zone) and not is_due(state, at - MINUTE, quiet, zone) for at, state in steps
    )
    assert all(later - earlier > timedelta() for earlier, later in pairwise(timestamps))
    assert all(last - first > 12 * HOUR for first, last in zip(timestamps, timestamps[7:], strict=False))
    assert all(later - earlier < DAY for earlier, later in pairwise(timestamps) if earlier >= due.due_at)
    urgencies = [get_urgency(commitment, timestamp, zone) for timestamp in timestamps]
    assert urgencies == sorted(urgencies)
    if due.due_at - created > DAY + HOUR:
        assert any(due.due_at - DAY <= timestamp <= due.due_at for timestamp in timestamps)

    resumed_at = quiet.get_end_time(timestamps[0] + sleep, zone) or timestamps[0] + sleep
    assert is_due(commitment, resumed_at, quiet, zone)
    assert get_next_reminder(mark_reminded(commitment, resumed_at), quiet, zone) > resumed_at
    assert get_next_reminder(commitment.model_copy(update={"done_at": created}), quiet, zone) is None


@pytest.mark.parametrize("due_text", ["at 5pm", "tomorrow", "in 2 hours", "on friday at 9am", "by friday"])
def test_reminder_accepts_due_date_before_text(due_text):
    command = parse_command(
        f"remind me {due_text} to go to the bank", names=[], deployments=[], is_due_date=is_due_date
    )
    assert command.verb is Verb.NAG_ADD
    expected = ("go to the bank", parse_due(due_text, TUESDAY, BERLIN))
    assert split_due(command.arguments, TUESDAY, BERLIN) == expected


@pytest.mark.parametrize("text", ["remind me how to restart nginx", "remind me in detail about the outage"])
def test_reminder_phrase_without_due_date_is_a_question(text):
    assert parse_command(text, names=[], deployments=[], is_due_date=is_due_date) is None
