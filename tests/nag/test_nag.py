import json
from types import SimpleNamespace

import httpx
import pytest
import time_machine

from prefect_pulse.cli.nag import app
from prefect_pulse.deployments.services.wiring import create_nag_worker
from prefect_pulse.flows.nag import nag
from prefect_pulse.models.chat.inbox import Destination
from prefect_pulse.models.common.base import PulseError
from prefect_pulse.models.common.times import DAY, HOUR
from prefect_pulse.models.nag.due_dates import parse_due
from prefect_pulse.models.notifications.notification import NotificationState
from prefect_pulse.store import pause_state
from prefect_pulse.store.notifications import outbox
from prefect_pulse.tasks.nag import commitments
from prefect_pulse.tasks.nag.reminders import send_reminders
from support.polling import wait_until


def add_commitment(runtime, text, due, now):
    with runtime.store.write_transaction() as db:
        return commitments.add_commitment(
            db, text, parse_due(due, now, runtime.config.timezone), now, by="a test"
        )


def list_pending(runtime):
    with runtime.store.read_transaction() as db:
        return outbox.list_pending(db)


def deliver_reminders(runtime, now):
    """Queue the due reminders, mark them as sent, and return their messages."""
    send_reminders(runtime, now)
    pending = list_pending(runtime)
    with runtime.store.write_transaction() as db:
        for notification in pending:
            outbox.save_progress(db, notification.model_copy(update={"state": NotificationState.SENT}))
    return [notification.message for notification in pending]


@pytest.fixture
def runtime(configure):
    return configure('timezone = "UTC"')


def test_missed_reminders_merge_into_one_urgent_message(runtime, now):
    for number in range(25):
        add_commitment(runtime, f"chore {number}", "tomorrow", now)
    assert not deliver_reminders(runtime, now)
    [message] = deliver_reminders(runtime, now + 9 * DAY)
    assert message.title == "Still not done: chore 0, and 24 other commitments"
    assert "8 days overdue" in message.to_plain_text() and "And 5 more." in message.to_plain_text()
    assert not deliver_reminders(runtime, now + 9 * DAY + HOUR)


def test_private_commitment_is_redacted_when_channel_is_removed(runtime, now):
    due, destination = (
        parse_due("yesterday", now, runtime.config.timezone),
        Destination(channel="gone", address="D1"),
    )
    with runtime.store.write_transaction() as db:
        commitments.add_commitment(db, "see the doctor", due, now, by="a test", destination=destination)
    [message] = deliver_reminders(runtime, now)
    assert "#1" in message.to_plain_text() and "doctor" not in message.to_plain_text()
    with runtime.store.read_transaction() as db:
        assert commitments.find_commitment(db, "1").text == "see the doctor"


@pytest.mark.parametrize(
    ("toml", "hours"), [("", [8]), ('quiet_hours = { start = "23:00", end = "6:00" }', [22, 6])]
)
def test_reminders_respect_default_and_configured_quiet_hours(configure, now, toml, hours):
    runtime, evening = configure(f'timezone = "UTC"\n{toml}'), now.replace(hour=22)
    add_commitment(runtime, "taxes", "yesterday", evening)
    night = [evening + hour * HOUR for hour in range(11)]
    assert [timestamp.hour for timestamp in night if deliver_reminders(runtime, timestamp)] == hours


def test_undelivered_reminder_defers_further_reminders(runtime, now):
    add_commitment(runtime, "taxes", "yesterday", now)
    results = [send_reminders(runtime, now + day * DAY) for day in range(5)]
    assert len(list_pending(runtime)) == 1 and "until the last one is delivered" in results[-1].message


def test_snooze_postpones_and_done_ends_reminders(runtime, now):
    taxes = add_commitment(runtime, "taxes", "yesterday", now)
    with runtime.store.write_transaction() as db:
        commitments.snooze_commitment(db, taxes, "thursday", now, runtime.config.timezone, by="a test")
    assert not deliver_reminders(runtime, now + 2 * DAY) and deliver_reminders(runtime, now + 3 * DAY)
    with runtime.store.write_transaction() as db:
        commitments.complete_commitment(db, commitments.find_commitment(db, "TAX"), now, by="a test")
    assert not deliver_reminders(runtime, now + 4 * DAY)


def test_duplicate_text_reschedules_and_secrets_are_masked(runtime, now):
    first = add_commitment(runtime, "rotate password=hunter22", "friday", now)
    moved = add_commitment(runtime, "Rotate  password=hunter22", "saturday", now)
    assert (moved.id, moved.due_at - first.due_at, moved.text) == (first.id, DAY, "rotate password=***")
    with pytest.raises(PulseError, match="1 to 500 characters"):
        add_commitment(runtime, "x" * 501, "friday", now)


@pytest.mark.parametrize("is_prefect_down", [False, True])
def test_worker_launches_flow_only_when_due_and_falls_back(runtime, now, is_prefect_down):
    launches = []

    def run_flow(name, parameters, run_name, context):
        launches.append(nag.fn().state_name if not is_prefect_down and context.claim() else None)
        if is_prefect_down:
            raise httpx.ConnectError("refused")

    with time_machine.travel(now):
        worker = create_nag_worker(runtime, SimpleNamespace(is_ready=lambda: True, run_flow=run_flow))
        add_commitment(runtime, "later", "friday", now)
        worker._iteration()
        with runtime.store.write_transaction() as db:
            pause_state.request_change(db, "nag", True, "a test", now)
        add_commitment(runtime, "taxes", "yesterday", now)
        worker._iteration()
        assert not launches and not list_pending(runtime)
        worker.start()
        with runtime.store.write_transaction() as db:
            pause_state.request_change(db, "nag", False, "a test", now)
        wait_until(lambda: list_pending(runtime))
        worker.stop()
    assert launches == [None if is_prefect_down else "Sent"] and len(list_pending(runtime)) == 1


def test_nag_commands_print_date_and_json(runtime, pulse, capsys):
    def run_command(*arguments):
        app(arguments, result_action="return_value", exit_on_error=False)
        return capsys.readouterr().out

    assert "Friday 8 January 2027" in run_command("add", "send the [b]contract", "--due", "2027-01-08")
    rejected = pulse("nag", "add", "taxes", "--due", "01/02")
    assert rejected.returncode == 2 and "'01/02' is ambiguous" in rejected.stderr
    assert json.loads(run_command("snooze", "contract", "2h", "--json"))["snoozed_until"]
    assert run_command("done", "1") == "Done: #1 send the [b]contract\n"
    assert json.loads(run_command("list", "--all", "--json"))["next_reminder"] is None
