"""The commands behind the page's buttons. Each names the user in its event."""

from collections.abc import Callable, Mapping

from ..models.common.base import PulseError
from ..models.common.times import get_utc_now
from ..tasks.operations import actions, incidents, mutes
from ..tasks.operations.status import get_status
from ..tasks.runtime.context import Runtime

type Form = Mapping[str, str]


def acknowledge_incident(runtime: Runtime, form: Form, user: str) -> None:
    incidents.acknowledge_incident(
        runtime, _get_target(runtime, form), form.get("note", ""), now=get_utc_now(), by=user
    )


def snooze_incident(runtime: Runtime, form: Form, user: str) -> None:
    duration = incidents.parse_snooze_duration(form.get("duration"))
    incidents.snooze_incident(runtime, _get_target(runtime, form), duration, now=get_utc_now(), by=user)


def mute_pattern(runtime: Runtime, form: Form, user: str) -> None:
    mutes.mute_pattern(
        runtime, _get_field(form, "check"), _get_field(form, "pattern"), now=get_utc_now(), by=user
    )


def unmute_pattern(runtime: Runtime, form: Form, user: str) -> None:
    mutes.unmute_patterns(
        runtime, _get_field(form, "check"), _get_field(form, "pattern"), now=get_utc_now(), by=user
    )


def approve_action(runtime: Runtime, form: Form, user: str) -> None:
    token = _get_field(form, "offer")
    actions.approve_by_token(runtime, token, now=get_utc_now(), by=f"{user} on the status page")


ACTIONS: dict[str, Callable[[Runtime, Form, str], None]] = {
    "acknowledge": acknowledge_incident,
    "approve": approve_action,
    "snooze": snooze_incident,
    "mute": mute_pattern,
    "unmute": unmute_pattern,
}


def _get_target(runtime: Runtime, form: Form) -> str:
    """Return the check's name. A button on an outdated page must not act on a newer incident."""
    if not (incident_id := form.get("incident")):
        return _get_field(form, "check")
    for check, incident in get_status(runtime, get_utc_now(), checks=()).incidents.items():
        if str(incident.id) == incident_id:
            return check
    raise PulseError(f"Incident #{incident_id} is not open, so nothing was changed.")


def _get_field(form: Form, name: str) -> str:
    if not form.get(name):
        raise PulseError(f"the form has no field {name!r}")
    return form[name]
