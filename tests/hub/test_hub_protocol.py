"""The peer port and outbound connections, tested against raw pulse/1.0 peers."""

import json
import queue
import ssl
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import pytest
import trustme
from hub_harness import HubProcess, build_envelope, build_mesh, build_pair_token, run_hubs
from hypothesis import given
from hypothesis import strategies as st
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect
from websockets.sync.server import serve

from prefect_pulse.hub.outbox import BURST_RATE_PER_S
from prefect_pulse.hub.peer import iter_backoff_delays
from prefect_pulse.models.hub.envelope import (
    MAX_FRAME_BYTES,
    MAX_MESSAGE_BYTES,
    Envelope,
    InvalidMessageError,
    decode_json,
)
from support.polling import find_free_port, wait_until


@pytest.fixture(scope="module")
def hub(tmp_path_factory):
    hub = HubProcess(tmp_path_factory.mktemp("wire"), "ours")
    for name in ("plain", "acking", "unacking", "rejecting", "other", "bursting"):
        hub.add_peer(name)
    with run_hubs(hub):
        yield hub
        assert "Traceback" not in hub.output


def receive_frame(socket):
    return json.loads(socket.recv(10))


def read_close_code(socket):
    with pytest.raises(ConnectionClosed) as closed:
        socket.recv(10)
    return closed.value.rcvd and closed.value.rcvd.code


def get_delivery_status(hub, sent):
    (status,) = hub.http.get(f"/messages/{sent['messageId']}").json()["statuses"].values()
    return status


def post_hook(hub, sender, message, token=None):
    return httpx.post(
        f"http://127.0.0.1:{hub.port}/hooks/{sender}",
        headers={"Authorization": f"Bearer {token or build_pair_token(hub.name, sender)}"},
        json={"body": json.dumps(message)},
        verify=False,
    )


@contextmanager
def run_raw_listener(name):
    """Run a raw pulse/1.0 server, and yield its port and a queue of the received frames."""
    frames = queue.Queue()

    def handle_connection(socket):
        frames.put(receive_frame(socket))
        socket.send(json.dumps({"type": "identified", "agent": name}))
        for frame in socket:
            frames.put(json.loads(frame))

    with serve(handle_connection, "127.0.0.1", 0, close_timeout=0.2) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server.socket.getsockname()[1], frames


@contextmanager
def run_gateway(*statuses):
    """Run a gateway that returns `statuses`, then 200. Yield its URL and a queue of the requests."""
    posts, pending_statuses = queue.Queue(), list(statuses)

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            posts.put((self.path, self.headers["Authorization"], json.loads(body["body"])))
            self.send_response(pending_statuses.pop(0) if pending_statuses else 200)
            self.end_headers()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", posts
        server.shutdown()


@pytest.mark.parametrize(
    ("frame", "code"),
    [
        ({"type": "identify", "agent": "plain", "token": "wrong"}, 4003),
        ({"type": "identify", "agent": "plain", "token": build_pair_token("ours", "other")}, 4003),
        ({"type": "identify", "agent": "nobody", "token": "-"}, 4003),
        ({"type": "identify", "agent": ["plain"], "token": "é"}, 4003),
        ({"type": "identify", "agent": "plain"}, 4003),
        (build_envelope("plain", "ours"), 4001),
    ],
)
def test_unauthenticated_client_is_closed_with_protocol_code(hub, frame, code):
    with connect(f"ws://127.0.0.1:{hub.port}") as socket:
        socket.send(json.dumps(frame))
        assert read_close_code(socket) == code


def test_invalid_and_unknown_frames_keep_connection_open(hub):
    with hub.stream_events() as events, hub.connect_as("plain") as socket:
        socket.send("{not json")
        assert receive_frame(socket) == {"type": "error", "message": "Invalid JSON"}
        socket.send(json.dumps(build_envelope("plain", "ours", protocol="pulse/2.0")))
        socket.send(json.dumps(build_envelope("other", "ours")))
        assert "authenticated peer" in receive_frame(socket)["message"]
        socket.send(json.dumps(build_envelope("plain", "ours", "x" * MAX_MESSAGE_BYTES)))
        assert "limit" in receive_frame(socket)["message"]
        good = build_envelope("plain", "ours", extra={"kept": True})
        socket.send(iter([(text := json.dumps(good))[:20], text[20:]]))
        assert next(events)[1] == good


def test_oversized_frame_closes_connection(hub):
    with hub.connect_as("plain") as socket, pytest.raises(ConnectionClosed):
        socket.send("x" * (MAX_FRAME_BYTES + 1))
        socket.recv(10)
    hub.wait_for_peer("plain", status="disconnected")
    assert "1009" in hub.get_peer_status("plain")["error"]


def test_peer_without_acks_receives_only_envelopes(hub):
    with hub.connect_as("plain") as socket:
        socket.send(json.dumps(first := build_envelope("plain", "ours")))
        wait_until(lambda: hub.list_bodies(first["conversationId"]))
        sent = hub.send_message("plain", conversationId=first["conversationId"])
        assert receive_frame(socket) == sent["msg"]
        assert sent["msg"].keys() == first.keys()
        wait_until(lambda: get_delivery_status(hub, sent) == "delivered")


def test_conversation_context_is_dropped(hub):
    message = build_envelope("plain", "ours")
    history = {"rounds": ["x" * 1000] * 2000}
    with hub.stream_events() as events, hub.connect_as("plain") as socket:
        socket.send(json.dumps(message | {"conversationContext": history}))
        assert next(events)[1] == message


def test_message_received_by_hook_and_socket_is_stored_once(hub):
    first = build_envelope("acking", "ours", "first")
    second = build_envelope("acking", "ours", "second", conversationId=first["conversationId"])
    with hub.stream_events() as events, hub.connect_as("acking", features=["ack"]) as socket:
        assert post_hook(hub, "acking", first).json() == {"ok": True, "acknowledged": first["id"]}
        for message in (first, second):
            socket.send(json.dumps(message))
            assert receive_frame(socket) == {"type": "ack", "ids": [message["id"]]}
        assert [next(events)[1], next(events)[1]] == [first, second]
    assert hub.list_bodies(first["conversationId"]) == ["first", "second"]


def test_hook_requires_sender_token_and_name(hub):
    assert (
        post_hook(
            hub, "plain", build_envelope("plain", "ours"), build_pair_token("ours", "other")
        ).status_code
        == 401
    )
    assert post_hook(hub, "nobody", build_envelope("nobody", "ours")).status_code == 401
    assert post_hook(hub, "plain", build_envelope("other", "ours")).status_code == 400
    assert post_hook(hub, "plain", {"hello": 1}).status_code == 400


def test_unacknowledged_messages_stay_queued_and_are_resent_in_order(hub):
    with hub.connect_as("unacking", features=["ack"]) as socket:
        sent = [hub.send_message("unacking", body, wait=body == "one") for body in ("one", "two", "three")]
        assert [(receipt["delivered"], receipt["status"]) for receipt in sent] == [(False, "queued")] * 3
        socket.send(json.dumps({"type": "ack", "ids": [receive_frame(socket)["id"]]}))
        hub.wait_for_peer("unacking", backlog=2)
    with hub.connect_as("unacking", features=["ack"]) as socket:
        assert [receive_frame(socket), receive_frame(socket)] == [receipt["msg"] for receipt in sent[1:]]


def test_rejected_message_leaves_queue(hub):
    with hub.connect_as("rejecting", features=["ack"]) as socket:
        sent = hub.send_message("rejecting", wait=False)
        socket.send(json.dumps({"type": "error", "id": receive_frame(socket)["id"], "message": "No."}))
        wait_until(lambda: get_delivery_status(hub, sent) == "refused")
    assert hub.get_peer_status("rejecting")["backlog"] == 0


def test_reload_connects_new_peers_and_keeps_other_connections(hub):
    with hub.connect_as("other") as socket, run_raw_listener("listener") as (port, frames):
        unused_url = f"http://127.0.0.1:{find_free_port()}"
        hub.add_peer("listener", url=f"ws://127.0.0.1:{port}", hookUrl=unused_url).save_registry()
        hub.wait_for_peer("listener", status="connected", direction="outbound", acknowledges=False)
        assert frames.get(timeout=10) == {
            "type": "identify",
            "agent": "ours",
            "token": build_pair_token("ours", "listener"),
            "features": ["ack"],
        }
        assert hub.send_message("listener")["msg"] == frames.get(timeout=10)
        assert wait_until(lambda: hub.get_peer_status("listener")["latencyMs"]) > 0
        assert hub.send_message("other")["msg"] == receive_frame(socket)

        hub.add_peer("other", token="a-new-secret").add_peer(
            "misnamed", ip="127.0.0.1", port=port, hookUrl=unused_url
        )
        hub.save_registry()
        assert read_close_code(socket) == 1001
        assert "identified as 'listener'" in wait_until(lambda: hub.get_peer_status("misnamed").get("error"))
        del hub.registry["peers"]["listener"], hub.registry["peers"]["misnamed"]
        hub.save_registry()
        wait_until(lambda: not hub.get_peer_status("listener"))


def test_hooked_messages_are_resent_only_to_peer_with_acks(hub):
    with run_gateway(500) as (address, posts):
        hub.add_peer("gated", hookUrl=address).add_peer("legacy", hookUrl=address).save_registry()
        wait_until(lambda: hub.get_peer_status("legacy"))
        sent = [hub.send_message("gated", body) for body in ("one", "two")]
        assert [posts.get(timeout=10) for _ in range(3)] == [
            ("/hooks/ours", f"Bearer {build_pair_token('ours', 'gated')}", sent[index]["msg"])
            for index in (0, 0, 1)
        ]
        wait_until(lambda: get_delivery_status(hub, sent[1]) == "hooked")
        with hub.connect_as("gated", features=["ack"]) as socket:
            assert [receive_frame(socket), receive_frame(socket)] == [receipt["msg"] for receipt in sent]
            socket.send(json.dumps({"type": "ack", "ids": [receipt["messageId"] for receipt in sent]}))
            hub.wait_for_peer("gated", backlog=0)

        hooked = hub.send_message("legacy")
        assert not hooked["delivered"]
        wait_until(lambda: get_delivery_status(hub, hooked) == "hooked")
        with hub.connect_as("legacy") as socket:
            assert hub.send_message("legacy", "later")["msg"] == receive_frame(socket)
        assert get_delivery_status(hub, hooked) == "forwarded"


def test_tls_covers_sockets_and_hooks_and_rejects_untrusted_certificate(tmp_path):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(ca := str(tmp_path / "ca.pem"))
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "cert.pem")
    client, secure = build_mesh(tmp_path, "client", "secure")
    secure.add_peer("client").registry["tls"] = {"cert": str(tmp_path / "cert.pem")}
    addresses = {"url": f"wss://127.0.0.1:{secure.port}", "hookUrl": f"https://127.0.0.1:{secure.port}"}
    client.add_peer("secure", **addresses)
    with run_hubs(client, secure):
        assert not client.send_message("secure", "one", conversationId="c")["delivered"]
        wait_until(lambda: "CERTIFICATE_VERIFY_FAILED" in (client.get_peer_status("secure")["error"] or ""))
        client.add_peer("secure", hookUrl=addresses["hookUrl"], ca=ca).save_registry()
        client.wait_for_peer("secure", backlog=0, status="disconnected")
        client.add_peer("secure", **addresses, ca=ca).save_registry()
        client.wait_for_peer("secure")
        client.send_message("secure", "two", conversationId="c")
        wait_until(lambda: secure.list_bodies("c") == ["one", "two"])
        with connect(addresses["url"], ssl=ssl.create_default_context(cafile=ca)) as socket:
            socket.send("{}")
            assert read_close_code(socket) == 4001


def test_backoff_doubles_up_to_30_seconds():
    for delay, ceiling in zip(iter_backoff_delays(), [1, 2, 4, 8, 16, 30, 30], strict=False):
        assert 0.75 * ceiling <= delay <= ceiling


payloads = st.recursive(
    st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(),
    lambda inner: st.lists(inner | st.none()) | st.dictionaries(st.text(), inner),
    max_leaves=10,
)


@given(payloads)
def test_envelope_encodes_any_payload_as_one_ascii_line(payload):
    text = Envelope.from_send_request("a", {"to": "b", "type": "t", "payload": payload}).text
    assert text.isascii() and text.isprintable()
    assert Envelope.from_peer(decode_json(text), "a").payload == payload


@pytest.mark.parametrize("payload", ["[" * 64 + "]" * 64, "[" * 100_000, "NaN", "1e999", "9" * 5000])
def test_envelope_rejects_non_interoperable_json(payload):
    with pytest.raises(InvalidMessageError):
        Envelope.from_send_request("a", decode_json(f'{{"to": "b", "type": "t", "payload": {payload}}}'))


def test_burst_is_delivered_completely_and_in_order(hub):
    with hub.connect_as("bursting", features=["ack"]) as socket:
        ids = [hub.send_message("bursting", wait=False)["messageId"] for _ in range(2 * BURST_RATE_PER_S)]
        assert [receive_frame(socket)["id"] for _ in ids] == ids
