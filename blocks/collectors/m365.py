"""Microsoft 365 and Outlook.com, through Microsoft Graph."""

from collections.abc import Iterable, Iterator
from datetime import UTC, datetime, time, tzinfo
from functools import partial
from urllib.parse import quote

from pydantic import Field

from ...models.briefing.items import BriefingItem, Priority, compute_id
from ...models.common.config_errors import format_suggestion
from ...models.common.times import DAY
from .account import MailCalendarAccount, format_login_hint
from .api import HttpsUrl, Json, JsonApiClient, SecureUrl, convert_rows, get_text, parse_error_body
from .base import CollectorContext
from .errors import CollectorError
from .http_client import CollectorResponse
from .login_prompt import LoginPrompt
from .m365_login import EntraSession
from .tokens import StoredCredentials

PAGE_SIZE = 100
_EVENT_FIELDS = (
    "subject,bodyPreview,start,end,isAllDay,isCancelled,showAs,responseStatus,organizer,location,webLink"
)
_MAIL_FIELDS = "subject,from,isRead,receivedDateTime,importance,flag,inferenceClassification,webLink"
# Without immutable ids, a message gets a new id whenever it is moved.
_HEADERS = {"Prefer": 'IdType="ImmutableId", outlook.timezone="UTC"'}


class M365Collector(MailCalendarAccount):
    """The calendar and the inbox of a Microsoft account."""

    _block_type_name = "Pulse Microsoft 365 Collector"

    client_id: str = Field(min_length=1)
    """The application id of your app registration."""
    tenant: str = Field(default="common", pattern=r"^[\w.-]+$")
    """The directory id, for a single-tenant app."""
    base_url: SecureUrl = "https://graph.microsoft.com/v1.0"
    """The Microsoft Graph URL. Set it for a national cloud."""
    login_url: HttpsUrl = "https://login.microsoftonline.com"
    """The sign-in URL. Set it for a national cloud."""

    @property
    def issuer(self) -> str:
        return f"m365 {self.client_id} {self.login_url}/{self.tenant} {self.base_url}"

    @property
    def scopes(self) -> tuple[str, ...]:
        mail = "Mail.Read" if self.preview else "Mail.ReadBasic"
        # msal adds offline_access, and rejects it as an argument.
        return ("Calendars.Read",) * self.calendar + (mail,) * self.mail

    def acquire_secret(self, context: CollectorContext, prompt: LoginPrompt) -> str:
        return self._create_session(context).sign_in(prompt)

    def connect_api(self, context: CollectorContext) -> JsonApiClient:
        get_token = self._create_session(context, self.load_credentials(context)).get_token
        build_error = partial(_build_api_error, context)
        return JsonApiClient(
            "Microsoft Graph", context, [self.base_url], get_token, build_error, headers=_HEADERS
        )

    def iter_events(
        self, api: JsonApiClient, context: CollectorContext, start: str, end: str
    ) -> Iterator[BriefingItem | str]:
        query = {"startDateTime": start, "endDateTime": end}
        query |= {"$select": _EVENT_FIELDS, "$orderby": "start/dateTime"}
        for path in self._resolve_calendar_paths(api):
            rows = self._iter_rows(api, f"{path}/calendarView", query)
            yield from convert_rows(rows, partial(_parse_event, context.zone), "event")

    def iter_inbox_rows(self, api: JsonApiClient, context: CollectorContext) -> Iterator[Json]:
        # $filter must start with the $orderby property. /me/messages would include deleted mail.
        since = context.get_midnight(-self.mail_days).astimezone(UTC)
        date_filter = f"receivedDateTime ge {since:%Y-%m-%dT%H:%M:%SZ}"
        fields = f"{_MAIL_FIELDS},bodyPreview" if self.preview else _MAIL_FIELDS
        query = {"$filter": date_filter, "$orderby": "receivedDateTime desc", "$select": fields}
        rows = self._iter_rows(api, "me/mailFolders/inbox/messages", query)
        return (row for row in rows if _is_flagged(row) or not (self.unread_only and row.get("isRead")))

    def convert_mail_rows(self, api: JsonApiClient, rows: Iterable[Json]) -> Iterator[BriefingItem | str]:
        return convert_rows(rows, _parse_mail, "message")

    def _create_session(
        self, context: CollectorContext, stored: StoredCredentials | None = None
    ) -> EntraSession:
        authority = f"{self.login_url}/{self.tenant}"
        return EntraSession(context, self.client_id, authority, list(self.scopes), stored)

    def _resolve_calendar_paths(self, api: JsonApiClient) -> list[str]:
        if not self.calendars:
            return ["me"]
        calendars = list(self._iter_rows(api, "me/calendars", {"$select": "name"}))
        paths: list[str] = []
        for name in self.calendars:
            ids = [row["id"] for row in calendars if get_text(row, "name").casefold() == name.casefold()]
            if not ids:
                hint = format_suggestion(name, [get_text(row, "name") for row in calendars])
                raise CollectorError(f"there is no calendar {name!r}{hint}")
            paths += [f"me/calendars/{quote(key, safe='')}" for key in ids]
        return paths

    def _iter_rows(self, api: JsonApiClient, path: str, query: Json) -> Iterator[Json]:
        def fetch_page(link: str) -> tuple[object, str | None]:
            body = api.get(link) if link else api.get(f"{self.base_url}/{path}", query | {"$top": PAGE_SIZE})
            return body.get("value"), get_text(body, "@odata.nextLink") or None

        return api.iter_rows("", fetch_page)


def _build_api_error(context: CollectorContext, response: CollectorResponse) -> CollectorError:
    body = parse_error_body(response)
    message = get_text(body, "error", "message") or get_text(body, "error", "code")
    if response.status == 403:
        message += f" Check the app's permissions, then {format_login_hint(context)}."
    return response.to_error(message, login_hint=f"the sign-in has expired: {format_login_hint(context)}")


def _parse_event(zone: tzinfo, row: Json) -> BriefingItem | None:
    if row.get("isCancelled") or get_text(row, "responseStatus", "response") == "declined":
        return None
    all_day = bool(row.get("isAllDay"))
    start, end = (_parse_timestamp(row[key]["dateTime"], all_day, zone) for key in ("start", "end"))
    return BriefingItem(
        id=compute_id("event", row["id"]),
        kind="event",
        title=get_text(row, "subject") or "(no title)",
        detail=get_text(row, "bodyPreview"),
        who=_format_recipient(row.get("organizer")),
        where=get_text(row, "location", "displayName"),
        url=get_text(row, "webLink"),
        start=start,
        end=end,
        all_day=all_day,
        busy=row.get("showAs") not in ("free", "workingElsewhere"),
    )


def _parse_timestamp(raw_time: str, all_day: bool, zone: tzinfo) -> datetime:
    """Graph returns UTC without an offset. An all-day event's midnight denotes that date in any zone."""
    timestamp = datetime.fromisoformat(raw_time)
    local = timestamp.replace(tzinfo=timestamp.tzinfo or UTC).astimezone(zone)
    if not all_day:
        return local
    nearest = timestamp if timestamp.time() == time() else local + DAY / 2
    return datetime.combine(nearest.date(), time(), zone)


def _parse_mail(row: Json) -> BriefingItem:
    priority: Priority = "low" if row.get("importance") == "low" else "normal"
    if row.get("importance") == "high" or _is_flagged(row):
        priority = "high"
    return BriefingItem(
        id=compute_id("mail", row["id"]),
        kind="mail",
        title=get_text(row, "subject") or "(no subject)",
        detail=get_text(row, "bodyPreview"),
        who=_format_recipient(row.get("from")),
        where="Inbox",
        url=get_text(row, "webLink"),
        start=datetime.fromisoformat(row["receivedDateTime"]),
        priority=priority,
        bulk=row.get("inferenceClassification") == "other",
    )


def _is_flagged(row: Json) -> bool:
    return get_text(row, "flag", "flagStatus") == "flagged"


def _format_recipient(recipient: object) -> str:
    name, address = (get_text(recipient, "emailAddress", key) for key in ("name", "address"))
    return f"{name} <{address}>" if name and "@" in address and name != address else name or address
