"""Turns each module's high scores into a decision and its alert, in one transaction."""

from datetime import datetime
from math import inf

from ...models.common.times import get_utc_now
from ...models.relevance import escalation
from ...models.relevance.escalation import Burst, DelayReason, get_decision_delay
from ...models.relevance.module import Module
from ...store import Db, alerts
from ...store.relevance import decisions
from ...store.signals import queue
from ..runtime.context import Runtime


def escalate_signals(runtime: Runtime, now: datetime | None = None, *, gather: bool = True) -> float:
    """Record the due decisions, and return the seconds until the next. `gather` waits for bursts to end."""
    now, next_due_s = now or get_utc_now(), inf
    for name, module in runtime.resolved.modules.items():
        with runtime.store.read_transaction() as db:
            burst, delay = get_burst_status(db, name, module, now, gather=gather)
        if delay:
            next_due_s = min(next_due_s, (delay[1] - now).total_seconds())
        elif burst:
            with runtime.store.write_transaction() as db:
                burst, delay = get_burst_status(db, name, module, now, gather=gather)
                if burst and not delay:
                    _record_decision(db, name, module, burst, now)
    return next_due_s


def list_modules_in_cooldown(runtime: Runtime) -> list[str]:
    """Return the modules whose decision is deferred by their cooldown."""
    modules, now = runtime.resolved.modules.items(), get_utc_now()
    with runtime.store.read_transaction() as db:
        return [name for name, module in modules if get_burst_status(db, name, module, now, gather=False)[1]]


def get_burst_status(
    db: Db, name: str, module: Module, now: datetime, *, gather: bool = True
) -> tuple[Burst | None, tuple[DelayReason, datetime] | None]:
    """Return the module's undecided burst, and why and until when its decision is deferred."""
    if not (burst := queue.get_burst(db, name)):
        return None, None
    last = decisions.get_latest_decision(db, name)
    return burst, get_decision_delay(burst, last and last.decided_at, module.cooldown, now, gather=gather)


def _record_decision(db: Db, name: str, module: Module, burst: Burst, now: datetime) -> None:
    entries = queue.list_top_of_burst(db, name, escalation.MAX_SIGNALS_SHOWN)
    decision = decisions.add_decision(db, escalation.build_decision(name, module, entries, burst.size, now))
    queue.close_burst(db, name, decision.id)
    alerts.add_alert(db, escalation.build_decision_alert(decision, entries, module.channel))
