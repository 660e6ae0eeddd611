"""Decides when a module's high scores become an escalation decision, and formats its alert."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from enum import StrEnum

from ..alerts.alert import Alert
from ..checks.readings import Status
from ..common.base import Model
from ..common.masking import Masked
from ..common.text import format_count, truncate_text
from ..common.times import MINUTE, SECOND
from ..incidents.incident import Transition
from ..signals.event import SignalEvent
from .module import Module
from .scores import Score

BURST_QUIET_PERIOD = SECOND / 2
"""A burst ends after this long without a new high score."""
MAX_BURST_DURATION = MINUTE
"""A longer burst is decided after this time, and its remainder waits for the cooldown."""
MAX_SIGNALS_SHOWN = 10
_MAX_HEADLINE_LENGTH = 300


class ScoredSignal(Model):
    """One module's copy of a signal. `score` is None until it is scored, `useful` until it is labelled."""

    id: int
    module: str
    signal: SignalEvent
    received_at: datetime
    score: Score | None = None
    threshold: float | None = None
    """The module's threshold at the time of scoring."""
    decision_id: int | None = None
    useful: bool | None = None

    @property
    def meets_threshold(self) -> bool:
        return self.score is not None and self.threshold is not None and self.score.value >= self.threshold

    @property
    def headline(self) -> str:
        signal = self.signal
        detail = signal.features.get("key") if signal.source == "memory" else signal.text
        line = f"{signal.delta_type} {signal.location}" + (f": {detail}" if detail else "")
        return truncate_text(" ".join(line.split()), _MAX_HEADLINE_LENGTH)


class EscalationDecision(Model):
    module_id: str
    question: Masked
    """The module's `question_template`, filled in from the signal with the highest score."""
    confidence: float
    """That signal's score."""
    triggering_events: list[SignalEvent]
    """The ten signals with the highest scores, highest first."""
    should_escalate: bool = True
    event_count: int = 1
    """The number of signals that the decision covers."""
    signal_ids: tuple[int, ...] = ()
    """The IDs of `triggering_events`, as `pulse signals` lists them."""
    decided_at: datetime
    id: int = 0


@dataclass(frozen=True)
class Burst:
    """Aggregates of a module's high scores that no decision covers yet. Its memory use is constant."""

    size: int
    first_scored_at: datetime
    last_received_at: datetime
    has_unscored: bool


class DelayReason(StrEnum):
    COOLDOWN = "in its cooldown"
    BURST = "waiting for the burst to end"


def get_decision_delay(
    burst: Burst, last_decided_at: datetime | None, cooldown: timedelta, now: datetime, *, gather: bool = True
) -> tuple[DelayReason, datetime] | None:
    """Return why and until when the decision is deferred, or None if it is due.

    A timestamp after `now` means that the clock was set back, and defers nothing.
    """
    if last_decided_at and last_decided_at <= now < last_decided_at + cooldown:
        return DelayReason.COOLDOWN, last_decided_at + cooldown
    if not gather or not burst.first_scored_at <= now < burst.first_scored_at + MAX_BURST_DURATION:
        return None
    if burst.has_unscored:
        return DelayReason.BURST, now + BURST_QUIET_PERIOD
    if burst.last_received_at <= now < burst.last_received_at + BURST_QUIET_PERIOD:
        return DelayReason.BURST, burst.last_received_at + BURST_QUIET_PERIOD
    return None


def build_decision(
    name: str, module: Module, top_entries: Sequence[ScoredSignal], burst_size: int, now: datetime
) -> EscalationDecision:
    """Build the decision for a burst whose highest scores are `top_entries`, highest first."""
    return EscalationDecision(
        module_id=name,
        question=module.format_question(name, top_entries[0].signal),
        confidence=top_entries[0].score.value if top_entries[0].score else 0,
        triggering_events=[entry.signal for entry in top_entries],
        event_count=burst_size,
        signal_ids=tuple(entry.id for entry in top_entries),
        decided_at=now,
    )


def build_decision_alert(
    decision: EscalationDecision, top_entries: Sequence[ScoredSignal], channel: str | None
) -> Alert:
    """Build the decision's alert. It has no `cause`, so no earlier diagnosis is reused for it."""
    top_score = next(entry.score for entry in top_entries if entry.score)
    lines = [f"#{item.id}  {item.score.value:.2f}  {item.headline}" for item in top_entries if item.score]
    if omitted_count := decision.event_count - len(top_entries):
        lines.append(f"and {format_count(omitted_count, 'more signal')}")
    has_several = decision.event_count > 1
    prefix = f"The highest of {decision.event_count:,} signals scored" if has_several else "Scored"
    return Alert(
        key=f"decision/{decision.id}/{decision.decided_at.timestamp()}",
        check=decision.module_id,
        transition=Transition.RELEVANT,
        severity=Status.WARN,
        summary=f"{decision.question}\n{prefix} {decision.confidence:.2f}: {top_score.why}.",
        quote="\n".join(lines),
        raised_at=decision.decided_at,
        part=str(decision.id),
        needs_diagnosis=True,
        prompt=decision.question,
        channel=channel,
    )
