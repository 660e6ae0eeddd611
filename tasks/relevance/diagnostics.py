"""The relevance part of `pulse status` and `pulse why`: module state, and each signal's outcome."""

import os
from collections.abc import Iterator
from datetime import datetime

from ...models.common.text import format_count, truncate_text
from ...models.common.times import format_duration, format_timestamp
from ...models.deployment_names import SCORING
from ...models.relevance.escalation import DelayReason, ScoredSignal
from ...models.relevance.scorer import TORCH_INSTALL_COMMAND, is_torch_installed
from ...store import Db, pause_state
from ...store.relevance import decisions, labels
from ...store.relevance.state import SCORING_ERROR
from ...store.signals import queue
from ..runtime.context import Runtime
from ..signals.diagnostics import explain_unwatched_path, list_watch_problems, resolve_locations
from .escalation import get_burst_status
from .feedback import format_label, list_latest_by_location

MAX_SIGNALS_SHOWN = 5
TORCH_MISSING_MESSAGE = (
    "torch is not installed, so only the priors are used and labels are only stored. "
    f"For its CPU build: {TORCH_INSTALL_COMMAND}"
)


def format_outcome(entry: ScoredSignal) -> str:
    if not entry.score:
        return "waiting"
    if entry.decision_id:
        return "escalated"
    return "delayed" if entry.meets_threshold else f"below {entry.threshold:.2f}"


def list_warnings(db: Db) -> list[str]:
    return [*filter(None, [SCORING_ERROR.get(db)]), *list_watch_problems(db)]


def format_module_summary(db: Db, name: str) -> str:
    useful, noise = labels.count_labels(db, name)
    waiting = queue.count_waiting(db, [name])
    text = f"{format_count(useful + noise, 'label')} ({useful:,} useful)" if useful + noise else "no labels"
    return f"{text}, {format_count(waiting, 'signal')} waiting" if waiting else text


def explain_module(runtime: Runtime, db: Db, name: str, now: datetime) -> Iterator[str]:
    module = runtime.resolved.modules[name]
    sources = [*map(str, module.watch_directories), *module.memory_namespaces, *module.locations]
    source_names = ", ".join(sources + ["time ticks"] * module.ticks) or "every signal but time ticks"
    yield f"The module {name} subscribes to {source_names}. Its threshold is {module.default_threshold:.2f}."
    yield f"It has {format_module_summary(db, name)}."
    if not is_torch_installed():
        yield TORCH_MISSING_MESSAGE
    if pause_state.is_paused(db, SCORING):
        yield "Its signals stay queued, because scoring is paused."
    yield from list_warnings(db)
    if last := decisions.get_latest_decision(db, name):
        age = format_duration(now - last.decided_at)
        yield f"Its last decision, {age} ago: {truncate_text(last.question, 300)}"
    if burst := queue.get_burst(db, name):
        delay = _explain_delay(runtime, db, name, now)
        yield f"The next covers {format_count(burst.size, 'signal')}; {delay}."
    for entry in queue.list_latest(db, MAX_SIGNALS_SHOWN, module=name):
        yield f"#{entry.id} {entry.headline}\n    {_explain_signal(runtime, db, entry, now)}"


def explain_location(runtime: Runtime, db: Db, target: str, now: datetime) -> list[str]:
    """Explain the latest signals of `target`. Return [] if it is neither a signal's location nor a path."""
    path = resolve_locations(runtime.resolved, target)[0]
    entries = list_latest_by_location(db, runtime.resolved, target)
    if not entries and not (os.sep in target or "." in target or os.path.lexists(target)):
        return []
    lines = [
        f"#{entry.id} {entry.headline}, {format_duration(now - entry.received_at)} ago\n"
        f"    {entry.module}: {_explain_signal(runtime, db, entry, now)}"
        for entry in entries
    ]
    unlabelled = (entry for entry in entries if entry.useful is None)
    if missed := [entry for entry in unlabelled if entry.score and not entry.meets_threshold]:
        lines.append(f"If it should have been escalated: pulse feedback {missed[0].id} useful")
    is_file = all(entry.signal.source == "filesystem" for entry in entries)
    if is_file and (reason := explain_unwatched_path(runtime, target)):
        return [f"{path} is {reason.rstrip('.')}.", *lines]
    hint = f"{path} is watched, but no module has recorded a change of it."
    if os.path.isdir(target):  # noqa: PTH112 (Path raises PermissionError)
        hint = f"{path} is watched. Pass a file in it, or see `pulse signals`."
    return lines or [hint, *list_watch_problems(db)]


def _explain_signal(runtime: Runtime, db: Db, entry: ScoredSignal, now: datetime) -> str:
    label_text = "" if entry.useful is None else f" It is labelled {format_label(entry.useful)}."
    if not entry.score:
        paused = ", because scoring is paused" if pause_state.is_paused(db, SCORING) else ""
        return f"Not scored yet{paused}.{label_text}"
    text = f"Scored {entry.score.value:.2f} against {entry.threshold:.2f}: {entry.score.why}."
    if entry.decision_id:
        text += " It was escalated."
    elif entry.meets_threshold:
        text += f" It will be escalated; {_explain_delay(runtime, db, entry.module, now)}."
    return text + label_text


def _explain_delay(runtime: Runtime, db: Db, name: str, now: datetime) -> str:
    _, delay = get_burst_status(db, name, runtime.resolved.modules[name], now)
    if not delay:
        return "the decision is due"
    reason, until = delay
    suffix = f" until {format_timestamp(until, now, runtime.config.timezone)}"
    return f"the module is {reason}{suffix if reason is DelayReason.COOLDOWN else ''}"
