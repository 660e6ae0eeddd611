import pytest
from hypothesis import given
from hypothesis import strategies as st

from prefect_pulse.models.chat.commands import MAX_COMMAND_LENGTH, Verb, is_small_talk, parse_command
from prefect_pulse.models.notifications.buttons import parse_button_action

CHECKS = ["web", "web-2", "Photo Library", "example.org", "2h"]
DEPLOYMENTS = ["pulse", "heartbeat", "morning-briefing"]
WORDS = [*Verb, *CHECKS, *DEPLOYMENTS, "turn", "on", "off", "the", "for", "it", "30m", "#1", "/", "@pulse"]

random_text = st.text("aé磁0 .,:?!/@#`'\t\n", max_size=6)
messages = st.lists(st.sampled_from(WORDS) | random_text, max_size=6).map(" ".join)


def parse_text(text):
    command = parse_command(text, names=CHECKS, deployments=DEPLOYMENTS)
    return command and (command.verb, command.name, command.arguments)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Status?", ("status", "", "")),
        ("/status@pulse_bot", ("status", "", "")),
        ("`pulse why web`", ("why", "web", "")),
        ("why photo library?", ("why", "Photo Library", "")),
        ("/start", ("help", "", "")),
        ("ack web-2 on my way", ("ack", "web-2", "on my way")),
        ("ack #12", ("ack", "#12", "")),
        ("snooze 2 hours", ("snooze", "", "2 hours")),
        ("snooze web for an hour", ("snooze", "web", "1 hour")),
        ("snooze 2h 30m", ("snooze", "2h", "30m")),
        ("could you snooze it for 30m?", ("snooze", "", "30m")),
        ("mute example.org 'disk full'", ("mute", "example.org", "disk full")),
        ("turn off the heartbeat", ("pause", "heartbeat", "")),
        ("Could you turn the heartbeat off, please?", ("pause", "heartbeat", "")),
        ("turn the morning briefing back on", ("resume", "morning-briefing", "")),
        ("Pause the heartbeat for 2h", ("pause", "heartbeat", "2h")),
        ("turn the heartbeat off for an hour", ("pause", "heartbeat", "1 hour")),
        ("/pause@pulse_bot morning briefing 1 day 2 hours", ("pause", "morning-briefing", "1 day 2 hours")),
        ("pulse pause heartbeat --for 30m", ("pause", "heartbeat", "30m")),
        ("Could you run the morning briefing now?", ("run", "morning-briefing", "")),
        ("pause heartbeat for 2", ("pause", "heartbeat", "2")),
        ("stop heartbeats", ("pause", "heartbeat", "")),
        ("pulse pause pulse", ("pause", "pulse", "")),
        ("snooze web 2 hours", ("snooze", "web", "2 hours")),
        ("snooze web 2 1h", ("snooze", "web-2", "1h")),
        ("Mute web “disk full”", ("mute", "web", "disk full")),
        ("mute web „disk full“", ("mute", "web", "disk full")),
        ("Status…", ("status", "", "")),
        ("*status*", ("status", "", "")),
        ("\u200estatus pls", ("status", "", "")),
        ("Ack 👍🏽", ("ack", "", "")),
        ("snooze web 2h :pray::skin-tone-3:", ("snooze", "web", "2h")),
        ("Pause heartbeat. Thank you!", ("pause", "heartbeat", "")),
        ("could you pause heartbeat? thanks", ("pause", "heartbeat", "")),
    ],
)
def test_parse_command_accepts_informal_spellings(text, expected):
    assert parse_text(text) == expected


@pytest.mark.parametrize(
    "text",
    [
        "why is web so slow?",
        "don't turn off the heartbeat",
        "how do I turn off the heartbeat",
        "heartbeat off?",
        "pause heartbeat?!",
        "heartbeat off? thanks",
        "pause heartbeat\N{FULLWIDTH QUESTION MARK}",
        "turn off the heartbeat tomorrow",
        "resume the heartbeat for 2h",
        "pause for 2h",
        "pause the heartbeat for a while",
        "run the heartbeat?",
        "run it",
        "confirm",
        "turn off the lights",
        "> pause heartbeat",
        "the log says:\npause heartbeat",
        "/var/log is full",
        "ack " + "x" * MAX_COMMAND_LENGTH,
    ],
)
def test_parse_command_returns_none_for_questions(text):
    assert parse_text(text) is None


@given(messages)
def test_parse_command_ignores_extra_whitespace(text):
    assert parse_text(f"  {text.replace(' ', '   ')} ") == parse_text(text)


@given(messages)
def test_question_mark_yields_only_read_only_commands(text):
    assert (parsed := parse_text(f"{text}?")) is None or parsed[0].is_read_only


@given(st.sampled_from(["don't", "never", "did you", "it says", ">"]), messages)
def test_command_inside_a_sentence_is_not_parsed(prefix, text):
    assert parse_text(f"{prefix} pause heartbeat {text}") is None


@given(
    st.sampled_from(["", "/", "pulse ", "@pulse: ", "please "]),
    st.sampled_from([("pause {}", "pause"), ("turn off the {}", "pause"), ("switch {} back on", "resume")]),
    st.sampled_from(DEPLOYMENTS),
    st.sampled_from([str.lower, str.upper, str.title]),
    st.sampled_from(["", ".", "!", " please"]),
)
def test_pause_and_resume_are_parsed_in_every_spelling(prefix, phrase, name, case, suffix):
    assert parse_text(case(f"{prefix}{phrase[0].format(name)}{suffix}")) == (phrase[1], name, "")


def test_button_action_cannot_pause_or_resume():
    assert parse_button_action("ack:abc").target_id == "abc"
    assert not any(map(parse_button_action, ["pause:heartbeat", "resume:abc", "ack:", "ack", ""]))


def test_is_small_talk_detects_thanks():
    assert all(map(is_small_talk, ["ok thanks!", "👍", ":+1:", ""]))
    assert not any(map(is_small_talk, ["ok?", "thanks, and the disk", "磁盘满了"]))
