"""Lists and approves actions. Only chat buttons, the status page and the CLI may import this module."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import NamedTuple

from ...models.actions.formatting import format_offer_command
from ...models.actions.offers import ActionOffer, OfferToken, compute_name_digest
from ...models.actions.runs import APPROVAL_TTL, ActionRun
from ...models.actions.settings import Action
from ...models.chat.commands import Verb
from ...models.chat.inbox import InboxMessage
from ...models.common.base import PulseError
from ...models.common.config_errors import format_unknown_name
from ...models.common.times import format_duration
from ...models.config.settings import Config
from ...models.incidents.incident import select_leads
from ...store import Db, actions, events, incidents
from ..actions.offers import build_offer, get_next_attempt, list_group_incidents, list_offers
from ..runtime.context import Runtime


class Approval(NamedTuple):
    run: ActionRun
    is_new: bool
    """False if the attempt was already approved, so that this approval had no effect."""


@dataclass(frozen=True)
class ActionSummary:
    name: str
    action: Action
    offers: Sequence[ActionOffer]
    active_runs: Sequence[ActionRun]


@dataclass(frozen=True)
class IncidentActions:
    offers: Sequence[ActionOffer]
    runs: Sequence[ActionRun]


def list_actions(runtime: Runtime) -> list[ActionSummary]:
    config = runtime.config
    with runtime.store.read_transaction() as db:
        offers, runs = list_offers(db, config, incidents.list_open(db)), actions.list_active(db)
    return [
        ActionSummary(
            name,
            action,
            [offer for offer in offers if offer.name == name],
            [run for run in runs if run.action == name],
        )
        for name, action in config.actions.items()
    ]


def get_incident_actions(runtime: Runtime, incident_id: int) -> IncidentActions:
    """Return the offers and the runs of an incident and of its members."""
    with runtime.store.read_transaction() as db:
        group = list_group_incidents(db, [incident_id])
        runs = [run for incident in group for run in actions.list_for_incident(db, incident.id)]
        return IncidentActions(list_offers(db, runtime.config, group), runs)


def approve_by_name(
    runtime: Runtime, name: str, check: str | None, attempt: int, *, now: datetime, by: str
) -> Approval:
    """Approve `attempt` of the action for its open incident. `check` selects one of several."""
    config = runtime.config
    if not (action := config.actions.get(name)):
        raise PulseError(format_unknown_name("action", name, config.actions))
    if check is not None and not action.matches_check(check):
        raise PulseError(f"{name} applies to {', '.join(action.checks)}, and not to {check!r}")
    with runtime.store.write_transaction() as db:
        matching = [
            incident
            for incident in incidents.list_open(db)
            if action.matches_check(incident.check) and check in (None, incident.check)
        ]
        candidates = (build_offer(config, name, incident, attempt) for incident in matching)
        if not (offers := list(filter(None, candidates))):
            checks = check or ", ".join(action.checks)
            raise PulseError(f"{name} runs only during an incident, and none is open for {checks}")
        leads = select_leads(matching)
        if len(leads) > 1 or len({offer.host for offer in offers}) > 1:
            choices = ", ".join(incident.check for incident in matching)
            raise PulseError(f"{name} applies to several open incidents; add --check with one of: {choices}")
        offer = next(offer for offer in offers if offer.incident in leads)
        return _approve_offer(db, offer, now, by)


def approve_by_token(runtime: Runtime, token: str, *, now: datetime, by: str) -> Approval:
    with runtime.store.write_transaction() as db:
        return _approve_offer(db, _resolve_token(db, runtime.config, token), now, by)


def approve_from_button(runtime: Runtime, db: Db, message: InboxMessage, now: datetime) -> str:
    """Approve the offer of the pressed button, and return the reply.

    The token is read from the chat service's event, so a command that was derived from text has none.
    """
    event = message.event
    verb, _, token = event.action.partition(":")
    if verb != Verb.APPROVE:
        raise PulseError("an action is approved only with its own button")
    if (age := now - event.sent_at) > APPROVAL_TTL:
        raise PulseError(f"the button was pressed {format_duration(age)} ago; press it again to approve")
    user = f"{event.user_name} ({event.user})" if event.user_name else event.user
    offer = _resolve_token(db, runtime.config, token)
    run, is_new = _approve_offer(db, offer, now, f"{user} on {message.channel}")
    if is_new:
        return f"{run.action} is approved by {message.author}.\n{run.command}"
    return f"Already approved by {run.approved_by}; nothing more was started.\n{run.headline}."


def find_next_command(runtime: Runtime, run: ActionRun) -> str | None:
    """Return the `pulse action` command for the attempt after `run`, if one is on offer."""
    with runtime.store.read_transaction() as db:
        offers = list_offers(db, runtime.config, filter(None, [incidents.get_incident(db, run.incident_id)]))
    return next((format_offer_command(offer) for offer in offers if offer.name == run.action), None)


def _resolve_token(db: Db, config: Config, text: str) -> ActionOffer:
    token = OfferToken.parse_text(text)
    if not (incident := incidents.get_incident(db, token.incident_id)):
        raise PulseError(f"incident #{token.incident_id} is no longer stored")
    name = next((name for name in config.actions if compute_name_digest(name) == token.name_digest), "")
    if not (offer := build_offer(config, name, incident, token.attempt)):
        raise PulseError(f"that action is no longer configured for {incident.check}")
    if offer.fingerprint != token.fingerprint:
        raise PulseError(
            f"{name} was edited after this offer; review and approve it on the incident's page or with "
            "`pulse action`"
        )
    return offer


def _approve_offer(db: Db, offer: ActionOffer, now: datetime, by: str) -> Approval:
    """Queue the run of `offer`, unless it exists. Every approval passes through this function."""
    name, action, incident = offer.name, offer.action, offer.incident
    run = ActionRun(
        action=name,
        incident_id=incident.id,
        attempt=offer.attempt,
        check=incident.check,
        host=offer.host,
        command=action.masked_command,
        fingerprint=offer.fingerprint,
        timeout=action.timeout,
        recovery_timeout=action.recovery_timeout,
        approved_by=by,
        approved_at=now,
    )
    if existing := actions.get_run(db, run.key):
        return Approval(existing, is_new=False)
    if not incident.is_open:
        raise PulseError(f"incident #{incident.id} of {incident.check} has ended, so {name} was not run")
    for other in actions.list_active(db):
        if (other.action, other.host) == (name, offer.host):
            raise PulseError(f"{other.headline}, approved by {other.approved_by}; wait for its result")
    if offer.attempt != (next_attempt := get_next_attempt(db, name, incident.id)):
        raise PulseError(f"the next attempt of {name} is {next_attempt}, not {offer.attempt}")
    actions.save_run(db, run)
    text = f"{by} approved {name} for incident #{incident.id}: {run.command}"
    data = run.model_dump(include={"action", "incident_id", "attempt", "command"})
    events.add_event(db, "action.approved", (incident.check, name), text, now, by=by, **data)
    return Approval(run, is_new=True)
