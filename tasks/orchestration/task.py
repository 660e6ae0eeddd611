"""Prefect tasks that also run while Prefect is unavailable."""

import logging
import random
import threading
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial, wraps
from typing import Any, cast, override

from prefect import Task, allow_failure, get_run_logger
from prefect.cache_policies import NO_CACHE
from prefect.context import FlowRunContext
from prefect.futures import PrefectFuture
from prefect.states import Completed, Failed

from ...models.common.masking import mask_secrets
from ...models.common.run_result import RunResult
from ...models.common.text import format_exception
from ...utils.threads import run_in_thread

RETRY_JITTER = 0.5

log = logging.getLogger(__name__)


class RetryableError(Exception):
    """Raised by a task's function to request a retry. Other exceptions are never retried."""


@dataclass(frozen=True)
class RetryPolicy:
    delays_s: Sequence[float] = ()
    """The delay before each retry, without jitter."""
    stop: threading.Event = field(default_factory=threading.Event)
    """Interrupts a delay outside Prefect."""


class TaskCall[R]:
    """One call of a task. It holds the outcome, so that the call can continue if Prefect fails midway."""

    def __init__(
        self, function: Callable[[], R], retries: RetryPolicy, wait_for: Sequence[TaskCall[Any]] = ()
    ) -> None:
        self._function, self._retries, self._wait_for = function, retries, wait_for
        self._attempt_count = 0
        self.outcome = Future[R]()
        self.prefect_future: PrefectFuture[Any] | None = None
        self.worker: Future[None] | None = None

    def get_result(self) -> R:
        """Wait until the call has finished, then return its result or raise its exception."""
        if self.worker:
            self.worker.result()
        return self.outcome.result()

    def run_attempt(self) -> None:
        """Call the function once, and set `outcome` unless a retry follows."""
        self._attempt_count += 1
        try:
            for upstream in self._wait_for:
                upstream.get_result()
            self.outcome.set_result(self._function())
        except Exception as error:
            if not isinstance(error, RetryableError) or self._attempt_count > len(self._retries.delays_s):
                self.outcome.set_exception(error)

    def run_remaining_attempts(self) -> None:
        """Wait for the Prefect task run, if any, then make the attempts that it did not make."""
        if self.prefect_future:
            with suppress(Exception):  # a failure of Prefect must not lose the call
                self.prefect_future.wait()
        while not self.outcome.done():
            if self._attempt_count:
                delay_s = self._retries.delays_s[self._attempt_count - 1]
                self._retries.stop.wait(delay_s * random.uniform(1, 1 + RETRY_JITTER))
            self.run_attempt()


_current_call = ContextVar[TaskCall[Any]]("pulse-task-call")


class FallbackTask[**P, R](Task[P, R]):
    """A Prefect task whose function runs exactly once per attempt, even if Prefect fails before or after it.

    Outside a flow run it is a plain call, which makes no request to the Prefect API. A `RunResult` sets the
    task run's state. Arguments and results are never sent to Prefect.
    """

    def __init__(
        self, function: Callable[P, R], name: str, summarize: Callable[[R], str] | None, **options: Any
    ) -> None:
        @wraps(function)
        def run_function(*args: P.args, **kwargs: P.kwargs) -> Any:
            call = _current_call.get()
            call.run_attempt()
            if not call.outcome.done():
                return Failed(message="The attempt failed with a transient error.")
            if error := call.outcome.exception():
                return Failed(message=mask_secrets(str(error)))
            result = call.outcome.result()
            if summarize:
                get_run_logger().info("%s", mask_secrets(summarize(result)))
            if not isinstance(result, RunResult):
                return result
            message = mask_secrets(result.message)
            return (
                Failed(message=message)
                if result.is_failed
                else Completed(name=result.state_name, message=message)
            )

        super().__init__(run_function, name=name, cache_policy=NO_CACHE, persist_result=False, **options)
        self.function, self._summarize = function, summarize

    @override
    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:  # pyright: ignore[reportIncompatibleMethodOverride]
        call = TaskCall(partial(self.function, *args, **kwargs), RetryPolicy())
        if FlowRunContext.get():
            with self._bind_call(call):
                cast(Any, super()).__call__(*args, **kwargs, return_state=True)
        call.run_remaining_attempts()
        return call.get_result()

    @override
    def submit(  # pyright: ignore[reportIncompatibleMethodOverride]
        self,
        *args: Any,
        wait_for: Sequence[TaskCall[Any]] = (),
        run_name: str = "",
        retries: RetryPolicy | None = None,
    ) -> TaskCall[R]:
        """Start the task in a thread. It runs after the calls in `wait_for`, and fails if one of them raises.

        `run_name` defaults to the task's name. `retries` applies with and without Prefect.
        """
        retries = retries or RetryPolicy()
        function: Callable[..., R] = self.function
        call = TaskCall(partial(function, *args), retries, wait_for)

        def should_retry(*_: object) -> bool:
            return not call.outcome.done()

        if FlowRunContext.get():
            prefect_task: Any = FallbackTask(
                function,
                self.name,
                self._summarize,
                task_run_name=lambda: run_name or self.name,  # Prefect would treat a string as a template
                retries=len(retries.delays_s),
                retry_delay_seconds=list(retries.delays_s),
                retry_jitter_factor=RETRY_JITTER,
                retry_condition_fn=should_retry,
            )
            upstream = [allow_failure(other.prefect_future) for other in wait_for if other.prefect_future]
            with self._bind_call(call):
                call.prefect_future = cast(Any, Task).submit(prefect_task, *args, wait_for=upstream)
        call.worker = run_in_thread(call.run_remaining_attempts)
        return call

    @contextmanager
    def _bind_call(self, call: TaskCall[R]) -> Generator[None]:
        """Make `call` current for the task run that the block starts, and log a failure of Prefect."""
        with _current_call.set(call):
            try:
                yield
            except Exception as error:
                reason = mask_secrets(format_exception(error))
                log.warning("Prefect could not record the task %s: %s", self.name, reason)


def task[**P, R](
    name: str, *, summarize: Callable[[Any], str] | None = None
) -> Callable[[Callable[P, R]], FallbackTask[P, R]]:
    """Declare a `FallbackTask`. `summarize` formats its result as a line in the task run's log."""
    return lambda function: FallbackTask(function, name, summarize)


def run_as_task[R](name: str, function: Callable[[], R], summarize: Callable[[R], str]) -> R:
    """Run `function` as a task whose name is known only at run time, such as a model's or a tool's."""

    def call_function() -> R:
        return function()

    return FallbackTask(call_function, name, summarize)() if FlowRunContext.get() else function()
