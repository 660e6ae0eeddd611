"""The LLM's status, read from the database without importing Prefect or a provider's SDK."""

from datetime import datetime

from ...models.brain.budget import BudgetLedger, BudgetLimit
from ...models.brain.calls import Spend, format_usd
from ...models.brain.model_settings import DEFAULT_MODEL_NAME, NamedModel
from ...models.brain.settings import BrainSettings, RecordedSettings, parse_brain_settings
from ...models.common.base import Model
from ...store import Db
from ...store.brain import calls, state
from ..runtime.context import Runtime


class BrainHealth(Model):
    configured: bool
    model: str
    budget_usd: float
    month: Spend
    error: str = ""
    """Why calls fail or are blocked. Empty if the LLM is available."""
    retry_at: datetime | None = None
    failing_models: dict[str, str] = {}
    """The last error of each model that fails without making diagnoses unavailable, by name."""

    @property
    def summary(self) -> str:
        if not self.configured:
            return "not configured, so alerts have no diagnosis"
        spent = f"{self.model}, {format_usd(self.month.usd)} of {format_usd(self.budget_usd)} this month"
        problems = [f"unavailable: {self.error}"] if self.error else []
        problems += [f"the model {name} fails: {error}" for name, error in self.failing_models.items()]
        return "; ".join([spent, *problems])


def get_brain_health(runtime: Runtime, now: datetime) -> BrainHealth:
    table = runtime.config.brain
    parsed = parse_brain_settings(table)
    with runtime.store.read_transaction() as db:
        ledger = calls.load_ledger(db, now, runtime.config.timezone)
        recorded, marker = state.SETTINGS.get(db), state.EXCEEDED_LIMIT.get(db) or ""
        # This process may lack the service's environment, and can't read a saved Block.
        configured = parsed.is_configured or bool(recorded) or "block" in table or "api_key" in table
        settings = recorded if recorded and "block" in table else RecordedSettings.from_settings(parsed)
        routing = recorded or settings
        names = dict.fromkeys([DEFAULT_MODEL_NAME, *routing.used_models])
        outages = {name: outage for name in names if (outage := state.get_outage_key(name).get(db))}
    diagnosis_models = routing.diagnosis_models or (DEFAULT_MODEL_NAME,)
    if (default_outage := outages.get(DEFAULT_MODEL_NAME)) and not default_outage.fingerprint:
        diagnosis_models = (DEFAULT_MODEL_NAME,)  # `[brain]` itself failed to load
    marker, *blocked_model = marker.split("\n", 2)
    limits = (limit for limit in BudgetLimit if marker == _build_limit_marker(limit, settings, ledger))
    error, retry_at = "", None
    if active_limit := next(limits, None):
        error = active_limit.format_reason(settings, *(blocked_model or (settings.model, "brain")))
    elif all(name in outages for name in diagnosis_models):
        outage = outages.pop(min(diagnosis_models, key=lambda name: outages[name].until))
        if now < outage.until:
            error, retry_at = outage.last_error, outage.until
        else:
            error = f"{outage.last_error} (at the last call; the next alert retries)"
    failing_names = [name for name in routing.used_models if name in outages]
    return BrainHealth(
        configured=configured,
        model=settings.diagnosis_model_id or settings.model,
        budget_usd=settings.monthly_budget_usd,
        month=ledger.month,
        error=error if configured else "",
        retry_at=retry_at,
        failing_models={name: outages[name].last_error for name in failing_names},
    )


def record_settings(db: Db, settings: BrainSettings) -> None:
    """Store the LLM settings of this process, or delete them if no LLM is configured."""
    if settings.is_configured:
        state.SETTINGS.put(db, RecordedSettings.from_settings(settings))
    else:
        state.SETTINGS.delete(db)


def record_limit(
    db: Db, limit: BudgetLimit | None, settings: BrainSettings, model: NamedModel, ledger: BudgetLedger
) -> None:
    """Store the `limit` that blocked an incident's call, since recomputing it would load the price list."""
    if limit:
        marker = _build_limit_marker(limit, RecordedSettings.from_settings(settings), ledger)
        state.EXCEEDED_LIMIT.put(db, f"{marker}\n{model.settings.model}\n{model.key_path}")
    else:
        state.EXCEEDED_LIMIT.delete(db)


def _build_limit_marker(limit: BudgetLimit, settings: RecordedSettings, ledger: BudgetLedger) -> str:
    """Return a string that stays the same for as long as `limit` applies."""
    period = f"{ledger.now:%Y-%m}" if limit is BudgetLimit.MONTH else f"{ledger.now:%F}"
    return f"{limit}/{period}/{settings.model}/{settings.monthly_budget_usd:g}/{settings.max_calls_per_day}"
