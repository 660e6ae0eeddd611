"""Records the start and the end of a model's outage."""

from datetime import datetime

from ...models.alerts.alert import SELF_CHECK_NAME
from ...models.brain.calls import ModelCall
from ...models.brain.errors import ModelCallError
from ...models.brain.model_settings import DEFAULT_MODEL_NAME, NamedModel
from ...models.brain.outages import apply_failure
from ...models.common.times import format_duration, get_utc_now
from ...store import Db, alerts, events
from ...store.brain import state
from ..runtime.context import Runtime

BRAIN_SUBJECT = "brain"
"""The subject of events about the LLM itself, as in `pulse why brain`."""


def record_outage(
    db: Db, runtime: Runtime, failure: ModelCallError, model: NamedModel | None, hint: str
) -> None:
    """Start or extend the backoff of `model`, which is None if `[brain]` failed to load."""
    now, name = get_utc_now(), model.name if model else DEFAULT_MODEL_NAME
    outage_key = state.get_outage_key(name)
    outage = apply_failure(outage_key.get(db), failure, model.settings.fingerprint if model else "", now)
    outage_key.put(db, outage)
    label = _format_model_label(name)
    text = f"LLM calls{label} are suspended for {format_duration(outage.until - now)}: {failure}."
    subjects = (BRAIN_SUBJECT, SELF_CHECK_NAME)
    events.add_event(
        db, "brain.out", subjects, text, now, reason=failure.reason, until=outage.until, model=name
    )
    # One alert covers all outages of a model that start on the same day for the same reason.
    key = f"brain/out/{outage.since.astimezone(runtime.config.timezone):%F}/{outage.initial_reason}{label}"
    alerts.add_internal_alert(db, key, f"LLM unavailable{label}: {failure}. {hint}", now)


def record_success(db: Db, call: ModelCall, model_name: str, now: datetime) -> None:
    default_outage = state.OUTAGE.get(db)
    had_load_failure = default_outage and not default_outage.fingerprint
    for name in {model_name, DEFAULT_MODEL_NAME} if had_load_failure else {model_name}:
        outage_key = state.get_outage_key(name)
        outage = outage_key.get(db)
        # A call that started before the outage proves no recovery, and must not cancel a Retry-After.
        if outage and call.started_at >= outage.since:
            outage_key.delete(db)
            text = (
                f"The LLM{_format_model_label(name)} recovered after {format_duration(now - outage.since)}."
            )
            events.add_event(db, "brain.back", (BRAIN_SUBJECT, SELF_CHECK_NAME), text, now, model=name)


def _format_model_label(model_name: str) -> str:
    return "" if model_name == DEFAULT_MODEL_NAME else f" (model {model_name})"
