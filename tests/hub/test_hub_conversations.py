"""Conversations, import, export and the audit log, with a real database and the hub's batch writer."""

import json
import stat
from datetime import timedelta
from itertools import count

import pytest
import time_machine
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from prefect_pulse.hub.audit_log import BACKUP_COUNT, HubAuditLog
from prefect_pulse.hub.conversations import ConversationService, purge_conversations
from prefect_pulse.hub.import_export import (
    export_directory,
    import_changes,
    import_directory,
)
from prefect_pulse.models.common.home import Home
from prefect_pulse.models.common.times import DAY, HOUR, MINUTE, SECOND, get_utc_now
from prefect_pulse.models.hub.envelope import (
    Envelope,
    HubDeliveryState,
    InvalidMessageError,
    MessageDirection,
    MessageRecord,
    format_wire_time,
)
from prefect_pulse.models.hub.registry import AgentRegistry
from prefect_pulse.store import Store
from prefect_pulse.store.hub.conversations import load_import_state
from prefect_pulse.store.hub.messages import MessageBatchWriter
from support.database_templates import ensure_database

_numbers = count()


class ConversationHarness:
    """The conversation service of the hub `me`, with helpers that store messages and advance time."""

    def __init__(self, store, home, clock):
        self.store, self.clock, self.writer = store, clock, MessageBatchWriter(store)
        self.audit_path, self.directory = home.path / "logs/audit.jsonl", home.path / "old"
        paths = {"auditLogPath": self.audit_path, "conversationsDir": self.directory}
        self.registry = AgentRegistry.model_validate({"agent": "me", **paths})
        self.service = ConversationService(store, self.registry)

    def receive_message(self, conversation, payload=None, sender="ann"):
        sent = format_wire_time(get_utc_now() - SECOND / 4)
        fields = {"id": f"msg_{next(_numbers)}", "conversationId": conversation, "from": sender, "to": "me"}
        envelope = Envelope.from_fields(
            fields | {"type": "request", "timestamp": sent, "payload": payload or {}}
        )
        self.writer.commit_batch(
            [MessageRecord(envelope, MessageDirection.IN, sender, HubDeliveryState.RECEIVED, "me")], []
        )

    def send_message(self, conversation, to="ann", state=HubDeliveryState.QUEUED, peers=None):
        envelope = Envelope.from_send_request(
            "me", {"to": to, "type": "response", "conversationId": conversation}
        )
        entries = [
            MessageRecord(
                envelope.with_addresses("me", peer), MessageDirection.OUT, peer, state, to, is_round=not index
            )
            for index, peer in enumerate(peers or [to])
        ]
        self.writer.commit_batch(entries, [])
        return entries

    def confirm_delivery(self, entries, state=HubDeliveryState.ACKNOWLEDGED):
        for entry in entries:
            entry.state = state
        self.writer.commit_batch([], entries)

    def advance_time(self, duration):
        self.clock.shift(duration)
        self.service.run_maintenance()

    def get_conversation(self, conversation, **query):
        return self.service.get_conversation(conversation, query)

    def list_ids(self, **query):
        return [entry["conversationId"] for entry in self.service.list_conversations(query)["conversations"]]

    def read_audit_lines(self):
        return [json.loads(line) for line in self.audit_path.read_text().splitlines()]

    def write_file(self, name, content):
        self.directory.mkdir(exist_ok=True)
        (self.directory / name).write_text(content if isinstance(content, str) else json.dumps(content))


@pytest.fixture
def harness(store, home, now):
    with time_machine.travel(now, tick=False) as clock:
        harness = ConversationHarness(store, home, clock)
        yield harness
        harness.writer.close()


def build_conversation_file(key, *bodies, **keys):
    """Return a conversation file as agent-pulse documents it, where rounds have no ids."""
    timestamp = "2026-02-27T10:00:00.000Z"
    round_fields = {"from": "me", "to": "ann", "type": "request", "timestamp": timestamp}
    rounds = [
        {"round": number, **round_fields, "payload": {"body": body}} for number, body in enumerate(bodies, 1)
    ]
    conversation_fields = {
        "type": "request",
        "participants": ["me", "ann"],
        "status": "active",
        "createdAt": timestamp,
    }
    return {"conversationId": key, **conversation_fields, "rounds": rounds} | keys


_STEPS = st.lists(
    st.tuples(st.sampled_from(["receive", "park", "resume", "complete"]), st.none())
    | st.tuples(st.just("park"), st.sampled_from([-HOUR, 2 * MINUTE, 30 * HOUR]))
    | st.tuples(st.just("wait"), st.sampled_from([MINUTE, 12 * HOUR, DAY - MINUTE, DAY])),
    max_size=12,
)


@settings(max_examples=25, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(_STEPS)
def test_conversation_state_matches_reference_model(harness, steps):
    key = f"conv_{next(_numbers)}"
    harness.service.create_conversation({"conversationId": key})
    status, changed, due, rounds = "active", get_utc_now(), None, 0
    for step, duration in steps:
        if step == "receive":
            harness.receive_message(key)
            status, changed, rounds = "parked" if status == "parked" else "active", get_utc_now(), rounds + 1
        elif step == "park":
            status, changed, due = "parked", get_utc_now(), duration and get_utc_now() + duration
            harness.service.apply_action(
                key, "park", {"resumeAt": due and format_wire_time(due), "resumeReason": "lunch"}
            )
        elif step == "wait":
            harness.advance_time(duration)
            if status == "parked" and due and due <= get_utc_now():
                status, changed = "active", get_utc_now()
            elif status == "active" and get_utc_now() - changed >= DAY:
                status = "timeout"
        else:
            harness.service.apply_action(key, step, {})
            expected = "active" if step == "resume" else "complete"
            status, changed = expected, changed if status == expected else get_utc_now()
        conversation = harness.get_conversation(key)
        assert (conversation["status"], conversation["updatedAt"]) == (status, format_wire_time(changed))
        assert [entry["round"] for entry in conversation["rounds"]] == list(range(1, rounds + 1))
        assert ("parkedAt" in conversation) == ("resumeReason" in conversation) == (status == "parked")


def test_parked_conversation_resumes_on_time_and_after_restart(harness):
    for key, duration in (("soon", 3 * SECOND), ("later", 9 * SECOND)):
        harness.receive_message(key)
        harness.advance_time(SECOND / 10)
        harness.service.apply_action(key, "park", {"resumeAt": format_wire_time(get_utc_now() + duration)})
    harness.advance_time(3 * SECOND)
    assert harness.list_ids(status="Parked") == ["later"]
    harness.service = ConversationService(harness.store, harness.registry)
    harness.advance_time(SECOND)
    harness.advance_time(5 * SECOND)
    assert harness.get_conversation("later")[
        "status"
    ] == "active" and "resumedAt" in harness.get_conversation("later")


def test_group_message_is_one_round_and_adds_participants(harness):
    harness.send_message("c", "ops", peers=["ann", "bob"])
    harness.receive_message("c", sender="cy")
    conversation = harness.get_conversation("c")
    assert conversation["participants"] == ["me", "ann", "bob", "cy"]
    assert [(entry["from"], entry["to"]) for entry in conversation["rounds"]] == [("me", "ops"), ("cy", "me")]


def test_create_conversation_is_idempotent(harness):
    harness.service.create_conversation(
        {"conversationId": "c", "participants": ["bob"], "metadata": {"ticket": 7}}
    )
    harness.receive_message("c")
    again = harness.service.create_conversation({"conversationId": "c"})
    assert (again["roundCount"], again["metadata"], again["participants"][0]) == (1, {"ticket": 7}, "bob")


def test_conversations_and_rounds_are_paginated(harness, monkeypatch):
    monkeypatch.setattr("prefect_pulse.hub.conversations.MAX_ROUNDS_BYTES", 1500)
    for key in "abccc":
        harness.receive_message(key, {"body": "x" * 1000})
        harness.clock.shift(SECOND)
    assert harness.list_ids(limit="2") + harness.list_ids(offset="2") == ["c", "b", "a"]
    listing = harness.service.list_conversations({"limit": "2"})
    assert listing["total"] == 3
    assert [(entry["roundCount"], len(entry["rounds"])) for entry in listing["conversations"]] == [
        (3, 2),
        (1, 0),
    ]
    assert [entry["round"] for entry in harness.get_conversation("c", after="2")["rounds"]] == [3]


@pytest.mark.parametrize(
    ("call", "key"),
    [
        (lambda service: service.list_conversations({"limit": "1001"}), "limit"),
        (lambda service: service.list_conversations({"status": "asleep"}), "status"),
        (lambda service: service.get_conversation("c", {"after": "9" * 30}), "after"),
        (lambda service: service.create_conversation({"conversationId": "a\0b"}), "conversationId"),
        (lambda service: service.create_conversation({"metadata": {"a": "\ud800"}}), "metadata"),
        (lambda service: service.create_conversation({"metadata": {"a": "x" * 70_000}}), "metadata"),
        (lambda service: service.apply_action("c", "park", {"resumeAt": "later"}), "resumeAt"),
        (
            lambda service: service.apply_action("c", "park", {"resumeAt": "9999-12-31T23:59-09:00"}),
            "resumeAt",
        ),
    ],
)
def test_invalid_request_error_names_key(harness, call, key):
    with pytest.raises(InvalidMessageError, match=f"^{key}: "):
        call(harness.service)


def test_purge_keeps_recent_parked_and_undelivered_conversations(harness):
    for key in ("old", "parked", "alive", None):
        harness.receive_message(key)
    harness.service.apply_action("parked", "park", {})
    harness.send_message("undelivered")
    harness.clock.shift(9 * DAY)
    harness.receive_message("alive")
    assert purge_conversations(harness.store, get_utc_now() - 7 * DAY) == 1
    assert sorted(harness.list_ids()) == ["alive", "parked", "undelivered"]
    harness.advance_time(SECOND)
    assert [line["conversationId"] for line in harness.read_audit_lines()] == [
        "parked",
        "alive",
        "undelivered",
        "alive",
    ]


def test_purge_uses_current_retention(harness):
    keep = 7 * DAY
    harness.service = ConversationService(harness.store, harness.registry, get_retention=lambda: keep)
    harness.receive_message("old")
    keep = 30 * DAY
    harness.advance_time(8 * DAY)
    assert harness.get_conversation("old")
    harness.advance_time(23 * DAY)
    assert harness.get_conversation("old") is None


def test_audit_latency_ends_at_acknowledgement(harness):
    [entry] = harness.send_message("quick")
    entry.settled_at = get_utc_now() + SECOND / 500
    harness.clock.shift(SECOND / 50)
    harness.confirm_delivery([entry])
    harness.advance_time(SECOND)
    assert [line["latencyMs"] for line in harness.read_audit_lines()] == [2]


def test_import_skips_invalid_files_and_is_idempotent(harness):
    harness.write_file("a.json", build_conversation_file("a", "one", "one"))
    harness.write_file(
        "b.JSON",
        "\ufeff" + json.dumps(build_conversation_file("b", status="Parked"), indent=1).replace("\n", "\r\n"),
    )
    harness.write_file("cut.json", json.dumps(build_conversation_file("cut", "one"))[:-20])
    harness.write_file("odd.json", build_conversation_file("odd", "one", status="asleep"))
    harness.write_file("big.json", build_conversation_file("big", "small", "x" * 2**20))
    for name in ("first", "second"):
        harness.write_file(
            f"{name}.json",
            build_conversation_file(name, rounds=[{"id": name, "from": "ann"}, {"id": "m", "from": "ann"}]),
        )
    harness.write_file("notes.txt", "not a conversation")
    result = import_directory(harness.store, harness.directory, "me")
    assert (result.conversations, result.rounds) == (3, 4)
    causes = {
        "big": "round 2: the message has",
        "cut": "not JSON",
        "odd": "status:",
        "second": "the message m is in another conversation",
    }
    assert sorted(result.problems) == [f"{name}.json" for name in causes]
    assert all(result.problems[f"{name}.json"].startswith(cause) for name, cause in causes.items())
    before = harness.service.list_conversations({})
    again = import_directory(harness.store, harness.directory, "me")
    assert (again.conversations, again.rounds, harness.service.list_conversations({})) == (0, 0, before)
    assert sorted(harness.list_ids()) == ["a", "b", "first"]
    harness.advance_time(SECOND)
    assert not harness.audit_path.exists()


def test_import_adds_new_rounds_and_keeps_newer_state(harness):
    harness.write_file("a.json", build_conversation_file("a", "one"))
    import_directory(harness.store, harness.directory, "me")
    harness.service.apply_action("a", "complete", {})
    harness.write_file("a.json", build_conversation_file("a", "one", "two"))
    assert import_directory(harness.store, harness.directory, "me").rounds == 1
    assert (harness.get_conversation("a")["status"], harness.get_conversation("a")["roundCount"]) == (
        "complete",
        2,
    )


def test_import_changes_skips_purged_and_retries_invalid_files(harness):
    harness.write_file("a.json", build_conversation_file("a", "one"))
    harness.write_file("b.json", "")
    harness.clock.move_to((harness.directory / "b.json").stat().st_ctime + 60)
    assert import_changes(harness.store, harness.directory, "me").conversations == 1
    assert purge_conversations(harness.store, get_utc_now() + 9999 * DAY) == 1
    assert import_changes(harness.store, harness.directory, "me").files == 1
    with harness.store.read_transaction() as db:
        assert list(load_import_state(db, harness.directory).problems) == ["b.json"]
    assert harness.list_ids() == []


def test_export_stays_in_directory_and_round_trips(harness, tmp_path):
    keys = ["conv_1", "Conv_1", "../outside", str(tmp_path / "absolute"), "..", "a\\b", "é" * 256]
    for key in keys:
        harness.receive_message(key, {"body": "half \ud83d pair\0", "nothing": None, "list": [1.5, None]})
        harness.send_message(key, "*", peers=["ann", "bob"])
    harness.service.create_conversation({"conversationId": "empty", "metadata": {"ticket": None}})
    harness.service.apply_action(
        "conv_1", "park", {"resumeAt": "2030-01-01T00:00:00+02:00", "resumeReason": "why"}
    )
    harness.service.apply_action("..", "complete", {})
    directory = tmp_path / "deep/out"
    assert export_directory(harness.store, directory, "me") == 8
    assert len(list(directory.iterdir())) == 8 and list(directory.parent.iterdir()) == [directory]
    assert not list(tmp_path.glob("absolute*"))
    assert json.loads((directory / "Conv_1.json").read_text())["conversationId"] == "Conv_1"
    assert import_directory(harness.store, directory, "me").rounds == 0

    other = Home(tmp_path / "other")
    other.create_directory()
    ensure_database(other)
    store = Store.open_and_migrate(other)
    assert not import_directory(store, directory, "me").problems
    assert ConversationService(store, harness.registry).list_conversations(
        {}
    ) == harness.service.list_conversations({})
    assert harness.get_conversation("..")["rounds"][0]["payload"]["nothing"] is None
    store.close()


def test_audit_log_matches_agent_pulse_format_without_payload(harness, now):
    harness.receive_message("c", {"body": "private"})
    sent = harness.send_message("c", "*", peers=["ann", "bob"])
    harness.advance_time(timedelta(milliseconds=3))
    harness.confirm_delivery(sent[:1])
    harness.confirm_delivery(sent[1:], HubDeliveryState.HOOKED)
    harness.advance_time(SECOND)
    first, *rest = harness.read_audit_lines()
    assert first == {
        "timestamp": format_wire_time(now),
        "id": first["id"],
        "from": "ann",
        "to": "me",
        "type": "request",
        "conversationId": "c",
        "status": "received",
        "latencyMs": 250,
    }
    outcomes = [(line["to"], line["status"], line["latencyMs"]) for line in rest]
    assert outcomes == [("*", "broadcast", None), ("ann", "delivered", 3), ("bob", "fallback", None)]
    assert stat.S_IMODE(harness.audit_path.stat().st_mode) == 0o600


def test_audit_log_records_delivery_of_queued_message_after_restart(harness):
    queued = harness.send_message("1") + harness.send_message("2")
    harness.send_message("3", state=HubDeliveryState.REFUSED)
    harness.receive_message("4")
    harness.advance_time(MINUTE)
    for entry in queued:
        harness.service = ConversationService(harness.store, harness.registry)
        harness.confirm_delivery([entry])
        harness.advance_time(MINUTE)
    harness.advance_time(MINUTE)
    outcomes = [f"{line['conversationId']} {line['status']}" for line in harness.read_audit_lines()]
    assert outcomes == ["1 queued", "2 queued", "3 refused", "4 received", "1 delivered", "2 delivered"]


def test_audit_log_rotates_and_deletes_oldest_file(harness):
    audit_log = HubAuditLog(harness.store, harness.audit_path, max_bytes=200)
    for number in range(BACKUP_COUNT + 3):
        harness.receive_message(str(number))
        audit_log.write_pending(get_utc_now())
    files = sorted(harness.audit_path.parent.iterdir())
    assert [json.loads(file.read_text())["conversationId"] for file in files] == list("765432")


def test_audit_log_write_error_is_logged_once_and_loses_no_line(harness, caplog):
    harness.audit_path.mkdir(parents=True)
    harness.receive_message("c")
    harness.advance_time(DAY)
    harness.advance_time(SECOND)
    assert caplog.text.count("Writing the audit file failed") == 1
    assert harness.get_conversation("c")["status"] == "timeout"
    harness.audit_path.rmdir()
    harness.advance_time(SECOND)
    assert len(harness.read_audit_lines()) == 1
