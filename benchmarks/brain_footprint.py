"""Measure the memory that the first diagnosis adds to a Prefect process, and the CPU time of later ones.

The LLM is a loopback server that responds immediately. Run this twice: the first run may compile bytecode.
"""

import json
import os
import sys
import tempfile
import time
from pathlib import Path

import psutil

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from fakes.anthropic import FakeAnthropic
from prefect_pulse.models.alerts.alert import Alert
from prefect_pulse.models.brain.diagnosis_requests import DiagnosisRequest
from prefect_pulse.models.checks.readings import Status
from prefect_pulse.models.common.home import Home
from prefect_pulse.models.common.times import get_utc_now
from prefect_pulse.models.incidents.incident import Transition
from prefect_pulse.store import alerts
from prefect_pulse.store.brain import diagnosis_requests
from prefect_pulse.tasks.brain.diagnosis import finish_without_call, run_diagnosis
from prefect_pulse.tasks.runtime.context import Runtime

LATER_REQUEST_COUNT = 20


def create_request(runtime, cause):
    now = get_utc_now()
    failure = {"transition": Transition.OPENED, "severity": Status.ERROR, "summary": "/ is 93% full"}
    with runtime.store.write_transaction() as db:
        alerts.add_alert(db, Alert(key=cause, check="disk", cause=cause, raised_at=now, **failure))
        return diagnosis_requests.add_request(
            db, DiagnosisRequest(created_at=now, alert_ids=(alerts.list_pending(db)[-1].id,))
        )


def report_cost(label, function, repetitions=1):
    process = psutil.Process()
    rss_before, cpu_before = process.memory_info().rss, time.process_time()
    for index in range(repetitions):
        function(index)
    growth_mb, cpu_seconds = (
        (process.memory_info().rss - rss_before) / 1e6,
        (time.process_time() - cpu_before) / repetitions,
    )
    print(f"{label:<40}{growth_mb:+6.1f} MB{cpu_seconds:8.3f} CPU-s")


def main():
    with tempfile.TemporaryDirectory() as directory, FakeAnthropic() as llm:
        os.environ.update(PULSE_HOME=directory, PREFECT_HOME=directory)
        home = Home.from_environment()
        checks = '[checks.disk]\ntype = "disk"\n[checks.memory]\ntype = "memory"'
        home.config.write_text(f'[brain]\nbase_url = "{llm.url}"\napi_key = "{llm.key}"\n{checks}')
        runtime = Runtime(home)
        runtime.resolved.validate_all()
        first_id = create_request(runtime, "first")
        report_cost("The price list", lambda _: finish_without_call(runtime, first_id))
        report_cost("The SDK and the first call", lambda _: run_diagnosis(runtime, first_id))
        later_ids = [create_request(runtime, f"cause {index}") for index in range(LATER_REQUEST_COUNT)]
        report_cost(
            f"{LATER_REQUEST_COUNT} more diagnoses (CPU for each)",
            lambda index: run_diagnosis(runtime, later_ids[index]),
            LATER_REQUEST_COUNT,
        )
        print(f"{len(llm.calls)} calls; the first request had {len(json.dumps(llm.calls[0])):,} bytes")
        if "--show" in sys.argv:
            print(llm.calls[0]["system"], llm.calls[0]["messages"][0]["content"], sep="\n\n")


if __name__ == "__main__":
    main()
