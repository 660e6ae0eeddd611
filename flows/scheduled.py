"""The `scheduled-task` flow."""

from ..models.common.run_result import RunResult
from ..tasks.runtime.context import Runtime
from ..tasks.schedules.scheduled_tasks import run_scheduled_task
from . import RunContext, current_run_context
from ._flow import pulse_flow


@pulse_flow("scheduled-task")
def scheduled_task(task: str) -> RunResult:
    """Render a task's prompt from the latest check data, call the LLM, and send its response.

    Args:
        task: The name of a scheduled task.
    """
    scheduled = current_run_context.get(RunContext()).scheduled
    return run_scheduled_task(Runtime.get_current(), task, scheduled=scheduled)
