"""Selects the actions that an incident offers, and adds them to its notifications."""

from collections.abc import Iterable, Sequence

from ...models.actions.formatting import build_approval_button, build_offer_section, build_result_section
from ...models.actions.offers import ActionOffer
from ...models.actions.runs import RunState, verify_recovery
from ...models.alerts.alert import Alert
from ...models.config.settings import Config
from ...models.incidents.incident import Incident, Transition
from ...models.notifications.notification import Message, MessageSection
from ...models.pool import find_owner_host
from ...store import Db, actions, incidents
from ...store.checks import states

MAX_OFFERS_PER_MESSAGE = 5
ACTIONS_HEADING = "Actions that the user can approve. You cannot run one. If one fits, recommend it by name"


def build_offer(config: Config, name: str, incident: Incident, attempt: int) -> ActionOffer | None:
    """Return the offer under the current configuration, or None if that has no such action for the check."""
    if not ((action := config.actions.get(name)) and action.matches_check(incident.check)):
        return None
    host = find_owner_host(config.effective_hosts, "checks", incident.check)
    return ActionOffer(name, action, incident, host, attempt)


def get_next_attempt(db: Db, name: str, incident_id: int) -> int:
    runs = actions.list_for_incident(db, incident_id)
    return max((run.attempt for run in runs if run.action == name), default=0) + 1


def list_offers(db: Db, config: Config, selected: Iterable[Incident]) -> list[ActionOffer]:
    """Return one offer for each action and host, for the first of the open incidents that it applies to."""
    offers: dict[tuple[str, str], ActionOffer] = {}
    active = {(run.action, run.host) for run in actions.list_active(db)}
    for incident in selected:
        for name in config.actions if incident.is_open else ():
            offer = build_offer(config, name, incident, 1)
            if offer and (key := (name, offer.host)) not in active and key not in offers:
                attempt = get_next_attempt(db, name, incident.id)
                offers[key] = ActionOffer(name, offer.action, incident, offer.host, attempt)
    return list(offers.values())


def list_alert_offers(db: Db, config: Config, alerts: Sequence[Alert]) -> list[ActionOffer]:
    return list_offers(db, config, list_group_incidents(db, (alert.incident_id for alert in alerts)))


def list_prompt_entries(db: Db, config: Config, alerts: Sequence[Alert]) -> list[dict[str, str]]:
    """Return what the LLM sees of the offers. Nothing parses its reply for an action."""
    offers = list_alert_offers(db, config, alerts) if config.actions else []
    return [
        {"action": offer.name, "check": offer.incident.check, "description": offer.action.description}
        for offer in offers[:MAX_OFFERS_PER_MESSAGE]
    ]


def list_group_incidents(db: Db, incident_ids: Iterable[int | None]) -> list[Incident]:
    """Return the incidents with `incident_ids`, followed by their members."""
    ids = list(dict.fromkeys(filter(None, incident_ids)))
    selected = filter(None, (incidents.get_incident(db, incident_id) for incident_id in ids))
    return list({item.id: item for item in (*selected, *incidents.list_members(db, ids))}.values())


def attach_actions(db: Db, config: Config, message: Message, alerts: Sequence[Alert]) -> Message:
    """Add to the notification of `alerts` its offers, and the results of the runs that led to a recovery."""
    recovered_ids = (alert.incident_id for alert in alerts if alert.transition is Transition.RECOVERED)
    for incident in list_group_incidents(db, recovered_ids):
        if section := _report_with_recovery(db, incident):
            message = message.with_section(section)
    return attach_offers(message, list_alert_offers(db, config, alerts))


def attach_offers(message: Message, offers: Sequence[ActionOffer]) -> Message:
    shown, omitted = offers[:MAX_OFFERS_PER_MESSAGE], offers[MAX_OFFERS_PER_MESSAGE:]
    sections = [*message.sections, *map(build_offer_section, shown)]
    if omitted:
        text = f"`pulse action` lists {len(omitted):,} more."
        sections.append(MessageSection(text=text, is_about_action=True))
    buttons = (*message.buttons, *map(build_approval_button, shown))
    return message.model_copy(update={"sections": tuple(sections), "buttons": buttons})


def _report_with_recovery(db: Db, incident: Incident) -> MessageSection | None:
    """Return the result of the run under verification, and mark it so that it gets no second message."""
    runs = actions.list_for_incident(db, incident.id)
    run = next((run for run in reversed(runs) if run.state is RunState.VERIFYING), None)
    state = states.get_states(db, [incident.check]).get(incident.check) if run else None
    if not (run and state) or incident.is_open:
        return None
    if not (verification := verify_recovery(run, incident, state, state.checked_at)):
        return None
    run = run.model_copy(update={"verification": verification, "is_reported": True})
    actions.save_run(db, run)
    return build_result_section(run, run.headline)
