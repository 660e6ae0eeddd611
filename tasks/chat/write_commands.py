"""Executes the chat commands that change state. Only a message from an allowed user reaches this module."""

from dataclasses import dataclass
from datetime import datetime

from ...models.chat.commands import ChatCommand, Verb, strip_quotes
from ...models.chat.inbox import InboxMessage
from ...models.common.base import PulseError
from ...models.common.times import format_duration
from ...models.notifications.buttons import ButtonTarget, LogPatternRef, compute_target_id
from ...models.notifications.notification import Message
from ...models.pause import parse_pause_duration
from ...store import Db, alerts, incidents, logs, pause_state
from ...store.notifications import button_targets
from ..briefing.circuit_breaker import reset_breaker
from ..operations import mutes
from ..operations.incidents import (
    IncidentTarget,
    acknowledge_alerts,
    acknowledge_target,
    list_check_names,
    parse_snooze_duration,
    resolve_target,
    snooze_target,
)
from ..relevance import feedback
from ..runtime.context import Runtime
from .deployment_control import DeploymentControl
from .replies import build_reply, find_button_target, join_truncated
lazy from ..operations.actions import approve_from_button


def set_pause_state(
    runtime: Runtime, control: DeploymentControl, inbox_message: InboxMessage, command: ChatCommand, db: Db
) -> str:
    """Pause or resume a deployment. `pause` requires a name, since the default would stop every check."""
    name, names, is_pausing = command.name, control.list_names(), command.verb is Verb.PAUSE
    paused, checks = pause_state.list_paused(db), list_check_names(db, runtime)
    if not name:
        choices = [candidate for candidate in names if (candidate in paused) != is_pausing]
        if not choices:
            return "Everything is paused." if is_pausing else "Nothing is paused."
        if is_pausing or len(choices) > 1:
            raise PulseError(f"specify which to {command.verb}: {', '.join(choices)}")
        name = choices[0]
    if name in checks and name not in names:
        snooze_argument = (command.arguments or "2h") if is_pausing else "off"
        raise PulseError(f'{name} is a check; write "snooze {name} {snooze_argument}"')
    duration = parse_pause_duration(command.arguments) if command.arguments else None
    by = f"chat by {inbox_message.author}"
    return control.set_paused(db, name, paused=is_pausing, by=by, duration=duration)


def execute_command(
    runtime: Runtime, inbox_message: InboxMessage, command: ChatCommand, db: Db, now: datetime
) -> Message:
    """Execute `command` on the name that it gives, or else on the target of its button or thread."""
    if command.verb is Verb.APPROVE:
        return build_reply(approve_from_button(runtime, db, inbox_message, now))
    if command.verb is Verb.RESET:
        name = strip_quotes(command.arguments)
        return build_reply(reset_breaker(runtime, db, name, now, by=inbox_message.author))
    button_target = None if command.name else find_button_target(db, inbox_message)
    if not button_target and not command.name and not command.is_exact:
        # Outside a thread, "ack wbe" is a misspelled name and not a note.
        name, _, arguments = command.arguments.partition(" ")
        command = command.model_copy(update={"name": name, "arguments": arguments})
    executor = _CommandExecutor(runtime, db, inbox_message, command, button_target, now)
    match command.verb:
        case Verb.ACK:
            return build_reply(join_truncated(executor.acknowledge_alerts()))
        case Verb.SNOOZE:
            return build_reply(join_truncated(executor.snooze_incidents()))
        case Verb.MUTE | Verb.UNMUTE:
            return executor.set_mute_state()
        case Verb.USEFUL | Verb.NOISE:
            return build_reply(join_truncated(executor.label_decisions()))
        case _:
            raise ValueError(f"{command.verb} is not a write command")


@dataclass(frozen=True)
class _CommandExecutor:
    runtime: Runtime
    db: Db
    inbox_message: InboxMessage
    command: ChatCommand
    button_target: ButtonTarget | None
    now: datetime

    def acknowledge_alerts(self) -> list[str]:
        db, now, by, note = self.db, self.now, self.inbox_message.author, self.command.arguments
        targets, skipped_lines = self._resolve_incidents()
        lines = [acknowledge_target(db, target, note, now=now, by=by) for target in targets]
        if self.button_target:
            target_alerts = alerts.get_alerts(db, self.button_target.alert_ids)
            lines += acknowledge_alerts(db, target_alerts, note, now=now, by=by)
        return [*lines, *skipped_lines] or ["There is nothing here to acknowledge."]

    def snooze_incidents(self) -> list[str]:
        duration, zone = parse_snooze_duration(self.command.arguments), self.runtime.config.timezone
        targets, skipped_lines = self._resolve_incidents()
        failing_checks = incidents.list_open_checks(self.db)
        patterns = self.button_target.log_patterns if self.button_target else ()
        for check in dict.fromkeys(pattern.check for pattern in patterns):
            if check not in failing_checks:
                targets.append(IncidentTarget(check, None))
            elif all(target.check != check for target in targets):
                skipped_lines.append(
                    f'{check} has another incident now; to silence it, write "snooze {check}".'
                )
        by = self.inbox_message.author
        lines = [snooze_target(self.db, target, duration, zone, now=self.now, by=by) for target in targets]
        return [*lines, *skipped_lines] or ["There is no incident here to snooze."]

    def set_mute_state(self) -> Message:
        db, now, by, muted = self.db, self.now, self.inbox_message.author, self.command.verb is Verb.MUTE
        already_muted = logs.list_muted(db)
        if muted and not self.button_target and not self.command.name:
            return build_reply(join_truncated(mutes.format_muted_list(already_muted)))
        patterns = self._resolve_log_patterns()
        lines = [mutes.set_muted(db, pattern, muted, now=now, by=by) for pattern in patterns]
        message = build_reply(join_truncated(lines))
        muted_before = {LogPatternRef(check, pattern.id) for check, pattern in already_muted}
        newly_muted = tuple(pattern for pattern in patterns if pattern not in muted_before)
        if not muted or not newly_muted:
            return message
        target_id = compute_target_id(self.inbox_message.reply_key, now)
        undo_target = ButtonTarget(id=target_id, created_at=now, log_patterns=newly_muted)
        button_targets.add_target(db, undo_target)
        return message.model_copy(update={"buttons": (undo_target.build_button(Verb.UNMUTE),)})

    def label_decisions(self) -> list[str]:
        db, verb = self.db, self.command.verb
        if self.command.name:
            entries = feedback.resolve_target(db, self.runtime.resolved, self.command.name)
        else:
            alert_ids = self.button_target.alert_ids if self.button_target else ()
            decision_ids = [
                int(row.part) for row in alerts.get_alerts(db, alert_ids) if row.is_module_decision
            ]
            if not decision_ids:
                raise PulseError(f'write "{verb}" under a module\'s message, or "{verb} MODULE"')
            entries = [entry for id in decision_ids for entry in feedback.list_decision_signals(db, id)]
        by = self.inbox_message.author
        return feedback.label_signals(db, entries, verb is Verb.USEFUL, by=by, now=self.now)

    def _resolve_incidents(self) -> tuple[list[IncidentTarget], list[str]]:
        """Return the open incidents to act on, and a message for each that is already resolved."""
        if not self.button_target:
            return [resolve_target(self.db, self.runtime, self.command.name or None)], []
        targets: list[IncidentTarget] = []
        skipped_lines: list[str] = []
        for incident_id in self.button_target.incident_ids:
            incident = incidents.get_incident(self.db, incident_id)
            if incident and incident.closed_at:
                age = format_duration(self.now - incident.closed_at)
                skipped_lines.append(
                    f"That incident of {incident.check} ended {age} ago; nothing was changed."
                )
            elif incident:
                targets.append(IncidentTarget(incident.check, incident))
        return targets, skipped_lines

    def _resolve_log_patterns(self) -> list[LogPatternRef]:
        db, name, words = self.db, self.command.name, self.command.arguments
        if not self.button_target:
            check = resolve_target(db, self.runtime, name).check if name else None
            if check and self.command.verb is Verb.MUTE:
                return [mutes.find_pattern(db, check, words)]
            return mutes.find_muted(db, check, words)
        if not (candidates := self.button_target.log_patterns):
            raise PulseError("only a log pattern can be muted; acknowledge or snooze this instead")
        if patterns := [item for item in candidates if not words or mutes.matches_query(db, item, words)]:
            return patterns
        raise PulseError(f"no log pattern of this alert matches {words!r}")
