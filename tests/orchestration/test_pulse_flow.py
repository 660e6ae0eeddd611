"""`pulse_flow`, and calling a flow from a script."""

import os
import subprocess
import sys
from dataclasses import dataclass

import pytest
from prefect.settings import get_current_settings

from fakes.anthropic import DIAGNOSIS, FakeAnthropic
from prefect_pulse.flows._flow import pulse_flow
from prefect_pulse.models.common.base import PulseError
from prefect_pulse.models.common.run_result import RunResult
from prefect_pulse.store.notifications import outbox
from prefect_pulse.tasks.pipeline import run_pipeline_once
from prefect_pulse.utils.pid_lock import acquire_home_lock

FAILING_CHECK = '[checks.backup]\ntype = "file"\npath = "missing"\nevery = "1s"\n'
SCRIPT = """
from prefect_pulse.flows.pulse import pulse

result = pulse()
print(type(result).__name__, result.state_name, result.message)
"""


@dataclass(frozen=True)
class CountResult(RunResult):
    row_count: int


@pulse_flow("count")
def count_rows(row_count: int) -> CountResult:
    if row_count < 0:
        raise ValueError("password=hunter22")
    return CountResult("Counted" if row_count else "Failed", "password=hunter22", row_count)


def test_result_sets_state_and_is_returned(prefect_api, configure):
    configure("[checks]")
    state = count_rows(2, return_state=True)
    assert (state.is_completed(), state.name, state.message) == (True, "Counted", "password=***")
    assert count_rows("3").row_count == 3


@pytest.mark.parametrize("row_count", [0, -1], ids=["failed-result", "exception"])
def test_failed_run_raises_masked_error(prefect_api, configure, row_count):
    configure("[checks]")
    with pytest.raises(PulseError, match=r"password=\*\*\*"):
        count_rows(row_count)


def test_flow_leaves_queues_to_running_pulse(prefect_api, configure, home):
    runtime, lock = configure(FAILING_CHECK), acquire_home_lock(home)
    run_pipeline_once(runtime)
    count_rows(1)
    lock.release_lock()
    with runtime.store.read_transaction() as db:
        assert outbox.list_pending(db)


@pytest.mark.parametrize("has_api", [False, True])
def test_script_gets_result_and_delivers_diagnosis(prefect_api, home, tmp_path, has_api):
    env = os.environ | {"HOME": str(tmp_path)}
    del env["PREFECT_HOME"]
    if has_api:
        api = get_current_settings().api
        env |= {"PREFECT_API_URL": api.url, "PREFECT_API_AUTH_STRING": api.auth_string.get_secret_value()}
    with FakeAnthropic() as llm:
        home.config.write_text(f'{FAILING_CHECK}[brain]\nbase_url = "{llm.url}"\napi_key = "{llm.key}"')
        script = subprocess.run([sys.executable, "-c", SCRIPT], env=env, capture_output=True, text=True)
    assert script.stdout.endswith("RunResult Completed 1 check: 1 error.\n"), script.stderr
    assert DIAGNOSIS.splitlines()[0] in script.stdout
    assert ("Beginning flow run" in script.stderr) == has_api
    assert not (tmp_path / ".prefect").exists()
