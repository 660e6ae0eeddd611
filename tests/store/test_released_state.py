"""Pulse continues correctly from the state that release 0.2.0 stored, after migration to the head schema."""

import shutil
from collections import Counter
from contextlib import closing
from datetime import timedelta

import pytest
import sqlalchemy as sa
import time_machine
from pydantic_core import to_jsonable_python
from released_state import SAVED_AT, STATE_DIRECTORY, load_state
from sample_data import import_store_modules

from fakes.anthropic import FakeAnthropic
from fakes.journalctl import FakeJournal
from fakes.slack import FakeSlack
from prefect_pulse.deployments import pause_state
from prefect_pulse.flows.briefing import run_briefing
from prefect_pulse.models.brain.diagnosis_requests import DiagnosisRequest
from prefect_pulse.models.briefing.windows import CollectorWindow
from prefect_pulse.models.chat.inbox import InboxMessage
from prefect_pulse.models.checks.readings import Reading
from prefect_pulse.models.curate.settings import SessionNote
from prefect_pulse.models.incidents.incident import CheckState, Incident
from prefect_pulse.models.notifications.buttons import ButtonTarget, parse_button_action
from prefect_pulse.models.notifications.notification import Notification
from prefect_pulse.models.relevance.escalation import EscalationDecision
from prefect_pulse.models.signals.event import SignalEvent
from prefect_pulse.store import alerts, curate, deployed_config, events, inbox, incidents, logs, nag, vault
from prefect_pulse.store.brain import calls, diagnoses, diagnosis_requests
from prefect_pulse.store.briefing import circuit_breakers, windows
from prefect_pulse.store.checks import states
from prefect_pulse.store.database import named_leases
from prefect_pulse.store.database.key_value import StateKey, StateMap
from prefect_pulse.store.database.schema import load_all
from prefect_pulse.store.hub import conversations, messages
from prefect_pulse.store.metrics import history
from prefect_pulse.store.notifications import button_targets, outbox
from prefect_pulse.store.relevance import decisions, labels
from prefect_pulse.store.signals import queue
from prefect_pulse.tasks.brain.diagnosis import list_pending_requests, run_diagnosis
from prefect_pulse.tasks.briefing.run import create_context
from prefect_pulse.tasks.checks import ProbeContext
from prefect_pulse.tasks.heartbeat.run import evaluate_gate, record_skip
from prefect_pulse.tasks.nag.reminders import send_reminders
from prefect_pulse.tasks.notifications.sender import NotificationSender
from prefect_pulse.tasks.relevance.scoring import ScorerCache
from prefect_pulse.tasks.runtime.context import Runtime
from support.simulation import Simulation

FAILING = Reading(status="error", message="HTTP 503", cause="status 503", parts=("/health",))
CRITICAL = Reading(status="critical", message="HTTP 503", cause="status 503", parts=("/health",))


class UpgradedPulse:
    """A runtime on the migrated state, with a simulated clock and fake Slack and LLM servers."""

    def __init__(self, runtime, released_tables, clock, slack, llm):
        self.runtime, self.released_tables = runtime, released_tables
        self.clock, self.slack, self.llm = clock, slack, llm
        self.simulation = Simulation(runtime, SAVED_AT)

    def query_store(self, function, *arguments, **options):
        with self.runtime.store.read_transaction() as db:
            return function(db, *arguments, **options)

    def advance_clock(self, **duration):
        self.simulation.advance_clock(**duration)
        self.clock.move_to(self.simulation.now)

    def probe_check(self, name):
        self.advance_clock(seconds=5)
        probe = ProbeContext(name, self.simulation.now, self.runtime.home, self.runtime.store)
        return self.runtime.resolved.checks[name].run_probe(probe)

    def append_log(self, name, *lines):
        """Append `lines` to the log of the check `name`, and return the reading of the next probe."""
        with (self.runtime.home.path / f"{name}.log").open("a") as file:
            file.writelines(f"{line}\nINFO next\n" for line in lines)
        return self.probe_check(name)

    def get_new_transitions(self, check):
        first_id = self.released_tables["alerts"][-1]["id"] + 1
        new_alerts = self.query_store(alerts.get_alerts, range(first_id, first_id + 100))
        return [alert.transition for alert in new_alerts if alert.check == check]

    def get_new_notifications(self, check):
        new_notifications = self.simulation.notifications[len(self.released_tables["notices"]) :]
        return [notification for notification in new_notifications if check in notification.checks]

    def get_new_events(self, event_type):
        last_id = self.released_tables["events"][-1]["id"]
        return [
            event for event in self.query_store(events.find_events, types=[event_type]) if event.id > last_id
        ]


@pytest.fixture
def upgraded(home):
    with FakeSlack() as slack, FakeAnthropic() as llm, time_machine.travel(SAVED_AT, tick=False) as clock:
        released_tables = load_state(home, slack_url=slack.url, llm_url=llm.url)
        runtime = Runtime(home).set_current()
        with closing(runtime.store):
            yield UpgradedPulse(runtime, released_tables, clock, slack, llm)


def test_log_file_resumes_at_cursor(upgraded):
    reading = upgraded.append_log("app", "ERROR license has expired")
    assert (reading.data["lines"], reading.data["errors"]) == (2, 1)
    assert upgraded.get_new_transitions("app") == ["new"]
    assert upgraded.get_new_events("log.started") == []


def test_journal_resumes_at_cursor(upgraded, tmp_path, monkeypatch):
    journal = FakeJournal(tmp_path / "journal", monkeypatch)
    shutil.copy(STATE_DIRECTORY / "journal.jsonl", tmp_path / "journal/entries")
    journal.entry_count = 3
    journal.write_entry("queue stalled", priority=3)
    journal.write_entry("license has expired", priority=3)
    journal.write_entry("next")
    assert sum(upgraded.probe_check("journal").data["errors"] for _ in range(2)) == 2
    assert upgraded.get_new_transitions("journal") == ["new"]


def test_known_log_patterns_raise_no_alert(upgraded):
    samples = [row["sample"] for row in upgraded.released_tables["log_kinds"] if row["check"] == "app"]
    reading = upgraded.append_log("app", *samples, "ERROR session for grace could not be refreshed")
    assert reading.data["errors"] == 9
    assert upgraded.get_new_transitions("app") == []


def test_muted_log_pattern_is_counted_without_alert(upgraded):
    upgraded.advance_clock(days=30)
    assert upgraded.append_log("app", "ERROR thumbnail cache is stale").data["errors"] == 0
    assert upgraded.get_new_transitions("app") == []
    assert [(check, pattern.count) for check, pattern in upgraded.query_store(logs.list_muted)] == [
        ("app", 2)
    ]


def test_log_rate_limit_stays_exhausted(upgraded):
    assert upgraded.append_log("flood", "ERROR license has expired").data["errors"] == 1
    assert upgraded.get_new_transitions("flood") == []
    assert upgraded.query_store(logs.RATE_LIMITS.get, "flood").suppressed.record_count == 4


def test_acknowledged_and_snoozed_incidents_get_no_reminder(upgraded):
    upgraded.advance_clock(hours=25)
    upgraded.simulation.probe_until_confirmed(open=CRITICAL, acknowledged=CRITICAL, snoozed=CRITICAL)
    assert upgraded.get_new_transitions("open") == ["reminder"]
    assert upgraded.get_new_transitions("acknowledged") == upgraded.get_new_transitions("snoozed") == []
    assert upgraded.query_store(incidents.get_latest, "acknowledged").note == "Vendor ticket 4711"


def test_snoozed_check_notifies_only_after_snooze_expires(upgraded):
    upgraded.simulation.probe_until_confirmed(**{"snoozed-healthy": FAILING})
    assert upgraded.get_new_notifications("snoozed-healthy") == []
    upgraded.advance_clock(days=2)
    assert len(upgraded.get_new_notifications("snoozed-healthy")) == 1


def test_open_incident_resolves_with_one_recovery(upgraded):
    upgraded.simulation.probe_until_confirmed(open=CRITICAL)
    for _ in range(2):
        upgraded.simulation.probe_until_confirmed(open="ok")
    assert upgraded.get_new_transitions("open") == ["recovered"]
    assert [notification.incident_ids for notification in upgraded.get_new_notifications("open")] == [(2,)]


def test_unconfirmed_failure_is_queryable_and_confirmed_after_restart(upgraded):
    track = upgraded.query_store(states.get_failing_or_pending)["confirming"].confirmation
    assert (track.pending_transition, track.streak) == ("failure", 2)
    upgraded.simulation.probe_until_confirmed(confirming=FAILING)
    assert upgraded.get_new_transitions("confirming") == ["opened"]


def test_hourly_history_and_diagnosis_are_readable(upgraded):
    [hour] = upgraded.query_store(history.list_rollups, ["open"], SAVED_AT - timedelta(days=1), SAVED_AT)
    assert (hour.probes, hour.failures, hour.metrics) == (6, 3, {"latency_ms": 12.5})
    assert (hour.up_s, hour.down_s, hour.maintenance_s) == (180, 180, 0)
    assert upgraded.query_store(diagnoses.get_latest, "open").incident_id == 2


def test_conditional_task_does_not_fire_again(upgraded):
    upgraded.simulation.probe_until_confirmed(
        slow=Reading(status="ok", message="HTTP 200", data={"latency_ms": 900})
    )
    assert upgraded.get_new_transitions("slow") == []


def test_paused_heartbeat_stays_paused(upgraded):
    pause_state.apply_enabled_settings(upgraded.runtime)
    record_skip(upgraded.runtime, evaluate_gate(upgraded.runtime, scheduled=True))
    assert [event.data["reason"] for event in upgraded.get_new_events("heartbeat.skip")] == ["paused"]


def test_ping_checks_use_stored_timestamps(upgraded):
    assert upgraded.probe_check("backup").status == "error"
    upgraded.advance_clock(days=2)
    assert upgraded.probe_check("export").status == "error"


def test_queued_notification_is_delivered_with_buttons(upgraded):
    [notification] = upgraded.query_store(outbox.list_pending)
    NotificationSender(upgraded.runtime, "ops", "").send_next()
    assert upgraded.query_store(outbox.list_pending) == []
    [message] = upgraded.slack.messages
    assert len(notification.message.buttons) == 2
    for button in notification.message.buttons:
        assert button.action in str(message)
        assert upgraded.query_store(
            button_targets.get_target, parse_button_action(button.action).target_id
        ).incident_ids == (5,)


def test_pending_diagnosis_request_is_answered(upgraded):
    [request_id] = list_pending_requests(upgraded.runtime)
    run_diagnosis(upgraded.runtime, request_id)
    assert len(upgraded.llm.calls) == 1
    assert upgraded.query_store(diagnoses.get_latest, "queued").incident_id == 5


def test_stored_spend_counts_against_budget(upgraded, home):
    assert upgraded.query_store(calls.sum_spend, SAVED_AT - timedelta(days=1)).usd == pytest.approx(
        0.21, abs=0.01
    )
    home.config.write_text(home.config.read_text().replace("budget_usd = 5", "budget_usd = 0.2"))
    runtime = Runtime(home)
    with closing(runtime.store):
        [request_id] = list_pending_requests(runtime)
        run_diagnosis(runtime, request_id)
    assert upgraded.llm.calls == []
    assert upgraded.query_store(diagnosis_requests.get_request, request_id).outcome == "budget"


def test_briefing_keeps_open_breaker_and_cached_items(upgraded, home):
    (home.path / "todo.json").write_text("[]")
    run_briefing(create_context(upgraded.runtime))
    assert upgraded.query_store(circuit_breakers.get_breaker, "broken").failures == 3
    assert upgraded.query_store(windows.get_last_run, "broken").result == "skipped"
    assert len(upgraded.query_store(windows.get_window, "todo", SAVED_AT.date()).items) == 2


def test_commitment_reminder_is_sent_once(upgraded):
    def get_reminder_counts():
        send_reminders(upgraded.runtime, upgraded.simulation.now)
        return {commitment.id: commitment.reminders for commitment in upgraded.query_store(nag.list_open)}

    assert get_reminder_counts() == {1: 0, 2: 1}
    upgraded.advance_clock(days=3)
    assert get_reminder_counts() == {1: 1, 2: 2}


def test_relevance_model_is_rebuilt_from_stored_labels(upgraded):
    runtime = upgraded.runtime
    files = [
        SignalEvent.from_file(f"/srv/inbox/{name}-9.txt", "created", 1000, 1e9) for name in ("essay", "junk")
    ]
    scores = ScorerCache(runtime.store, runtime.resolved.modules, runtime.config.timezone).score_signals(
        "homework", files
    )
    assert [score.value for score in scores] == pytest.approx([0.9556, 0.0467], abs=0.001)


def test_hub_conversation_and_queued_message_are_readable(upgraded):
    conversation = upgraded.query_store(conversations.get_conversation, "conversation-1", "home")
    assert (conversation.status, conversation.resume_at.day) == ("parked", 5)
    rounds, _ = upgraded.query_store(conversations.load_rounds, "conversation-1")
    assert [message.payload["body"] for message in rounds] == ["Is the site up?", "Which site?"]
    [queued] = upgraded.query_store(messages.list_queued, "peer", 0)
    assert queued.envelope.payload == {"body": "Which site?"}


def test_leases_and_deployed_configuration_are_readable(upgraded):
    assert upgraded.query_store(named_leases.get_lease, named_leases.LEADER_LEASE).holder == "worker-1"
    assert (
        upgraded.query_store(named_leases.get_lease, named_leases.get_host_lease_name("web1")).holder
        == "worker-2"
    )
    config = upgraded.query_store(deployed_config.get_deployed_config).build_config()
    assert (str(config.timezone), list(config.checks)) == ("Europe/Berlin", ["site"])


def collect_leaves(value):
    """Return the scalars in `value` as JSON values. Object keys are omitted, so fields may be renamed."""
    match value := to_jsonable_python(value):
        case dict():
            return collect_leaves(list(value.values()))
        case list():
            return [leaf for item in value for leaf in collect_leaves(item)]
        case str():
            return [value.replace("+00:00", "Z")]
        case _:
            return [value]


def read_key_values(db, keys):
    """Read each of `keys` through the `StateKey` or `StateMap` that declares it."""
    declared = [value for module in import_store_modules() for value in vars(module).values()]
    state_keys = {value.entries.prefix: value for value in declared if isinstance(value, StateKey)}
    state_maps = [value for value in declared if isinstance(value, StateMap)]

    def read_value(key):
        if key in state_keys:
            return state_keys[key].get(db)
        [state_map] = {state_map for state_map in state_maps if key.startswith(state_map.prefix)}
        return state_map.get(db, key.removeprefix(state_map.prefix))

    return {key: read_value(key) for key in keys}


def read_json_columns(db):
    """Return the JSON columns under their 0.2.0 names, read through the current models."""

    def read_field(table, model, get_field):
        return [get_field(row) for row in load_all(db, model, table.select())]

    conversation = conversations.get_conversation(db, "conversation-1", "home")
    return {
        "check_hours metrics": list(db.scalars(sa.select(history.check_hours.c.metrics))),
        "check_states reading track": read_field(
            states.check_states, CheckState, lambda row: (row.reading, row.confirmation)
        ),
        "decisions triggering_events signal_ids": read_field(
            decisions.decisions, EscalationDecision, lambda row: (row.triggering_events, row.signal_ids)
        ),
        "events subjects data": [(event.subjects, event.data) for event in events.find_events(db)],
        "hub_conversations participants metadata": (conversation.participants, conversation.metadata),
        "inbox incoming command": read_field(inbox.inbox, InboxMessage, lambda row: (row.event, row.command)),
        "incidents marks": read_field(incidents.incidents, Incident, lambda row: row.notified_conditions),
        "labels example": labels.load_examples(db, "homework", 0),
        "notes digests": list(db.scalars(sa.select(vault.notes.c.digests))),
        "notices message checks incident_ids receipts": read_field(
            outbox.notifications,
            Notification,
            lambda row: (row.message, row.checks, row.incident_ids, row.post_ids),
        ),
        "session_notes takeaways": read_field(curate.session_notes, SessionNote, lambda row: row.takeaways),
        "session_notes marks": list(db.scalars(sa.select(curate.session_notes.c.fingerprints))),
        "signals signal score": [(entry.signal, entry.score) for entry in queue.list_latest(db, 100)],
        "subjects alert_ids incident_ids kinds": read_field(
            button_targets.button_targets,
            ButtonTarget,
            lambda row: (row.alert_ids, row.incident_ids, row.log_patterns),
        ),
        "wakes alert_ids": read_field(
            diagnosis_requests.requests, DiagnosisRequest, lambda row: row.alert_ids
        ),
        "windows remarks items": read_field(
            windows.windows, CollectorWindow, lambda row: (row.warnings, row.items)
        ),
    }


def test_no_stored_json_value_is_lost(upgraded):
    tables, columns = upgraded.released_tables, upgraded.query_store(read_json_columns)
    expected = {row["key"]: row["value"] for row in tables["facts"]}
    for label in columns:
        table_name, *column_names = label.split()
        expected[label] = [row[name] for row in tables[table_name] for name in column_names]
    actual = upgraded.query_store(read_key_values, [row["key"] for row in tables["facts"]]) | columns
    assert actual.keys() == expected.keys()
    # Counter subtraction permits additional leaves, such as the default of a new field.
    lost_leaves = {
        label: Counter(collect_leaves(value)) - Counter(collect_leaves(actual[label]))
        for label, value in expected.items()
    }
    assert {label: leaves for label, leaves in lost_leaves.items() if leaves} == {}
