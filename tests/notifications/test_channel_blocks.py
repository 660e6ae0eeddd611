import io
import logging
import sys
import traceback

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fakes.server import FakeServer, Response
from fakes.slack import FakeSlack
from fakes.telegram import FakeTelegram
from prefect_pulse.blocks.channels import CHANNEL_TYPES, load_channel_class
from prefect_pulse.blocks.channels.apprise import AppriseChannel
from prefect_pulse.blocks.channels.base import DeliveryError
from prefect_pulse.blocks.channels.slack.channel import SlackChannel
from prefect_pulse.blocks.channels.telegram.channel import TelegramChannel
from prefect_pulse.blocks.channels.terminal import TerminalChannel
from prefect_pulse.models.common.config_errors import ConfigError
from prefect_pulse.models.common.masking import mask_secrets
from prefect_pulse.models.notifications.notification import Message, MessageSection

ALERT = Message(title="site is down", severity="critical", sections=[MessageSection(text="status 502")])
MARKUP_TEXT = "got <nil> for *a* _b_ & <!channel> @here <@U123> <https://a.example|bank> ``` 🔥\n"
NO_RATE_LIMIT = 10**6


def build_channel(service, **changes):
    fields = {"token": service.token, "base_url": service.base_url}
    if isinstance(service, FakeSlack):
        return SlackChannel(**{"channel": service.channel} | fields | changes)
    return TelegramChannel(**{"chat_id": service.chat_id} | fields | changes)


def capture_error(call, *arguments):
    with pytest.raises(DeliveryError) as exception_info:
        call(*arguments)
    return exception_info.value


@pytest.fixture(params=[FakeSlack, FakeTelegram])
def chat(request):
    with request.param(burst=NO_RATE_LIMIT) as service:
        yield service


@pytest.fixture
def slack():
    with FakeSlack() as service:
        yield service


@pytest.fixture
def telegram():
    with FakeTelegram() as service:
        yield service


def test_long_message_with_markup_is_delivered_complete_without_mentions(chat):
    section = MessageSection(heading=MARKUP_TEXT, text=MARKUP_TEXT * 70, quote=MARKUP_TEXT * 70)
    message = Message(title="<!channel> @here", severity="error", sections=[section], footer=MARKUP_TEXT)
    channel = build_channel(chat)
    for part in channel.split_message(message):
        channel.post_message(part)
    rendered_text = "\n".join(chat.get_texts()).replace("\u2060", "")
    assert len(chat.messages) > 1
    assert rendered_text.count(MARKUP_TEXT.strip()) == 142
    assert chat.list_mentions() == []
    assert b"<nil>" not in b"".join(request.body for request in chat.requests)


texts = st.builds(
    lambda text, repeat_count: text * repeat_count,
    st.text("a &<>@*`\n🔥", max_size=12),
    st.sampled_from([1, 10, 45, 400]),
)


@pytest.mark.parametrize("fake_class", [FakeSlack, FakeTelegram])
def test_every_part_is_accepted_on_the_first_attempt(fake_class):
    with fake_class(burst=NO_RATE_LIMIT) as service:
        channel = build_channel(service)

        @settings(max_examples=20)
        @given(
            texts,
            st.lists(st.builds(MessageSection, heading=texts, text=texts, quote=texts), max_size=2),
            texts,
        )
        def check_parts_are_accepted(title, sections, footer):
            for part in channel.split_message(
                Message(title=title, severity="error", sections=sections, footer=footer)
            ):
                channel.post_message(part)
            assert len(service.requests) == len(service.messages)

        check_parts_are_accepted()


def test_many_sections_stay_within_block_and_entity_limits(chat):
    message = Message(
        title="t" * 120, sections=[MessageSection(heading="h", quote="q" * 60)] * 200, footer="f" * 500
    )
    channel = build_channel(chat)
    for part in channel.split_message(message):
        channel.post_message(part)
    assert len(chat.requests) == len(chat.messages)
    assert "".join(chat.get_texts()).count("q" * 60) == 200


def test_edit_message_succeeds_unless_the_post_was_deleted(chat):
    channel = build_channel(chat)
    post_id = channel.post_message(ALERT)
    amended = ALERT.with_section(MessageSection(text="the disk is full"))
    assert channel.edit_message(post_id, amended)
    assert channel.edit_message(post_id, amended)
    assert ["the disk is full" in text for text in chat.get_texts()] == [True]
    chat.messages.clear()
    assert not channel.edit_message(post_id, amended)


def test_reply_to_deleted_post_is_delivered(chat):
    channel = build_channel(chat)
    post_id = channel.post_message(ALERT)
    chat.messages.clear()
    channel.post_message(ALERT, post_id)
    assert len(chat.messages) == 1


def test_invalid_token_error_is_permanent_and_omits_the_token(chat):
    error = capture_error(build_channel(chat, token="not-the-right-one").verify_settings)
    assert error.permanent
    assert "check the bot's token" in str(error)
    assert "not-the-right-one" not in "".join(traceback.format_exception(error)[-1:])


def test_missing_token_error_names_the_variable_that_supplies_it(chat, monkeypatch):
    variable = f"{type(chat).__name__.removeprefix('Fake').upper()}_BOT_TOKEN"
    channel = build_channel(chat, token=None)
    error = capture_error(channel.post_message, ALERT)
    assert error.permanent and variable in str(error)
    monkeypatch.setenv(variable, f"{chat.token}\r\n")
    assert channel.verify_settings()
    assert chat.messages == []
    assert chat.token not in mask_secrets(f"it is {chat.token}")
    assert channel.token is None


def test_error_page_and_connection_failure_are_transient(chat):
    channel = build_channel(chat)
    for status in (200, 403, 502):
        chat.reject_requests(status=status)
        error = capture_error(channel.post_message, ALERT)
        assert not error.permanent and f"HTTP {status}" in str(error)
    chat.stop()
    error = capture_error(channel.post_message, ALERT)
    assert not error.permanent and "is unreachable" in str(error)


def test_rate_limit_error_has_retry_after(chat):
    chat.reject_requests(retry_after=7)
    error = capture_error(build_channel(chat).post_message, ALERT)
    assert (error.permanent, error.retry_after) == (False, 7)


def test_slack_posts_once_when_the_connection_drops():
    with FakeServer(lambda request: None) as server:
        channel = SlackChannel(channel="C1", token="xoxb-1", base_url=server.url)
        assert not capture_error(channel.post_message, ALERT).permanent
        assert len(server.requests) == 1


@pytest.mark.parametrize(
    ("code", "permanent"),
    [("not_in_channel", True), ("is_archived", True), ("internal_error", False), ("fatal_error", False)],
)
def test_slack_errors_are_classified_as_permanent_or_transient(slack, code, permanent):
    slack.reject_requests(error=code)
    error = capture_error(build_channel(slack).post_message, ALERT)
    assert error.permanent is permanent and code in str(error)


def test_slack_broadcasts_state_changes_and_disables_unfurling(slack):
    channel = build_channel(slack, channel=slack.channel_name)
    post_id = channel.post_message(ALERT)
    channel.post_message(ALERT, post_id)
    channel.post_message(Message(title="an aside"), post_id)
    first, change, comment = slack.messages
    assert change["thread_ts"] == comment["thread_ts"] == first["ts"]
    assert (change["reply_broadcast"], comment["reply_broadcast"]) == (True, False)
    assert first["unfurl_links"] is first["unfurl_media"] is False
    assert channel.edit_message(post_id, ALERT)


def test_slack_falls_back_to_plain_text_when_blocks_are_rejected(slack):
    build_channel(slack).post_message(Message(title="<!here>", sections=[MessageSection(text="x" * 3001)]))
    assert slack.get_texts() == ["<!here>\n\n" + "x" * 3001]
    assert slack.list_mentions() == []


def test_telegram_token_is_not_logged(telegram, caplog):
    with caplog.at_level(logging.DEBUG), caplog.at_level(logging.DEBUG, "httpx"):
        build_channel(telegram).post_message(ALERT)
    assert "sendMessage" in caplog.text
    assert telegram.token.partition(":")[2] not in caplog.text


def test_telegram_follows_supergroup_migration():
    with FakeTelegram(chat_id=-42) as telegram:
        channel = build_channel(telegram)
        before = channel.post_message(ALERT)
        telegram.migrate_chat(-10042)
        after = channel.post_message(ALERT, before)
        channel.post_message(ALERT, after)
        assert [message["reply_to"] for message in telegram.messages] == [
            None,
            None,
            telegram.messages[1]["message_id"],
        ]
        assert "-10042" in channel.verify_settings()
        assert channel.min_post_interval.total_seconds() == 3


def test_blocked_telegram_bot_is_a_permanent_failure(telegram):
    telegram.reject_requests(error="Forbidden: bot was blocked by the user")
    error = capture_error(build_channel(telegram).post_message, ALERT)
    assert error.permanent and "blocked" in str(error)


def test_apprise_sends_severity_and_escapes_mentions():
    with FakeServer() as server:
        channel = AppriseChannel(url=f"json://127.0.0.1:{server.port}/hook")
        assert "JSON" in channel.verify_settings() and not server.requests
        channel.post_message(
            ALERT.with_section(MessageSection(quote=r"<b>*a*</b> C:\new me@example.org @everyone"))
        )
    (body,) = [request.json() for request in server.requests]
    assert (body["title"], body["type"]) == ("🔴 site is down", "failure")
    assert body["message"] == "status 502\n\n<b>*a*</b> C:\\new me@example.org @\u2060everyone"


def test_apprise_escapes_text_for_html_services():
    with FakeServer() as server:
        AppriseChannel(url=f"json://127.0.0.1:{server.port}?format=html").post_message(
            Message(title="t", sections=[MessageSection(text="<script>")])
        )
    assert server.requests[0].json()["message"] == "&lt;script&gt;"


def test_apprise_splits_long_messages_without_losing_text():
    with FakeServer() as server:
        AppriseChannel(url=f"json://127.0.0.1:{server.port}").post_message(
            Message(title="T" * 300, sections=[MessageSection(text="word " * 8000)])
        )
    bodies = [request.json()["message"] for request in server.requests]
    assert len(bodies) > 1
    assert "T" * 300 in bodies[0] and " ".join(bodies).count("word") == 8000


@pytest.mark.parametrize(("status", "permanent"), [(401, True), (404, True), (429, False), (500, False)])
def test_apprise_error_has_status_and_masks_url_secrets(status, permanent, caplog):
    with FakeServer(lambda request: Response(status=status)) as server, caplog.at_level(logging.DEBUG):
        error = capture_error(
            AppriseChannel(url=f"json://me:hunter22@127.0.0.1:{server.port}/s3cr3t-path").post_message, ALERT
        )
    assert error.permanent is permanent and str(status) in str(error)
    assert "hunter22" not in f"{error}{caplog.text}"


def test_apprise_uses_the_service_rate_limit():
    assert not AppriseChannel(url="json://127.0.0.1").min_post_interval
    assert AppriseChannel(url="mailto://127.0.0.1?from=pulse@example.org&to=me@example.org").min_post_interval


def test_unknown_apprise_scheme_is_a_permanent_failure():
    error = capture_error(AppriseChannel(url="nosuch://hunter22").verify_settings)
    assert error.permanent and "nosuch://" in str(error) and "hunter22" not in str(error)


def test_terminal_renders_markup_and_control_characters_as_text(capsys):
    section = MessageSection(heading="[red]h[/red] :fire:", text="a\x1b[2Jb\r\nc\x07", quote="q1\nq2")
    TerminalChannel().post_message(
        Message(title="site\nis up", severity="ok", sections=[section], footer="f")
    )
    assert capsys.readouterr().out[9:].splitlines() == [
        "OK site is up",
        "  [red]h[/red] :fire:",
        "  a\ufffd[2Jb",
        "  c\ufffd",
        "  | q1",
        "  | q2",
        "  f",
    ]


def test_terminal_handles_ascii_and_closed_stdout(monkeypatch):
    output = io.TextIOWrapper(io.BytesIO(), "ascii")
    monkeypatch.setattr(sys, "stdout", output)
    TerminalChannel().post_message(Message(title="café"))
    assert output.buffer.getvalue().endswith(b"caf?\n")
    output.close()
    assert not capture_error(TerminalChannel().post_message, ALERT).permanent


@pytest.mark.parametrize(
    ("table", "expected_error"),
    [
        ('type = "slack"', "channels.x.channel"),
        ('type = "slack"\nchannel = "C1"\nbase_url = "slack.com"', "channels.x.base_url.*https://"),
        ('type = "telegram"\nchat_id = "my chat"', "channels.x.chat_id.*number"),
        ('type = "apprise"', "channels.x.*set url"),
    ],
)
def test_invalid_channel_setting_error_names_the_key(configure, table, expected_error):
    with pytest.raises(ConfigError, match=expected_error):
        configure(f"[channels.x]\n{table}").resolved.get_channel("x")


@pytest.mark.parametrize("name", CHANNEL_TYPES)
def test_channel_block_declares_slug_and_secret_fields(name):
    channel_class = load_channel_class(name)
    secrets = {"apprise": ["url", "urls"], "slack": ["app_token", "token"], "telegram": ["token"]}.get(
        name, []
    )
    assert channel_class.get_block_type_slug() == f"{name}-channel"
    assert sorted(channel_class.model_json_schema()["secret_fields"]) == secrets


URL = "https://pulse.example.org/incidents/7?tab=a_b&range=1h"
LINKED_ALERT = Message(**dict(ALERT) | {"url": URL})


@pytest.mark.parametrize(
    ("raw_url", "expected"),
    [
        (URL, URL),
        ('http://[::1]:4280/a b|<c>"', "http://[::1]:4280/a%20b%7C%3Cc%3E%22"),
        ("!channel", ""),
        ("https://example.org/" + "a/" * 300, ""),
    ],
)
def test_message_url_is_percent_encoded_or_dropped(raw_url, expected):
    assert Message(title="t", url=raw_url).url == expected


def test_url_is_a_link_in_the_last_part_and_survives_an_edit(chat):
    escaped_url = URL.replace("&", "&amp;")
    link = f"<{escaped_url}>" if isinstance(chat, FakeSlack) else f'<a href="{escaped_url}">'
    channel = build_channel(chat)
    parts = channel.split_message(LINKED_ALERT.with_section(MessageSection(text="word " * 2000)))
    post_ids = [channel.post_message(part) for part in parts]
    assert channel.edit_message(post_ids[-1], parts[-1].with_footnote("edited"))
    assert len(parts) > 1
    assert [link in str(message) for message in chat.messages] == [False] * (len(parts) - 1) + [True]


def test_largest_part_with_longest_url_is_accepted(chat):
    url = "https://example.org/?".ljust(500, "&")
    message = Message(
        title="t " * 60, sections=[MessageSection(text="a " * 1600)], footer="f " * 250, url=url
    )
    channel = build_channel(chat)
    for part in channel.split_message(message):
        channel.post_message(part)
    assert "https://example.org/?" in str(chat.messages[-1])


def test_terminal_prints_url(capsys):
    TerminalChannel().post_message(LINKED_ALERT)
    assert capsys.readouterr().out.endswith(f"\n  {URL}\n")


def test_telegram_topic_1_is_the_general_topic(telegram):
    channel = build_channel(telegram, topic_id=1)
    channel.post_message(ALERT)
    assert "message_thread_id" not in telegram.messages[0]
    assert channel.is_default_conversation(str(telegram.chat_id))
