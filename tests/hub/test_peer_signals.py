import json
from itertools import count

import pytest
from peer_harness import explain_reasons

from prefect_pulse.models.common.config_errors import ConfigError
from prefect_pulse.models.common.times import HOUR, get_utc_now
from prefect_pulse.models.hub.envelope import Envelope
from prefect_pulse.models.hub.peer_access import MAX_EVENTS_PER_HOUR, MAX_SIGNALS_PER_MINUTE
from prefect_pulse.store import events
from prefect_pulse.store.hub.tables import messages
from prefect_pulse.store.signals import queue
from prefect_pulse.tasks.hub import signals
from prefect_pulse.tasks.hub.cursor import POLL_INTERVAL_S
from support.polling import find_free_port

FLEET = '[checks]\n[modules.fleet]\nlocations = ["peer/*"]\n'
_numbers = count()


@pytest.fixture(autouse=True)
def registry(home):
    peers = {name: {"token": f"token-of-{name}"} for name in ("attic", "barn")}
    (home.path / "agent-registry.json").write_text(json.dumps({"apiPort": find_free_port(), "peers": peers}))


def receive_messages(runtime, peer, *payloads, at=None, state="received"):
    """Insert one message per payload, as the hub does."""
    at, rows = at or get_utc_now(), []
    for payload in payloads:
        fields = {"id": f"msg_{next(_numbers)}", "from": peer, "to": "hub", "type": "message"}
        envelope = Envelope.from_fields(fields | {"payload": payload})
        names = {"peer": peer, "sender": peer, "recipient": "hub", "type": "message", "direction": "in"}
        columns = {"is_round": True, "state": state, "created_at": at, "envelope": envelope.text}
        rows.append({"message_id": envelope.id, **names, **columns})
    with runtime.store.write_transaction() as db:
        db.execute(messages.insert(), rows)


def drain_signals(runtime, module="fleet"):
    while signals.emit_signals(runtime) < POLL_INTERVAL_S:
        pass
    with runtime.store.read_transaction() as db:
        return [entry.signal for entry in queue.list_waiting(db, module, 100_000)]


def test_message_is_one_signal_per_matching_module_across_restarts(configure):
    toml = FLEET + '[modules.barn]\nlocations = "peer/barn"\n[modules.ci]\nlocations = "ci/*"\n'
    runtime = configure(toml)
    receive_messages(runtime, "attic", {"subject": "Disk", "body": "is full"})
    assert len(drain_signals(runtime)) == 1
    receive_messages(runtime, "barn", "while Pulse was down")
    receive_messages(runtime, "barn", "our own", state="queued")
    receive_messages(runtime, "barn", "imported", state="imported")

    runtime = configure(toml)
    assert [(signal.source, signal.location, signal.text) for signal in drain_signals(runtime)] == [
        ("network", "peer/attic", "Disk\nis full"),
        ("network", "peer/barn", "while Pulse was down"),
    ]
    assert [len(drain_signals(runtime, name)) for name in ("barn", "ci")] == [1, 0]


def test_failed_batch_is_retried(configure, monkeypatch):
    runtime = configure(FLEET)
    receive_messages(runtime, "attic", "one", "two")
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(signals.HubMessageCursor, "advance_to", lambda *_: 1 / 0)
        signals.emit_signals(runtime)
    assert [signal.text for signal in drain_signals(runtime)] == ["one", "two"]


def test_only_first_start_skips_old_messages(configure):
    runtime = configure(FLEET)
    receive_messages(runtime, "attic", "history", at=get_utc_now() - 5 * HOUR)
    assert drain_signals(runtime) == []
    receive_messages(runtime, "attic", "during an outage", at=get_utc_now() - 4 * HOUR)
    assert [signal.text for signal in drain_signals(runtime)] == ["during an outage"]


def test_signal_text_is_masked_and_truncated(configure):
    runtime = configure(FLEET)
    unusual_payloads = [
        None,
        7,
        [1],
        {"body": {"a": 1}},
        {"body": "half \ud83d\0"},
        {"body": "x" * 900_000},
        "after",
    ]
    receive_messages(
        runtime,
        "attic",
        {"body": "password=hunter2hunter2"},
        {"api_key": "hunter2hunter2"},
        *unusual_payloads,
    )
    emitted = drain_signals(runtime)
    assert len(emitted) == 9 and emitted[-1].text == "after"
    assert all(len(signal.text) <= 2000 and "hunter2" not in signal.model_dump_json() for signal in emitted)


def test_rate_limit_is_per_peer_and_shown_in_why(configure):
    runtime = configure(FLEET)
    receive_messages(runtime, "attic", *map(str, range(3000)))
    receive_messages(runtime, "barn", "not limited")
    emitted = drain_signals(runtime)
    assert len(emitted) == MAX_SIGNALS_PER_MINUTE + 1 and emitted[-1].text == "not limited"
    assert "2,400 messages produced no signal" in explain_reasons(runtime, "attic")
    with runtime.store.read_transaction() as db:
        assert 0 < len(events.find_events(db, types=["peer"])) <= 2 * MAX_EVENTS_PER_HOUR, (
            "the test may span two clock hours"
        )


def test_messages_are_deferred_while_signal_backlog_is_full(configure, monkeypatch):
    runtime = configure(FLEET)
    receive_messages(runtime, "attic", "one", "two")
    drain_signals(runtime)
    receive_messages(runtime, "attic", "three")
    with monkeypatch.context() as patch:
        patch.setattr(signals, "MAX_PENDING_SIGNALS", 2)
        assert len(drain_signals(runtime)) == 2 and "They are deferred" in explain_reasons(runtime, "attic")
    assert len(drain_signals(runtime)) == 3


def test_module_that_notifies_peer_receives_no_peer_messages(configure):
    channels = '[channels.here]\ntype = "terminal"\n[channels.out]\ntype = "peer"\npeer = "barn"\n'
    runtime = configure(f'{FLEET}[modules.relay]\nlocations = "peer/*"\nchannel = "out"\n{channels}')
    receive_messages(runtime, "attic", "hello")
    assert [len(drain_signals(runtime, name)) for name in ("fleet", "relay")] == [1, 0]
    assert "The module relay does not receive its messages" in explain_reasons(runtime, "attic")


def test_misspelled_peer_tool_is_rejected(configure):
    with pytest.raises(ConfigError, match=r"peers.attic.tools.*check_history"):
        configure('[checks]\n[peers.attic]\ntools = "check_histroy"').resolved.validate_all()
