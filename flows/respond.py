"""The `respond` flow. Its tasks are in `tasks.brain.diagnosis`, since they also run without a flow run."""

from dataclasses import dataclass

from prefect import get_run_logger
from prefect.artifacts import create_markdown_artifact

from ..models.common.base import PulseError
from ..models.common.markdown import format_code_block
from ..models.common.masking import mask_secrets
from ..models.common.run_result import RunResult
from ..models.common.text import format_exception
from ..models.deployment_names import RESPOND
from ..store.brain import diagnosis_requests
from ..tasks.brain.diagnosis import DiagnosisResult, diagnose_check, list_pending_requests, run_diagnosis
from ..tasks.orchestration.client import get_run_client
from ..tasks.runtime.context import Runtime
from ._flow import pulse_flow

MAX_ROW_ID = 2**63 - 1


@dataclass(frozen=True)
class RespondResult(RunResult):
    diagnoses: tuple[DiagnosisResult, ...]


@pulse_flow(RESPOND)
def respond(wake_id: int | None = None, check: str | None = None) -> RespondResult:
    """Diagnose alerts with the LLM. With no parameters, process every pending diagnosis request.

    Args:
        wake_id: The ID of the diagnosis request to process. Pulse sets it when an alert needs a diagnosis.
        check: The name of a check to diagnose now. The diagnosis is sent to that check's channel.
    """
    runtime = Runtime.get_current()
    if check and wake_id is not None:
        raise PulseError("pass wake_id or check, not both")
    if check:
        results = [result := diagnose_check(runtime, check.strip())]
        message = result.text
    else:
        ids = list_pending_requests(runtime) if wake_id is None else [_validate_wake_id(runtime, wake_id)]
        results = [result for request_id in ids if (result := run_diagnosis(runtime, request_id))]
        message = "\n".join(result.message for result in results if not result.section)
    if get_run_client():
        for result in results:
            _publish_result(result)
    if not results:
        return RespondResult(
            "Completed", "No diagnosis request is pending, or another run has claimed it.", ()
        )
    if any(result.failed for result in results):
        return RespondResult("Failed", message, tuple(results))
    has_diagnosis = any(result.section for result in results)
    return RespondResult("Completed" if has_diagnosis else "Skipped", message, tuple(results))


def _validate_wake_id(runtime: Runtime, wake_id: int) -> int:
    with runtime.store.read_transaction() as db:
        if not 0 < wake_id <= MAX_ROW_ID or diagnosis_requests.get_request(db, wake_id) is None:
            raise PulseError(f"there is no diagnosis request with wake_id={wake_id}")
    return wake_id


def _publish_result(result: DiagnosisResult) -> None:
    """Log `result` and create its artifact. It is already stored, so an API error only loses the display."""
    log = get_run_logger()
    (log.warning if result.failed else log.info)("%s", result.message)
    if result.section:
        parts = [f"# {result.section.heading}", format_code_block(result.text)]
        if response := result.response:
            parts.append(f"Cost: {response.spend}.")
            if response.tools_used:
                parts += ["## Tools", format_code_block("\n".join(response.tools_used))]
        try:
            create_markdown_artifact("\n\n".join(parts), key="diagnosis", description=result.section.heading)
        except Exception as error:
            log.warning("Failed to create the artifact: %s", mask_secrets(format_exception(error)))
