"""The errors of LLM calls."""

from collections.abc import Mapping
from datetime import timedelta
from enum import StrEnum

from ..common.base import PulseError
from ..common.masking import mask_secrets
from ..common.text import format_exception, truncate_text


class ModelErrorReason(StrEnum):
    NO_MODEL = "no model"
    PAUSED = "paused"
    BUDGET = "budget"
    BACKING_OFF = "backing off"
    TOO_OLD = "too old"
    TOO_MANY_ATTEMPTS = "too many attempts"

    UNAUTHORIZED = "unauthorized"
    NO_CREDIT = "no credit"
    RATE_LIMITED = "rate limited"
    OVERLOADED = "overloaded"
    UNREACHABLE = "unreachable"
    TIMEOUT = "timeout"
    REFUSED = "refused"
    EMPTY = "empty"
    UNFINISHED = "unfinished"
    ERROR = "error"

    @property
    def is_failure(self) -> bool:
        """Whether the call failed, as opposed to being skipped by a rule."""
        blocked = self in (self.NO_MODEL, self.PAUSED, self.BUDGET, self.BACKING_OFF)
        return not blocked and self not in (self.TOO_OLD, self.TOO_MANY_ATTEMPTS)


class ModelCallError(PulseError):
    """An LLM call failed or was skipped. The message is a clause that can follow "because"."""

    def __init__(
        self,
        reason: ModelErrorReason,
        message: str,
        *,
        retry_after: timedelta | None = None,
        maybe_billed: bool = False,
    ) -> None:
        super().__init__(truncate_text(mask_secrets(message), 500).rstrip("."))
        self.reason, self.retry_after = reason, retry_after
        self.maybe_billed = maybe_billed
        """Whether the request may have reached the LLM, although no usage was reported."""

    @staticmethod
    def from_exception(error: Exception) -> ModelCallError:
        """Wrap any `error`, for a caller that must continue even after a bug in Pulse."""
        if isinstance(error, ModelCallError):
            return error
        return ModelCallError(ModelErrorReason.ERROR, format_exception(error))


def merge_failures(failures: Mapping[str, ModelCallError]) -> ModelCallError:
    """Return one error for `failures` by model name. A failed call determines the reason, if there is one."""
    errors = list(failures.values())
    if len(errors) == 1:
        return errors[0]
    reason = next((error.reason for error in errors if error.reason.is_failure), errors[-1].reason)
    max_length = 450 // len(errors)
    causes = (truncate_text(f"{name}: {error}", max_length) for name, error in failures.items())
    return ModelCallError(reason, f"no model answered ({'; '.join(causes)})")
