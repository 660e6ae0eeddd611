"""Records the result of a run, and reports it in its incident's thread."""

from datetime import datetime

from ...models.actions.formatting import build_result_section
from ...models.actions.runs import ActionRun, RunState, VerificationResult
from ...models.checks.readings import Status
from ...models.config.settings import Config
from ...models.notifications.notification import (
    ACTION_REPORT_PREFIX,
    Message,
    MessageSection,
    Notification,
    Purpose,
)
from ...models.web import get_incident_path
from ...store import Db, actions, events, incidents
from ...store.checks import states
from ...store.notifications import outbox
from .offers import attach_offers, list_offers


def record_outcome(db: Db, config: Config, run: ActionRun, now: datetime) -> None:
    """Store `run` with its new outcome. A success is reported only with its verification result."""
    actions.save_run(db, run)
    add_run_event(db, f"action.{run.outcome}", run, f"{run.headline}. {run.detail}", now, output=run.output)
    if run.state is RunState.FINISHED:
        _enqueue_report(db, config, run, now)


def record_verification(
    db: Db, config: Config, run: ActionRun, verification: VerificationResult, now: datetime
) -> None:
    run = run.model_copy(update={"state": RunState.FINISHED, "verification": verification})
    actions.save_run(db, run)
    add_run_event(db, f"action.{verification}", run, f"{run.headline}.", now)
    if not run.is_reported:
        _enqueue_report(db, config, run, now)


def add_run_event(db: Db, event_type: str, run: ActionRun, text: str, now: datetime, **data: object) -> None:
    data |= run.model_dump(include={"action", "incident_id", "attempt", "exit_code"}, exclude_none=True)
    events.add_event(db, event_type, (run.check, run.action), text, now, by=run.approved_by, **data)


def _enqueue_report(db: Db, config: Config, run: ActionRun, now: datetime) -> None:
    incident = incidents.get_incident(db, run.incident_id)
    sections = [build_result_section(run)]
    if run.verification is VerificationResult.NOT_FIXED and (
        state := states.get_states(db, [run.check]).get(run.check)
    ):
        sections.append(MessageSection(heading="Latest reading", text=state.reading.message))
    url = config.web.public_url and config.web.public_url + get_incident_path(run.incident_id)
    message = Message(title=run.headline, sections=tuple(sections), url=url or "")
    if incident and run.verification is not VerificationResult.PASSING:
        message = attach_offers(message, list_offers(db, config, [incident]))
    # A member's own thread takes precedence over its lead's.
    incident_ids = [*filter(None, [incident and incident.lead_id]), run.incident_id]
    threads = {
        channel: root
        for incident_id in incident_ids
        for (_, channel), root in outbox.get_thread_roots(db, [incident_id]).items()
    }
    severity = incident.severity if incident else Status.ERROR
    for channel in threads or config.get_alert_channels(run.check, severity):
        if (route := config.routes.get(channel)) and not route.is_peer:
            notification = Notification(
                key=ACTION_REPORT_PREFIX + run.key,
                channel=channel,
                purpose=Purpose.ALERT,
                message=message,
                created_at=now,
                not_before=now,
                checks=(run.check,),
                # Without a thread, the report must not become the root of one.
                incident_ids=(run.incident_id,) if threads else (),
                parent_id=threads.get(channel),
            )
            outbox.enqueue_notification(db, notification)
