"""Accounting for LLM calls: the budget reservation before a call, and its cost after it."""

from dataclasses import dataclass
from datetime import datetime
from hashlib import sha256
from time import monotonic
from typing import Any

from ...models.brain.budget import BudgetLedger, BudgetLimit
from ...models.brain.calls import CallState, ModelCall, Reservation
from ...models.brain.errors import ModelCallError, ModelErrorReason, merge_failures
from ...models.brain.model_settings import NamedModel
from ...models.brain.settings import FALLBACK_MAX_TOKENS, BrainSettings
from ...models.brain.transcript import AssistantMessage
from ...models.common.base import PulseError
from ...models.common.times import format_duration, get_utc_now
from ...store import Db, alerts
from ...store.brain import calls, state
from ..runtime.context import Runtime
from .diagnostics import record_limit, record_settings
from .outages import record_outage, record_success
from .prices import WORST_CASE_PRICES, compute_cost, estimate_max_cost
from .reservations import add_reservation, list_reservations, remove_reservation, wait_for_settlement
lazy from ...blocks.brain import Brain

_NO_DIAGNOSIS_HINT = "Alerts are sent without a diagnosis, and Pulse will retry."


def get_brain(runtime: Runtime) -> Brain:
    """Return the configured `Brain`. Raise `ModelCallError` if none is configured or it fails to load."""
    try:
        brain = runtime.resolved.brain
    except PulseError as error:
        failure = ModelCallError(ModelErrorReason.ERROR, f"failed to load [brain]: {error}")
        with runtime.store.write_transaction() as db:
            record_outage(db, runtime, failure, None, _NO_DIAGNOSIS_HINT)
        raise failure from None
    if not brain.is_configured:
        with runtime.store.write_transaction() as db:
            record_settings(db, brain)
        raise ModelCallError(ModelErrorReason.NO_MODEL, "no LLM is configured")
    return brain


def check_limits(runtime: Runtime, brain: BrainSettings, purpose: str, system: str, *, routine: bool) -> None:
    """Raise `ModelCallError` if no model for `purpose` can be called now. Nothing is reserved."""
    failures: dict[str, ModelCallError] = {}
    for meter in build_meters(runtime, brain, purpose):
        try:
            return meter.check_limits({"system": system}, routine=routine)
        except ModelCallError as error:
            failures[meter.model.name] = error
    raise merge_failures(failures)


def build_meters(runtime: Runtime, brain: BrainSettings, purpose: str) -> list[UsageMeter]:
    """Return a meter for each model to try for `purpose`, in order. Raise `ModelCallError` if none exists."""
    if not (models := brain.select_models(purpose)):
        raise ModelCallError(ModelErrorReason.NO_MODEL, f"no LLM is configured for the purpose {purpose}")
    return [
        UsageMeter(runtime, brain, model, fallback_name=fallback.name if fallback else "")
        for model, fallback in zip(models, [*models[1:], None], strict=True)
    ]


@dataclass(frozen=True)
class _CostEstimate:
    """The maximum cost of `request`."""

    request: dict[str, Any]
    max_costs: list[float | None]
    """With the configured model, and with each one that a proxy substituted. None is an unknown price."""
    worst_case_usd: float | None
    """At `WORST_CASE_PRICES`. None unless the request goes to a proxy that has not responded yet."""

    @property
    def max_usd(self) -> float | None:
        return max((usd for usd in self.max_costs if usd is not None), default=None)

    def find_exceeded_limit(
        self, ledger: BudgetLedger, settings: BrainSettings, *, routine: bool
    ) -> BudgetLimit | None:
        for usd in self.max_costs:
            if limit := ledger.find_exceeded_limit(settings, usd, routine=routine):
                return limit
        # The worst case exceeds the default routine share, so only the monthly budget applies to it.
        if self.worst_case_usd and ledger.find_exceeded_limit(settings, self.worst_case_usd, routine=False):
            return BudgetLimit.UNKNOWN_MODEL
        return None


@dataclass(frozen=True)
class UsageMeter:
    """Meters the calls to one model against the budget that all models share."""

    runtime: Runtime
    settings: BrainSettings
    model: NamedModel
    fallback_name: str = ""
    """The model that is tried if this one fails."""
    is_probe: bool = False
    """Whether the calls only test the model. They obey the budget, ignore a backoff, and raise no alert."""

    def check_limits(self, request: dict[str, Any], *, routine: bool) -> None:
        """Raise the `ModelCallError` that `reserve_call` would raise, without reserving anything."""
        estimates = self._estimate_costs({"max_tokens": self.model.settings.max_tokens} | request)
        with self.runtime.store.write_transaction() as db:
            selected = self._select_estimate(db, estimates, get_utc_now(), routine=routine, can_wait=True)
        if isinstance(selected, ModelCallError):
            raise selected

    def reserve_call(
        self, request: dict[str, Any], purpose: str, wake_id: int | None, *, routine: bool
    ) -> tuple[ModelCall, dict[str, Any]]:
        """Reserve the maximum cost of `request`. Raise `ModelCallError` if the call must not start.

        Return the call and the request to send, whose `max_tokens` may be reduced to fit the budget. If only
        the reservations of calls in flight block it, wait for them, for up to the model's `timeout`.
        """
        deadline_s = monotonic() + self.model.settings.timeout.total_seconds()
        while True:
            estimates = self._estimate_costs(request)
            with self.runtime.store.write_transaction() as db:
                now, can_wait = get_utc_now(), monotonic() < deadline_s
                selected = self._select_estimate(db, estimates, now, routine=routine, can_wait=can_wait)
                if isinstance(selected, _CostEstimate):
                    call = ModelCall(
                        started_at=now,
                        purpose=purpose,
                        routine=routine,
                        model=self.model.settings.model,
                        usd=selected.max_usd,
                        wake_id=wake_id,
                    )
                    return self._add_call(db, call, selected.worst_case_usd), selected.request
            if isinstance(selected, ModelCallError):
                raise selected
            wait_for_settlement(self.runtime.store, selected, deadline_s)

    def record_failure(self, call: ModelCall, failure: ModelCallError, *, is_outage: bool = True) -> None:
        """Release the reservation of a call without a reply unless it may be billed, and start a backoff."""
        if not failure.maybe_billed:
            call = call.model_copy(update={"state": CallState.REJECTED, "usd": 0})
        with self.runtime.store.write_transaction() as db:
            calls.update_call(db, call)
            remove_reservation(db, call)
            if is_outage and not self.is_probe:
                record_outage(db, self.runtime, failure, self.model, self._format_outage_hint())

    def record_reply(self, call: ModelCall, reply: AssistantMessage, *, alert_on_error: bool) -> ModelCall:
        """Replace the reservation with the actual cost. Even an unusable reply ends an outage."""
        if reply.tokens:
            actual = {
                "state": CallState.SETTLED,
                "usd": compute_cost(self.model.settings, reply.tokens, reply.model),
                "input_tokens": reply.tokens.input,
                "output_tokens": reply.tokens.output,
            }
            call = call.model_copy(update=actual)
        now, error = get_utc_now(), reply.get_error(self.model.key_path)
        with self.runtime.store.write_transaction() as db:
            calls.update_call(db, call)
            remove_reservation(db, call)
            self._record_responding_model(db, reply.model if call.usd else "")
            if self.is_probe:
                return call
            if error or not reply.needs_next_turn:
                record_success(db, call, self.model.name, now)
            if error and alert_on_error and not is_benign_empty_reply(reply, routine=call.routine):
                month = f"{now.astimezone(self.runtime.config.timezone):%Y-%m}"
                key = f"brain/reply/{month}/{call.purpose}/{error.reason}"
                summary = f"An LLM call ({call.purpose}) failed: {error}. Other calls are not affected."
                alerts.add_internal_alert(db, key, summary, now)
        return call

    def record_truncation(self, problem: str) -> None:
        """Alert once a month that the server dropped part of a prompt."""
        now = get_utc_now()
        key = f"brain/truncated/{now.astimezone(self.runtime.config.timezone):%Y-%m}/{self.model.name}"
        with self.runtime.store.write_transaction() as db:
            alerts.add_internal_alert(db, key, f"The LLM did not get all the evidence: {problem}.", now)

    def _add_call(self, db: Db, call: ModelCall, worst_case_usd: float | None) -> ModelCall:
        """Store `call`, and return it with its id. `worst_case_usd` applies until its outcome is recorded."""
        row = call
        if worst_case_usd:
            row = call.model_copy(update={"usd": max(worst_case_usd, call.usd or 0), "routine": False})
        row = calls.add_call(db, row)
        add_reservation(db, row, self.model.settings.timeout)
        return call.model_copy(update={"id": row.id})

    def _format_outage_hint(self) -> str:
        if self.fallback_name:
            return f"Pulse falls back to the model {self.fallback_name}, and will retry."
        if any(model.name == self.model.name for model in self.settings.select_models("diagnosis")):
            return _NO_DIAGNOSIS_HINT
        return "Diagnoses use another model, and Pulse will retry."

    def _estimate_costs(self, request: dict[str, Any]) -> list[_CostEstimate]:
        """Return an estimate for `request`, and for each halving of its `max_tokens`, highest first."""
        settings = self.model.settings
        with self.runtime.store.read_transaction() as db:
            substitutes = self._get_substitutes(db)
        is_model_unknown = substitutes is None and settings.base_url and settings.input_usd_per_mtok is None
        worst_case = settings.model_copy(update=WORST_CASE_PRICES) if is_model_unknown else None
        models, variants = [settings.model, *(substitutes or ())], [request]
        while (max_tokens := variants[-1]["max_tokens"]) > FALLBACK_MAX_TOKENS:
            variants.append(request | {"max_tokens": max(max_tokens // 2, FALLBACK_MAX_TOKENS)})
        return [
            _CostEstimate(
                variant,
                [estimate_max_cost(settings, variant, model) for model in models],
                estimate_max_cost(worst_case, variant) if worst_case else None,
            )
            for variant in variants
        ]

    def _get_substitutes(self, db: Db) -> list[str] | None:
        """Return the models that the server substituted this month, or None if it has not responded."""
        return (state.SUBSTITUTES.get(db) or {}).get(self._get_substitute_key())

    def _record_responding_model(self, db: Db, model: str) -> None:
        known = self._get_substitutes(db)
        new_models = {model} - {"", self.model.settings.model, *(known or ())}
        if known is None or new_models:
            key = self._get_substitute_key()
            month = key.rpartition("/")[2]
            stored = state.SUBSTITUTES.get(db) or {}
            current = {other: models for other, models in stored.items() if other.endswith(month)}
            state.SUBSTITUTES.put(db, current | {key: [*(known or ()), *new_models]})

    def _get_substitute_key(self) -> str:
        """Return a key that changes monthly, or one fallback would inflate every later reservation."""
        settings = self.model.settings
        url_hash = sha256(str(settings.base_url).encode()).hexdigest()[:12]  # it may contain a secret
        now = get_utc_now().astimezone(self.runtime.config.timezone)
        return f"{url_hash}/{settings.model}/{now:%Y-%m}"

    def _select_estimate(
        self, db: Db, estimates: list[_CostEstimate], now: datetime, *, routine: bool, can_wait: bool
    ) -> _CostEstimate | list[Reservation] | ModelCallError:
        """Return the first estimate within the limits, or if `can_wait`, the reservations that block it.

        An error is returned rather than raised, so that its alert commits.
        """
        model = self.model
        if not self.is_probe:
            record_settings(db, self.settings)
            outage = state.get_outage_key(model.name).get(db)
            if outage and outage.is_backing_off(model.settings.fingerprint, now):
                message = f"backing off for {format_duration(outage.until - now)} after: {outage.last_error}"
                return ModelCallError(ModelErrorReason.BACKING_OFF, message)
        unpriced_model = model.settings.model if None in estimates[0].max_costs else None
        ledger = calls.load_ledger(db, now, self.runtime.config.timezone, unpriced_model)
        limits = [
            estimate.find_exceeded_limit(ledger, self.settings, routine=routine) for estimate in estimates
        ]
        limit = limits[-1]
        if limit and can_wait and (reservations := list_reservations(db, now)):
            settled = ledger.without_reservations(reservations)
            if not estimates[-1].find_exceeded_limit(settled, self.settings, routine=routine):
                return reservations
        if not routine and not self.is_probe:
            record_limit(db, None if self.fallback_name else limit, self.settings, model, ledger)
        if limit is None:
            return estimates[limits.index(None)]
        message = limit.format_reason(self.settings, model.settings.model, model.key_path)
        budget, cap = self.settings.monthly_budget_usd, self.settings.max_calls_per_day
        if budget and cap and not self.is_probe:  # a limit of zero is deliberate, and needs no alert
            scope = "Routine LLM" if limit.is_routine else "LLM"
            key = f"brain/{limit}/{ledger.now:%Y-%m}/{budget}/{cap}"
            summary = f"{scope} calls have stopped: {message}. {limit.hint}"
            if self.fallback_name:
                key += f"/{model.name}"
                summary = (
                    f"{scope} calls fall back from the model {model.name} to {self.fallback_name}: {message}."
                )
            alerts.add_internal_alert(db, key, summary, now)
        return ModelCallError(ModelErrorReason.BUDGET, message)


def is_benign_empty_reply(reply: AssistantMessage, *, routine: bool) -> bool:
    """Return whether a routine call had nothing to report, which needs no alert and no fallback."""
    error = reply.get_error()
    return routine and error is not None and error.reason is ModelErrorReason.EMPTY and not reply.is_truncated
