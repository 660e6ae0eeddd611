"""Fill a SQLite home with a year of history, as far as the default retention keeps it.

Each table gets one template row from its model, which SQLite replicates. Python would take many minutes.
"""

from contextlib import closing

import sqlalchemy as sa

from prefect_pulse.models.alerts.alert import Alert
from prefect_pulse.models.brain.calls import ModelCall
from prefect_pulse.models.brain.diagnoses import Diagnosis
from prefect_pulse.models.brain.diagnosis_requests import DiagnosisRequest
from prefect_pulse.models.briefing.items import BriefingItem
from prefect_pulse.models.briefing.windows import CollectionRecord, CollectorWindow
from prefect_pulse.models.chat.chat_event import ChatEvent
from prefect_pulse.models.chat.inbox import InboxMessage
from prefect_pulse.models.checks.readings import Reading
from prefect_pulse.models.common.times import DAY, HOUR, MINUTE, get_utc_now
from prefect_pulse.models.hub.audit_log import HubAuditCursor
from prefect_pulse.models.hub.envelope import Envelope
from prefect_pulse.models.incidents.incident import CheckState, Incident
from prefect_pulse.models.logs.patterns import LogPattern
from prefect_pulse.models.metrics.history import FIVE_MINUTE_RETENTION, FIVE_MINUTES, SAMPLE_RETENTION
from prefect_pulse.models.nag.commitments import Commitment
from prefect_pulse.models.notifications.buttons import ButtonTarget
from prefect_pulse.models.notifications.notification import Message, MessageSection, Notification
from prefect_pulse.models.relevance.escalation import EscalationDecision
from prefect_pulse.models.relevance.scores import Score, TrainingExample
from prefect_pulse.models.signals.event import SignalEvent
from prefect_pulse.store import Store
from prefect_pulse.store.checks import states
from prefect_pulse.store.database.schema import metadata
from prefect_pulse.store.hub import messages
from prefect_pulse.tasks.upkeep import MAX_EVENTS, MAX_SIGNALS, SIGNAL_RETENTION, WINDOW_RETENTION

YEAR = 365 * DAY
INCIDENT_COUNT = PATTERN_COUNT = CONVERSATION_COUNT = 20_000
LABEL_COUNT = COMMITMENT_COUNT = 1000
ROUND_COUNT = 5
CHARTED_CHECK_COUNT = 10
"""How many checks, from c0 on, also have samples and five-minute rollups."""
LOG, MODULE, COLLECTOR, CHANNEL, AGENT, PEER = "app", "builds", "todo", "ops", "near", "far"
"""The names that the configuration must define, in addition to the checks c0, c1, …"""

NOW = get_utc_now()
FAILURE_MESSAGE = "HTTP status is 503, expected 200."
DIAGNOSIS = "Likely cause: the service behind the check has stopped. Read its log, then restart it."
SIGNAL = SignalEvent(source="network", location="ci/main", delta_type="created", features={"text": "failed"})
LOG_PATTERN = LogPattern(
    id="k0",
    template="ERROR job * failed",
    sample="ERROR job 7 failed",
    level=2,
    first_seen=NOW,
    last_seen=NOW,
)

# Each incident has these 50 events, which fills the event log to `MAX_EVENTS`.
_EVENTS = ["alert.opened", "brain.answered", "notice.sent", "alert.recovered", "notice.sent"]
_EVENTS += ["check.warned"] * 15 + ["check.unconfirmed"] * (MAX_EVENTS // INCIDENT_COUNT - 20)
_METRICS = "json_object('latency_ms', 30.25 + n * 7 % 23, 'status_code', 200, 'body_bytes', 505 + n % 9)"


def generate_history(home, check_count):
    with closing(Store.open_and_migrate(home)) as store, store.read_transaction() as db:
        # A temporary database needs no journal, which would double the writes.
        db.rollback()
        db.exec_driver_sql("PRAGMA journal_mode=OFF")
        db.exec_driver_sql("PRAGMA cache_size=-200000")
        db.exec_driver_sql("BEGIN")
        _insert_readings(db, check_count)
        _insert_events(db, check_count)
        _insert_incidents(db, check_count)
        _insert_logs_and_signals(db)
        _insert_daily_activity(db)
        _insert_hub_messages(db)
        db.commit()
        db.exec_driver_sql("PRAGMA journal_mode=WAL")


def _insert_copies(db, table_name, row_count, row, period=YEAR, time_columns=(), **expressions):
    """Insert `row_count` copies of `row`, evenly spaced over the last `period`.

    `expressions` are SQL by column name, in which `n` is the row's index and `at` is its timestamp.
    """
    table, step = metadata.tables[table_name], period.total_seconds() / row_count
    start = (NOW - period).timestamp()
    source = sa.text(
        f"(WITH RECURSIVE counted(n) AS (SELECT 0 UNION ALL SELECT n + 1 FROM counted LIMIT {row_count}) "
        f"SELECT n, datetime({start} + n * {step}, 'unixepoch') || '.000000' AS at FROM counted)"
    )
    fields = {key: value for key, value in dict(row).items() if key in table.c and key != "id"}
    values = {key: sa.literal(value, table.c[key].type) for key, value in fields.items() if value is not None}
    values |= {
        key: sa.literal_column(sql) for key, sql in (dict.fromkeys(time_columns, "at") | expressions).items()
    }
    db.execute(table.insert().from_select(list(values), sa.select(*values.values()).select_from(source)))


def build_check_states(check_count, now):
    data = {"status_code": 200, "body_bytes": 512}
    reading = Reading(status="ok", message="200 in 40 ms", data=data, metrics={"latency_ms": 40.1})
    state = {"type": "http", "every": MINUTE, "reading": reading, "checked_at": now, "since": now - DAY}
    return [CheckState(name=f"c{index}", **state) for index in range(check_count)]


def _insert_readings(db, check_count):
    states.save_states(db, build_check_states(check_count, NOW))
    charted_count = min(check_count, CHARTED_CHECK_COUNT)
    _insert_rollups(db, "check_hours", HOUR, YEAR, check_count)
    _insert_rollups(db, "check_five_minutes", FIVE_MINUTES, FIVE_MINUTE_RETENTION, charted_count)
    sample = {"check": "c0", "status": "ok"}
    _insert_copies(
        db, "check_samples", SAMPLE_RETENTION // MINUTE, sample, SAMPLE_RETENTION, ["time"], metrics=_METRICS
    )
    _copy_first_check(db, "check_samples", charted_count)


def _insert_rollups(db, table_name, step, period, check_count):
    step_s, probe_count = int(step.total_seconds()), step // MINUTE
    start_s = f"strftime('%s', at) / {step_s} * {step_s}"
    ranges = {"latency_ms": "20.5, 90.5 + n % 31", "status_code": "200, 200", "body_bytes": "500, 520"}
    range_fields = ", ".join(f"'{name}', json_array({sql}, {probe_count})" for name, sql in ranges.items())
    _insert_copies(
        db,
        table_name,
        period // step,
        {"check": "c0", "probes": probe_count, "failures": 0, "worst": "ok", "up_s": step_s},
        period,
        start=f"datetime({start_s}, 'unixepoch') || '.000000'",
        last_at=f"datetime({start_s} + {step_s - 60}, 'unixepoch') || '.000000'",
        metrics=_METRICS,
        ranges=f"json_object({range_fields})",
    )
    _copy_first_check(db, table_name, check_count)


def _copy_first_check(db, table_name, check_count):
    """Copy the rows of c0 to the other checks, in primary key order."""
    columns = ", ".join(name for name in metadata.tables[table_name].c.keys() if name != "check")  # noqa: SIM118
    db.exec_driver_sql(f"CREATE TEMP TABLE first_{table_name} AS SELECT * FROM {table_name}")
    insert = f'INSERT INTO {table_name} ("check", {columns}) SELECT ?, {columns} FROM first_{table_name}'
    for name in sorted(f"c{index}" for index in range(1, check_count)):
        db.exec_driver_sql(insert, (name,))


def _insert_events(db, check_count):
    cycle_length, incident = len(_EVENTS), f"n / {len(_EVENTS)}"
    cases = " ".join(f"WHEN {index} THEN '{event_type}'" for index, event_type in enumerate(_EVENTS))
    alert_data = f"'alert', {incident} * 2 + 1 + (n % {cycle_length} > 0), 'severity', 'error'"
    _insert_copies(
        db,
        "events",
        MAX_EVENTS,
        {"text": FAILURE_MESSAGE},
        time_columns=["time"],
        type=f"CASE n % {cycle_length} {cases} END",
        subjects=f"json_array('c' || (iif(n % {cycle_length} < 5, {incident}, n / 7) % {check_count}))",
        data=f"iif(n % {cycle_length} < 5, json_object({alert_data}), "
        "json_object('message', 'slow', 'cause', 'slow'))",
    )
    db.exec_driver_sql(
        "INSERT INTO event_subjects SELECT json_extract(subjects, '$[0]'), id FROM events ORDER BY 1, 2"
    )


def _insert_incidents(db, check_count):
    """Insert incidents that were notified, diagnosed in two LLM calls, and resolved."""
    check, alert_count = f"'c' || (n % {check_count})", 2 * INCIDENT_COUNT
    common_fields = {"check": "", "severity": "error"}
    incident = Incident(**common_fields, message=FAILURE_MESSAGE, cause="503", opened_at=NOW, notified_at=NOW)
    _insert_copies(
        db,
        "incidents",
        INCIDENT_COUNT,
        incident,
        time_columns=["opened_at", "notified_at", "closed_at"],
        check=check,
    )
    _insert_copies(
        db,
        "alerts",
        alert_count,
        Alert(**common_fields, key="", transition="opened", summary=FAILURE_MESSAGE, raised_at=NOW),
        time_columns=["raised_at", "processed_at"],
        key="'past/' || n",
        check=f"'c' || (n / 2 % {check_count})",
        transition="iif(n % 2, 'recovered', 'opened')",
        incident_id="n / 2 + 1",
    )
    request = DiagnosisRequest(created_at=NOW, alert_ids=(), attempts=1, outcome="answered", answer=DIAGNOSIS)
    _insert_copies(
        db,
        "diagnosis_requests",
        INCIDENT_COUNT,
        request,
        time_columns=["created_at", "finished_at"],
        alert_ids="json_array(n * 2 + 1)",
    )
    tokens = {"input_tokens": 1500, "output_tokens": 120}
    call = ModelCall(
        started_at=NOW, purpose="diagnosis", routine=False, model="m", usd=0.002, state="settled", **tokens
    )
    _insert_copies(db, "calls", alert_count, call, time_columns=["started_at"], wake_id="n / 2 + 1")
    diagnosis = Diagnosis(check="", created_at=NOW, text=DIAGNOSIS)
    _insert_copies(
        db,
        "diagnoses",
        INCIDENT_COUNT,
        diagnosis,
        time_columns=["created_at"],
        check=check,
        signature="'s' || n",
    )
    message = Message(title=FAILURE_MESSAGE, sections=(MessageSection(text=DIAGNOSIS),))
    sent = {"created_at": NOW, "not_before": NOW, "state": "sent", "attempts": 1}
    _insert_copies(
        db,
        "notifications",
        alert_count,
        Notification(key="", channel=CHANNEL, purpose="alert", message=message, **sent),
        time_columns=["created_at", "not_before", "sent_at"],
        key="'past/' || n",
        incident_ids="json_array(n / 2 + 1)",
        post_ids="json_array('C1/' || n)",
    )
    _insert_copies(db, "posts", alert_count, {}, post_id="'C1/' || n", notification_id="n + 1")
    _insert_copies(
        db, "threads", INCIDENT_COUNT, {"channel": CHANNEL}, incident_id="n + 1", notification_id="n * 2 + 1"
    )
    _insert_copies(
        db,
        "button_targets",
        INCIDENT_COUNT,
        ButtonTarget(id="", created_at=NOW),
        time_columns=["created_at"],
        id="'s' || n",
    )


def _insert_logs_and_signals(db):
    pattern = dict(LOG_PATTERN) | {"check": LOG, "level": int(LOG_PATTERN.level), "count": 40}
    _insert_copies(
        db,
        "log_patterns",
        PATTERN_COUNT,
        pattern,
        time_columns=["first_seen", "last_seen", "notified_at"],
        id="'k' || n",
    )
    counts = {"check": LOG, "records": 3}
    _insert_copies(
        db,
        "log_counts",
        PATTERN_COUNT,
        counts,
        14 * DAY,
        ["slot"],
        kind=f"'k' || ({PATTERN_COUNT - 1} - n % 500)",
    )
    signal = {"module": MODULE, "location": SIGNAL.location, "signal": SIGNAL, "is_copy": False}
    signal |= {"stage": "settled", "value": 0.3, "score": Score(value=0.3), "threshold": 0.65}
    _insert_copies(db, "signals", MAX_SIGNALS, signal, SIGNAL_RETENTION, ["received_at", "scored_at"])
    for useful, text in ((True, "build failed"), (False, "build passed")):
        example = TrainingExample(
            signal=SIGNAL.model_copy(update={"features": {"text": text}}), useful=useful
        )
        label = {"module": MODULE, "example": example, "useful": useful, "prediction_correct": True}
        _insert_copies(
            db,
            "labels",
            LABEL_COUNT // 2,
            label,
            time_columns=["created_at"],
            id=f"n * 2 + 1 + {int(useful)}",
        )
    decision_fields = {"confidence": 0.9, "triggering_events": [SIGNAL], "decided_at": NOW}
    decision = EscalationDecision(module_id=MODULE, question="Did it fail?", **decision_fields)
    _insert_copies(db, "decisions", LABEL_COUNT, decision, time_columns=["decided_at"])


def _insert_daily_activity(db):
    commitment = Commitment(text="Renew the certificate", due_at=NOW, created_at=NOW)
    _insert_copies(
        db, "commitments", COMMITMENT_COUNT, commitment, time_columns=["due_at", "created_at", "done_at"]
    )
    run = {"collector": COLLECTOR, "day": NOW.date(), "result": "ok"}
    items = [BriefingItem(id=str(index), kind="task", title=f"Answer ticket {index}") for index in range(50)]
    window = CollectorWindow(**run, collected_at=NOW, items=items)
    _insert_copies(
        db, "windows", WINDOW_RETENTION.days, window, WINDOW_RETENTION, ["collected_at"], day="date(at)"
    )
    _insert_copies(
        db,
        "collections",
        YEAR.days,
        CollectionRecord(**run, started_at=NOW),
        time_columns=["started_at"],
        day="date(at)",
    )
    chat_event = ChatEvent(key="", conversation="C1", user="U1", text="What is down?", sent_at=NOW)
    inbox_message = InboxMessage(
        key="", channel=CHANNEL, address="", event=chat_event, received_at=NOW, answer=DIAGNOSIS
    )
    _insert_copies(
        db,
        "inbox",
        2000,
        inbox_message,
        time_columns=["received_at", "done_at"],
        key="'q' || n",
        post_id="'p' || n",
    )


def _insert_hub_messages(db):
    conversation = {"type": "request", "status": "complete"}
    _insert_copies(
        db,
        "hub_conversations",
        CONVERSATION_COUNT,
        conversation,
        time_columns=["created_at", "updated_at"],
        id="'past' || n",
    )
    envelope = Envelope.from_send_request(
        AGENT, {"to": PEER, "type": "request", "payload": {"body": DIAGNOSIS}}
    )
    id_expressions = {"id": "'m' || n", "conversationId": f"'past' || (n / {ROUND_COUNT})"}
    changes = ", ".join(f"'$.{key}', {sql}" for key, sql in id_expressions.items())
    row = {"direction": "out", "peer": PEER, "sender": AGENT, "recipient": PEER, "type": "request"}
    _insert_copies(
        db,
        "hub_messages",
        CONVERSATION_COUNT * ROUND_COUNT,
        row | {"is_round": True, "state": "acknowledged"},
        time_columns=["created_at", "settled_at"],
        message_id=id_expressions["id"],
        conversation_id=id_expressions["conversationId"],
        envelope=f"json_set('{envelope.text}', {changes})",
    )
    messages.AUDIT_CURSOR.put(db, HubAuditCursor(last_serial=CONVERSATION_COUNT * ROUND_COUNT))  # all logged
