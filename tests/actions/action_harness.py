"""An incident of `shop` on a simulated clock, with a real runner and real commands."""

import json

from prefect_pulse.models.actions.runs import RunState
from prefect_pulse.models.common.times import MINUTE, get_utc_now
from prefect_pulse.store import actions
from prefect_pulse.tasks.actions.runner import ActionRunner
from prefect_pulse.tasks.operations.actions import approve_by_name, approve_by_token
from support.polling import wait_until
from support.simulation import Simulation, build_http_checks

APPEND_LINE = "echo run >> runs.txt"


def build_action_toml(script=APPEND_LINE, extra="", name="restart", checks=("shop",)):
    command = json.dumps(["sh", "-c", script] if isinstance(script, str) else script)
    return f'[actions."{name}"]\ncommand = {command}\nchecks = {json.dumps(checks)}\n{extra}\n'


def count_executions(home):
    file = home.path / "runs.txt"
    return len(file.read_text().splitlines()) if file.exists() else 0


class ActionHarness(Simulation):
    def __init__(self, configure, toml, checks=None):
        self._configure, self._checks = configure, checks or build_http_checks("shop", "blog")
        self.probed_checks = []
        self.write_config(toml)
        super().__init__(self.runtime, get_utc_now() - MINUTE)
        self.probe_until_confirmed(shop="error")

    def write_config(self, toml):
        self.runtime = self._configure(f'timezone = "UTC"\n{self._checks}\n{toml}')
        self.runner = ActionRunner(self.runtime, self.probed_checks.extend)

    def approve_action(self, name="restart", check=None, attempt=1):
        return approve_by_name(self.runtime, name, check, attempt, now=self.now, by="ada")

    def press_button(self, notification, label="Run restart"):
        [button] = [button for button in notification.message.buttons if button.label == label]
        return approve_by_token(self.runtime, button.action.partition(":")[2], now=self.now, by="ada")

    def get_run(self, run):
        with self.runtime.store.read_transaction() as db:
            return actions.get_run(db, run.key)

    def advance_run(self, run):
        self.runner.advance_runs(self.now)
        return self.get_run(run)

    def wait_for_outcome(self, run):
        """Return `run` once it has an outcome, and move the simulated clock past its end."""
        self.now = max(self.now, get_utc_now())
        wait_until(lambda: self.advance_run(run).state not in (RunState.QUEUED, RunState.RUNNING))
        self.now = max(self.now, get_utc_now())
        return self.get_run(run)

    def run_action(self, **options):
        return self.wait_for_outcome(self.approve_action(**options).run)

    @property
    def execution_count(self):
        return count_executions(self.runtime.home)

    @property
    def last_text(self):
        return self.notifications[-1].message.to_plain_text()
