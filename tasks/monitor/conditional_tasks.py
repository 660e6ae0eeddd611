"""Adds the prompts of conditional tasks to alerts, once each time that a condition becomes true."""

from collections.abc import Mapping
from datetime import datetime

from ...models.alerts.alert import Alert
from ...models.alerts.conditional_tasks import ConditionalTask
from ...models.checks.readings import Status, get_worst_status
from ...models.common.text import format_exception
from ...models.incidents.incident import Incident, Transition
from ...models.incidents.transitions import refresh_conditions
from ...models.triage import is_suppressed
from ...store import Db, alerts, events
from ...store.checks.states import FIRED_TASKS
from .probe import ProbeResult

REARM_PROBE_COUNT = 10


def apply_tasks(
    db: Db,
    result: ProbeResult,
    tasks: Mapping[str, ConditionalTask],
    alert: Alert | None,
    incident: Incident | None,
) -> Alert | None:
    """Fire the matching `tasks`. Return `alert`, the probe's own alert, with any prompts appended to it."""
    name, now, matched_prompts = result.name, result.at, result.prompts or {}
    fired = stored = FIRED_TASKS.get(db, name) or {}
    for task, cleared_at in fired.items():
        if not cleared_at and task not in matched_prompts:
            _withdraw_alerts(db, task, name, now)
    if not (incident and incident.is_open and incident.flapping):
        fired = refresh_conditions(fired, matched_prompts, REARM_PROBE_COUNT * result.check.interval, now)

    for task in filter(tasks.__contains__, matched_prompts):
        prompt, settings = matched_prompts[task], tasks[task]
        if alert and alert.needs_diagnosis and not settings.channel:
            alert = alert.model_copy(update={"prompt": f"{alert.prompt}\n\n{prompt}".strip()})
            continue
        if result.check.raises_own_alerts:
            was_appended = not settings.channel and alerts.append_prompt(db, name, prompt)
            # A task without `check` must not alert on repeats of a log pattern, which are only counted.
            if was_appended or not settings.check:
                continue
        if task not in fired:
            alerts.add_alert(db, _build_task_alert(result, task, prompt, settings.channel))

    if fired := fired | dict.fromkeys(matched_prompts):
        FIRED_TASKS.put(db, name, fired)
    elif stored:
        FIRED_TASKS.delete(db, name)
    return alert


def report_condition_error(db: Db, task: str, check: str, error: Exception, now: datetime) -> None:
    if isinstance(error, KeyError):
        # Some fields, such as a status code, are only sometimes present, so this is not necessarily an error.
        missing_fields = " ".join(map(str, error.args))
        text = f"The condition of the task {task} needs a field that {check} lacks: {missing_fields}."
        events.add_event(db, "task.skipped", (task, check), text, now)
    else:
        text = f"The condition of the task {task} raised {format_exception(error)} on the data of {check}."
        alerts.add_internal_alert(db, f"task/{task}/{type(error).__name__}", text, now)


def list_matching_checks(db: Db, task: str) -> list[str]:
    """Return the checks for which the condition of `task` was true at the last probe."""
    return [check for check, fired in FIRED_TASKS.get_all(db).items() if task in fired and not fired[task]]


def _build_task_alert(result: ProbeResult, task: str, prompt: str, channel: str | None) -> Alert:
    reading = result.reading
    return Alert(
        key=f"task/{task}/{result.name}/{result.at.timestamp()}",
        check=result.name,
        transition=Transition.CONDITION,
        severity=get_worst_status(reading.status, Status.WARN),
        summary=f"The condition of the task {task} is true: {reading.message}",
        raised_at=result.at,
        cause=reading.cause and f"task {task}: {reading.cause}",
        needs_diagnosis=True,
        prompt=prompt,
        channel=channel,
    )


def _withdraw_alerts(db: Db, task: str, check: str, now: datetime) -> None:
    for alert in alerts.list_pending(db):
        if alert.key.startswith(f"task/{task}/{check}/") and is_suppressed(alert):
            reason = f"the condition of {task} cleared while suppressed ({alert.hold_reason})"
            alerts.mark_processed(db, [alert.id], now, reason)
            events.add_event(db, "alert.dropped", (check, task), f"Not sent: {reason}.", now, alert=alert.id)
