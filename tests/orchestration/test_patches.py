"""These tests fail when a Prefect internal that `patches` relies on moves."""

import inspect
import re
from uuid import uuid4

import pytest
from prefect import flow_engine
from prefect.client.schemas.objects import FlowRun
from prefect.events.clients import PrefectEventsClient
from prefect.events.worker import EventsWorker
from prefect.logging.handlers import APILogWorker

from prefect_pulse.tasks.orchestration import patches


def test_route_events_selects_worker_by_api_url(monkeypatch):
    monkeypatch.setattr(EventsWorker, "instance", vars(EventsWorker)["instance"])  # restored afterwards
    [base_class] = [base for base in EventsWorker.__mro__[1:] if "instance" in vars(base)][:1]
    assert list(inspect.signature(EventsWorker.__init__).parameters)[1:] == ["client_type", "client_options"]
    assert list(inspect.signature(EventsWorker.instance).parameters) == ["client_type"]
    monkeypatch.setattr(base_class, "instance", classmethod(lambda _, *arguments: arguments))
    patches.route_events(lambda: "pulse-api")
    assert EventsWorker.instance() == (PrefectEventsClient, (("api_url", "pulse-api"),))


@pytest.mark.parametrize("worker", [APILogWorker, EventsWorker])
def test_queue_worker_drains_with_timeout(worker):
    assert "timeout" in inspect.signature(worker.drain_all).parameters


def test_internal_logger_has_its_own_handlers():
    assert patches.get_internal_log_handlers()


def test_engine_observes_suspension_only_for_deployment_runs():
    source = inspect.getsource(flow_engine.FlowRunEngine.setup_flow_run_suspension_request)
    assert re.search(
        r"if self.flow_run.deployment_id:\s+stack.enter_context\(\s+observe_flow_run_susp", source
    )
    assert patches.disable_suspension(FlowRun(flow_id=uuid4(), deployment_id=uuid4())).deployment_id is None
