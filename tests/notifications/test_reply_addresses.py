import threading
from datetime import timedelta

import pytest

from fakes.slack import FakeSlack
from fakes.telegram import FakeTelegram
from prefect_pulse.models.common.times import DAY, SECOND, get_utc_now
from prefect_pulse.models.notifications.channel_queue import ChannelQueue, ChannelState, QueueEntry
from prefect_pulse.models.notifications.notification import Button, Message, Notification
from prefect_pulse.store.notifications import outbox
from prefect_pulse.tasks.notifications.dispatcher import NotificationDispatcher, deliver_pending
from support.polling import wait_until


@pytest.fixture
def slack():
    with FakeSlack() as service:
        yield service


def enqueue_message(runtime, title, purpose="alert", buttons=(), **fields):
    now, message = get_utc_now(), Message(title=title, buttons=buttons)
    notification = Notification(
        key=title, channel="ops", purpose=purpose, message=message, created_at=now, not_before=now, **fields
    )
    with runtime.store.write_transaction() as db:
        return outbox.enqueue_notification(db, notification)


def test_reply_is_posted_to_its_address_and_thread_and_found_by_post_id(configure, slack):
    runtime = configure(slack.to_toml())
    question = slack.send_message("status", conversation=slack.direct_conversation)
    notification_id = enqueue_message(
        runtime, "all is well", "reply", address=slack.direct_conversation, thread=question, incident_ids=[1]
    )
    assert deliver_pending(runtime, 60 * SECOND) == []
    [post] = slack.messages
    assert f"{post['channel']}/{post['thread_ts']}" == question
    with runtime.store.write_transaction() as db:
        assert outbox.find_by_post_id(db, slack.get_post_id(post)).id == notification_id
        assert outbox.find_by_post_id(db, slack.get_post_id(post), ["phone"]) is None
        assert outbox.find_by_post_id(db, question) is None
        assert outbox.get_thread_roots(db, [1]) == {}
        outbox.purge_finished(db, get_utc_now() + DAY)
        assert not db.execute(outbox.posts.select()).all()


def test_failure_at_another_address_does_not_affect_channel_health(configure, slack):
    runtime = configure(slack.to_toml())
    reply_id = enqueue_message(runtime, "private", "reply", address="D0GONE")
    enqueue_message(runtime, "site is down")
    assert deliver_pending(runtime, 60 * SECOND) == []
    assert slack.get_texts() == ["site is down"]
    with runtime.store.read_transaction() as db:
        assert outbox.get_notification(db, reply_id).state == "failed"
        assert [(health.channel, health.error) for health in outbox.list_channel_health(db)] == [("ops", "")]


def test_replies_precede_a_backlog_within_the_rate_limit(configure, slack):
    runtime = configure(slack.to_toml())
    for number in range(30):
        enqueue_message(runtime, f"alert {number}", incident_ids=[1])
    dispatcher = NotificationDispatcher(runtime)
    dispatcher.start()
    try:
        wait_until(lambda: slack.messages)
        enqueue_message(runtime, "here", "reply", incident_ids=[1])
        enqueue_message(runtime, "there", "reply", address=slack.direct_conversation)
        wait_until(lambda: {"here", "there"} <= set(slack.get_texts()))
        assert len(slack.messages) < 20 and not slack.rate_limited_count
        wait_until(lambda: sum(thread.name == "pulse-channel-ops" for thread in threading.enumerate()) == 1)
    finally:
        dispatcher.stop()


def test_two_replies_bypass_the_throttle_but_not_retry_after(now):
    def get_delay_s(state, purpose):
        return ChannelQueue(state, [QueueEntry(1, purpose, now, now, [])]).get_delay(now) / SECOND

    state, delays = ChannelState(channel="ops"), []
    for _ in range(3):
        state = state.with_success(now, SECOND)
        delays.append((get_delay_s(state, "reply"), get_delay_s(state, "alert")))
    assert delays == [(0, 1), (0, 2), (1, 3)]
    assert get_delay_s(state.with_failure(now, "too fast", retry_after_s=7), "reply") == 7


def test_failover_copy_keeps_buttons_and_drops_address(configure, slack):
    with FakeTelegram() as telegram:
        runtime = configure(slack.to_toml() + telegram.to_toml(allowed_users=[telegram.user]))
        slack.reject_requests(error="invalid_auth")
        enqueue_message(
            runtime,
            "site is down",
            buttons=[Button(label="Snooze", action="s/1")],
            address=slack.direct_conversation,
        )
        deliver_pending(runtime, timedelta(seconds=60))
        assert [telegram.get_button_labels(post) for post in telegram.messages] == [["Snooze"]]
