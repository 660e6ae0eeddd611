"""The decorator of Pulse's flows."""

from collections.abc import Callable
from functools import wraps
from typing import Any, cast, override

from prefect import Flow
from prefect.context import FlowRunContext
from prefect.settings import get_current_settings
from prefect.states import Completed, Failed
from prefect.utilities.callables import get_call_parameters

from ..models.common.base import PulseError
from ..models.common.masking import mask_secrets
from ..models.common.run_result import RunResult
from ..models.common.text import format_exception
from ..models.common.times import SECOND
from ..tasks.runtime.context import Runtime
from . import RunContext, current_run_context
lazy from ..tasks.pipeline import drain_queues
lazy from ..tasks.pool import is_served

DELIVERY_TIMEOUT = 30 * SECOND
ALREADY_RUN = RunResult("Skipped", "This run was already executed without Prefect.")


class PulseFlow[**P, R: RunResult](Flow[P, R]):
    """A Prefect flow whose `RunResult` sets the run's state, and is returned to the caller.

    Prefect stores the state's message, so secrets are masked in it. Outside a flow run, `fn` is a plain call.
    """

    def __init__(self, function: Callable[P, R], name: str) -> None:
        @wraps(function)
        def run_function(*args: P.args, **kwargs: P.kwargs) -> Any:
            if not FlowRunContext.get():
                return function(*args, **kwargs)
            try:
                is_claimed = current_run_context.get(RunContext()).claim()
                result = function(*args, **kwargs) if is_claimed else ALREADY_RUN
            except PulseError as error:  # a user error, which needs no traceback
                result = RunResult("Failed", str(error))
            except Exception as error:
                if mask_secrets(str(error)) == str(error):
                    raise
                raise PulseError(mask_secrets(format_exception(error))) from error
            message = mask_secrets(result.message)
            if result.is_failed:
                return Failed(name=result.state_name, message=message, data=PulseError(message))
            return Completed(name=result.state_name, message=message, data=result)

        super().__init__(run_function, name=name, persist_result=False)

    @override
    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:  # pyright: ignore[reportIncompatibleMethodOverride]
        """Run the flow from a script, and deliver what it queued. Raise `PulseError` if the run fails."""
        try:
            if get_current_settings().api.url or FlowRunContext.get() or "return_state" in kwargs:
                return cast(Callable[..., R], super().__call__)(*args, **kwargs)
            # With no API configured, Prefect would start a temporary server and discard it.
            run_function: Callable[..., R] = self.fn
            result = run_function(**self.validate_parameters(get_call_parameters(self.fn, args, kwargs)))
            if result.is_failed:
                raise PulseError(mask_secrets(result.message))
            return result
        finally:
            if not is_served(runtime := Runtime.get_current()):
                drain_queues(runtime, DELIVERY_TIMEOUT)


def pulse_flow[**P, R: RunResult](name: str) -> Callable[[Callable[P, R]], PulseFlow[P, R]]:
    return lambda function: PulseFlow(function, name)
