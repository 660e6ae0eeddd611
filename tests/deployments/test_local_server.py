"""The middleware and patches of the local Prefect server."""

import inspect
import tomllib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest
import uvicorn
from burner_redis.pubsub import PubSub
from packaging.requirements import Requirement
from prefect.client.orchestration import get_client
from prefect.server.api import background_workers, clients
from prefect.server.api.server import create_api_app
from prefect.server.database.configurations import AioSqliteConfiguration
from prefect.server.database.interface import PrefectDBInterface
from prefect.settings import PREFECT_API_AUTH_STRING, PREFECT_API_URL

from support.polling import wait_until


@pytest.fixture
def api_client(prefect_api):
    auth = tuple(PREFECT_API_AUTH_STRING.value().split(":"))
    with httpx.Client(base_url=PREFECT_API_URL.value(), auth=auth, timeout=60) as client:
        yield client


@pytest.mark.parametrize(
    ("target", "expected_parameters", "caller", "expected_call"),
    [
        (
            background_workers.Worker,
            {"minimum_check_interval", "scheduling_resolution"},
            background_workers,
            " Worker(",
        ),
        (PubSub._queue_get, {"self", "timeout"}, PubSub.get_message, "self._queue_get("),
        (PubSub.__init__, {"self"}, PubSub._queue_get, "self._queue."),
        (
            AioSqliteConfiguration.begin_transaction,
            {"self", "session", "with_for_update"},
            PrefectDBInterface,
            "database_config.begin_transaction(",
        ),
        (clients.BaseClient.__init__, {"self"}, clients.BaseClient, " = create_app()"),
        (uvicorn.Server.on_tick, {"self", "counter"}, uvicorn.Server, "await self.main_loop()"),
    ],
)
def test_patch_target_exists_and_is_called(target, expected_parameters, caller, expected_call):
    assert expected_parameters <= set(inspect.signature(target).parameters)
    assert expected_call in inspect.getsource(caller)


@pytest.mark.parametrize("package", ["burner-redis", "prefect"])
def test_patched_package_has_upper_bound(package):
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    [requirement] = [entry for entry in map(Requirement, project["dependencies"]) if entry.name == package]
    assert "<" in {specifier.operator for specifier in requirement.specifier}


def test_server_reports_only_deployment_writes(prefect_api):
    notifications = prefect_api
    with get_client(sync_client=True) as client:
        notifications.clear()
        deployment = client.create_deployment(client.create_flow_from_name("changes"), name="changes")
        client.read_deployment(deployment)
        client.create_flow_run_from_deployment(deployment)
        client.pause_deployment(deployment)
        client.read_deployments()
    wait_until(lambda: len(notifications) >= 2)
    assert len(notifications) == 2


def test_server_accepts_concurrent_flow_run_creation(api_client):
    with get_client(sync_client=True) as client:
        deployment = client.create_deployment(client.create_flow_from_name("concurrent"), name="concurrent")
    path = f"/deployments/{deployment}/create_flow_run"
    responses = list(ThreadPoolExecutor(8).map(lambda _: api_client.post(path, json={}), range(24)))
    assert {response.status_code for response in responses} == {201}


@pytest.mark.parametrize(
    ("method", "path", "expected_status"),
    [
        ("POST", "/saved_searches/filter", 200),
        ("POST", "/variables/count/", 307),
        ("POST", "/task_runs", 307),
        ("PUT", "/concurrency_limits/filter", 405),
        ("GET", "/variables/unknown/route", 404),
    ],
)
def test_deferred_route_responds_to_its_first_request(api_client, method, path, expected_status):
    assert api_client.request(method, path).status_code == expected_status


def test_schema_lists_deferred_routes_in_declared_order(api_client):
    api_client.post("/work_pools/count")  # builds a route before those that precede it
    paths = api_client.get("/openapi.json").json()["paths"]
    assert list(paths) == list(create_api_app().openapi()["paths"])
