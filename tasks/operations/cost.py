"""LLM spend in the current month."""

from dataclasses import dataclass
from datetime import datetime

from ...models.brain.budget import BudgetLedger, get_month_start
from ...models.brain.calls import DaySpend, Spend
from ...store.brain import calls
from ..brain.diagnostics import BrainHealth, get_brain_health
from ..runtime.context import Runtime


@dataclass(frozen=True)
class CostReport:
    health: BrainHealth
    ledger: BudgetLedger
    days: list[DaySpend]
    purposes: dict[str, Spend]

    @property
    def remaining_usd(self) -> float:
        return max(self.health.budget_usd - self.ledger.month.usd, 0)


def get_cost_report(runtime: Runtime, now: datetime) -> CostReport:
    zone, health = runtime.config.timezone, get_brain_health(runtime, now)
    start = get_month_start(now, zone)
    with runtime.store.read_transaction() as db:
        ledger = calls.load_ledger(db, now, zone)
        return CostReport(health, ledger, calls.sum_by_day(db, start, zone), calls.sum_by_purpose(db, start))
