from datetime import UTC, time, timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st

from prefect_pulse.models.common.config_errors import ConfigError
from prefect_pulse.models.heartbeat.reply_parser import ReplyStatus, parse_reply
from prefect_pulse.models.heartbeat.result import (
    SentMessage,
    check_active_hours,
    extract_instructions,
    find_duplicate,
)
from prefect_pulse.models.heartbeat.settings import HeartbeatSettings, parse_heartbeat_json

YES = "STATUS: CHAT_YES\nREASON: It moved.\n"
SUPPRESSED_REPLIES = [
    "HEARTBEAT_OK",
    "**STATUS:** HEARTBEAT_OK",
    "status: heartbeat_ok.",
    "**STATUS: HEARTBEAT_OK**",
    "**Status**: `HEARTBEAT_OK` ✅",
    "HEARTBEAT\\_OK",
    "STATUS: HEARTBEAT_OK\nREASON: All positions within normal range,\nand no news.",
    "HEARTBEAT_OK\nReason: nothing new",
    "REASON: Nothing new.\n\nSTATUS: HEARTBEAT_OK",
    "- **STATUS:** HEARTBEAT_OK\n* **REASON:** calm\n- **CONTENT:** (none)",
    "## Status\n\nHEARTBEAT_OK\n\n## Reason\n\nCalm.",
    "STATUS: HEARTBEAT_OK | REASON: calm",
    "STATUS: HEARTBEAT_OK - all calm",
    "STATUS: HEARTBEAT_OK (all calm)",
    "I looked at each check.\n\nSTATUS: HEARTBEAT_OK\nREASON: Calm.",
    "<think>Should I say\nSTATUS: CHAT_YES\nor not?</think>\nHEARTBEAT_OK",
    '{"status": "HEARTBEAT_OK", "reason": "calm", "content": null}',
]
EXTRACTED_MESSAGES = [
    ("Disk is at 97%.\n\nHEARTBEAT_OK", "Disk is at 97%."),
    ("Disk is at 97%. HEARTBEAT_OK", "Disk is at 97%."),
    ("HEARTBEAT_OK\n\nDisk is at 97%.", "Disk is at 97%."),
    ("Disk is at 97%.\n\n**STATUS:** HEARTBEAT_OK", "Disk is at 97%."),
    ("Disk is at 97%.\n\n```\nHEARTBEAT_OK\n```", "Disk is at 97%."),
    ("STATUS: HEARTBEAT_OK\nREASON: Calm.\n\nBut the disk is at 97%.", "But the disk is at 97%."),
    (YES + "CONTENT: BTC fell 8%.\n         Your stop may trigger.", "BTC fell 8%.\nYour stop may trigger."),
    (YES + "CONTENT:\nOne.\n\n- two\n  - three", "One.\n\n- two\n  - three"),
    (YES + "CONTENT: db\nStatus: down\nReason: timeout", "db\nStatus: down\nReason: timeout"),
    (YES + "CONTENT: Its log says\nSTATUS: HEARTBEAT_OK", "Its log says\nSTATUS: HEARTBEAT_OK"),
    (YES + "CONTENT: Run\n```sh\ndf -h\n```", "Run\n```sh\ndf -h\n```"),
    (YES + "**CONTENT:** *.log files are 2*3 GB", "*.log files are 2*3 GB"),
    (f"Here it is:\n```\n{YES}CONTENT: It fell.\n```\nAnything else?", "It fell."),
    ("STATUS: CHAT_YES\nCONTENT: It fell.\nREASON: It moved.", "It fell."),
    ("CONTENT: It fell.\nSTATUS: CHAT_YES", "It fell."),
    ("STATUS: CHAT_YES REASON: It moved. CONTENT: It fell.", "It fell."),
    ("STATUS: HEARTBEAT_OK\nWait, no.\nSTATUS: CHAT_YES\nCONTENT: It fell.", "It fell."),
    (YES, "It moved."),
    (YES + "CONTENT:", "It moved."),
    ("STATUS: CHAT_YES\nIt fell.", "It fell."),
    ('{"STATUS": "chat_yes", "CONTENT": "It fell."}', "It fell."),
]
VERBATIM_REPLIES = [
    "The backup failed; its log only says HEARTBEAT_OK",
    "The backup failed. Its log only says:\nHEARTBEAT_OK",
    "HEARTBEAT_OK is all that the failed backup logged.",
    "The disk is filling.\n\nStatus: 97%",
    "STATUS: ALERT\nREASON: It moved.\nCONTENT: It fell.",
    "STATUS: NOT HEARTBEAT_OK",
    "STATUS: HEARTBEAT_OK, but the disk is at 97%",
    "STATUS: HEARTBEAT_OK\nCONTENT: none\nSTATUS: CHAT_YES\nCONTENT: It fell.",
    "REASON: The disk is full.",
    '{"status": "HEARTBEAT_OK", "but": "the disk is full"}',
]


def iter_variants(reply):
    yield from (reply, f"\ufeff\n{reply}\n".replace("\n", "\r\n"))
    if "```" not in reply and "<think>" not in reply:
        yield f"```text\n{reply}\n```"


@pytest.mark.parametrize("reply", SUPPRESSED_REPLIES)
def test_parse_reply_suppresses_ok_status_in_any_format(reply):
    assert {parse_reply(variant)[:2] for variant in iter_variants(reply)} == {(ReplyStatus.OK, "")}


@pytest.mark.parametrize(
    ("reply", "expected"), [*EXTRACTED_MESSAGES, *((variant, variant) for variant in VERBATIM_REPLIES)]
)
def test_parse_reply_returns_text_of_other_replies(reply, expected):
    assert {parse_reply(variant).text for variant in iter_variants(reply)} == {expected}


TOKENS = st.sampled_from(
    ["STATUS:", "REASON:", "CONTENT:", "HEARTBEAT_OK", "CHAT_YES", "```", "**", "\n", "\n\n", " ", "-", "x"]
)


@given(st.lists(TOKENS).map("".join))
def test_content_cannot_suppress_message(rest):
    assert parse_reply(f"{YES}CONTENT: It fell. {rest}").text.startswith("It fell.")


@given(st.lists(TOKENS).map("".join))
def test_ok_status_requires_ok_token(reply):
    parsed = parse_reply(reply)
    assert parsed.status is not ReplyStatus.OK or ("HEARTBEAT_OK" in reply and not parsed.text)


@given(st.text())
def test_parse_reply_keeps_prose(prose):
    assert "97%" in parse_reply(f"Disk is at 97%. {prose}").text


@pytest.mark.parametrize("filler", ["*", " ", "\n", "<!--", "REASON: ", "- ", "```\n", "[", ". "])
def test_parsers_handle_long_runs_of_markup(filler):
    text = f"Disk{filler * 20_000}full"
    assert parse_reply(text).text.endswith("full") and extract_instructions(text).endswith("full")
    assert parse_reply(f"STATUS: {text}").text.endswith("full")
    assert parse_reply(f"REASON:{filler * 20_000}full").text.endswith("full")


@pytest.mark.parametrize(
    "prompt",
    [
        "",
        "# Heartbeat\r\n\r\n## Tasks\r\n<!-- Check the\r\ndisk -->\r\n",
        "Heartbeat\n=========\n\n---\n- [ ]\n- [x]\n1.\n*\n",
        "[//]: # (Check the disk)\n  # indented\n```markdown\n```",
    ],
)
def test_extract_instructions_ignores_headings_and_comments(prompt):
    assert extract_instructions(prompt) == ""


@pytest.mark.parametrize("line", ["- [ ] Check the disk", "检查磁盘", "<!-- never closed\nCheck the disk"])
def test_extract_instructions_keeps_text(line):
    assert extract_instructions(f"# Tasks\n<!-- private -->{line}") == f"# Tasks\n{line}"


@pytest.mark.parametrize(
    ("text", "hours", "is_duplicate"),
    [
        ("disks 1 2 are\n  AT 97 %", 23.9, True),
        ("Disks 1 2 are at 97%", 24, False),
        ("Disks 1 2 are at 98%", 1, False),
        ("Disks 12 are at 97%", 1, False),
    ],
)
def test_find_duplicate_ignores_case_and_whitespace_for_24_hours(text, hours, is_duplicate, now):
    sent_messages = [SentMessage(sent_at=now - timedelta(hours=hours), text="Disks 1 2 are at 97%")]
    assert bool(find_duplicate(text, sent_messages, now)) == is_duplicate


@pytest.mark.parametrize(
    ("start", "end", "at", "active"),
    [
        ("00:00", "06:00", time(0, 30), True),
        ("22:00", "06:00", time(23), True),
        ("22:00", "06:00", time(5, 59), True),
        ("22:00", "06:00", time(6), False),
        ("9am", "24:00", time(23, 59), True),
        ("9am", "24:00", time(8, 59), False),
    ],
)
def test_check_active_hours_skips_outside_window(start, end, at, active, now):
    settings = HeartbeatSettings(active_hours={"start": start, "end": end})
    assert (check_active_hours(settings, now.replace(hour=at.hour, minute=at.minute), UTC) is None) == active


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_heartbeat_json_equals_toml_section(encoding):
    hours = {"start": "9:00", "end": "22:00", "timezone": "America/New_York"}
    text = f'{{"enabled": false, "every": "1h", "activeHours": {hours}}}\r\n'.replace("'", '"')
    assert parse_heartbeat_json(text.encode(encoding)) == HeartbeatSettings(
        enabled=False, every="1h", active_hours=hours
    )
    assert parse_heartbeat_json(b'{"activeHours": null}') == HeartbeatSettings()


@pytest.mark.parametrize(
    ("content", "expected_error"),
    [
        ('{"activeHours": {"start": "25:00", "end": "9:00"}}', "activeHours.start: '25:00' is not a time"),
        ('{"activeHours": {"start": "9:00", "end": "9am"}}', "activeHours: start and end are the same"),
        (
            '{"activeHours": {"start": "9am", "end": "5pm", "timezone": "Mars"}}',
            "activeHours.timezone: 'Mars'",
        ),
        ('{"active_hours": null}', "active_hours: unknown key; did you mean 'activeHours'"),
        ('{"every": "5ms"}', "every: must be at least 1 second"),
        ('{"every": "30m",}', "invalid JSON"),
        ("[]", "expected an object"),
    ],
)
def test_invalid_heartbeat_json_error_names_key(content, expected_error):
    with pytest.raises(ConfigError, match=f"^heartbeat.json: {expected_error}"):
        parse_heartbeat_json(content.encode())


@pytest.mark.parametrize(
    ("first", "second", "is_duplicate"),
    [
        ("BTC fell 8%, to $87,200.", "**BTC** fell 8% \u2014 to $87200!", True),
        ("db-1 isn't up: disks 1, 2", "`db-1` isn\u2019t up (disks 1 2).", True),
        ("磁盘已满。", "磁盘已满", True),
        ("Load is 1.5", "Load is 15", False),
        ("Load is .5", "Load is 5", False),
        ("It moved -5%", "It moved 5%", False),
        ("It moved -$5", "It moved $5", False),
        ("It moved 5%", "It moved 5", False),
        ("Free space < 5 GB", "Free space > 5 GB", False),
        ("10.0.1.11 is down", "10.0.11.1 is down", False),
        ("db-a is down", "db-b is down", False),
    ],
)
def test_find_duplicate_ignores_punctuation_outside_numbers(first, second, is_duplicate, now):
    assert bool(find_duplicate(second, [SentMessage(sent_at=now, text=first)], now)) == is_duplicate
