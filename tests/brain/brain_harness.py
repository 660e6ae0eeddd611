"""A Pulse home with a fake LLM, and helpers for the LLM tests."""

import itertools
import json
from contextlib import contextmanager
from datetime import timedelta

import pytest

from fakes.anthropic import FakeAnthropic
from prefect_pulse.models.alerts.alert import Alert
from prefect_pulse.models.brain.diagnosis_requests import DIAGNOSIS_TIMEOUT, DiagnosisRequest
from prefect_pulse.models.brain.errors import ModelCallError
from prefect_pulse.models.checks.readings import Status
from prefect_pulse.models.common.times import get_utc_now
from prefect_pulse.models.incidents.incident import Transition
from prefect_pulse.models.notifications.notification import Message, MessageSection, Notification, Purpose
from prefect_pulse.store import alerts, events
from prefect_pulse.store.brain import calls, diagnosis_requests, state
from prefect_pulse.store.notifications import outbox
from prefect_pulse.tasks.brain.conversation import ModelRequest, call_model
from prefect_pulse.tasks.tools.tool import Tool, build_input_schema
from support.model_calls import list_calls

DISTANT_PAST = get_utc_now() - timedelta(days=999)
CHECKS_TOML = """
[checks.web]
type = "disk"
paths = "."
[checks.db]
type = "memory"
"""
FREE = {"input_usd_per_mtok": 0, "output_usd_per_mtok": 0}
ECHO = Tool("echo", "Repeats.", build_input_schema({"text": {"type": "string"}}), lambda text: text)
_key_counter = itertools.count()


@contextmanager
def open_harness(configure):
    with FakeAnthropic() as model:
        yield BrainHarness(configure, model)


def make_alert(check="web", cause="status 502", **fields):
    values = {
        "summary": f"{check} failed",
        "severity": Status.CRITICAL,
        "transition": Transition.OPENED,
    } | fields
    return Alert(
        key=f"test/{next(_key_counter)}", check=check, cause=cause, raised_at=get_utc_now(), **values
    )


class BrainHarness:
    def __init__(self, configure, model):
        self._configure, self.model = configure, model
        self.configure_brain()

    def configure_brain(self, brain="", extra_toml=CHECKS_TOML, key=None):
        table = f'[brain]\nbase_url = "{self.model.url}"\napi_key = "{key or self.model.key}"\n{brain}'
        self.write_config(f"{table}\n{extra_toml}")

    def write_config(self, toml):
        self.runtime = self._configure(f'timezone = "UTC"\n{toml}')

    def enqueue_request(self, *batch, age=timedelta(0)):
        """Store what triage would: the alerts, their diagnosis request, and a notification that awaits it."""
        now, batch = get_utc_now(), batch or [make_alert()]
        with self.runtime.store.write_transaction() as db:
            for alert in batch:
                alerts.add_alert(db, alert)
            ids = [
                alert.id for alert in alerts.list_pending(db) if alert.transition is not Transition.INTERNAL
            ]
            alerts.mark_processed(db, ids, now)
            wake_id = diagnosis_requests.add_request(
                db, DiagnosisRequest(created_at=now - age, alert_ids=ids)
            )
            message = Message(title="It failed", sections=(MessageSection(text="The plain alert"),))
            times = {"created_at": now, "not_before": now + 100 * DIAGNOSIS_TIMEOUT}
            fields = {"key": f"wake/{wake_id}", "wake_id": wake_id, "purpose": Purpose.ALERT}
            outbox.enqueue_notification(
                db, Notification(channel="terminal", message=message, **times, **fields)
            )
        return wake_id

    def query_store(self, function, *arguments, **options):
        with self.runtime.store.read_transaction() as db:
            return function(db, *arguments, **options)

    def get_added_sections(self, wake_id):
        """Return the sections that the diagnosis added to its notification, and assert that it is due."""
        (notification,) = self.query_store(outbox.list_by_key, f"wake/{wake_id}")
        assert self.query_store(diagnosis_requests.get_request, wake_id).finished_at
        assert notification.not_before <= get_utc_now()
        assert notification.message.sections[0].text == "The plain alert"
        return notification.message.sections[1:]

    def get_outcome(self, wake_id):
        return self.query_store(diagnosis_requests.get_request, wake_id).outcome

    def list_calls(self):
        return self.query_store(list_calls)

    def get_spend(self):
        return self.query_store(calls.sum_spend, DISTANT_PAST)

    def list_internal_alerts(self):
        return [event.text for event in self.query_store(events.find_events, types=["alert.trouble"])]

    def expire_backoff(self):
        with self.runtime.store.write_transaction() as db:
            state.OUTAGE.put(db, state.OUTAGE.get(db).model_copy(update={"until": get_utc_now()}))

    def send_prompt(self, prompt="Why?", purpose="diagnosis", **fields):
        request = ModelRequest(purpose, "Be brief.", prompt, **{"routine": False} | fields)
        return call_model(self.runtime, request)

    def get_call_error(self, **fields):
        with pytest.raises(ModelCallError) as caught:
            self.send_prompt(**fields)
        return caught.value


def format_model(server, table="brain", **settings):
    """Return the TOML table for the first model of a fake Chat Completions `server`."""
    values = {"api": "openai", "base_url": server.url, "model": server.models[0], "api_key": server.key}
    lines = (
        f"{key} = {json.dumps(value)}\n" for key, value in (values | settings).items() if value is not None
    )
    return f"[{table}]\n{''.join(lines)}"
