"""The budget limits for LLM calls. Months and days are in the configured time zone."""

from calendar import monthrange
from collections.abc import Sequence
from datetime import UTC, datetime, time, tzinfo
from enum import StrEnum

from ..common.base import Model
from ..common.text import format_count
from .calls import Reservation, Spend, format_usd
from .settings import BrainSettings, RecordedSettings

ROUTINE_FRACTION = 0.5
"""The fraction of the daily budget for routine calls. The rest is reserved for incidents."""


def get_day_start(now: datetime, zone: tzinfo) -> datetime:
    return datetime.combine(now.astimezone(zone).date(), time(), zone)


def get_month_start(now: datetime, zone: tzinfo) -> datetime:
    return get_day_start(now, zone).replace(day=1)


class BudgetLimit(StrEnum):
    MONTH = "month"
    ROUTINE_SHARE = "routine share"
    CALLS = "calls"
    ROUTINE_CALLS = "routine calls"
    UNKNOWN_MODEL = "unknown model"
    """The server at `base_url` has not responded yet, so any model may be behind it."""

    @property
    def is_routine(self) -> bool:
        return self in (BudgetLimit.ROUTINE_SHARE, BudgetLimit.ROUTINE_CALLS)

    def format_reason(self, settings: BrainSettings | RecordedSettings, model: str, key_path: str) -> str:
        """Return why a call to `model` is blocked. `key_path` is the model's table."""
        budget = format_usd(settings.monthly_budget_usd)
        cap = format_count(settings.max_calls_per_day, "call")
        return {
            BudgetLimit.MONTH: f"another call could exceed this month's budget of {budget}",
            BudgetLimit.ROUTINE_SHARE: f"another call could exceed half of today's share of {budget}",
            BudgetLimit.CALLS: f"{model} has no known price, and today's cap of {cap} is reached",
            BudgetLimit.ROUTINE_CALLS: f"the routine half of today's cap of {cap} is reached",
            BudgetLimit.UNKNOWN_MODEL: f"the server at {key_path}.base_url may use a more expensive model, "
            f"whose first call could exceed this month's budget of {budget}",
        }[self]

    @property
    def hint(self) -> str:
        routine = "Incidents are still diagnosed, and routine calls resume each day."
        return {
            BudgetLimit.MONTH: "Alerts are sent without a diagnosis until next month, "
            "or until you raise brain.monthly_budget_usd.",
            BudgetLimit.ROUTINE_SHARE: f"{routine} For more, raise brain.monthly_budget_usd.",
            BudgetLimit.CALLS: "Alerts are sent without a diagnosis until tomorrow. "
            "For more, raise brain.max_calls_per_day or set the model's prices.",
            BudgetLimit.ROUTINE_CALLS: f"{routine} For more, raise brain.max_calls_per_day.",
            BudgetLimit.UNKNOWN_MODEL: "Alerts are sent without a diagnosis until you set "
            "the model's input_usd_per_mtok and output_usd_per_mtok, or raise brain.monthly_budget_usd.",
        }[self]


class BudgetLedger(Model):
    """The amounts spent or reserved as of `now`."""

    now: datetime
    """In the configured time zone."""
    month: Spend = Spend()
    today: Spend = Spend()
    routine_today: Spend = Spend()
    exempt_calls: int = 0
    """Today's calls to other models with a known price, which do not count toward `max_calls_per_day`."""
    exempt_routine_calls: int = 0

    @property
    def days_in_month(self) -> int:
        return monthrange(self.now.year, self.now.month)[1]

    def get_daily_budget(self, budget_usd: float) -> float:
        """Return the budget that remained at the start of today, divided by the remaining days."""
        remaining = budget_usd - (self.month.usd - self.today.usd)
        return max(remaining, 0) / (self.days_in_month - self.now.day + 1)

    @property
    def projected_usd(self) -> float:
        """The month's cost at the average daily rate so far. Today counts as a full day."""
        return self.month.usd / self.now.day * self.days_in_month

    def without_reservations(self, reservations: Sequence[Reservation]) -> BudgetLedger:
        """Return the ledger as it would be if the calls of `reservations` cost nothing."""
        month_start, day_start = (
            get(self.now, self.now.tzinfo or UTC) for get in (get_month_start, get_day_start)
        )
        month, today, routine_today = self.month, self.today, self.routine_today
        for item in reservations:
            refund = Spend(usd=-item.usd)
            if item.started_at >= month_start:
                month += refund
            if item.started_at >= day_start:
                today += refund
                routine_today += refund if item.routine else Spend()
        return self.model_copy(update={"month": month, "today": today, "routine_today": routine_today})

    def find_exceeded_limit(
        self, settings: BrainSettings, max_usd: float | None, *, routine: bool
    ) -> BudgetLimit | None:
        """Return the limit that blocks a call that may cost `max_usd`, which is None for an unknown price."""
        budget = settings.monthly_budget_usd
        if max_usd is None:
            if self.month.usd >= budget:
                return BudgetLimit.MONTH
            if self.today.calls - self.exempt_calls >= settings.max_calls_per_day:
                return BudgetLimit.CALLS
            routine_calls = self.routine_today.calls - self.exempt_routine_calls
            if routine and routine_calls + 1 > settings.max_calls_per_day * ROUTINE_FRACTION:
                return BudgetLimit.ROUTINE_CALLS
        elif max_usd > 0:
            if self.month.usd + max_usd > budget:
                return BudgetLimit.MONTH
            routine_budget = self.get_daily_budget(budget) * ROUTINE_FRACTION
            if routine and self.routine_today.usd + max_usd > routine_budget:
                return BudgetLimit.ROUTINE_SHARE
        return None
