"""The REST API and the event stream of real hubs."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import httpx
import psutil
import pytest
from hub_harness import API_TOKEN, HubProcess, build_mesh, run_hubs

from prefect_pulse.models.hub.envelope import MAX_FRAME_BYTES, MAX_MESSAGE_BYTES


@pytest.fixture(scope="module")
def hubs(tmp_path_factory):
    a, b = build_mesh(tmp_path_factory.mktemp("rest"), "a", "b")
    a.add_peer("offline").add_peer("idle").registry["groups"] = {"team": ["a", "b", "offline"]}
    b.registry["apiWithoutToken"] = True
    with run_hubs(a, b):
        for hub, other in ((a, "b"), (b, "a")):
            hub.wait_for_peer(other, status="connected", direction="outbound")
        yield a, b
        assert "Traceback" not in a.output + b.output


def test_message_is_acknowledged_and_streamed_unchanged(hubs):
    a, b = hubs
    payload = {"body": "password=hunter2 \u2028 \x00 é \ud83d", "big": 2**70, "list": [1.5, None]}
    with b.stream_events() as events:
        request = json.dumps({"to": "b", "type": "request", "payload": payload})
        sent = a.http.post("/send", content=request).json()
        assert next(events)[1] == sent["msg"]
    assert sent["msg"]["payload"] == payload
    assert (sent["delivered"], sent["status"]) == (True, "acknowledged")
    assert b.list_bodies(sent["conversationId"]) == a.list_bodies(sent["conversationId"]) == [payload["body"]]


def test_status_and_peers_match_protocol_schema(hubs):
    a, _ = hubs
    status = a.http.get("/status").json()
    assert (status["agent"], status["wsPort"], status["apiPort"]) == ("a", a.port, a.api_port)
    assert status["peers"]["b"].keys() >= {"status", "latencyMs", "connectedAt", "direction"}
    assert {peer["name"]: peer["status"] for peer in a.http.get("/peers").json()["peers"]} == {
        "b": "connected",
        "offline": "disconnected",
        "idle": "disconnected",
    }


@pytest.mark.parametrize(
    ("to", "results"),
    [("*", {"b": True, "offline": False, "idle": False}), ("team", {"b": True, "offline": False})],
)
def test_group_message_is_one_round_and_ignores_offline_peers(hubs, to, results):
    a, b = hubs
    with b.stream_events() as events:
        sent = a.send_message(to)
        assert next(events)[1]["to"] == "b"
    assert sent["results"] == results
    assert a.list_bodies(sent["conversationId"]) == ["Hello"]


def test_send_with_duplicate_id_returns_original_receipt(hubs):
    a, b = hubs
    first = a.send_message("b", "first", id="msg_mine")
    assert a.send_message("b", "changed", id="msg_mine") == first
    assert b.list_bodies(first["conversationId"]) == ["first"]


def test_concurrent_rounds_have_same_order_on_both_hubs(hubs):
    a, b = hubs
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda number: a.send_message("b", number, conversationId="../crowd"), range(200)))
    assert a.send_message("b", wait=True)["delivered"]
    assert len(b.list_bodies("..%2Fcrowd")) == 200
    assert b.list_bodies("..%2Fcrowd") == a.list_bodies("..%2Fcrowd")


@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        ('{"to": "b"}', 400, "Missing required fields: to, type"),
        ("{", 400, "Invalid JSON body"),
        ("[]", 400, "Invalid JSON body"),
        ('{"to": ["b"], "type": "t"}', 400, "to must be text"),
        ('{"to": "b", "type": "t", "conversationId": "a\\nb"}', 400, "conversationId must be text"),
        ('{"to": "b", "type": "t", "wait": "no"}', 400, "wait must be true or false"),
        ('{"to": "b", "type": "t", "conversation_id": "c"}', 400, "did you mean 'conversationId'"),
        ('{"to": "b", "type": "t", "Payload": {}}', 400, "did you mean 'payload'"),
        ('{"to": "b", "type": "t", "body": "Hello"}', 400, "the text goes in payload"),
        ('{"to": "offlnie", "type": "t"}', 404, "offline"),
        (json.dumps({"to": "b", "type": "t", "payload": "x" * MAX_MESSAGE_BYTES}), 413, "limit"),
        (" " * (MAX_FRAME_BYTES + 1), 413, "bytes"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_send_rejects_invalid_message_with_cause(hubs, body, status, cause):
    response = hubs[0].http.post("/send", content=body)
    assert response.status_code == status
    assert cause in response.json()["error"]


def test_invalid_json_error_includes_position(hubs):
    response = hubs[0].http.post("/send", content='{\n"to": b}').json()
    assert "line 2 column 7" in response["detail"]


def test_api_rejects_misspelled_keys_and_ignores_unknown_keys(hubs):
    a, _ = hubs
    path = f"/conversations/{a.send_message('b', priority='high')['conversationId']}/park"
    assert "did you mean 'resumeAt'" in a.http.post(path, json={"ResumeAt": "2040-01-01"}).json()["error"]
    assert a.http.post(path, json={"resume_at": "2040-01-01T09:00Z", "by": "me"}).json()["resumeAt"]
    assert a.http.post("/conversations", json={"participant": ["b"]}).status_code == 400


def test_conversations_are_created_parked_and_resumed(hubs):
    http = hubs[0].http
    created = http.post("/conversations")
    assert created.status_code == 201
    path = f"/conversations/{created.json()['conversationId']}"
    assert http.post(f"{path}/park", json={"resumeReason": "lunch"}).json()["resumeReason"] == "lunch"
    hubs[0].send_message("b", conversationId=created.json()["conversationId"])
    assert http.get(path).json()["status"] == "parked"
    assert http.post(f"{path}/resume").json()["status"] == "active"
    for missing in (http.get("/conversations/none"), http.post(f"{path}/burn"), http.get("/none")):
        assert (missing.status_code, list(missing.json())) == (404, ["error"])


def test_api_requires_token_and_ports_bind_to_loopback(hubs):
    a, b = hubs
    with httpx.Client(base_url=a.http.base_url, verify=False) as anonymous_client:
        for headers in ({}, {"Authorization": "Bearer wrong"}, {"Authorization": API_TOKEN}):
            assert anonymous_client.get("/events", headers=headers).status_code == 401
            assert (
                anonymous_client.post("/send", headers=headers, json={"to": "b", "type": "t"}).status_code
                == 401
            )
    sockets = psutil.Process(b.process.pid).net_connections()
    listening = {tuple(connection.laddr) for connection in sockets if connection.status == "LISTEN"}
    assert listening == {("127.0.0.1", b.port), ("127.0.0.1", b.api_port)}


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({}, 200),
        ({"Host": "localhost:1", "Sec-Fetch-Mode": "cors"}, 200),
        ({"Origin": "https://example.org"}, 403),
        ({"Origin": "null"}, 403),
        ({"Sec-Fetch-Site": "cross-site"}, 403),
        ({"Host": "rebound.example.org"}, 403),
    ],
)
def test_tokenless_access_rejects_browser_requests(hubs, headers, status):
    response = httpx.get(f"{hubs[1].http.base_url}/status", headers=headers, verify=False)
    assert response.status_code == status
    assert "access-control-allow-origin" not in response.headers


def test_stalled_subscriber_blocks_nothing_and_misses_nothing(hubs):
    a, b = hubs
    bodies = [f"{number:02}" * 250_000 for number in range(30)]
    with b.stream_events() as stalled:
        assert all(a.send_message("b", body)["status"] != "refused" for body in bodies)
        a.wait_for_peer("b", backlog=0)
        events = list(islice(stalled, len(bodies)))
    assert [message["payload"]["body"] for _, message in events] == bodies
    with b.stream_events(after=events[24][0]) as resumed:
        assert list(islice(resumed, 5)) == events[25:]
        a.send_message("b", "live")
        assert next(resumed)[1]["payload"]["body"] == "live"
    assert b.http.get("/events", headers={"Last-Event-ID": "soon"}).status_code == 400


def test_second_hub_on_same_home_or_port_fails_with_cause(hubs, tmp_path):
    a, _ = hubs
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        same_port, same_home = (
            HubProcess(tmp_path, "rival", apiPort=port).spawn_process(),
            HubProcess(tmp_path, "twin"),
        )
        same_home.spawn_process(PULSE_HOME=str(a.home.path))
        assert (same_port.process.wait(60), same_home.process.wait(60)) == (2, 2)
    assert f"port {port} on 127.0.0.1 is in use" in same_port.output and "`apiPort`" in same_port.output
    assert f"already running in {a.home.path}, as process {a.process.pid}" in same_home.output
