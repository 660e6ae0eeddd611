"""Real commands, their outcomes and the verification that follows."""

import os
import signal
import subprocess
import sys
import threading
from datetime import timedelta

import psutil
import pytest
from action_harness import APPEND_LINE, build_action_toml

from prefect_pulse.models.actions.formatting import MAX_OUTPUT_LENGTH
from prefect_pulse.models.actions.runs import Outcome, RunState, VerificationResult
from prefect_pulse.tasks.actions import runner
from prefect_pulse.tasks.actions.runner import ActionRunner
from prefect_pulse.tasks.pipeline import AlertPipeline
from prefect_pulse.utils.command_watchdog import enforce_timeout
from support.polling import wait_until
from support.simulation import build_http_checks

WAIT_FOR_RELEASE = f"{APPEND_LINE}; while [ ! -e release ]; do sleep 0.02; done"


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_arguments_reach_the_program_without_substitution(open_incident):
    arguments = ["$HOME", "{check}", "*", "a; b", "$(id)"]
    assert open_incident(build_action_toml(["echo", *arguments])).run_action().output == " ".join(arguments)


def test_command_gets_only_allowlisted_variables(open_incident, monkeypatch):
    for name in ("ANTHROPIC_API_KEY", "MY_WEBHOOK", "SHOP_TOKEN"):
        monkeypatch.setenv(name, f"value-of-{name}")
    script = "env > env.txt; echo sent $SHOP_TOKEN"
    harness = open_incident(build_action_toml(script, 'pass_environment = "SHOP_TOKEN"'))
    assert harness.run_action().output == "sent ***"
    environment = (harness.runtime.home.path / "env.txt").read_text()
    assert "SHOP_TOKEN=value-of-SHOP_TOKEN" in environment
    assert "PATH=" in environment
    assert not any(name in environment for name in ("ANTHROPIC_", "MY_WEBHOOK", "PULSE_", "PREFECT_"))


def test_failure_is_reported_in_the_thread_with_bounded_masked_output(open_incident):
    harness = open_incident(build_action_toml("seq 100000; echo pass''word=hunter2hunter2 >&2; exit 7"))
    run = harness.run_action()
    assert (run.outcome, run.exit_code) == (Outcome.FAILED, 7)
    assert len(run.output) <= MAX_OUTPUT_LENGTH
    assert run.output.startswith("1\n2\n")
    assert run.output.endswith("password=***")
    assert harness.probed_checks == ["shop"]
    alert, report = harness.notifications
    assert (report.message.title, report.parent_id) == ("restart failed", alert.id)
    assert "Approved by ada. It ended with exit code 7" in harness.last_text


@pytest.mark.parametrize(
    ("toml", "expected"),
    [
        (build_action_toml(["no-such-program"]), "no-such-program can't be run"),
        (build_action_toml(extra='directory = "missing"'), "missing does not exist"),
        (build_action_toml(extra='pass_environment = "UNSET_NAME"'), "UNSET_NAME in pass_environment is not"),
    ],
)
def test_command_that_cannot_start_is_reported_as_not_run(open_incident, toml, expected):
    harness = open_incident(toml)
    assert harness.run_action().outcome is Outcome.NOT_RUN
    assert expected in harness.last_text


def test_timeout_kills_the_process_group(open_incident):
    run = open_incident(build_action_toml("sleep 60 & echo $!; wait", 'timeout = "1s"')).run_action()
    assert run.outcome is Outcome.TIMED_OUT
    wait_until(lambda: not is_alive(int(run.output)))


def test_background_process_survives_a_successful_command(open_incident):
    run = open_incident(build_action_toml("sleep 60 & echo $!")).run_action()
    assert run.outcome is Outcome.SUCCEEDED
    assert is_alive(int(run.output))
    os.kill(int(run.output), signal.SIGKILL)


def test_recovery_notification_is_the_only_report_of_a_fix(open_incident):
    harness = open_incident()
    run = harness.run_action()
    assert harness.probed_checks == ["shop"]
    for _ in range(3):
        harness.probe_once(shop="ok")
        harness.advance_run(run)
    harness.advance_clock(seconds=30)
    assert (harness.advance_run(run).state, harness.get_run(run).verification) == (
        "finished",
        VerificationResult.FIXED,
    )
    assert harness.titles == ["shop is failing", "shop has recovered"]
    assert "restart fixed shop\nApproved by ada. It ended with exit code 0" in harness.last_text
    event_types = [event.type for event in harness.find_events("action", "change")]
    assert event_types == [
        "action.approved",
        "action.started",
        "change.action",
        "action.succeeded",
        "action.fixed",
    ]


def test_fix_of_a_member_is_reported_in_the_thread_of_its_lead(open_incident):
    checks = build_http_checks("shop") + build_http_checks("blog", extra='depends_on = "shop"')
    harness = open_incident(build_action_toml(checks=["blog"]), checks=checks)
    harness.probe_until_confirmed(blog="error")
    run = harness.run_action()
    harness.probe_until_confirmed(blog="ok")
    assert harness.advance_run(run).verification is VerificationResult.FIXED
    [report] = [item for item in harness.notifications if "fixed blog" in item.message.to_plain_text()]
    assert report.parent_id == harness.notifications[0].id


def test_check_that_still_fails_is_probed_and_reported(open_incident):
    harness = open_incident()
    run = harness.run_action()
    for _ in range(6):
        assert harness.advance_run(run).state is RunState.VERIFYING
        harness.probe_once(shop="error")
        harness.advance_clock(seconds=9)
    assert harness.probed_checks == ["shop"] * 6
    assert harness.advance_run(run).verification is VerificationResult.NOT_FIXED
    assert harness.titles == ["shop is failing", "restart did not fix shop"]
    assert "Latest reading\nit is error" in harness.last_text


@pytest.mark.parametrize("recovers_later", [False, True])
def test_run_without_a_timely_reading_is_unverified(open_incident, recovers_later):
    harness = open_incident()
    run = harness.run_action()
    harness.probe_once(shop="error")
    harness.advance_clock(minutes=30)
    if recovers_later:
        harness.probe_until_confirmed(shop="ok")
    assert harness.advance_run(run).verification is VerificationResult.UNVERIFIED
    assert "its effect on shop was not observed" in harness.last_text


def test_recovery_that_began_earlier_is_not_attributed_to_the_action(open_incident):
    harness = open_incident()
    harness.probe_once(shop="ok")
    run = harness.run_action()
    harness.probe_until_confirmed(shop="ok")
    assert harness.advance_run(run).verification is VerificationResult.ALREADY_PASSING


def test_stop_during_a_command_reports_unknown(open_incident, monkeypatch):
    monkeypatch.setattr(runner, "STOP_GRACE_S", 0)
    harness = open_incident(build_action_toml(WAIT_FOR_RELEASE))
    run = harness.advance_run(harness.approve_action().run)
    harness.runner.stop()
    (harness.runtime.home.path / "release").touch()
    assert harness.get_run(run).outcome is Outcome.UNKNOWN
    assert "Pulse was stopped during the run" in harness.last_text


def test_other_process_reports_an_overdue_run_as_unknown(open_incident):
    harness = open_incident(build_action_toml(WAIT_FOR_RELEASE))
    run = harness.advance_run(harness.approve_action().run)
    observer = ActionRunner(harness.runtime)
    observer.advance_runs(harness.now + timedelta(minutes=1))
    assert harness.get_run(run).state is RunState.RUNNING
    observer.advance_runs(harness.now + timedelta(minutes=3))
    (harness.runtime.home.path / "release").touch()
    wait_until(lambda: harness.advance_run(run) and harness.find_events("action.late_result"))
    assert harness.get_run(run).outcome is Outcome.UNKNOWN


def test_sigkill_among_approvals_gives_one_execution_and_an_unknown_outcome(open_incident):
    harness = open_incident(build_action_toml(WAIT_FOR_RELEASE))
    [alert] = harness.notifications
    approvers = [threading.Thread(target=harness.press_button, args=[alert]) for _ in range(99)]
    command = [sys.executable, "-m", "prefect_pulse", "action", "restart"]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        try:
            wait_until(lambda: harness.execution_count, 60)
            for approver in approvers:
                approver.start()
        finally:
            process.kill()
    for approver in approvers:
        approver.join()
    run = harness.run_action()
    (harness.runtime.home.path / "release").touch()
    assert (run.outcome, harness.execution_count) == (Outcome.UNKNOWN, 1)
    assert harness.titles == ["shop is failing", "restart has an unknown outcome"]
    assert len(harness.find_events("action.approved")) == 1


def test_timeout_is_enforced_after_sigkill_of_pulse(open_incident):
    script = "sleep 60 & echo $! > child.tmp; mv child.tmp child.pid; wait"
    pid_file = open_incident(build_action_toml(script, 'timeout = "2s"')).runtime.home.path / "child.pid"
    command = [sys.executable, "-m", "prefect_pulse", "action", "restart"]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        try:
            # The watchdog is the second child, and starts just after the command.
            wait_until(lambda: pid_file.exists() and len(psutil.Process(process.pid).children()) != 1, 60)
        finally:
            process.kill()
    wait_until(lambda: not is_alive(int(pid_file.read_text())))


def test_watchdog_spares_the_background_process_of_a_command_that_exited():
    command = ["sh", "-c", "sleep 60 & echo $!"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, start_new_session=True) as process:
        child_pid = int(process.stdout.readline())
        wait_until(lambda: not is_alive(process.pid))
        enforce_timeout(process.pid, 0)
    assert is_alive(child_pid)
    os.kill(child_pid, signal.SIGKILL)


def test_pipeline_starts_its_action_thread_only_once_an_action_is_configured(configure):
    def has_action_thread():
        return any(thread.name == "pulse-actions" for thread in threading.enumerate())

    checks = '[checks.shop]\ntype = "command"\ncommand = "true"\n'
    pipeline = AlertPipeline(runtime := configure(checks))
    pipeline.start()
    try:
        wait_until(lambda: pipeline.paused is False)
        assert not has_action_thread()
        runtime.home.config.write_text(checks + build_action_toml())
        wait_until(has_action_thread)
    finally:
        pipeline.stop()
    assert not has_action_thread()
