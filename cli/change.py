"""`pulse change`"""

from typing import Annotated

from cyclopts import Parameter

from ..models.common.base import PulseError
from ..models.common.times import get_utc_now
from ..tasks.operations.changes import record_change
from .common import open_runtime, print_line


def change(*text: str, check: Annotated[list[str] | None, Parameter(negative="")] = None) -> None:
    """Record a deploy or another change, as evidence for later failures.

    Parameters
    ----------
    text
        What changed. The first line is the summary.
    check
        A check that the change concerns. May be repeated. Default: every check.
    """
    if not text:
        raise PulseError("TEXT is required, as in `pulse change deployed v2`")
    recorded = record_change(open_runtime(), " ".join(text), check or (), get_utc_now())
    print_line(f"Recorded a change of {', '.join(recorded.checks) or 'every check'}: {recorded.summary}")
