"""Parses the alert payloads of Alertmanager, Grafana, Uptime Kuma, Prefect events and plain JSON."""

import re
from collections.abc import Iterable
from contextlib import suppress
from datetime import UTC, datetime
from hashlib import sha256
from typing import Annotated, Any, Literal, cast

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError
from pydantic_core import from_json, to_json

from ..checks.readings import Reading, Status
from ..common.base import Model, PulseError, normalize_case
from ..common.masking import mask_data, mask_prefix
from ..common.text import truncate_text
from ..deployment_names import INCIDENT_EVENT_PREFIX, INCIDENT_FLOW

MAX_BODY_BYTES = 4_000_000
MAX_ALERTS = 1000
"""The limit both per payload and on open external alerts."""
MAX_LABELS, MAX_VALUE_LENGTH, MAX_NAME_LENGTH = 40, 1000, 100

_CRITICAL_SEVERITIES = {"critical", "crit", "page", "fatal", "emergency", "disaster"}
_RESOLVED_STATES = {"completed", "ready", "resolved", "recovered", "ok"}
_RESOLVED_STATUSES = {*_RESOLVED_STATES, "up", "success", "healthy", "passing", "closed"}
"""A plain alert with any other status is firing."""
_KUMA_UP, _KUMA_PENDING, _KUMA_MAINTENANCE = 1, 2, 3

_AlertStatus = Annotated[Literal["firing", "resolved"], BeforeValidator(normalize_case)]


class InvalidPayloadError(PulseError):
    """The payload is invalid, so a retry cannot succeed."""


class ExternalAlert(Model):
    """One alert as reported by its sender. `name` is used as the check name."""

    name: str
    reading: Reading
    starts_at: datetime | None = None
    """When the alert started firing, if the sender reports it."""


class ExternalAlertBatch(Model):
    alerts: list[ExternalAlert]
    truncated_count: int = 0
    """The number of alerts that the sender omitted from the payload."""


class _Payload(Model):
    model_config = ConfigDict(coerce_numbers_to_str=True)


class _AlertmanagerAlert(_Payload):
    status: _AlertStatus
    labels: Annotated[dict[str, str], Field(min_length=1)]
    annotations: dict[str, str] | None = None
    url: str = Field("", alias="generatorURL")
    values: str = Field("", alias="valueString")
    starts_at: object = Field(None, alias="startsAt")

    def to_alert(self, source: str) -> ExternalAlert:
        labels, annotations = _limit_labels(self.labels), _limit_labels(self.annotations or {})
        rule = labels.get("alertname", "alert")
        # An alert's identity is its full label set, so the labels that are not in the name are hashed.
        others = sorted(item for item in self.labels.items() if item[0] not in ("alertname", "instance"))
        name = _build_name(source, rule, labels.get("instance", ""), _hash_value(others) if others else "")
        descriptions = [annotations.pop(key, "") for key in ("summary", "description", "message")]
        label_text = ", ".join(f"{key}={value}" for key, value in labels.items() if key != "alertname")
        if self.status == "resolved":
            return _build_resolved(name, f"{rule} is resolved.", label_text)
        lines = descriptions if any(descriptions) else [rule]
        lines += [label_text, self.values, annotations.get("runbook_url", ""), self.url]
        data = {"labels": labels, "annotations": annotations}
        alert = _build_firing(name, labels.get("severity", ""), lines, rule, data)
        return alert.model_copy(update={"starts_at": parse_start_time(self.starts_at)})


class _AlertmanagerPayload(_Payload):
    alerts: Annotated[list[_AlertmanagerAlert], Field(max_length=MAX_ALERTS, fail_fast=True)]
    truncated: int = Field(0, alias="truncatedAlerts")


class _PrefectEvent(_Payload):
    event: str
    resource: dict[str, str]
    related: list[dict[str, str]] = []
    payload: dict[str, Any] = {}

    @property
    def is_about_incident(self) -> bool:
        """Whether Pulse published it for an incident. Ingesting it would open incidents in a loop."""
        related_ids = {related.get("prefect.resource.id") for related in self.related}
        return self.event.startswith(INCIDENT_EVENT_PREFIX) or f"prefect.tag.{INCIDENT_FLOW}" in related_ids

    def to_alert(self, source: str) -> ExternalAlert:
        """Convert the event. Runs of one deployment share an incident, which a successful run resolves."""
        titles = {related.get("prefect.resource.role"): _get_title(related) for related in self.related}
        is_run = self.event.startswith("prefect.flow-run.")
        owners = [titles[role] for role in ("flow", "deployment") if is_run and role in titles]
        name = _build_name(source, *(owners or [_get_title(self.resource)]))
        headline = f"{_get_title(self.resource)}: {self.event}"
        final_states = {self.event.rpartition(".")[2], self.resource.get("prefect.state-type", "")}
        if _RESOLVED_STATES.intersection(map(str.lower, final_states)):
            return _build_resolved(name, headline)
        message = self.resource.get("prefect.state-message") or str(self.payload.get("message") or "")
        cause = f"{self.event} {message.partition(':')[0]}"
        data = {"resource": _limit_labels(self.resource)}
        return _build_firing(name, str(self.payload.get("severity")), [headline, message], cause, data)


class _KumaMonitor(_Payload):
    id: str = ""
    name: str
    url: str | None = None


class _KumaHeartbeat(_Payload):
    status: int
    msg: str | None = None


class _KumaPayload(_Payload):
    """Uptime Kuma's webhook. A test or a certificate expiry notice has only `msg`."""

    msg: str
    monitor: _KumaMonitor | None = None
    heartbeat: _KumaHeartbeat | None = None

    def to_alerts(self, source: str) -> list[ExternalAlert]:
        if not (self.monitor and self.heartbeat):
            if self.msg.endswith(" Testing"):
                return [_build_resolved(_build_name(source, "test"), self.msg)]
            name = _build_name(source, re.sub(r"\d+(?= day)", "N", self.msg))
            return [_build_firing(name, "", [self.msg], self.msg, {})]
        if self.heartbeat.status in (_KUMA_PENDING, _KUMA_MAINTENANCE):
            return []
        name = _build_name(source, self.monitor.name, self.monitor.id)
        if self.heartbeat.status == _KUMA_UP:
            return [_build_resolved(name, self.msg)]
        url = (self.monitor.url or "").removesuffix("https://")  # the value for a monitor without a URL
        return [_build_firing(name, "", [self.msg, url], self.heartbeat.msg or self.msg, {})]


class _PlainAlert(_Payload):
    """Additional keys become labels."""

    model_config = ConfigDict(extra="allow", str_strip_whitespace=True)

    name: Annotated[str, Field(min_length=1)]
    status: str | None = None
    severity: str | None = None
    message: str | None = None
    labels: dict[str, Any] | None = None

    def to_alert(self, source: str) -> ExternalAlert:
        name, status = _build_name(source, self.name), (self.status or "").lower()
        if status in _RESOLVED_STATUSES:
            return _build_resolved(name, self.message or "The sender reports that the alert is resolved.")
        message = self.message or f"The sender reports that the alert is {status or 'firing'}."
        cause = self.message or "The sender says that it is firing."  # stored, and compared with later causes
        labels = {
            key: value if isinstance(value, str) else to_json(value).decode()
            for key, value in mask_data((self.model_extra or {}) | (self.labels or {})).items()
        }
        return _build_firing(
            name, self.severity or status, [message], cause, {"labels": _limit_labels(labels)}
        )


def parse_payload(body: object, source: str | None = None) -> ExternalAlertBatch:
    """Parse `body`, a JSON object or its text. Its keys determine the format and the default `source`."""
    if source and not re.fullmatch(r"[\w.-]{1,30}", source):
        raise InvalidPayloadError("source must be at most 30 letters, digits, dots, dashes or underscores")
    payload = _parse_json_object(body)
    # A plain alert can have additional keys, so another format applies only if its structure matches.
    is_named = "name" in payload
    if "alerts" in payload and (not is_named or _has_labeled_alerts(payload)):
        group = _validate_payload(_AlertmanagerPayload, payload, "an Alertmanager body")
        source = source or ("grafana" if "orgId" in payload else "alertmanager")
        alerts = [alert.to_alert(source) for alert in group.alerts]
        return ExternalAlertBatch(alerts=alerts, truncated_count=group.truncated)
    if "event" in payload and (not is_named or isinstance(payload.get("resource"), dict)):
        event = _validate_payload(_PrefectEvent, payload, "a Prefect event")
        alerts = [] if event.is_about_incident else [event.to_alert(source or "prefect")]
    elif is_named:
        alerts = [_validate_payload(_PlainAlert, payload, "a plain alert").to_alert(source or "webhook")]
    elif "heartbeat" in payload:
        alerts = _validate_payload(_KumaPayload, payload, "an Uptime Kuma body").to_alerts(source or "kuma")
    else:
        raise InvalidPayloadError(
            "the body needs `alerts` (Alertmanager, Grafana), `heartbeat` (Uptime Kuma), `event` (Prefect) "
            "or `name` (a plain alert)"
        )
    return ExternalAlertBatch(alerts=alerts)


def parse_start_time(value: object) -> datetime | None:
    """Parse an ISO 8601 time. An invalid one is None, because it must not cause the alert to be rejected."""
    with suppress(ValueError):
        time = datetime.fromisoformat(str(value))
        return time.replace(tzinfo=time.tzinfo or UTC)
    return None


def mask_body(body: object) -> object:
    """Return `body` with secrets masked. The text of a JSON object remains text."""
    try:
        masked = mask_data(payload := _parse_json_object(body))
    except InvalidPayloadError:
        return mask_data({"body": body})["body"]
    if masked == payload:
        return body
    return to_json(masked).decode() if isinstance(body, str) else masked


def _has_labeled_alerts(payload: dict[str, Any]) -> bool:
    match payload:
        case {"alerts": [{"labels": _}, *_]}:
            return True
        case _:
            return False


def _parse_json_object(body: object) -> dict[str, Any]:
    try:
        text = body.encode() if isinstance(body, str) else body if isinstance(body, bytes) else to_json(body)
        if len(text) > MAX_BODY_BYTES:
            raise InvalidPayloadError(f"the body exceeds {MAX_BODY_BYTES:,} bytes")
        payload = from_json(text.decode("utf-8-sig"))
    except ValueError as error:
        raise InvalidPayloadError(f"the body is not JSON: {error}") from None
    if not isinstance(payload, dict):
        raise InvalidPayloadError("the body must be a JSON object")
    return cast(dict[str, Any], payload)


def _validate_payload[F: BaseModel](model: type[F], payload: dict[str, Any], description: str) -> F:
    try:
        return model.model_validate(payload)
    except ValidationError as error:
        problems = (f"{'.'.join(map(str, detail['loc']))}: {detail['msg']}" for detail in error.errors()[:3])
        details = _sanitize_text("; ".join(problems))
        raise InvalidPayloadError(f"this is not {description}: {details}") from None


def _build_firing(
    name: str, severity: str, lines: list[str], cause: str, data: dict[str, Any]
) -> ExternalAlert:
    """Return an error or critical alert. A warning would only reach the digest, but the sender alerted."""
    status = Status.CRITICAL if normalize_case(severity) in _CRITICAL_SEVERITIES else Status.ERROR
    cause = re.sub(r"\d+", "N", _sanitize_text(cause)).strip()
    reading = Reading(status=status, message=_join_lines(lines), cause=cause, data=data)
    return ExternalAlert(name=name, reading=reading)


def _build_resolved(name: str, *lines: str) -> ExternalAlert:
    return ExternalAlert(name=name, reading=Reading(status=Status.OK, message=_join_lines(lines)))


def _join_lines(lines: Iterable[str]) -> str:
    return "\n".join(filter(None, dict.fromkeys(lines)))


def _get_title(resource: dict[str, str]) -> str:
    return resource.get("prefect.resource.name") or resource.get("prefect.resource.id") or "event"


def _build_name(*parts: str) -> str:
    """Join `parts` into a sanitized name. If sanitizing changes it, append a hash to keep it unique."""
    full_name = "/".join(filter(None, parts))
    safe_name = re.sub(r"[^\w.:/@-]+", "-", _sanitize_text(full_name))
    if safe_name == full_name and len(full_name) <= MAX_NAME_LENGTH:
        return full_name
    return f"{safe_name[: MAX_NAME_LENGTH - 9]}-{_hash_value(full_name)}"


def _hash_value(value: object) -> str:
    return sha256(to_json(value)).hexdigest()[:8]


def _sanitize_text(text: str) -> str:
    return truncate_text(mask_prefix(text, MAX_VALUE_LENGTH), MAX_VALUE_LENGTH)


def _limit_labels(labels: dict[str, str]) -> dict[str, str]:
    sorted_keys = sorted(labels, key=lambda key: (key not in ("alertname", "instance", "severity"), key))
    return mask_data({_sanitize_text(key): _sanitize_text(labels[key]) for key in sorted_keys[:MAX_LABELS]})
