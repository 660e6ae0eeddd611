"""The reminder schedule of a commitment, and the text and urgency of its reminders."""

from collections.abc import Sequence
from datetime import UTC, datetime, time, timedelta, tzinfo
from enum import IntEnum

from ..chat.commands import Verb
from ..checks.readings import Status
from ..common.text import format_count, truncate_text
from ..common.times import DAY, HOUR, MINUTE, DailyWindow
from ..notifications.notification import Button, Message, MessageSection
from .commitments import Commitment

MORNING = time(8)
DEFAULT_QUIET_HOURS = DailyWindow.model_construct(start=time(21), end=MORNING)
"""The quiet hours for reminders, unless `quiet_hours` is configured."""
MIN_REMINDER_GAP = 30 * MINUTE
"""A reminder this soon after the previous one is skipped, unless it is at the deadline."""
OVERDUE_INTERVAL_H = 4
MAX_LISTED, MAX_WITH_BUTTONS, MAX_LINE_LENGTH = 20, 10, 200

_DAYS_BEFORE = (7, 3, 1)
_DUE_DAY_TIMES = (MORNING, time(14), time(18))
_HOURS_BEFORE = (4, 1, 0)


class ReminderUrgency(IntEnum):
    UPCOMING = 0
    SOON = 1
    TODAY = 2
    OVERDUE = 3
    LONG_OVERDUE = 4


_STYLES = {
    ReminderUrgency.UPCOMING: ("Coming up", None, ""),
    ReminderUrgency.SOON: ("Due tomorrow", None, ""),
    ReminderUrgency.TODAY: ("Due today", Status.WARN, ""),
    ReminderUrgency.OVERDUE: ("Overdue", Status.ERROR, "Do it now, or say when you will."),
    ReminderUrgency.LONG_OVERDUE: ("Still not done", Status.CRITICAL, "Do it today, reschedule or drop it."),
}


def get_next_reminder(commitment: Commitment, quiet: DailyWindow, zone: tzinfo) -> datetime | None:
    """Return the next reminder time. It depends on the last reminder, so missed ones merge into one."""
    if commitment.done_at:
        return None
    if commitment.snoozed_until:
        return _skip_quiet_hours(quiet, commitment.snoozed_until, zone)
    due, last = commitment.due_at, commitment.reminded_at or commitment.created_at
    if due <= last and not commitment.reminded_at:
        return _skip_quiet_hours(quiet, last, zone)
    times = _list_reminder_times(commitment, quiet, zone)
    if upcoming := [at for at in times if at > last + MIN_REMINDER_GAP or last < due <= at]:
        return min(upcoming)
    return _skip_quiet_hours(quiet, _get_next_slot(max(due, last + 2 * HOUR), zone), zone)


def is_due(commitment: Commitment, now: datetime, quiet: DailyWindow, zone: tzinfo) -> bool:
    timestamp = get_next_reminder(commitment, quiet, zone)
    return timestamp is not None and timestamp <= now and not quiet.get_end_time(now, zone)


def mark_reminded(commitment: Commitment, now: datetime) -> Commitment:
    changes = {"reminded_at": now, "reminders": commitment.reminders + 1, "snoozed_until": None}
    return commitment.model_copy(update=changes)


def get_urgency(commitment: Commitment, now: datetime, zone: tzinfo) -> ReminderUrgency:
    if (overdue := now - commitment.due_at) >= MINUTE or (commitment.all_day and overdue > timedelta()):
        return ReminderUrgency.LONG_OVERDUE if overdue >= 2 * DAY else ReminderUrgency.OVERDUE
    days = (commitment.due_at.astimezone(zone).date() - now.astimezone(zone).date()).days
    if days <= 0:
        return ReminderUrgency.TODAY
    return ReminderUrgency.SOON if days == 1 else ReminderUrgency.UPCOMING


def build_reminder(due: Sequence[Commitment], now: datetime, zone: tzinfo) -> Message:
    """Return one message for `due`, which is sorted by due date, with the urgency of the first."""
    first, *others = due
    prefix, severity, call_to_action = _STYLES[get_urgency(first, now, zone)]
    lines = [format_commitment(entry, now, zone) for entry in due[:MAX_LISTED]]
    if omitted_count := len(due) - len(lines):
        lines.append(f"And {omitted_count:,} more.")
    buttons = [
        Button(label=f"{label} #{entry.id}" if others else label, action=f"{verb}:{entry.token}")
        for entry in due[:MAX_WITH_BUTTONS]
        for verb, label in ((Verb.NAG_DONE, "Done"), (Verb.NAG_SNOOZE, "Snooze"))
    ]
    more = f", and {format_count(len(others), 'other commitment')}" if others else ""
    return Message(
        title=f"{prefix}: {truncate_text(first.text, 80)}{more}",
        severity=severity,
        sections=tuple(MessageSection(text=text) for text in ("\n".join(lines), call_to_action) if text),
        footer=f"Reply: nag done {first.id}, or nag snooze {first.id} 2h",
        buttons=tuple(buttons),
    )


def format_commitment(commitment: Commitment, now: datetime, zone: tzinfo) -> str:
    text, status = truncate_text(commitment.text, MAX_LINE_LENGTH), commitment.format_status(now, zone)
    return f"#{commitment.id} {text}: {status} ({commitment.format_date(zone)})"


def _list_reminder_times(commitment: Commitment, quiet: DailyWindow, zone: tzinfo) -> list[datetime]:
    due = commitment.due_at
    day = due.astimezone(zone).date()
    timestamps = [datetime.combine(day - days * DAY, MORNING, zone) for days in _DAYS_BEFORE]
    if commitment.all_day:
        timestamps += [datetime.combine(day, at, zone) for at in _DUE_DAY_TIMES]
    else:
        timestamps += [due.astimezone(UTC) - hours * HOUR for hours in _HOURS_BEFORE]
    reminder_times = [_skip_quiet_hours(quiet, value.astimezone(UTC), zone) for value in timestamps]
    if night := quiet.get_start_date(due, zone):
        # A deadline within quiet hours gets a reminder an hour before they start.
        evening = quiet.get_bounds(night, zone)[0] - HOUR
        reminder_times += [] if commitment.all_day or quiet.get_end_time(evening, zone) else [evening]
    return reminder_times


def _get_next_slot(timestamp: datetime, zone: tzinfo) -> datetime:
    """Return the next overdue slot. Slots follow the wall clock, so overdue commitments share a message."""
    local = timestamp.astimezone(zone)
    midnight = datetime.combine(local.date(), time(), zone)
    return (midnight + (local.hour // OVERDUE_INTERVAL_H + 1) * OVERDUE_INTERVAL_H * HOUR).astimezone(UTC)


def _skip_quiet_hours(quiet: DailyWindow, timestamp: datetime, zone: tzinfo) -> datetime:
    return quiet.get_end_time(timestamp, zone) or timestamp
