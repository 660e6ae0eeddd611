"""Converts the response of Healthchecks' `GET /api/v3/checks/`."""

from typing import Annotated, cast

from pydantic import Field

from ..common.base import PulseError
from ..common.times import MAX_DURATION
from .plan import (
    ImportPlan,
    Settings,
    SourceItem,
    SourceRecord,
    format_seconds,
    get_label,
    require_monitor_limit,
)
from .secret_values import Secret, UnsupportedError

_Seconds = Annotated[int, Field(gt=0, le=int(MAX_DURATION.total_seconds()))]


class _Check(SourceRecord):
    name: str = ""
    slug: str = ""
    tags: str = ""
    desc: str = ""
    status: str = ""
    uuid: str = ""
    ping_url: str = ""
    timeout: _Seconds | None = None
    grace: _Seconds = 3600
    schedule: str = ""
    tz: str = "UTC"
    channels: str = ""
    methods: str = ""
    manual_resume: bool = False
    filter_subject: bool = False
    filter_body: bool = False
    filter_http_body: bool = False

    @property
    def token(self) -> str:
        """The UUID, which older servers report only in `ping_url`. A read-only API key omits both."""
        return self.uuid or self.ping_url.rpartition("/")[2]


def convert_healthchecks(document: object) -> ImportPlan:
    records = document
    if isinstance(document, dict):
        response = cast(Settings, document)
        if "error" in response:
            raise PulseError(f"it is an error response of the API: {str(response['error'])[:100]!r}")
        records = [response] if "grace" in response else response.get("checks")
    if not isinstance(records, list):
        raise PulseError('expected the response of GET /api/v3/checks/, an object with a "checks" array')
    records = cast(list[object], records)
    require_monitor_limit(len(records))

    plan = ImportPlan("Healthchecks", "HEALTHCHECKS")
    checks: list[_Check] = []
    used_slugs = set[str]()
    for record in records:
        with plan.convert_item("checks", get_label(record, "name")) as item:
            checks.append(_Check.model_validate(record))
            _convert_check(plan, item, checks[-1], used_slugs)
    if not all(check.token for check in checks):
        plan.notes.append(
            "the export has no UUIDs, as with a read-only API key, so /ping/UUID URLs will not work; "
            "export with a read-write key, or get new URLs from `pulse ping NAME --url`"
        )
    if any(check.slug for check in checks):
        plan.notes.append("the export has no ping key; set [web] ping_key if a job calls /ping/PING_KEY/SLUG")
    if any(check.channels for check in checks):
        plan.notes.append("integrations are not imported, because the API does not return their settings")
    if any(check.desc for check in checks):
        plan.notes.append("no equivalent: the descriptions of checks")
    return plan


def _convert_check(plan: ImportPlan, item: SourceItem, check: _Check, used_slugs: set[str]) -> None:
    if check.schedule:
        timing = {"schedule": check.schedule.strip(), "timezone": check.tz}
    elif check.timeout:
        timing = {"every": format_seconds(check.timeout)}
    else:
        raise UnsupportedError("it has neither timeout nor schedule")
    if is_duplicate := check.slug in used_slugs:
        item.notes.append(f"another check has the slug {check.slug}, so this one has none")
    elif check.slug:
        used_slugs.add(check.slug)
    tags = check.tags.split()
    settings = {
        "type": "ping",
        **timing,
        "grace": format_seconds(check.grace),
        "service": tags[0][:100] if tags else None,
        "slug": None if is_duplicate else check.slug,
        "token": Secret(check.token) if check.token else None,
    }
    plan.add_table(item, check.slug or check.name, settings)
    if tags[1:]:
        item.notes.append(f"only the first tag is kept, as service; omitted: {' '.join(tags[1:])}")
    if check.methods:
        item.notes.append("pings are accepted with any HTTP method, not only POST")
    filters = ("filter_subject", "filter_body", "filter_http_body", "manual_resume")
    item.note_unconverted(key for key in filters if getattr(check, key))
    if check.status == "paused":
        item.disable_tables("it is paused")
