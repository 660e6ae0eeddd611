import json
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from datetime import timedelta

import pytest

from fakes.server import FakeServer, Response
from fakes.slack import FakeSlack
from fakes.telegram import FakeTelegram
from prefect_pulse.models.common.times import DAY, HOUR, SECOND, get_utc_now
from prefect_pulse.models.config.settings import Config
from prefect_pulse.models.notifications.channel_queue import FAILOVER_DELAY, MIN_FAILURES_TO_EXPIRE
from prefect_pulse.models.notifications.notification import Message, MessageSection, Notification
from prefect_pulse.store import alerts, events
from prefect_pulse.store.notifications import outbox
from prefect_pulse.tasks.config.resolved_config import ResolvedConfig
from prefect_pulse.tasks.notifications.dispatcher import NotificationDispatcher, deliver_pending
from support.polling import wait_until

DIAGNOSIS = MessageSection(heading="Likely cause", text="the disk is full")
SENDER_SCRIPT = """
from datetime import timedelta
from prefect_pulse.tasks.notifications.dispatcher import deliver_pending
from prefect_pulse.tasks.runtime.context import Runtime
runtime = Runtime.get_current()
print("ready", flush=True)
input()
deliver_pending(runtime, timedelta(seconds=100))
"""


@pytest.fixture
def slack():
    with FakeSlack() as service:
        yield service


@pytest.fixture
def telegram():
    with FakeTelegram() as service:
        yield service


def enqueue_message(
    runtime, title, channel="ops", *, text="", url="", severity="error", age=timedelta(), **fields
):
    message = Message(title=title, severity=severity, sections=[MessageSection(text=text)], url=url)
    created_at = get_utc_now() - age
    defaults = {
        "key": title,
        "purpose": "alert",
        "created_at": created_at,
        "not_before": created_at,
        "checks": ["site"],
    }
    with runtime.store.write_transaction() as db:
        return outbox.enqueue_notification(
            db, Notification(channel=channel, message=message, **defaults | fields)
        )


def flush_outbox(runtime, seconds=60):
    return [
        (notification.key, notification.channel)
        for notification in deliver_pending(runtime, seconds * SECOND)
    ]


def read_store(runtime, query, *arguments, **options):
    with runtime.store.read_transaction() as db:
        return query(db, *arguments, **options)


def list_event_texts(runtime, event_name):
    return [
        event.text
        for event in read_store(runtime, events.find_events, types=[f"notice.{event_name}"], about="site")
    ]


def get_health(runtime, channel):
    return next(
        health for health in read_store(runtime, outbox.list_channel_health) if health.channel == channel
    )


def list_titles(service):
    return [text.splitlines()[0].partition(" ")[2] for text in service.get_texts()]


def attach_diagnosis(runtime, diagnosis=DIAGNOSIS):
    with runtime.store.write_transaction() as db:
        outbox.attach_diagnosis(db, 7, diagnosis, get_utc_now())


def mark_channel_down(runtime, channel):
    with runtime.store.write_transaction() as db:
        state = outbox.get_channel_state(db, channel).with_failure(get_utc_now() - FAILOVER_DELAY, "earlier")
        outbox.save_channel_state(db, state)


def reload_config(runtime, toml):
    runtime.resolved = ResolvedConfig(runtime.home, Config.parse_toml(toml.encode()))


def format_apprise_table(*servers):
    urls = [f"json://127.0.0.1:{server.port}" for server in servers]
    return f'[channels.ops]\ntype = "apprise"\nurls = {json.dumps(urls)}\n'


def list_webhook_titles(server):
    return [request.json()["title"][2:] for request in list(server.requests)]


@contextmanager
def run_dispatcher(runtime):
    dispatcher = NotificationDispatcher(runtime)
    dispatcher.start()
    try:
        yield
    finally:
        dispatcher.stop()


@contextmanager
def start_sender_processes(process_count):
    """Yield `process_count` processes that start delivering simultaneously."""
    command = [sys.executable, "-c", SENDER_SCRIPT]
    with ExitStack() as stack:
        processes = []
        for _ in range(process_count):
            process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)
            processes.append(stack.enter_context(process))
            stack.callback(process.kill)
        for process in processes:
            assert process.stdout.readline() == b"ready\n"
        for process in processes:
            process.stdin.write(b"\n")
        yield processes


def test_alert_is_printed_once_when_no_channel_is_configured(configure, capsys):
    runtime = configure()
    enqueue_message(runtime, "site is down", "terminal")
    enqueue_message(runtime, "site is down", "terminal")
    assert flush_outbox(runtime) == flush_outbox(runtime) == []
    assert capsys.readouterr().out.count("site is down") == 1
    assert list_event_texts(runtime, "sent") == ['"site is down" was sent to terminal.']


def test_burst_is_throttled_and_incident_uses_one_thread(configure):
    with FakeSlack(burst=1.01) as slack:
        runtime = configure(slack.to_toml())
        root_id = enqueue_message(runtime, "down", incident_ids=[1])
        enqueue_message(runtime, "other", incident_ids=[2])
        enqueue_message(runtime, "up", severity="ok", incident_ids=[1], parent_id=root_id)
        assert flush_outbox(runtime) == []
    assert list_titles(slack) == ["down", "other", "up"]
    assert [post["thread_ts"] for post in slack.messages] == [None, None, slack.messages[0]["ts"]]
    assert slack.rate_limited_count == 0


def test_alert_is_delivered_after_outage_and_restart(configure, slack):
    runtime = configure(slack.to_toml())
    slack.reject_requests()
    with run_dispatcher(runtime):
        enqueue_message(runtime, "down")
        wait_until(lambda: len(slack.requests) >= 2)
    failing = get_health(runtime, "ops")
    assert (failing.pending, failing.permanent) == (1, False) and "503" in failing.error
    assert len(list_event_texts(runtime, "retry")) == 1
    slack.accept_requests()
    restarted = configure(slack.to_toml())
    assert flush_outbox(restarted) == []
    assert list_titles(slack) == ["down"]
    recovered = get_health(restarted, "ops")
    assert (recovered.pending, recovered.error) == (0, "") and recovered.last_sent


def test_retry_after_blocks_the_channel_across_restart(configure, slack):
    runtime = configure(slack.to_toml())
    slack.reject_requests(retry_after=600)
    enqueue_message(runtime, "first")
    assert flush_outbox(runtime) == [("first", "ops")]
    enqueue_message(runtime, "second")
    assert len(flush_outbox(runtime)) == 2
    assert len(slack.requests) == 1


def test_retry_does_not_repeat_posted_parts(configure, telegram):
    runtime = configure(telegram.to_toml("ops"))
    enqueue_message(runtime, "long", text="line\n" * 1000)
    with run_dispatcher(runtime):
        wait_until(lambda: telegram.messages)
        telegram.reject_requests(1.5)
        wait_until(lambda: list_event_texts(runtime, "sent"))
    assert [text.count("(1/2)") for text in telegram.get_texts()] == [1, 0]
    assert "".join(telegram.get_texts()).count("line") == 1000


def test_pending_diagnosis_defers_only_its_own_incident(configure, slack):
    runtime = configure(slack.to_toml())
    enqueue_message(runtime, "down", incident_ids=[1], wake_id=7, not_before=get_utc_now() + HOUR)
    enqueue_message(runtime, "up", incident_ids=[1])
    enqueue_message(runtime, "other", incident_ids=[2])
    assert flush_outbox(runtime) == [("down", "ops"), ("up", "ops")]
    attach_diagnosis(runtime)
    assert flush_outbox(runtime) == []
    assert list_titles(slack) == ["other", "down", "up"]
    assert DIAGNOSIS.text in slack.get_texts()[1]


def test_hung_channel_does_not_delay_other_channels(configure, telegram):
    with FakeServer(lambda request: hanging.stopping.wait() and None) as hanging:
        hanging_table = (
            f'[channels.ops]\ntype = "slack"\nchannel = "C1"\ntoken = "t"\nbase_url = "{hanging.url}"\n'
        )
        runtime = configure(hanging_table + telegram.to_toml())
        with run_dispatcher(runtime):
            enqueue_message(runtime, "first")
            wait_until(lambda: hanging.requests)
            enqueue_message(runtime, "second", "phone")
            wait_until(lambda: telegram.messages)
            assert get_health(runtime, "ops").error == ""
            hanging.stop()


@pytest.mark.parametrize("fake_class", [FakeSlack, FakeTelegram])
def test_late_diagnosis_is_edited_into_its_alert(configure, fake_class):
    with fake_class() as chat:
        runtime = configure(chat.to_toml("ops"))
        enqueue_message(runtime, "down", text="status 502", wake_id=7)
        flush_outbox(runtime)
        attach_diagnosis(runtime)
        assert flush_outbox(runtime) == []
    (text,) = chat.get_texts()
    assert "status 502" in text and DIAGNOSIS.text in text


def test_oversized_late_diagnosis_is_posted_in_thread_without_broadcast(configure, slack):
    runtime = configure(slack.to_toml())
    enqueue_message(runtime, "down", text="x " * 3700, wake_id=7)
    flush_outbox(runtime)
    attach_diagnosis(runtime, MessageSection(text="because " * 50))
    assert flush_outbox(runtime) == []
    alert, reply = slack.messages
    assert (reply["thread_ts"], reply["reply_broadcast"], alert["edits"]) == (alert["ts"], False, 0)


@pytest.mark.parametrize("fake_class", [FakeSlack, FakeTelegram])
def test_update_of_multipart_alert_is_posted_as_reply(configure, fake_class):
    with fake_class(burst=10) as chat:
        runtime = configure(chat.to_toml("ops"))
        root_id = enqueue_message(runtime, "down", text="x " * 3800, incident_ids=[1])
        flush_outbox(runtime)
        part_count = len(chat.messages)
        enqueue_message(runtime, "db is failing", text="db: refused", purpose="update", parent_id=root_id)
        assert flush_outbox(runtime) == []
    (reply,) = chat.get_texts()[part_count:]
    assert part_count > 1 and reply.startswith("db is failing") and "db: refused" in reply


def test_diagnosis_during_failed_post_is_merged_into_the_retry(configure):
    def handle_request(request):
        if len(server.requests) > 1:
            return Response()
        attach_diagnosis(runtime)
        return Response(status=500)

    with FakeServer(handle_request) as server:
        runtime = configure(format_apprise_table(server))
        enqueue_message(runtime, "down", wake_id=7)
        assert flush_outbox(runtime) == []
    assert [DIAGNOSIS.text in request.json()["message"] for request in server.requests] == [False, True]


def test_late_diagnosis_is_sent_as_follow_up_on_apprise(configure):
    with FakeServer() as server:
        runtime = configure(format_apprise_table(server))
        enqueue_message(runtime, "down", wake_id=7)
        flush_outbox(runtime)
        attach_diagnosis(runtime)
        assert flush_outbox(runtime) == []
    assert [request.json()["title"] for request in server.requests][1:] == ["Diagnosis: down"]
    assert DIAGNOSIS.text in server.requests[1].json()["message"]


@pytest.mark.parametrize("broken_first", [True, False])
def test_failing_apprise_url_does_not_delay_or_duplicate_other_urls(configure, broken_first):
    with FakeServer() as good, FakeServer() as broken:
        broken.stop()
        runtime = configure(
            format_apprise_table(broken, good) if broken_first else format_apprise_table(good, broken)
        )
        with run_dispatcher(runtime):
            enqueue_message(runtime, "down", incident_ids=[1])
            enqueue_message(runtime, "up", incident_ids=[1])
            wait_until(lambda: len(good.requests) == 2 and list_event_texts(runtime, "retry"))
        broken.start()
        assert flush_outbox(runtime) == []
    assert list_webhook_titles(good) == list_webhook_titles(broken) == ["down", "up"]


def test_rejected_alerts_fail_over_in_order_with_the_reason(configure, slack, telegram, capsys):
    runtime = configure(slack.to_toml() + telegram.to_toml())
    slack.reject_requests(error="not_in_channel")
    root_id = enqueue_message(runtime, "down", incident_ids=[1])
    enqueue_message(runtime, "up", incident_ids=[1], parent_id=root_id)
    assert flush_outbox(runtime) == []
    assert list_titles(telegram) == ["down", "up"]
    assert "because ops is failing: Slack returned not_in_channel" in telegram.get_texts()[0]
    assert telegram.messages[1]["reply_to"] == telegram.messages[0]["message_id"]
    assert len(list_event_texts(runtime, "failed")) == len(list_event_texts(runtime, "fallback")) == 2
    assert get_health(runtime, "ops").permanent
    assert capsys.readouterr().out == ""

    slack.accept_requests()
    enqueue_message(runtime, "again", incident_ids=[1], parent_id=root_id)
    assert flush_outbox(runtime) == []
    assert [post["thread_ts"] for post in slack.messages] == [None]
    assert get_health(runtime, "ops").error == ""


def test_recovery_on_failover_channel_is_not_copied_to_a_third(configure, slack, telegram):
    with FakeSlack() as third:
        runtime = configure(slack.to_toml() + telegram.to_toml() + third.to_toml("third"))
        slack.reject_requests(error="not_in_channel")
        enqueue_message(runtime, "down", incident_ids=[1])
        flush_outbox(runtime)
        for (_, channel), root_id in read_store(runtime, outbox.get_thread_roots, [1]).items():
            enqueue_message(runtime, "up", channel, incident_ids=[1], parent_id=root_id)
        assert flush_outbox(runtime) == []
    assert (list_titles(telegram), third.requests) == (["down", "up"], [])


def test_alert_does_not_fail_over_to_a_channel_that_has_it(configure, slack, telegram, capsys):
    runtime = configure(slack.to_toml() + telegram.to_toml())
    slack.reject_requests(error="is_archived")
    enqueue_message(runtime, "down")
    enqueue_message(runtime, "down", "phone")
    assert flush_outbox(runtime) == []
    assert list_titles(telegram) == ["down"]
    assert capsys.readouterr().out == ""


@pytest.mark.parametrize("fixed_index", [0, 1])
def test_alert_is_printed_and_retained_while_all_channels_are_down(
    configure, slack, telegram, capsys, fixed_index
):
    runtime = configure(slack.to_toml() + telegram.to_toml())
    slack.reject_requests(error="invalid_auth")
    telegram.reject_requests(error="Forbidden: bot was blocked by the user")
    enqueue_message(runtime, "down", incident_ids=[1])
    assert flush_outbox(runtime) == flush_outbox(runtime) == [("down", "ops"), ("down", "phone")]
    assert capsys.readouterr().out.count("ERROR down") == 1
    assert len(list_event_texts(runtime, "failed")) == 2
    (slack, telegram)[fixed_index].accept_requests()
    assert flush_outbox(runtime) == []
    assert list_titles(slack) + list_titles(telegram) == ["down"]
    assert ((1, "phone") in read_store(runtime, outbox.get_thread_roots, [1])) == bool(fixed_index)


def test_config_reload_sends_rejected_alert_with_delay_footnote(configure, slack):
    runtime = configure(slack.to_toml().replace(slack.token, "xoxb-wrong"))
    with run_dispatcher(runtime):
        enqueue_message(runtime, "down", age=2 * HOUR)
        wait_until(lambda: list_event_texts(runtime, "sent"))
        reload_config(runtime, slack.to_toml())
        wait_until(lambda: slack.messages)
    assert "Delayed: this is from 2 h ago." in slack.get_texts()[0]


def test_rejected_alert_expires_after_seven_days(configure, slack):
    runtime = configure(slack.to_toml())
    slack.reject_requests(error="invalid_auth")
    enqueue_message(runtime, "down", age=8 * DAY)
    assert flush_outbox(runtime) == [("down", "ops")], "the clock may have been set forward"
    with runtime.store.write_transaction() as db:
        state = outbox.get_channel_state(db, "ops")
        outbox.save_channel_state(db, state.model_copy(update={"failures": MIN_FAILURES_TO_EXPIRE}))
    assert flush_outbox(runtime) == []
    assert "expired after 7 d" in list_event_texts(runtime, "expired")[0]


def test_long_transient_outage_fails_over_and_keeps_retrying(configure, slack, telegram):
    runtime = configure(slack.to_toml() + telegram.to_toml())
    slack.reject_requests()
    mark_channel_down(runtime, "ops")
    enqueue_message(runtime, "down")
    with run_dispatcher(runtime):
        wait_until(lambda: list_event_texts(runtime, "sent"))
    slack.accept_requests()
    assert flush_outbox(runtime) == []
    assert list_titles(slack) == list_titles(telegram) == ["down"]


def test_alert_for_removed_channel_fails_over(configure, slack):
    runtime = configure(slack.to_toml())
    enqueue_message(runtime, "down", "old")
    with run_dispatcher(runtime):
        wait_until(
            lambda: (
                [
                    (health.channel, health.pending)
                    for health in read_store(runtime, outbox.list_channel_health)
                ]
                == [("ops", 0)]
            )
        )
    assert "old is failing: it is no longer in the configuration" in slack.get_texts()[0]


@pytest.mark.parametrize("purpose", ["briefing", "reply"])
def test_private_notification_raises_internal_alert_instead_of_failover(configure, slack, telegram, purpose):
    runtime = configure(slack.to_toml() + telegram.to_toml())
    slack.reject_requests(error="channel_not_found")
    enqueue_message(runtime, "Dentist at 9", key="morning", purpose=purpose, checks=[purpose])
    assert flush_outbox(runtime) == flush_outbox(runtime) == []
    (alert,) = read_store(runtime, alerts.list_pending)
    assert alert.summary.startswith(f"A {purpose} could not be delivered to ops")
    assert "Dentist" not in str(read_store(runtime, events.find_events))
    assert telegram.requests == []


def test_post_is_not_repeated_after_failed_commit(configure):
    def handle_request(request):
        execute_sql(
            "CREATE TRIGGER full BEFORE INSERT ON events BEGIN SELECT RAISE(FAIL, 'disk is full'); END"
        )
        return Response()

    def execute_sql(statement):
        with runtime.store.write_transaction() as db:
            db.exec_driver_sql(statement)

    with FakeServer(handle_request) as server:
        runtime = configure(format_apprise_table(server))
        enqueue_message(runtime, "down")
        with run_dispatcher(runtime):
            wait_until(lambda: server.requests)
            time.sleep(1)
            assert get_health(runtime, "ops").pending == 1
            execute_sql("DROP TRIGGER full")
            wait_until(lambda: list_event_texts(runtime, "sent"))
    assert list_webhook_titles(server) == ["down"]


def test_failure_after_lease_expiry_does_not_overwrite_another_delivery(configure):
    def handle_request(request):
        if len(server.requests) > 1:
            return Response()
        with runtime.store.write_transaction() as db:
            outbox.claim_notification(
                db, notification_id, get_utc_now(), -SECOND
            )  # an expired lease, as after suspend
        flush_outbox(runtime)
        return Response(status=500)

    with FakeServer(handle_request) as server:
        runtime = configure(format_apprise_table(server))
        notification_id = enqueue_message(runtime, "down")
        assert flush_outbox(runtime) == []
    assert len(server.requests) == 2
    assert list_event_texts(runtime, "retry") == []


def test_concurrent_processes_send_each_notification_once_in_order(configure):
    with FakeServer() as server:
        runtime = configure(format_apprise_table(server))
        for number in range(40):
            enqueue_message(runtime, f"n{number}")
        with start_sender_processes(2) as processes:
            assert flush_outbox(runtime, 100) == []
            assert [process.wait() for process in processes] == [0, 0]
    assert list_webhook_titles(server) == [f"n{number}" for number in range(40)]


def test_lease_of_killed_process_is_released_immediately(configure):
    with FakeServer(
        lambda request: Response() if server.requests[1:] else server.stopping.wait() and None
    ) as server:
        runtime = configure(format_apprise_table(server))
        enqueue_message(runtime, "down")
        with start_sender_processes(1):
            wait_until(lambda: server.requests)
        assert flush_outbox(runtime) == []


def test_purge_keeps_pending_notifications_and_deletes_old_threads(configure, capsys):
    runtime = configure()
    enqueue_message(runtime, "old", "terminal", age=2 * DAY, incident_ids=[1])
    enqueue_message(runtime, "new", "terminal", incident_ids=[2])
    flush_outbox(runtime)
    enqueue_message(runtime, "unsent", "terminal", age=2 * DAY)
    with runtime.store.write_transaction() as db:
        assert outbox.purge_finished(db, get_utc_now() - DAY) == 1
        assert list(outbox.get_thread_roots(db, [1, 2])) == [(2, "terminal")]
        assert [notification.key for notification in outbox.list_pending(db)] == ["unsent"]


def test_url_is_kept_on_failover_copy_and_edit(configure, slack, telegram):
    runtime = configure(slack.to_toml() + telegram.to_toml())
    slack.reject_requests(error="channel_not_found")
    enqueue_message(runtime, "down", wake_id=7, url="https://pulse.example.org/incidents/1")
    flush_outbox(runtime)
    attach_diagnosis(runtime)
    flush_outbox(runtime)
    (text,) = telegram.get_texts()
    assert DIAGNOSIS.text in text and text.endswith("https://pulse.example.org/incidents/1")


@pytest.mark.parametrize(
    ("source", "expected"), [("heartbeat", "The heartbeat message"), ("briefing", "A briefing")]
)
def test_sent_event_names_source_of_private_message(configure, slack, source, expected):
    runtime = configure(slack.to_toml())
    enqueue_message(runtime, "Dentist at 9", purpose="briefing", checks=[source])
    flush_outbox(runtime)
    assert [event.text for event in read_store(runtime, events.find_events, about=source)] == [
        f"{expected} was sent to ops."
    ]
