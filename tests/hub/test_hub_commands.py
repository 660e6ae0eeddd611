"""The commands and the Python client, against two real hubs."""

import json
import subprocess
import sys
from datetime import UTC, datetime

import pytest
from hub_harness import build_mesh, run_hubs

from prefect_pulse import HubClient, HubError
from prefect_pulse.blocks.hub_client import HubNotRunningError
from prefect_pulse.cli import app
from prefect_pulse.models.common.base import PulseError
from prefect_pulse.models.hub.registry_file import TOKEN_FILE
from prefect_pulse.tasks.hub.diagnostics import diagnose_hub
from prefect_pulse.tasks.runtime.context import Runtime
from support.polling import find_free_port, wait_until


@pytest.fixture(scope="module")
def hubs(tmp_path_factory):
    """`ann` has a generated token, a directory of conversations to import, and an offline peer."""
    ann, bob = build_mesh(tmp_path_factory.mktemp("hubs"), "ann", "bob")
    ann.add_peer("offline").registry["groups"] = {"ops": ["bob"]}
    (ann.home.path / TOKEN_FILE).write_text(ann.registry.pop("apiToken"))
    old = ann.home.path / "state/conversations"
    old.mkdir(parents=True)
    (old / "old.json").write_text(json.dumps({"conversationId": "old", "createdAt": "2026-02-27T10:00:00Z"}))
    (old / "truncated.json").write_text("{")
    with run_hubs(ann, bob):
        ann.wait_for_peer("bob")
        yield ann, bob


@pytest.fixture
def run_command(hubs, monkeypatch, capsys):
    """Run a command in this process with `ann`'s home, and return its output."""
    monkeypatch.setenv("PULSE_HOME", str(hubs[0].home.path))

    def run_command(*arguments, code=0):
        assert (app(list(map(str, arguments)), result_action="return_value") or 0) == code
        output = capsys.readouterr().out
        return [json.loads(line) for line in output.splitlines()] if "--json" in arguments else output

    return run_command


def test_send_matches_agent_pulse_arguments_and_output(run_command, hubs):
    fields = dict(
        line.split(": ") for line in run_command("send", "bob", "request", "it is", "-5", "-v").splitlines()
    )
    assert list(fields) == ["Sent", "Conversation", "Delivered"]
    conversation_id = fields["Conversation"]
    [receipt] = run_command("send", "ops", "response", "again", "--conversation", conversation_id, "--json")
    assert list(receipt["results"]) == ["bob"]
    wait_until(lambda: hubs[1].list_bodies(conversation_id) == ["it is -5 -v", "again"])
    assert f"{conversation_id}  status=active  rounds=2  created=" in run_command("conversations")


def test_send_treats_arguments_after_double_hyphen_as_text(run_command, monkeypatch):
    arguments = ["send", "--json", "bob", "request", "--", "--subjects", "--subject"]
    monkeypatch.setattr(sys, "argv", ["pulse", *arguments])
    assert run_command(*arguments)[0]["msg"]["payload"] == {"body": "--subjects --subject"}


def test_send_reports_queued_for_offline_peer(run_command):
    assert "Delivered: false (queued until" in run_command("send", "offline", "notification", "hello")
    assert "  offline: false (queued" in run_command("broadcast", "Attention", "all")
    assert {record["name"]: record["backlog"] for record in run_command("peers", "--json")}["offline"] == 2
    assert "bob  status=connected  latency=" in run_command("peers")


def test_invalid_arguments_raise_descriptive_errors(run_command):
    for arguments, expected in [
        (("send", "bobb", "request", "hi"), "did you mean 'bob'"),
        (("send", "bob", "hi"), "The message is missing"),
        (("send", "bob", "request", "hi", "--conversaton", "old"), "did you mean '--conversation'"),
        (("conversations", "show", "none"), "Conversation not found"),
        (("conversations", "park", "old", "--until", "whenever"), "neither a duration"),
    ]:
        with pytest.raises(PulseError, match=expected):
            run_command(*arguments)


def test_show_escapes_and_masks_peer_text(run_command, hubs):
    body = "[bold]\x1b[2Jcleared\u202e \ud83d password=hunter2\r2. ann to bob"
    sent = {"to": "ann", "type": "request", "conversationId": "a/b?c", "payload": {"body": body}}
    hubs[1].http.post("/send", content=json.dumps(sent)).raise_for_status()
    wait_until(lambda: "a/b?c" in run_command("conversations"))
    assert run_command("conversations", "show", "a/b?c").splitlines()[-2:] == [
        r"    [bold]\x1b[2Jcleared\u202e ? password=***",
        "    2. ann to bob",
    ]
    assert run_command("conversations", "show", "a/b?c", "--json")[0]["rounds"][0]["payload"]["body"] == body


def test_conversation_is_imported_parked_completed_and_exported(run_command, tmp_path):
    assert "status=parked" in run_command("conversations", "park", "old", "--for", "2h", "--reason", "lunch")
    assert [
        record["resumeReason"] for record in run_command("conversations", "--status", "parked", "--json")
    ] == ["lunch"]
    assert "status=active" in run_command("conversations", "resume", "old")
    run_command("conversations", "complete", "old")
    run_command("conversations", "export", tmp_path)
    assert json.loads((tmp_path / "old.json").read_text())["status"] == "complete"
    assert "0 new conversations and 0 new rounds" in run_command("conversations", "import", tmp_path)
    assert "truncated.json was skipped: not JSON" in run_command("conversations", "import", code=1)


def test_status_env_and_doctor_report_hub(run_command, hubs):
    ann = hubs[0]
    assert f"Hub: ann, peer port {ann.port}" in run_command("status")
    assert {record["name"] for record in run_command("status", "--json") if record["kind"] == "peer"} == {
        "bob",
        "offline",
    }
    [exports] = run_command("env", "--json")
    assert HubClient(ann.api_port, exports["PULSE_HUB_TOKEN"]).status().agent == "ann"
    diagnostics = [text for _, _, text in diagnose_hub(Runtime(ann.home))]
    assert "running; 1 of 2 peers connected" in diagnostics
    assert any(text.startswith("truncated.json was not imported") for text in diagnostics)


def test_client_manages_conversation_and_resumes_events_after_restart(hubs):
    ann, bob = (HubClient.locate(hub.home) for hub in hubs)
    conversation_id = ann.start(["ann", "bob"], metadata={"ticket": 7}).conversation_id
    for _ in range(2):
        ann.send(
            "bob",
            "request",
            {"subject": "Disk", "body": "Full?"},
            conversation_id=conversation_id,
            message_id="once",
        )
    inbound_messages = (
        message for message in bob.events(after="0") if message.conversation_id == conversation_id
    )
    assert next(inbound_messages).text == "Disk\nFull?"
    hubs[1].kill_process()
    assert ann.send("bob", "request", "Still there?", conversation_id=conversation_id).status == "queued"
    hubs[1].start()
    assert next(inbound_messages).text == "Still there?"
    until = datetime(2040, 1, 1, tzinfo=UTC)
    assert ann.park(conversation_id, until=until).resume_at == until
    assert [message.sender for message in ann.conversation(conversation_id).rounds] == ["ann", "ann"]


def test_client_distinguishes_wrong_token_from_stopped_hub(hubs):
    with pytest.raises(HubError, match="rejected the token") as caught:
        HubClient(hubs[0].api_port, "wrong").status()
    assert caught.value.status == 401
    with pytest.raises(HubNotRunningError):
        next(HubClient(find_free_port()).events())


def test_commands_report_stopped_hub_without_heavy_imports(home, configure, capsys):
    configure()
    (home.path / "agent-registry.json").write_text(json.dumps({"apiPort": find_free_port()}))
    command = [sys.executable, "-X", "importtime", "-m", "prefect_pulse", "send", "bob", "request", "hi"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 2 and "No hub is running" in result.stderr and "`pulse hub`" in result.stderr
    loaded = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert not loaded & {"prefect", "sqlalchemy", "rich", "httpx"}
    app(["status"], result_action="return_value")
    assert "Hub: No hub is running" in capsys.readouterr().out
