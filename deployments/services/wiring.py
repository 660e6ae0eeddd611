"""The background services, grouped by where they run in a work pool. `pulse up` runs all three groups."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial

from ...models.common.times import get_utc_now
from ...models.deployment_names import NAG
from ...store import nag, pause_state
from ...tasks.chat.deployment_control import DeploymentRunner
from ...tasks.chat.service import ChatService
from ...tasks.nag.reminders import group_due_reminders
from ...tasks.pipeline import AlertPipeline
from ...tasks.relevance.service import ScoringService
from ...tasks.runtime.context import Runtime
from ...tasks.runtime.periodic_worker import BackgroundService, PeriodicWorker
from ...tasks.signals.service import SignalService
from ..catalogue import find_deployment
from ..pause_state import StoreDeploymentControl
from .brain import DiagnosisService
from .fallback import FallbackScheduler, FlowLauncher, run_with_fallback
from .intake import IntakeService

NAG_POLL_INTERVAL_S = 20.0
"""The maximum delay of a reminder. A timer would not count the time that the machine is suspended."""


def build_host_services(runtime: Runtime, launcher: FlowLauncher) -> list[BackgroundService]:
    """Return the services that run on every host."""
    return [
        AlertPipeline(runtime),
        DiagnosisService(runtime, launcher),
        SignalService(runtime),
        IntakeService(runtime),
    ]


def build_main_host_services(
    runtime: Runtime, launcher: FlowLauncher, on_scoring: Callable[[], None] = lambda: None
) -> list[BackgroundService]:
    """Return the services that run only on the host that has the vault."""
    return [ScoringService(runtime, on_scoring), FallbackScheduler(runtime, launcher)]


def build_leader_services(
    runtime: Runtime, launcher: FlowLauncher, runner: DeploymentRunner | None = None
) -> list[BackgroundService]:
    """Return the services that run on any one host at a time. By default, chat runs flows in this process."""
    runner = runner or partial(run_for_chat, runtime, launcher)
    chat = ChatService(runtime, StoreDeploymentControl(runtime), runner)
    return [chat, create_nag_worker(runtime, launcher)]


def run_for_chat(runtime: Runtime, launcher: FlowLauncher | None, name: str) -> None:
    run_with_fallback(runtime, launcher, name, find_deployment(runtime.resolved, name).parameters, "chat")


def start_services(stack: ExitStack, services: Iterable[BackgroundService]) -> None:
    """Start `services` in order. Closing `stack` stops them in reverse order."""
    for service in services:
        service.start()
        stack.callback(service.stop)


def create_nag_worker(runtime: Runtime, launcher: FlowLauncher) -> PeriodicWorker:
    """Return a worker that runs the `nag` flow whenever a reminder is due."""

    def run_iteration() -> float:
        with runtime.store.read_transaction() as db:
            is_due = group_due_reminders(db, runtime.config, get_utc_now()) and not pause_state.is_paused(
                db, NAG
            )
        if is_due:
            run_with_fallback(runtime, launcher, NAG, {}, "reminders")
        return NAG_POLL_INTERVAL_S

    return PeriodicWorker(NAG, run_iteration, runtime.store, [nag.TOPIC, pause_state.TOPIC])
