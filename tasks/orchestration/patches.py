"""Every use of Prefect's internals in Pulse's own process. None has a public replacement.

pyproject.toml pins Prefect's minor version, and tests/orchestration/test_patches.py fails if a target moves.
"""

import logging
from collections.abc import Callable

from prefect.client.schemas.objects import FlowRun
from prefect.events.clients import EventsClient, PrefectEventsClient
from prefect.events.worker import EventsWorker
from prefect.logging.handlers import APILogWorker


def route_events(get_api_url: Callable[[], str | None]) -> None:
    """Send events and task runs to `get_api_url()` wherever that is not None.

    Prefect sends all of a process's events to the first server that it saw. In a program with its own
    flows, its task runs would reach Pulse's server, or Pulse's would reach its server.
    """
    original = EventsWorker.instance

    def get_instance(client_type: type[EventsClient] | None = None) -> object:
        if client_type or not (api_url := get_api_url()):
            return original(client_type)
        return super(EventsWorker, EventsWorker).instance(PrefectEventsClient, (("api_url", api_url),))

    EventsWorker.instance = staticmethod(get_instance)  # pyright: ignore[reportAttributeAccessIssue]


def flush_api_queues(timeout_s: float) -> None:
    """Send the logs and task runs that Prefect has queued in this process."""
    APILogWorker.drain_all(timeout=timeout_s)
    EventsWorker.drain_all(timeout=timeout_s)


def get_internal_log_handlers() -> list[logging.Handler]:
    """Return the handlers through which Prefect's background threads print connection errors."""
    return logging.getLogger("prefect._internal").handlers


def disable_suspension(run: FlowRun) -> FlowRun:
    """Return a copy of `run` for which the engine opens no websocket to listen for a suspension.

    Pulse's flows cannot be suspended, and the server would poll that socket throughout a monitor run.
    """
    return run.model_copy(update={"deployment_id": None})
