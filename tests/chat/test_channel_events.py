import logging
import threading
from contextlib import contextmanager

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError

from fakes.slack import FakeSlack
from fakes.telegram import FakeTelegram
from prefect_pulse.blocks.channels.base import DeliveryError
from prefect_pulse.blocks.channels.slack import socket_mode
from prefect_pulse.blocks.channels.slack.channel import SlackChannel
from prefect_pulse.blocks.channels.slack.events import parse_envelope
from prefect_pulse.blocks.channels.telegram.channel import TelegramChannel
from prefect_pulse.blocks.channels.terminal import TerminalChannel
from prefect_pulse.models.notifications.notification import Button, Message, MessageSection
from prefect_pulse.utils.threads import run_in_thread
from support.polling import wait_until

GROUP = -1001234
ALERT = Message(title="site is down", buttons=[Button(label="Acknowledge", action="ack/7")])


def build_channel(service, **changes):
    fields = {"token": service.token, "base_url": service.base_url}
    if isinstance(service, FakeSlack):
        return SlackChannel(**{"channel": service.channel, "app_token": service.app_token} | fields | changes)
    return TelegramChannel(**{"chat_id": service.chat_id} | fields | changes)


@pytest.fixture
def slack():
    with FakeSlack(burst=100) as service:
        yield service


@pytest.fixture
def telegram():
    with FakeTelegram(chat_id=GROUP, burst=100) as service:
        yield service


@pytest.fixture(params=["slack", "telegram"])
def chat(request):
    return request.getfixturevalue(request.param)


@contextmanager
def run_listener(service):
    """Yield a function that returns the received events once the service has none left to deliver."""
    events, stop = [], threading.Event()
    listener = run_in_thread(lambda: build_channel(service).receive_events(events.append, stop))

    def wait_for_events():
        wait_until(lambda: not service.unacknowledged or listener.done())
        return events

    try:
        wait_until(lambda: service.connected or listener.done())
        yield wait_for_events
    finally:
        stop.set()
        listener.result(10)  # far less than one long poll


def capture_receive_error(channel, receive=print):
    with pytest.raises(DeliveryError) as exception_info:
        channel.receive_events(receive, threading.Event())
    return exception_info.value


def test_message_text_is_received_verbatim_and_tokens_are_not_logged(chat, caplog):
    caplog.set_level(logging.DEBUG)
    text = "why is example.org <slow> & https://example.org/a?b=1&c=2 &amp; down? 🔥\nsince noon"
    with run_listener(chat) as wait_for_events:
        post = chat.send_message(f"@pulse {text}")
        chat.send_message("password=hunter2secret", conversation=chat.direct_conversation)
        chat.replay_events()
        mention, direct = {event.key: event for event in wait_for_events()}.values()
    assert (mention.text, mention.post_id, mention.thread) == (text, post, "")
    assert (mention.user, mention.user_name.lower()) == (str(chat.user), "alice")
    assert (mention.mentions_bot, mention.is_direct, mention.is_forwarded) == (True, False, False)
    assert (direct.mentions_bot, direct.is_direct) == (False, True) and "hunter2" not in direct.text
    assert [
        build_channel(chat).is_default_conversation(event.conversation) for event in (mention, direct)
    ] == [
        True,
        False,
    ]
    assert "stand-in" not in caplog.text and "ticket" not in caplog.text


def test_reply_and_button_press_reference_the_edited_post(chat):
    channel = build_channel(chat)
    with run_listener(chat) as wait_for_events:
        post_id = channel.post_message(ALERT)
        assert channel.edit_message(post_id, ALERT.with_section(MessageSection(text="the disk is full")))
        chat.send_message("since when?", thread=post_id)
        chat.simulate_press("Acknowledge", post_id)
        chat.simulate_press("Acknowledge", post_id)
        reply, first, second = wait_for_events()
        wait_until(lambda: not getattr(chat, "unanswered", None))
    assert (reply.thread, reply.action) == (post_id, "")
    assert (first.thread, first.action, first.user, first.text) == (post_id, "ack/7", str(chat.user), "")
    assert first.key != second.key


def test_bot_messages_edits_and_malformed_events_are_acknowledged_and_ignored(chat):
    with run_listener(chat) as wait_for_events:
        chat.send_message("@pulse pause heartbeat", bot=True)
        if isinstance(chat, FakeSlack):
            chat.send_message("pause heartbeat", user=chat.bot_user)
            chat.send_message("@pulse pause heartbeat", edited={"user": chat.user})
            chat.send_message("has joined", subtype="channel_join")
            chat.send_message("pause heartbeat", ts="never")
            chat.socket.send_frame("UNAUTHENTICATED: cache_error")
            chat.send_message("look", attachments=[{"is_share": True, "text": "pause heartbeat"}])
        else:
            chat.send_message("pause heartbeat", kind="edited_message")
            chat.send_message("pause heartbeat", sender_chat={"id": GROUP})
            chat.send_message("/pause@other_bot heartbeat")
            chat.send_message("pause heartbeat", date="never")
            chat.send_message("look", forward_origin={"type": "user"})
        assert [(event.text, event.is_forwarded) for event in wait_for_events()] == [("look", True)]


def test_event_is_redelivered_after_handler_error(chat):
    failed_events = []

    def fail_to_store(event):
        failed_events.append(event)
        raise TimeoutError("the database is locked")

    chat.send_message("status")
    with pytest.raises(TimeoutError, match="locked"):
        build_channel(chat).receive_events(fail_to_store, threading.Event())
    assert len(chat.unacknowledged) == 1
    with run_listener(chat) as wait_for_events:
        assert wait_for_events() == failed_events


def test_invalid_token_is_permanent_and_outage_is_transient(chat):
    error = capture_receive_error(build_channel(chat, token="123:not-the-token"))
    assert error.permanent and "check the bot's token" in str(error)
    chat.reject_requests()
    assert not capture_receive_error(build_channel(chat)).permanent


def test_connection_key_is_shared_per_bot_and_hides_the_token(chat):
    other = {"channel": "C0999999"} if isinstance(chat, FakeSlack) else {"chat_id": 7}
    connection = build_channel(chat).get_connection_key()
    assert connection == build_channel(chat, **other).get_connection_key() and "stand-in" not in connection
    assert connection != build_channel(chat, token="another-token").get_connection_key()
    assert build_channel(chat, token=None).get_connection_key() is None


def test_channel_configured_by_name_resolves_its_conversation(chat):
    if isinstance(chat, FakeSlack):
        name, default_conversation, other = {"channel": chat.channel_name}, chat.channel, "C0999999"
    else:
        name, default_conversation, other = {"chat_id": chat.chat_name}, str(GROUP), "-1009"
    channel = build_channel(chat, **name)
    results = [
        channel.is_default_conversation(candidate) for candidate in (other, default_conversation, other)
    ]
    assert results == [False, True, False]
    post_id = channel.post_message(ALERT)
    assert post_id.startswith(f"{default_conversation}/")
    assert build_channel(chat, **name).edit_message(post_id, ALERT.with_footnote("later"))


def test_buttons_attach_to_the_last_part_within_limits(chat):
    buttons = [Button(label=f"{number} " + "<🔥>" * 40, action="é" * 32) for number in range(30)]
    message = Message(title="logs", sections=[MessageSection(text="word " * 2900)], buttons=buttons)
    channel = build_channel(chat)
    *others, last = [channel.post_message(part) for part in channel.split_message(message)]
    assert others and not any(map(chat.get_button_labels, others))
    assert [label.split()[0] for label in chat.get_button_labels(last)] == list(map(str, range(25)))
    with pytest.raises(ValidationError, match="64 bytes"):
        Button(label="Mute", action="é" * 33)


def test_allowed_users_accepts_ids_and_rejects_names(slack, telegram):
    assert build_channel(telegram, allowed_users=[42, "43"]).allowed_users == ["42", "43"]
    assert build_channel(slack, allowed_users="u0alice").allowed_users == ["U0ALICE"]
    assert TerminalChannel().allowed_users == [] and TerminalChannel().get_connection_key() is None
    for service in (slack, telegram):
        with pytest.raises(ValidationError, match="'@alice' is not a user id"):
            build_channel(service, allowed_users=["@alice"])
    with pytest.raises(ValidationError, match="'walter' is not a user id"):
        build_channel(slack, allowed_users=["walter"])


def test_slack_requires_an_app_token_to_receive_events(slack, monkeypatch):
    assert build_channel(slack, app_token=None).get_connection_key() is None
    error = capture_receive_error(build_channel(slack, app_token=slack.token))
    assert error.permanent and "xapp-" in str(error)
    monkeypatch.setenv("SLACK_APP_TOKEN", slack.app_token)
    assert build_channel(slack, app_token=None).get_connection_key()


def test_socket_mode_reconnects_after_refresh_connection_loss_and_ping_timeout(slack, monkeypatch):
    monkeypatch.setattr(socket_mode, "MIN_STABLE_CONNECTION_S", 0)
    with run_listener(slack) as wait_for_events:
        slack.socket.send_disconnect("warning")
        slack.socket.send_disconnect("refresh_requested")
        slack.send_message("during")
        wait_until(lambda: (slack.socket.opened_count, len(slack.socket.connections)) == (2, 1))
        slack.socket.drop_connections()
        slack.send_message("x" * 40_000)
        assert {event.text for event in wait_for_events()} == {"during", "x" * 40_000}
        monkeypatch.setattr(socket_mode, "PING_INTERVAL_S", 0.05)
        monkeypatch.setattr(socket_mode, "PING_TIMEOUT_S", 0)
        slack.socket.drop_connections()  # the settings apply to the next connection
        wait_until(lambda: slack.socket.opened_count > 4)


@pytest.mark.parametrize(
    ("reason", "cause", "permanent"),
    [("link_disabled", "is disabled", True), ("too_many_websockets", "too many", False), ("", "lost", False)],
)
def test_socket_mode_reports_the_disconnect_reason(slack, reason, cause, permanent):
    listener = run_in_thread(lambda: capture_receive_error(build_channel(slack)))
    wait_until(lambda: slack.connected)
    slack.socket.send_disconnect(reason) if reason else slack.socket.drop_connections()
    error = listener.result(30)
    assert cause in str(error) and error.permanent is permanent


@given(st.lists(st.sampled_from([*"<>&@#!|; \né", "amp", "lt", "&copy", "<@U2>"])).map("".join))
def test_parse_envelope_unescapes_text(text):
    sent = text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    event = {"type": "message", "user": "U1", "channel": "C1", "ts": "1.0", "text": sent}
    assert parse_envelope({"type": "events_api", "payload": {"event": event}}, "U2", str).text == text.strip()


def test_telegram_conflict_error_names_the_cause(telegram):
    first = run_in_thread(lambda: capture_receive_error(build_channel(telegram)))
    wait_until(lambda: telegram.connected)
    with run_listener(telegram):
        error = first.result(30)
    assert not error.permanent and "another program" in str(error)
    telegram.webhook = True
    error = capture_receive_error(build_channel(telegram))
    assert error.permanent and "deleteWebhook" in str(error)


def test_telegram_strips_bot_name_from_commands_and_treats_topics_as_conversations(telegram):
    topic_creation = {"message_id": 9, "chat": {"id": GROUP}, "forum_topic_created": {"name": "Alerts"}}
    with run_listener(telegram) as wait_for_events:
        telegram.send_message("/why@Pulse_Bot site")
        telegram.send_message(
            "/var/log is full", is_topic_message=True, message_thread_id=9, reply_to_message=topic_creation
        )
        command, topic_event = wait_for_events()
    assert (command.text, command.mentions_bot, topic_event.mentions_bot, topic_event.thread) == (
        "/why site",
        True,
        False,
        "",
    )
    in_topic = build_channel(telegram, topic_id=9)
    assert in_topic.is_default_conversation(
        topic_event.conversation
    ) and not in_topic.is_default_conversation(command.conversation)
    build_channel(telegram).copy_with_address(topic_event.conversation).post_message(ALERT)
    in_topic.copy_with_address(str(telegram.direct_conversation)).post_message(ALERT)
    assert [message.get("message_thread_id") for message in telegram.messages] == [9, None]
