"""Serves other tools' alerts: the webhook port, reminders, and recovery of lost `intake` runs."""

import logging
from contextlib import ExitStack

import httpx
from prefect.client.orchestration import SyncPrefectClient

from ...models.common.base import PulseError
from ...models.common.times import get_utc_now
from ...models.deployment_names import INTAKE
from ...store import alerts
from ...tasks.intake.ingest import reconcile_alerts
from ...tasks.intake.run_recovery import recover_lost_runs
from ...tasks.orchestration.client import format_api_error, open_client, use_endpoint
from ...tasks.orchestration.environment import Endpoint
from ...tasks.runtime.context import Runtime
from ...tasks.runtime.periodic_worker import PeriodicWorker
lazy from .intake_webhooks import WebhookServer

log = logging.getLogger(__name__)

CONFIG_POLL_INTERVAL_S, REVIEW_INTERVAL_S = 3, 30


class IntakeService:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._webhooks: WebhookServer | None = None
        self._clients: dict[Endpoint, SyncPrefectClient] = {}
        self._client_stack = ExitStack()
        self._workers = (
            PeriodicWorker("intake-port", self._sync_port, runtime.store),
            PeriodicWorker("intake-review", self._reconcile_alerts, runtime.store),
            PeriodicWorker("intake-runs", self._recover_runs, runtime.store),
        )

    def start(self) -> None:
        for worker in self._workers:
            worker.start()

    def stop(self) -> None:
        for worker in self._workers:
            worker.stop(timeout_s=1)
        self._close_port()
        self._client_stack.close()

    def _sync_port(self) -> float:
        if not (port := self._runtime.config.intake.port):
            self._close_port()
            return CONFIG_POLL_INTERVAL_S
        self._webhooks = self._webhooks or WebhookServer(self._runtime)
        try:
            self._webhooks.listen_on(port)
        except PulseError as error:
            now, text = get_utc_now(), f"Cannot receive webhooks: {error}."
            with self._runtime.store.write_transaction() as db:
                alerts.add_internal_alert(db, f"{INTAKE}/port/{port}/{now:%F}", text, now)
        return CONFIG_POLL_INTERVAL_S

    def _close_port(self) -> None:
        webhooks, self._webhooks = self._webhooks, None
        if webhooks:
            webhooks.close()

    def _reconcile_alerts(self) -> float:
        reconcile_alerts(self._runtime, get_utc_now())
        return REVIEW_INTERVAL_S

    def _recover_runs(self) -> float:
        endpoint = Endpoint.from_environment(self._runtime.home, self._runtime.config)
        try:
            with use_endpoint(endpoint):
                if endpoint not in self._clients:
                    self._clients[endpoint] = self._client_stack.enter_context(open_client())
                recover_lost_runs(self._runtime, self._clients[endpoint])
        except httpx.HTTPError as error:
            log.debug("Cannot recover lost %s runs: %s", INTAKE, format_api_error(error))
        return REVIEW_INTERVAL_S
