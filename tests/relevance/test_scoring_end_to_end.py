"""A real `pulse up`, and a real program with a `PulseRegistry`."""

import json
import os
import subprocess
import sys
from pathlib import Path

import psutil

from support.polling import find_free_port, wait_until
from support.pulse_process import PulseProcess

PROGRAM = """
import json, queue, subprocess, sys, time
from pathlib import Path
from prefect_pulse import EscalationDecision, PulseRegistry, SignalEvent

inbox, other = map(Path, sys.argv[1:])
pulse = PulseRegistry(watch_dirs=[other])
pulse.register_module("homework-agent", {"watch_directories": [inbox], "relevant_extensions": [".pdf"]})
seen, scores, decisions = queue.Queue(), [], queue.Queue()
pulse.on_signal(lambda event: 1 / 0)
pulse.on_signal(lambda event: seen.put(Path(event.location).name))
pulse.on_score(lambda module, event, score: scores.append([module, score.value]))
pulse.on_escalation(sys.exit)
pulse.on_escalation(decisions.put)
with pulse:
    (other / "unmatched.txt").write_text("x")
    (inbox / "hw3.pdf").write_text("x")
    decision = decisions.get(timeout=60)
    assert isinstance(decision, EscalationDecision) and decision.should_escalate
    signals = sorted(seen.get(timeout=60) for _ in range(2))
event = SignalEvent(source="filesystem", location=f"{inbox}/test.pdf", delta_type="created", magnitude=1.0,
                    timestamp=time.time(), features={"extension": ".pdf"})
is_high = pulse.score("homework-agent", [event]) >= pulse.fingerprints["homework-agent"].default_threshold
pulse.feedback(decision, useful=True)
pulse.feedback(event, useful=False)
scores_match = scores == [["homework-agent", decision.confidence]]
print(json.dumps([signals, scores_match, is_high, "torch" in sys.modules]))
"""


def has_loaded_torch(pid):
    return any("libtorch" in item.path for item in psutil.Process(pid).memory_maps())


def list_task_names(up):
    return {run["name"].rpartition("-")[0] for run in up.call_api("POST", "/task_runs/filter", {})}


def test_registry_calls_signal_score_and_escalation_handlers(home, pulse, tmp_path):
    # Prefect is unavailable throughout: nothing listens on this port.
    environment = os.environ | {"PREFECT_API_URL": f"http://127.0.0.1:{find_free_port()}/api"}
    home.config.write_text("[checks]")
    directories = [tmp_path / "inbox", tmp_path / "other"]
    for item in directories:
        item.mkdir()
    command = [sys.executable, "-c", PROGRAM, *directories]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120, env=environment)
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout.splitlines()[-1]) == [["hw3.pdf", "unmatched.txt"], True, True, False]
    explanation = pulse("why", "homework-agent").stdout
    assert "2 labels (1 useful)" in explanation and "It was escalated" in explanation


def test_pulse_up_escalates_signals_and_loads_torch_only_in_child(home, tmp_path):
    inbox = tmp_path / "inbox"
    inbox.mkdir()
    toml = f"""
[checks]
[modules.homework]
watch_directories = ["{inbox}"]
relevant_extensions = [".pdf"]
[modules.builds]
locations = "ci/*"
keywords = ["failed"]
question_template = "Why did {{location}} fail?"
"""
    with PulseProcess(home, toml) as up:
        for name in ("notes.txt", "hw3.pdf"):
            (inbox / name).write_text("x")
        up.wait_for_output("hw3.pdf was created")
        [missed] = map(json.loads, up.run_command("signals", "--missed", "--json").stdout.splitlines())
        assert Path(missed["signal"]["location"]).name == "notes.txt"
        assert "as useful" in up.run_command("feedback", missed["id"], "useful").stdout

        signal = {"source": "network", "location": "ci/main", "delta_type": "created"}
        signals = [signal | {"features": {"text": "build failed"}}]
        result = up.run_command("run", "scoring", "-p", f"signals={json.dumps(signals)}")
        assert "1 of 1 signal matched a module. All signals are scored." in result.stdout, result.stderr
        up.wait_for_output("Why did ci/main fail?")
        keys = {"pulse-scores", "pulse-learning-homework", "pulse-learning-builds"}
        wait_until(lambda: keys <= {item["key"] for item in up.call_api("POST", "/artifacts/filter", {})})
        assert any(run["parameters"].get("linger") for run in up.list_runs("scoring"))
        expected_tasks = {"enqueue-signals", "score-signals", "summarize-scoring"}
        wait_until(lambda: expected_tasks <= list_task_names(up))

        children = psutil.Process(up.process.pid).children()
        assert [has_loaded_torch(item.pid) for item in children if item != up.server] == [True]
        assert not has_loaded_torch(up.process.pid)
        up.kill_process()
        wait_until(lambda: not up.list_orphans())
