"""A snapshot of the current state, read from the database without probing anything."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from datetime import datetime, tzinfo
from typing import Any

from ...models.common.text import format_count
from ...models.common.times import format_timestamp
from ...models.incidents.incident import CheckState, Incident, select_leads
from ...models.incidents.transitions import get_next_reminder
from ...models.notifications.notification import ChannelHealth
from ...store import alerts, incidents, pause_state
from ...store.checks import states
from ...store.config import CONFIG_ERROR
from ...store.incidents import SNOOZED_UNTIL
from ...store.notifications import outbox
from ...utils.pid_lock import get_running_pid
from ..brain.diagnostics import BrainHealth, get_brain_health
from ..briefing.diagnostics import CollectorStatus, get_collector_statuses
from ..pool import describe_pool_status, is_running
from ..runtime.context import Runtime
lazy from ..relevance import diagnostics as relevance


@dataclass(frozen=True)
class StatusSnapshot:
    now: datetime
    zone: tzinfo
    pid: int | None
    """The process id of `pulse up` on this machine."""
    is_running: bool
    """Whether `pulse up` or a worker runs the checks."""
    pool_status: str
    """The state of the hosts. Empty unless Pulse is deployed to a work pool."""
    checks: dict[str, CheckState]
    incidents: dict[str, Incident]
    """The open incidents, by check name."""
    hold_reasons: dict[str, str]
    """Why alerts are suppressed or deferred, by check name."""
    snoozed: dict[str, datetime]
    channels: dict[str, ChannelHealth]
    brain: BrainHealth
    paused: list[str]
    resume_times: dict[str, datetime]
    config_error: str | None
    modules: dict[str, str]
    """A summary of each module's labels and pending signals."""
    scoring_warnings: list[str]
    collectors: dict[str, CollectorStatus]

    @property
    def leads(self) -> list[Incident]:
        """The open incidents, with each group represented by its lead."""
        return select_leads(self.incidents.values())

    def iter_warnings(self) -> Iterator[str]:
        """Yield each condition that impairs monitoring or notifications."""
        if self.paused:
            ends = {name: format_timestamp(at, self.now, self.zone) for name, at in self.resume_times.items()}
            names = (f"{name} (until {ends[name]})" if name in ends else name for name in self.paused)
            yield f"Paused: {', '.join(names)}."
        if self.config_error:
            yield f"The last configuration edit was rejected. {self.config_error}"
        yield from self.scoring_warnings
        yield from (collector.warning for collector in self.collectors.values() if collector.warning)
        for name, channel in self.channels.items():
            if channel.error:
                waiting = (
                    f" {format_count(channel.pending, 'notification')} queued." if channel.pending else ""
                )
                state = "has failed" if channel.permanent else "is being retried"
                yield f"The channel {name} {state}: {channel.error.rstrip('.')}.{waiting}"
        for check, until in self.snoozed.items():
            yield f"{check} is snoozed until {self._format_time(until)}."
        for check in sorted(self.hold_reasons.keys() - self.incidents.keys()):
            yield f"An alert about {check} is suppressed: {self.hold_reasons[check]}."

    def format_incident_state(self, incident: Incident) -> str:
        """Describe an open incident's acknowledgement, snooze or next reminder."""
        parts = ["flapping"] if incident.flapping else []
        if incident.acked_at:
            parts.append("acknowledged")
        elif reason := self.hold_reasons.get(incident.check):
            parts.append(f"suppressed: {reason}")
        elif incident.snoozed_until and incident.snoozed_until > self.now:
            parts.append(f"snoozed until {self._format_time(incident.snoozed_until)}")
        elif due := get_next_reminder(incident):
            parts.append(f"next reminder {self._format_time(due)}")
        else:
            parts.append("no reminders")
        return "; ".join([*parts, *([f"note: {incident.note}"] if incident.note else [])])

    def iter_records(self) -> Iterator[dict[str, Any]]:
        """Yield the snapshot as flat objects, each with its `kind`."""
        process = {"running": self.is_running, "pid": self.pid, "paused": self.paused}
        workers = {"workers": self.pool_status} if self.pool_status else {}
        yield {"kind": "pulse", **process, "warnings": list(self.iter_warnings()), **workers}
        for state in self.checks.values():
            fields = state.model_dump(mode="json", exclude={"reading", "confirmation"})
            yield {"kind": "check", **fields, **state.reading.model_dump()}
        for incident in self.incidents.values():
            fields = incident.model_dump(exclude={"notified_conditions", "transitions", "recovery_delay_s"})
            yield {"kind": "incident", **fields, "state": self.format_incident_state(incident)}
        for channel in self.channels.values():
            yield {"kind": "channel", **channel.model_dump()}
        for name, summary in self.modules.items():
            yield {"kind": "module", "name": name, "summary": summary}
        for collector in self.collectors.values():
            yield {"kind": "collector", **collector.model_dump()}
        yield {"kind": "brain", **self.brain.model_dump()}

    def _format_time(self, timestamp: datetime) -> str:
        return format_timestamp(timestamp, self.now, self.zone)


def get_brief_status(runtime: Runtime, now: datetime) -> StatusSnapshot:
    """Return the current state for a list of all checks. A reading has only its status and message."""
    with runtime.store.read_transaction() as db:
        brief_states = states.get_brief_states(db)
    return replace(get_status(runtime, now, checks=()), checks=brief_states)


def get_status(runtime: Runtime, now: datetime, *, checks: Collection[str] | None = None) -> StatusSnapshot:
    """Return the current state. `checks` limits the checks whose state is loaded."""
    brain, resolved = get_brain_health(runtime, now), runtime.resolved
    pid, pool_status = get_running_pid(runtime.home), describe_pool_status(runtime)
    is_active = is_running(runtime)
    with runtime.store.read_transaction() as db:
        channel_health = {row.channel: row for row in outbox.list_channel_health(db)}
        return StatusSnapshot(
            now=now,
            zone=runtime.config.timezone,
            pid=pid,
            is_running=is_active,
            pool_status=pool_status,
            checks=states.get_states(db, checks),
            incidents={row.check: row for row in incidents.list_open(db)},
            hold_reasons={row.check: row.hold_reason for row in alerts.list_pending(db) if row.hold_reason},
            snoozed={check: until for check, until in SNOOZED_UNTIL.get_all(db).items() if until > now},
            channels={name: ChannelHealth(channel=name) for name in runtime.config.routes} | channel_health,
            brain=brain,
            paused=pause_state.list_paused(db),
            resume_times=pause_state.get_resume_times(db),
            config_error=CONFIG_ERROR.get(db),
            modules={name: relevance.format_module_summary(db, name) for name in resolved.modules},
            scoring_warnings=relevance.list_warnings(db) if resolved.modules or resolved.watch_dirs else [],
            collectors=get_collector_statuses(db, runtime.config),
        )
