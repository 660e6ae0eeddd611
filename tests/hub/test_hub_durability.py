"""Message durability across kills, outages, a locked database and registry reloads."""

import asyncio
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import httpx
import pytest
from hub_harness import build_mesh, run_hubs

from prefect_pulse.hub import outbox
from prefect_pulse.hub.event_stream import HubEventStream
from prefect_pulse.hub.peer import PeerRoute
from prefect_pulse.hub.router import BacklogFullError, MessageRouter
from prefect_pulse.hub.writer import GroupCommitWriter
from prefect_pulse.models.hub.envelope import Envelope
from prefect_pulse.models.hub.registry import AgentRegistry
from support.polling import find_free_port, wait_until


@pytest.fixture(scope="module")
def hubs(tmp_path_factory):
    hubs = build_mesh(tmp_path_factory.mktemp("durability"), "a", "b", "c")
    with run_hubs(*hubs):
        yield hubs
        assert not any("Traceback" in hub.output for hub in hubs)


def test_hubs_connect_simultaneously_and_broadcast(hubs):
    for hub in hubs:
        for name in hub.registry["peers"]:
            hub.wait_for_peer(name, status="connected", direction="outbound")
    for hub in hubs:
        hub.send_message("*", hub.name, conversationId="all")
    for hub in hubs:
        wait_until(lambda hub=hub: sorted(hub.list_bodies("all")) == ["a", "b", "c"])


def test_messages_are_stored_once_and_in_order_across_kills(hubs):
    a, b, _ = hubs
    accepted, stop = [], threading.Event()

    def send_until_stopped():
        while not stop.is_set():
            number = len(accepted)
            try:
                a.send_message("b", number, id=f"msg_{number}", conversationId="kills", wait=False)
                accepted.append(number)
            except httpx.TransportError:
                stop.wait(0.05)

    with ThreadPoolExecutor(1) as pool:
        sending = pool.submit(send_until_stopped)
        try:
            for killed_hub in (b, a, None):
                target_count = len(accepted) + 100
                wait_until(lambda target_count=target_count: len(accepted) > target_count or sending.done())
                if killed_hub:
                    killed_hub.kill_process()
                    killed_hub.start()
        finally:
            stop.set()
        sending.result()
    a.wait_for_peer("b", backlog=0)
    assert b.list_bodies("kills") == a.list_bodies("kills") == accepted


def test_peer_with_lost_database_receives_backlog_and_can_send(hubs):
    a, _, c = hubs
    c.stop()
    assert c.process.returncode == 0
    for file in c.home.path.glob("pulse.db*"):
        file.unlink()
    bodies = list(range(300))  # exceeds the in-memory window
    assert not any(a.send_message("c", body, conversationId="reset")["delivered"] for body in bodies)
    c.start().send_message("a", "back", conversationId="back")
    wait_until(lambda: c.list_bodies("reset") == bodies and a.list_bodies("back") == ["back"])
    with c.stream_events(after=10**9) as events:
        assert next(events)[1]["payload"]["body"] == 0


def test_database_lock_delays_only_messages(hubs):
    a, b, _ = hubs
    a.wait_for_peer("b")
    with (
        closing(sqlite3.connect(b.home.database, timeout=30, isolation_level=None)) as db,
        ThreadPoolExecutor() as pool,
    ):
        db.execute("BEGIN IMMEDIATE")
        sending = pool.submit(b.send_message, "a", "out", conversationId="locked")
        assert a.send_message("b", "in", conversationId="locked")["status"] == "queued"
        assert b.get_peer_status("a")["status"] == "connected"
        assert not sending.done() and b.list_bodies("locked") == []
        db.execute("ROLLBACK")
        sending.result()
    wait_until(lambda: sorted(b.list_bodies("locked")) == ["in", "out"])


def test_reload_ignores_invalid_registry_and_keeps_queue_on_port_change(hubs):
    a, b, _ = hubs
    (a.home.path / "agent-registry.json").write_text("{")
    wait_until(lambda: "keeps the previous registry" in a.output)
    a.send_message("b", "before", conversationId="edit")

    b.port = b.registry["port"] = find_free_port()
    for hub, other in ((a, b), (b, a)):
        hub.add_peer(other, token="a-new-secret")
    b.save_registry()
    wait_until(lambda: b.http.get("/status").json()["wsPort"] == b.port)
    a.send_message("b", "between", conversationId="edit")
    a.save_registry()
    a.wait_for_peer("b", status="connected", direction="outbound", backlog=0)
    assert b.list_bodies("edit") == ["before", "between"]


def test_full_backlog_rejects_messages_only_for_that_peer(store, monkeypatch):
    monkeypatch.setattr(outbox, "MAX_MESSAGES", 2)
    registry = AgentRegistry.model_validate(
        {"peers": {"full": {"token": "secret-1"}, "free": {"token": "secret-2"}}}
    )

    async def send_messages(*recipients):
        with closing(GroupCommitWriter(store)) as writer:
            router = MessageRouter(registry, writer, HubEventStream(writer, 0))
            await router.apply_registry(
                registry, {name: PeerRoute.from_registry(name, registry) for name in registry.peers}
            )
            states = []
            for to in recipients:
                with suppress(BacklogFullError):
                    entries = await router.send_message(
                        Envelope.from_send_request("hub", {"to": to, "type": "t"}), wait=True
                    )
                    states.append({entry.peer: entry.state for entry in entries})
            await router.stop()
            return states

    assert asyncio.run(send_messages("full", "full", "full")) == [{"full": "queued"}] * 2
    assert asyncio.run(send_messages("full", "*")) == [{"full": "refused", "free": "queued"}]
