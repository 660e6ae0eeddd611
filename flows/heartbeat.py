"""The `heartbeat` flow."""

from ..models.deployment_names import HEARTBEAT
from ..models.heartbeat.result import HeartbeatResult
from ..store import StoreError
from ..tasks.brain.diagnosis import call_llm
from ..tasks.heartbeat.run import build_request, evaluate_gate, queue_notification, record_error, record_skip
from ..tasks.runtime.context import Runtime
from . import RunContext, current_run_context
from ._flow import pulse_flow


@pulse_flow(HEARTBEAT)
def heartbeat() -> HeartbeatResult:
    """Have the LLM follow heartbeat.md, and send its findings. A manual run ignores the gate."""
    runtime, scheduled = Runtime.get_current(), current_run_context.get(RunContext()).scheduled
    try:
        inputs = evaluate_gate(runtime, scheduled=scheduled)
        if isinstance(inputs, HeartbeatResult):
            return record_skip(runtime, inputs)
        response = call_llm(runtime, build_request(runtime, inputs))
    except StoreError:
        raise
    except Exception as error:
        return record_error(runtime, error, scheduled=scheduled)
    return queue_notification(runtime, inputs, response, scheduled=scheduled)
