"""Records labels from the command line, chat and Python."""

from collections.abc import Sequence
from datetime import datetime

from ...models.common.base import PulseError
from ...models.common.config_errors import format_suggestion
from ...models.common.masking import mask_secrets
from ...models.common.text import format_count
from ...models.relevance.escalation import ScoredSignal
from ...models.relevance.scores import HISTORY_LENGTH, TrainingExample
from ...models.signals.event import SignalEvent
from ...store import Db, events
from ...store.relevance import decisions, labels
from ...store.signals import queue
from ..config.resolved_config import ResolvedConfig
from ..signals.diagnostics import resolve_locations

_MAX_ID = 2**63 - 1
_SEARCH_LIMIT = 100


def resolve_target(db: Db, resolved: ResolvedConfig, target: str) -> list[ScoredSignal]:
    """Return the signals of `target`: a signal ID, a module's latest decision, or a path's latest change."""
    if target in resolved.modules:
        if not (decision := decisions.get_latest_decision(db, target)):
            raise PulseError(f"module {target} has no decision yet; `pulse signals` lists its scores")
        return list_decision_signals(db, decision.id)
    if (digits := target.removeprefix("#")).isdecimal():
        entry = queue.get_signal(db, int(digits)) if len(digits) < len(str(_MAX_ID)) else None
        if not entry or entry.module == queue.NO_MODULE:
            raise PulseError(f"there is no signal {digits}; `pulse signals` lists them")
        return [entry]
    if entries := list_latest_by_location(db, resolved, target):
        return entries
    hint = "" if "/" in target or "." in target else format_suggestion(target, resolved.modules)
    hint = hint or "; `pulse why PATH` explains why"
    raise PulseError(f"{target!r} is neither a module nor the location of a signal{hint}")


def list_latest_by_location(db: Db, resolved: ResolvedConfig, location: str) -> list[ScoredSignal]:
    """Return each module's latest signal from `location`, with or without a trailing slash."""
    stripped = mask_secrets(location).rstrip("/")
    variants = {stripped, f"{stripped}/", *resolve_locations(resolved, location)}
    latest = (queue.list_latest(db, 1, module=name, locations=variants) for name in resolved.modules)
    return [entry for entries in latest for entry in entries]


def list_decision_signals(db: Db, decision_id: int) -> list[ScoredSignal]:
    """Return only the signals that the decision's notification showed, since the user saw no others."""
    decision = decisions.get_decision(db, decision_id)
    signal_ids = decision.signal_ids if decision else ()
    if not (entries := [entry for signal_id in signal_ids if (entry := queue.get_signal(db, signal_id))]):
        raise PulseError("the signals of that decision are no longer stored")
    return entries


def label_signals(
    db: Db, entries: Sequence[ScoredSignal], useful: bool, *, by: str, now: datetime
) -> list[str]:
    """Label `entries`, replacing earlier labels, and return one message per module."""
    messages: list[str] = []
    for module in dict.fromkeys(item.module for item in entries):
        module_entries = sorted((item for item in entries if item.module == module), key=lambda item: item.id)
        changed = [item for item in module_entries if item.useful != useful]
        for entry in changed:
            history = tuple(queue.list_preceding(db, module, entry.id, HISTORY_LENGTH))
            example = TrainingExample(signal=entry.signal, before=history, useful=useful)
            labels.add_label(db, module, example, entry, now)
        count = len(module_entries)
        description = f'"{module_entries[0].headline}"' if count == 1 else format_count(count, "signal")
        if changed:
            messages.append(_record_label_event(db, module, description, useful, by, now))
        else:
            messages.append(f"{module}: {description} already labelled as {format_label(useful)}.")
    return messages


def label_event(db: Db, module: str, event: SignalEvent, useful: bool, *, by: str, now: datetime) -> None:
    """Label an `event` from a program, which need not be in the signal queue."""
    stored = queue.list_latest(db, _SEARCH_LIMIT, module=module, locations=[event.location])
    if matches := [entry for entry in stored if entry.signal == event]:
        label_signals(db, matches[:1], useful, by=by, now=now)
    else:
        labels.delete_unlinked_labels(db, module, event, _SEARCH_LIMIT)
        labels.add_label(db, module, TrainingExample(signal=event, useful=useful), None, now)
        _record_label_event(db, module, f'"{event.delta_type} {event.location}"', useful, by, now)


def format_label(useful: bool) -> str:
    return "useful" if useful else "noise"


def _record_label_event(db: Db, module: str, description: str, useful: bool, by: str, now: datetime) -> str:
    text = f"{module}: labelled {description} as {format_label(useful)}, from {by}."
    events.add_event(db, "label.added", module, text, now, useful=useful, by=by)
    return text
