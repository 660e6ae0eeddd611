"""Operations on commitments, shared by the CLI and chat."""

import re
from collections.abc import Sequence
from datetime import datetime, tzinfo

from ...models.chat.inbox import Destination
from ...models.common.base import PulseError
from ...models.common.text import truncate_text
from ...models.common.times import DAY, format_timestamp
from ...models.config.settings import Config
from ...models.deployment_names import NAG
from ...models.nag.commitments import MAX_COMMITMENT_LENGTH, Commitment, DueDate
from ...models.nag.due_dates import parse_due
from ...models.nag.reminders import DEFAULT_QUIET_HOURS, MORNING, format_commitment, get_next_reminder
from ...store import Db, events, nag, pause_state

MAX_OPEN, MAX_CANDIDATES = 1000, 5


def add_commitment(
    db: Db, text: str, due: DueDate, now: datetime, *, by: str, destination: Destination | None = None
) -> Commitment:
    """Add a commitment, or reschedule the open one with the same `text`, so that the call is idempotent."""
    text = " ".join(text.split())
    if not 0 < len(text) <= MAX_COMMITMENT_LENGTH:
        raise PulseError(f"a commitment must have 1 to {MAX_COMMITMENT_LENGTH} characters, not {len(text):,}")
    fields = due.model_dump() | (destination.model_dump() if destination else {})
    new, open_commitments = Commitment(text=text, created_at=now, **fields), nag.list_open(db)
    for existing in open_commitments:
        if (existing.text.casefold(), existing.address) == (new.text.casefold(), new.address):
            if (existing.due_at, existing.all_day) == (due.due_at, due.all_day):
                return existing
            changes = due.model_dump() | {"snoozed_until": None, "reminded_at": now}
            return _save_change(db, existing.model_copy(update=changes), "moved", now, by)
    if len(open_commitments) >= MAX_OPEN:
        raise PulseError(f"{MAX_OPEN:,} commitments are open, which is the limit; finish one first")
    return _save_change(db, new, "added", now, by)


def complete_commitment(db: Db, commitment: Commitment, now: datetime, *, by: str) -> Commitment:
    if commitment.done_at:
        return commitment
    return _save_change(db, commitment.model_copy(update={"done_at": now}), "done", now, by)


def snooze_commitment(
    db: Db, commitment: Commitment, until: str, now: datetime, zone: tzinfo, *, by: str
) -> Commitment:
    """Set the next reminder. `until` is a duration, a date, `off`, or empty for tomorrow morning."""
    if commitment.done_at:
        return commitment
    until = until.strip()
    end = None if until.lower() == "off" else _compute_snooze_end(commitment, until, now, zone)
    snoozed = commitment.model_copy(update={"snoozed_until": end})
    return _save_change(db, snoozed, "snoozed" if end else "unsnoozed", now, by)


def find_commitment(db: Db, name: str, destination: Destination | None = None) -> Commitment:
    """Find a commitment by its number, or by text that matches exactly one open commitment."""
    if number := re.fullmatch(r"#?([0-9]{1,15})", name.strip()):
        commitment = nag.get_commitment(db, int(number[1]))
        if commitment and is_visible(commitment, destination):
            return commitment
        raise PulseError(f"there is no commitment #{number[1]}")
    words, candidates = " ".join(name.casefold().split()), list_visible(db, destination)
    matches = [entry for entry in candidates if entry.text.casefold() == words]
    matches = matches or [entry for entry in candidates if words and words in entry.text.casefold()]
    if not matches:
        raise PulseError(f"no open commitment contains {truncate_text(name, 100)!r}")
    return require_single(matches)


def require_single(candidates: Sequence[Commitment]) -> Commitment:
    if len(candidates) == 1:
        return candidates[0]
    lines = [f"#{entry.id} {truncate_text(entry.text, 100)}" for entry in candidates[:MAX_CANDIDATES]]
    raise PulseError("\n".join([f"{len(candidates):,} commitments match; specify a number:", *lines]))


def list_visible(db: Db, destination: Destination | None = None) -> list[Commitment]:
    return [entry for entry in nag.list_open(db) if is_visible(entry, destination)]


def get_reminder_time(config: Config, commitment: Commitment) -> datetime | None:
    return get_next_reminder(commitment, config.quiet_hours or DEFAULT_QUIET_HOURS, config.timezone)


def format_confirmation(db: Db, config: Config, commitment: Commitment, now: datetime) -> str:
    """Return the confirmation of a change. It spells out the date, so that a misparsed one is noticed."""
    if not (next_at := get_reminder_time(config, commitment)):
        return f"Done: #{commitment.id} {commitment.text}"
    is_after_due = commitment.snoozed_until and now < commitment.due_at < next_at
    next_text = f"Next reminder: {format_timestamp(max(next_at, now), now, config.timezone)}"
    next_text += ", which is after it is due." if is_after_due else "."
    if pause_state.is_paused(db, NAG):
        next_text = f"No reminders are sent while {NAG} is paused."
    return f"{format_commitment(commitment, now, config.timezone)}\n{next_text}"


def is_visible(commitment: Commitment, destination: Destination | None) -> bool:
    """Return whether `destination` may see `commitment`. Direct messages are private; the CLI sees all."""
    if destination is None or not commitment.address:
        return True
    return (commitment.channel, commitment.address) == (destination.channel, destination.address)


def _compute_snooze_end(commitment: Commitment, until: str, now: datetime, zone: tzinfo) -> datetime:
    if not until:
        morning = datetime.combine(now.astimezone(zone).date() + DAY, MORNING, zone)
        has_future_time = now < commitment.due_at and not commitment.all_day
        return min(morning, commitment.due_at) if has_future_time else morning
    due = parse_due(until, now, zone)
    end = datetime.combine(due.due_at.astimezone(zone).date(), MORNING, zone) if due.all_day else due.due_at
    if end <= now:
        raise PulseError(f"{until!r} is not in the future; write it like 2h, tomorrow or monday")
    return end


def _save_change(db: Db, commitment: Commitment, action: str, now: datetime, by: str) -> Commitment:
    """Save `commitment` and record an event. Events appear in shared chats, so it omits the text."""
    saved = nag.save_commitment(db, commitment)
    text = f"Commitment #{saved.id} was {action.replace('done', 'marked done')} by {by}."
    events.add_event(db, f"nag.{action}", NAG, text, now, commitment=saved.id, by=by)
    return saved
