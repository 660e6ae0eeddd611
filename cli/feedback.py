"""`pulse signals` and `pulse feedback`."""

from typing import Annotated, Literal

from cyclopts import Parameter, validators

from ..models.common.base import PulseError
from ..models.common.config_errors import format_suggestion
from ..models.common.times import get_utc_now
from ..models.relevance.scorer import is_torch_installed
from ..store.signals import queue
from ..tasks.relevance.diagnostics import TORCH_MISSING_MESSAGE, format_outcome
from ..tasks.relevance.feedback import format_label, label_signals, resolve_target
from .common import JsonFlag, console, format_local_time, open_runtime, print_json, print_table, sanitize_text


def signals(
    module: str | None = None,
    *,
    missed: Annotated[bool, Parameter(negative="")] = False,
    last: Annotated[int, Parameter(alias="-n", validator=validators.Number(gte=1, lte=100_000))] = 20,
    json: JsonFlag = False,
) -> None:
    """List the latest signals with their scores, oldest first.

    Parameters
    ----------
    module
        List only this module's signals.
    missed
        List only signals that scored below the threshold.
    last
        The number of signals to list.
    """
    runtime = open_runtime()
    modules = runtime.resolved.modules
    with runtime.store.read_transaction() as db:
        entries = queue.list_latest(db, last, module=module or None, missed=missed)[::-1]
    if module and not entries and module not in modules:
        raise PulseError(f"there is no module {module!r}{format_suggestion(module, modules)}")
    if json:
        print_json(entry.model_dump() | {"outcome": format_outcome(entry)} for entry in entries)
    elif not entries:
        console.print("No signals." if modules else "No signals: pulse.toml has no [modules.NAME].")
    else:
        rows = (
            (
                str(entry.id),
                format_local_time(entry.received_at, runtime.config.timezone),
                entry.module,
                f"{entry.score.value:.2f}" if entry.score else "",
                format_outcome(entry) + ("" if entry.useful is None else f", {format_label(entry.useful)}"),
                entry.headline,
            )
            for entry in entries
        )
        print_table(("Number", "Time", "Module", "Score", "Outcome", "Signal"), rows)


def feedback(target: str, label: Literal["useful", "noise"], *, module: str | None = None) -> None:
    """Label a signal to train its module. A later label of the same signal replaces the earlier one.

    Parameters
    ----------
    target
        A number from `pulse signals`, a path for its latest change, or a module for its latest decision.
    label
        `useful` if the signal should be escalated, else `noise`.
    module
        Label only for this module, if several watch the path.
    """
    runtime = open_runtime()
    with runtime.store.write_transaction() as db:
        entries = resolve_target(db, runtime.resolved, target)
        entries = [entry for entry in entries if module in (None, entry.module)]
        if not entries:
            raise PulseError(f"the module {module!r} has no signal for {target!r}")
        messages = label_signals(db, entries, label == "useful", by="the command line", now=get_utc_now())
    for line in messages if is_torch_installed() else [*messages, TORCH_MISSING_MESSAGE]:
        console.print(sanitize_text(line), soft_wrap=True)
