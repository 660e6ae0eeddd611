"""Inserts sample rows into every table, and verifies them.

Run this file at a release. It saves `releases/VERSION.sql`, which all later releases must open.
"""

import pkgutil
import sqlite3
import tempfile
from contextlib import closing
from datetime import UTC, datetime, timedelta
from importlib import import_module
from importlib.metadata import version
from pathlib import Path

import prefect_pulse.store
from prefect_pulse.models.alerts.alert import Alert
from prefect_pulse.models.brain.calls import ModelCall
from prefect_pulse.models.brain.diagnoses import Diagnosis
from prefect_pulse.models.brain.diagnosis_requests import DiagnosisRequest
from prefect_pulse.models.briefing.circuit_breaker import CircuitBreaker
from prefect_pulse.models.briefing.items import BriefingItem
from prefect_pulse.models.briefing.windows import CollectionRecord, CollectorWindow
from prefect_pulse.models.chat.chat_event import ChatEvent
from prefect_pulse.models.chat.inbox import InboxMessage
from prefect_pulse.models.checks.readings import Reading, Status
from prefect_pulse.models.common.home import Home
from prefect_pulse.models.curate.settings import SessionNote, SessionSummary, TranscriptProgress
from prefect_pulse.models.hub.envelope import Envelope, HubDeliveryState, MessageDirection, MessageRecord
from prefect_pulse.models.incidents.incident import CheckState, Incident
from prefect_pulse.models.logs.patterns import LogPattern
from prefect_pulse.models.metrics.history import Rollup, Sample
from prefect_pulse.models.metrics.tracker import CheckTracker
from prefect_pulse.models.nag.commitments import Commitment
from prefect_pulse.models.notifications.buttons import ButtonTarget
from prefect_pulse.models.notifications.channel_queue import ChannelState
from prefect_pulse.models.notifications.notification import Message, Notification
from prefect_pulse.models.relevance.escalation import EscalationDecision
from prefect_pulse.models.relevance.scores import Score, TrainingExample
from prefect_pulse.models.signals.event import SignalEvent
from prefect_pulse.models.signals.file_changes import FileVersion
from prefect_pulse.models.signals.memory import Memory
from prefect_pulse.store import Store, alerts, curate, events, inbox, incidents, logs, nag, vault
from prefect_pulse.store.brain import calls, diagnoses, diagnosis_requests
from prefect_pulse.store.briefing import circuit_breakers, windows
from prefect_pulse.store.checks import states
from prefect_pulse.store.database.key_value import StateMap
from prefect_pulse.store.hub import conversations, messages
from prefect_pulse.store.metrics import detectors, history
from prefect_pulse.store.notifications import button_targets, outbox
from prefect_pulse.store.relevance import decisions, labels
from prefect_pulse.store.signals import files, memory, queue

RELEASES_DIRECTORY = Path(__file__).parent / "releases"
SAMPLE_TIME = datetime(2027, 1, 4, 10, 0, 0, 123456, UTC)
DAY, MINUTE = SAMPLE_TIME.date(), timedelta(minutes=1)
TEXT = "Café ☕ is down: 100% of 'requests' fail"
KEY_VALUES = {"number": 1799056800.1234567, "nothing": None, "digits": "42", "nested": {"a": [1, True]}}
WEIGHTS = bytes(range(256))
RAW_VALUES = StateMap("", object)


def import_store_modules():
    """Import and return every module of `store`, so that all tables and state keys are declared."""
    modules = pkgutil.walk_packages(prefect_pulse.store.__path__, "prefect_pulse.store.")
    return [import_module(module.name) for module in modules if ".migrations" not in module.name]


def populate_store(store):
    with store.write_transaction() as db:
        _insert_alerting_rows(db)
        _insert_source_rows(db)
        _insert_scheduled_rows(db)
    with closing(messages.MessageBatchWriter(store)) as journal:
        request = {"to": "far", "type": "request", "conversationId": "talk", "payload": {"body": TEXT}}
        message = MessageRecord(
            Envelope.from_send_request("near", request),
            MessageDirection.OUT,
            "far",
            HubDeliveryState.QUEUED,
            "far",
        )
        journal.commit_batch([message], [])


def verify_store(store):
    with store.read_transaction() as db:
        [event] = events.find_events(db, types=["sample"], about="web")
        assert (event.id, event.time, event.text) == (2, SAMPLE_TIME, TEXT)
        assert StateMap("sample/", object).get_all(db) == KEY_VALUES
        assert incidents.get_latest(db, "web").message == TEXT
        assert [row.summary for row in alerts.list_pending(db)] == [TEXT]
        assert diagnosis_requests.get_request(db, 1).alert_ids == (1,)
        assert outbox.find_by_post_id(db, "C1/1.0").message.title == TEXT
        assert outbox.get_thread_roots(db, [1]) == {(1, "ops"): 1}
        assert outbox.get_channel_state(db, "ops").failures == 2
        assert states.get_failing_or_pending(db)["web"].every == MINUTE
        assert history.list_rollups(db, ["web"], SAMPLE_TIME, SAMPLE_TIME)[0].metrics == {"ms": 0.1}
        assert calls.sum_spend(db, SAMPLE_TIME).usd == 0.0123
        assert diagnoses.get_latest(db, "web").text == TEXT
        assert inbox.get_oldest_pending(db, questions=True).event.text == TEXT
        assert button_targets.get_target(db, "s").incident_ids == (1,)
        assert [(row.pattern.sample, row.count) for row in logs.list_repeats(db, SAMPLE_TIME)] == [(TEXT, 7)]
        assert queue.get_signal(db, 1).score.value == 0.9
        assert [row.id for row in queue.list_waiting(db, "code", 9)] == [2]
        assert labels.load_examples(db, "code", 0)[1].signal.location == "/srv/app.py"
        assert labels.get_weights(db, "code") == WEIGHTS
        assert decisions.get_latest_decision(db, "code").question == TEXT
        assert files.get_versions(db, ["/srv/\udcff"]) == {"/srv/\udcff": FileVersion(1, 2**62, 3)}
        assert memory.get_memory(db, "home", "door").value == TEXT
        assert [row.text for row in nag.list_open(db)] == [TEXT]
        assert windows.get_window(db, "mail", DAY).items[0].title == TEXT
        assert windows.get_last_run(db, "mail").day == DAY
        assert circuit_breakers.get_breaker(db, "mail").failures == 1
        assert vault.get_digests(db, "/vault", "today.md") == ["abc"]
        assert curate.load_progress(db)["/talks/1"].read_to == 2**33
        assert curate.list_project_notes(db, "app")[0].takeaways.title == TEXT
        assert conversations.get_conversation(db, "talk", "near").round_count == 1
        assert messages.list_queued(db, "far", 0)[0].envelope.payload == {"body": TEXT}


def _insert_alerting_rows(db):
    events.add_event(db, "sample.made", "web", "Purged, so that the ids have a gap.", SAMPLE_TIME - MINUTE)
    events.add_event(db, "sample.made", "web", TEXT, SAMPLE_TIME)
    events.purge_events(db, SAMPLE_TIME, 10)
    for key, value in KEY_VALUES.items():
        RAW_VALUES.put(db, f"sample/{key}", value)
    check_fields = {"check": "web", "severity": "error"}
    incidents.save_incident(
        db,
        Incident(**check_fields, message=TEXT, cause="503", opened_at=SAMPLE_TIME, notified_at=SAMPLE_TIME),
    )
    alerts.add_alert(
        db,
        Alert(
            **check_fields, key="a", transition="opened", summary=TEXT, raised_at=SAMPLE_TIME, incident_id=1
        ),
    )
    diagnosis_requests.add_request(db, DiagnosisRequest(created_at=SAMPLE_TIME, alert_ids=(1,)))
    sent_fields = {"message": Message(title=TEXT), "incident_ids": (1,), "post_ids": ("C1/1.0",)}
    outbox.enqueue_notification(
        db,
        Notification(
            key="n",
            channel="ops",
            purpose="alert",
            created_at=SAMPLE_TIME,
            not_before=SAMPLE_TIME,
            **sent_fields,
        ),
    )
    outbox.save_channel_state(db, ChannelState(channel="ops", failures=2))
    state_fields = {
        "reading": Reading(status="error", message=TEXT),
        "checked_at": SAMPLE_TIME,
        "since": SAMPLE_TIME,
    }
    states.save_states(db, [CheckState(name="web", type="http", every=MINUTE, **state_fields)])
    hour = {"probes": 3, "failures": 1, "worst": Status.ERROR, "metrics": {"ms": 0.1}}
    history.merge_rollups(db, [Rollup(check="web", start=SAMPLE_TIME, last_at=SAMPLE_TIME, **hour)])
    history.add_samples(db, [Sample("web", SAMPLE_TIME, "error", {"ms": 0.1})])
    detectors.save_trackers(db, {"web": detectors.serialize_tracker(CheckTracker())})
    calls.add_call(
        db, ModelCall(started_at=SAMPLE_TIME, purpose="diagnosis", routine=False, model="m", usd=0.0123)
    )
    diagnoses.add_diagnoses(db, Diagnosis(check="web", created_at=SAMPLE_TIME, text=TEXT))
    question = ChatEvent(key="q", conversation="C1", user="U1", text=TEXT, sent_at=SAMPLE_TIME)
    inbox.add_message(
        db, InboxMessage(key="q", channel="ops", address="", event=question, received_at=SAMPLE_TIME)
    )
    button_targets.add_target(db, ButtonTarget(id="s", created_at=SAMPLE_TIME, incident_ids=(1,)))


def _insert_source_rows(db):
    logs.save_patterns(
        db,
        "log",
        [
            LogPattern(
                id="k", template="*", sample=TEXT, level=2, first_seen=SAMPLE_TIME, last_seen=SAMPLE_TIME
            )
        ],
    )
    logs.add_counts(db, "log", {"k": 7}, SAMPLE_TIME)
    signal = SignalEvent(
        source="filesystem", location="/srv/app.py", delta_type="modified", timestamp=SAMPLE_TIME
    )
    queue.add_signals(db, [(signal, ["code"])] * 2, SAMPLE_TIME)
    queue.put_scores(db, {1: Score(value=0.9)}, 0.65, SAMPLE_TIME)
    labels.add_label(
        db, "code", TrainingExample(signal=signal, useful=True), queue.get_signal(db, 1), SAMPLE_TIME
    )
    labels.put_weights(db, "code", WEIGHTS, 1)
    decision_fields = {"confidence": 0.9, "triggering_events": [signal], "decided_at": SAMPLE_TIME}
    decisions.add_decision(db, EscalationDecision(module_id="code", question=TEXT, **decision_fields))
    files.save_versions(db, {"/srv/\udcff": FileVersion(1, 2**62, 3)})
    memory.put_memory(db, Memory(namespace="home", key="door", value=TEXT, changed_at=SAMPLE_TIME))


def _insert_scheduled_rows(db):
    nag.save_commitment(db, Commitment(text=TEXT, due_at=SAMPLE_TIME, created_at=SAMPLE_TIME))
    run = {"collector": "mail", "day": DAY, "result": "ok"}
    windows.save_window(
        db,
        CollectorWindow(
            **run, collected_at=SAMPLE_TIME, items=[BriefingItem(id="1", kind="task", title=TEXT)]
        ),
    )
    windows.add_run(db, CollectionRecord(**run, started_at=SAMPLE_TIME))
    circuit_breakers.save_breaker(db, CircuitBreaker(collector="mail", failures=1))
    vault.save_digests(db, "/vault", "today.md", ["abc"], SAMPLE_TIME)
    curate.release_transcript(db, TranscriptProgress(transcript="/talks/1", size=2**33, read_to=2**33))
    session_fields = {
        "transcript": "/talks/1",
        "project": "app",
        "directory": "/srv",
        "branch": "main",
        "ended_at": SAMPLE_TIME,
    }
    curate.add_note(
        db, SessionNote(**session_fields, takeaways=SessionSummary(title=TEXT), turns=2, turns_left_out=0), []
    )


def save_release():
    with tempfile.TemporaryDirectory() as directory:
        home = Home(Path(directory))
        with closing(Store.open_and_migrate(home)) as store:
            populate_store(store)
        with closing(sqlite3.connect(home.database)) as db:
            (RELEASES_DIRECTORY / f"{version('prefect-pulse')}.sql").write_text(
                "\n".join(db.iterdump()) + "\n"
            )


if __name__ == "__main__":
    save_release()
