from contextlib import suppress
from datetime import UTC, datetime, timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st

from prefect_pulse.cli import app
from prefect_pulse.models.common.base import PulseError
from prefect_pulse.models.notifications.plain_message import MAX_PENDING, PlainMessage, RateLimitError
from prefect_pulse.store import events, incidents
from prefect_pulse.store.notifications import outbox
from prefect_pulse.tasks.operations.notifications import queue_plain_message
from prefect_pulse.utils.pid_lock import acquire_home_lock
from support.polling import find_free_port
from support.web_site import serve_site


def queue_message(runtime, now, text="Backup finished", **fields):
    return queue_plain_message(runtime, {"text": text, **fields}, now=now, by="a test")


def list_pending(runtime):
    with runtime.store.read_transaction() as db:
        return outbox.list_pending(db)


def run_notify(*arguments):
    return app(["notify", *arguments], result_action="return_value")


def test_command_sends_without_pulse_up(configure, capsys):
    runtime = configure("[checks]")
    assert run_notify("--severity", "OK", "--title", "Backup", "- 12 GB in 4m") == 0
    assert "OK Backup\n  - 12 GB in 4m" in capsys.readouterr().out
    with runtime.store.read_transaction() as db:
        assert [event.type for event in events.find_events(db, about="notify")] == [
            "notice.queued",
            "notice.sent",
        ]
        assert not incidents.list_open(db) and "12 GB" not in str(events.find_events(db))


def test_notify_and_change_join_unquoted_words(configure, capsys):
    configure("[checks]")
    assert run_notify("Backup", "finished", "--severity", "ok") == 0
    assert "OK Backup finished" in capsys.readouterr().out
    app(["change", "deployed", "v2"], result_action="return_value")
    assert "every check: deployed v2" in capsys.readouterr().out
    for arguments, message in ((["Backup", "--titel", "x"], "unknown option --titel"), ([], "is required")):
        with pytest.raises(PulseError, match=message):
            run_notify(*arguments)


def test_mistyped_option_is_not_sent(configure):
    runtime = configure("[checks]")
    with pytest.raises(PulseError, match="unknown option --jsno"):
        run_notify("--jsno")
    assert not list_pending(runtime)


def test_command_only_queues_while_pulse_is_running(configure, capsys):
    runtime = configure("[checks]")
    lock = acquire_home_lock(runtime.home)
    try:
        assert run_notify("Backup finished") == 0
    finally:
        lock.release_lock()
    assert capsys.readouterr().out == "Queued for terminal.\n" and len(list_pending(runtime)) == 1


def test_unsent_message_stays_queued(configure, capsys, monkeypatch):
    monkeypatch.setattr("prefect_pulse.cli.notify.SEND_TIMEOUT", timedelta(seconds=0.5))
    url = f"json://127.0.0.1:{find_free_port()}"
    runtime = configure(f'[checks]\n[channels.hook]\ntype = "apprise"\nurl = "{url}"')
    assert run_notify("Backup finished") == 3
    assert "stays queued" in capsys.readouterr().err and len(list_pending(runtime)) == 1


def test_key_deduplicates(configure, now):
    runtime = configure("[checks]")
    first, second = (queue_message(runtime, now, key="backup-42") for _ in range(2))
    assert (first.is_duplicate, second.is_duplicate) == (False, True) and first.id == second.id
    assert len(list_pending(runtime)) == 1


def test_quiet_hours_defer_all_but_critical(configure):
    runtime = configure('timezone = "UTC"\nquiet_hours = { start = "22:00", end = "07:00" }\n[checks]')
    night = datetime(2027, 1, 4, 23, 0, tzinfo=UTC)
    assert queue_message(runtime, night).not_before == night + timedelta(hours=8)
    assert queue_message(runtime, night, severity="critical").not_before == night


def test_rate_and_backlog_are_limited(configure, now):
    runtime = configure("[checks]")
    for _ in range(20):
        queue_message(runtime, now)
    with pytest.raises(RateLimitError, match="20 messages in 1 min") as raised:
        queue_message(runtime, now + timedelta(seconds=45))
    assert raised.value.retry_after == timedelta(seconds=15)
    for index in range(1, MAX_PENDING - 19):
        queue_message(runtime, now + index * timedelta(minutes=1))
    with pytest.raises(RateLimitError, match="100 messages are still queued"):
        queue_message(runtime, now + timedelta(days=1))
    queue_message(runtime, now + timedelta(days=1), severity="critical")


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"text": " \r\n\0"}, "must not be empty"),
        ({"text": "x" * 4001}, "limit of 4,000 characters"),
        ({"severity": "high"}, "severity"),
        ({"channel": "termnal"}, "terminal"),
        ({"titel": "Backup"}, "title"),
    ],
)
def test_invalid_request_names_its_cause(configure, now, fields, expected):
    with pytest.raises(PulseError, match=expected):
        queue_message(configure("[checks]"), now, **fields)


def test_text_is_normalized_and_masked():
    text = "\ufeff\x1b[32mDeployed\x1b[0m\r\npassword=hunter2hunter2\r\n\udcff"
    message = PlainMessage.parse_fields({"text": text}).to_message()
    assert (message.title, message.sections[0].text) == ("Deployed", "password=***\n?")


@given(st.text(st.characters(), max_size=300))
def test_any_text_is_rejected_or_serializable(text):
    with suppress(PulseError):
        message = PlainMessage.parse_fields({"text": text}).to_message()
        assert message.title and "\\u0000" not in message.model_dump_json().replace("\\\\", "")


def test_http_api(configure):
    with serve_site(configure) as site:
        headers = {"Authorization": f"Bearer {(site.runtime.home.path / 'notify-token').read_text().strip()}"}

        def post_message(**options):
            return site.anonymous_client.post("/api/notify", headers=headers, **options)

        assert site.client.post("/api/notify", data={"text": "Hello"}).status_code == 401
        assert post_message(data={"text": "a & b", "key": "1"}).status_code == 202
        assert post_message(json={"text": "a & b", "key": "1"}).json()["is_duplicate"]
        assert [item.message.title for item in list_pending(site.runtime)] == ["a & b"]
        for options in ({"json": {"text": 1}}, {"content": b'{"text": '}, {"data": {"message": "Hello"}}):
            assert post_message(**options).status_code == 400
        assert post_message(data={"text": "x" * 70_000}).status_code == 413
        responses = [post_message(json={"text": "Hello", "title": None}) for _ in range(20)]
        assert [response.status_code for response in responses] == [202] * 19 + [429]
        assert 0 < int(responses[-1].headers["Retry-After"]) <= 60
