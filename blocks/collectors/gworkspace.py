"""Google Calendar and Gmail, through their REST APIs."""

import html
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import UTC, date, datetime, time, tzinfo
from functools import partial
from itertools import batched
from urllib.parse import quote, urlencode

from pydantic import Field, SecretStr

from ...models.briefing.items import BriefingItem, compute_id
from ...models.common.masking import register_secret
from ...models.common.secret_variables import DEFAULT_SECRET_VARIABLES
from ...models.common.text import format_count
from ...models.common.times import MINUTE, get_utc_now, parse_retry_after
from ...utils.threads import run_in_thread
from .account import MailCalendarAccount, format_login_hint
from .api import HttpsUrl, Json, JsonApiClient, convert_rows, get_text, parse_error_body
from .base import CollectorContext
from .errors import CollectorError, SignInExpiredError, TransientError
from .gworkspace_login import GoogleSession, run_oauth_flow
from .http_client import CollectorResponse
from .login_prompt import LoginPrompt

SECRET_VARIABLE = DEFAULT_SECRET_VARIABLES["gworkspace"]["client_secret"]
MAX_CONCURRENCY = 4
"""Gmail lists only ids, so each message needs its own request."""
MAX_MESSAGES_PER_MINUTE = 299
"""A user's quota is 6,000 units per minute. `messages.get` costs 20, and `messages.list` 5."""

_CALENDAR_SCOPE = "https://www.googleapis.com/auth/calendar.events.readonly"
_MAIL_SCOPE = "https://www.googleapis.com/auth/gmail.readonly"  # gmail.metadata can't search by date
_HEADERS = ["From", "Subject", "Delivered-To", "List-Id", "List-Unsubscribe"]
_BULK_LABELS = {"CATEGORY_PROMOTIONS", "CATEGORY_SOCIAL", "CATEGORY_FORUMS"}
_HTML_TAG = re.compile(r"</?(?:a|b|i|u|p|br|hr|ul|ol|li|div|span|em|strong|html-blob)(?:[\s/][^<>]*)?>", re.I)


class GWorkspaceCollector(MailCalendarAccount):
    """The calendar and the inbox of a Google account."""

    _block_type_name = "Pulse Google Workspace Collector"

    client_id: str = Field(min_length=1)
    """The id of your OAuth client, of the type Desktop app."""
    client_secret: SecretStr | None = None
    """The OAuth client secret. Default: GOOGLE_CLIENT_SECRET, or a prompt in `pulse login`."""
    base_url: HttpsUrl | None = None
    """A URL that replaces all of Google's hosts, such as a gateway."""

    @property
    def issuer(self) -> str:
        return f"gworkspace {self.client_id} {self.base_url or ''}"

    @property
    def scopes(self) -> tuple[str, ...]:
        return (_CALENDAR_SCOPE,) * self.calendar + (_MAIL_SCOPE,) * self.mail

    def acquire_secret(self, context: CollectorContext, prompt: LoginPrompt) -> str:
        if prompt.device_code:
            raise CollectorError("Google has no device codes for mail and calendars: use --no-browser")
        secret = self._get_client_secret() or prompt.read_secret("Client secret (not shown): ").strip()
        if not secret:
            raise CollectorError(f"the client secret is missing; set {SECRET_VARIABLE} or client_secret")
        client = {
            "client_id": self.client_id,
            "client_secret": secret,
            "auth_uri": self._build_url("accounts.google.com", "o/oauth2/v2/auth"),
            "token_uri": self._build_url("oauth2.googleapis.com", "token"),
        }
        return run_oauth_flow(client, self.scopes, prompt)

    def connect_api(self, context: CollectorContext) -> JsonApiClient:
        session = GoogleSession(context, self.load_credentials(context), self._get_client_secret())
        base_urls, build_error = [self._calendars_url, self._messages_url], partial(_build_api_error, context)
        return JsonApiClient("Google", context, base_urls, session.get_token, build_error)

    def iter_events(
        self, api: JsonApiClient, context: CollectorContext, start: str, end: str
    ) -> Iterator[BriefingItem | str]:
        query = {"timeMin": start, "timeMax": end, "singleEvents": "true", "orderBy": "startTime"}
        for name in self.calendars or ["primary"]:
            rows = _iter_rows(api, f"{self._calendars_url}/{quote(name, safe='')}/events", query, "items")
            try:
                yield from convert_rows(rows, partial(_parse_event, context.zone), "event")
            except _NotFoundError:
                raise CollectorError(f"there is no calendar with the id {name!r}") from None

    def iter_inbox_rows(self, api: JsonApiClient, context: CollectorContext) -> Iterator[Json]:
        # Use Unix time, because Gmail interprets a date as midnight Pacific Time.
        search = f"after:{context.get_midnight(-self.mail_days).timestamp() - 1:.0f}"
        search += " {is:unread is:starred}" if self.unread_only else ""
        return _iter_rows(api, self._messages_url, {"labelIds": "INBOX", "q": search}, "messages")

    def convert_mail_rows(self, api: JsonApiClient, rows: Sequence[Json]) -> Iterator[BriefingItem | str]:
        messages: list[Json] = []
        try:
            for batch in batched(rows, MAX_CONCURRENCY, strict=False):
                for future in [run_in_thread(partial(self._fetch_message, api, row)) for row in batch]:
                    with suppress(_NotFoundError):  # deleted since it was listed
                        messages.append(future.result())
        except _RateLimitError:
            # A retry starts at the first message, so it helps only if all of them fit in the quota.
            if not messages or len(rows) <= MAX_MESSAGES_PER_MINUTE:
                raise
            omitted = format_count(len(rows) - len(messages), "older message")
            yield f"{omitted} could not be read: Gmail's quota per minute is exhausted."
        yield from convert_rows(messages, partial(_parse_mail, self.preview), "message")

    def _fetch_message(self, api: JsonApiClient, row: Json) -> Json:
        query = {"format": "metadata", "metadataHeaders": _HEADERS}
        return api.get(f"{self._messages_url}/{quote(row['id'], safe='')}", query)

    @property
    def _calendars_url(self) -> str:
        return self._build_url("www.googleapis.com", "calendar/v3/calendars")

    @property
    def _messages_url(self) -> str:
        return self._build_url("gmail.googleapis.com", "gmail/v1/users/me/messages")

    def _build_url(self, host: str, path: str) -> str:
        return f"{self.base_url or f'https://{host}'}/{path}"

    def _get_client_secret(self) -> str:
        configured = self.client_secret.get_secret_value() if self.client_secret else None
        secret = (configured or os.environ.get(SECRET_VARIABLE, "")).strip()
        register_secret(secret)
        return secret


class _NotFoundError(CollectorError):
    """HTTP 404. Google's message does not name the missing resource."""


class _RateLimitError(TransientError):
    """A quota is exhausted."""


def _iter_rows(api: JsonApiClient, url: str, query: Json, key: str) -> Iterator[Json]:
    def fetch_page(token: str) -> tuple[object, str | None]:
        body = api.get(url, query | {"maxResults": 250} | ({"pageToken": token} if token else {}))
        # An empty page omits its list, and can still have a next page. Any other object is not a page.
        is_page = body.keys() & {"kind", "resultSizeEstimate", "nextPageToken"}
        return body.get(key, [] if is_page else None), get_text(body, "nextPageToken") or None

    return api.iter_rows("", fetch_page)


def _build_api_error(context: CollectorContext, response: CollectorResponse) -> CollectorError:
    message = get_text(parse_error_body(response), "error", "message")
    error = response.to_error(message, login_hint=f"the sign-in has expired: {format_login_hint(context)}")
    is_forbidden = response.status == 403
    if response.status == 429 or (is_forbidden and re.search(rb"(?i)rate_?limit_?exceeded", response.body)):
        retry_after = parse_retry_after(response.headers.get("retry-after", ""))
        with suppress(ValueError, TypeError):  # Gmail puts the retry time in its message
            retry_at = message.partition("Retry after ")[2].split(" ")[0]
            retry_after = retry_after or datetime.fromisoformat(retry_at) - get_utc_now()
        return _RateLimitError(str(error), retry_after or MINUTE)  # quotas are per minute
    if is_forbidden and b"insufficientPermissions" in response.body:
        return SignInExpiredError(f"the sign-in lacks a scope: {format_login_hint(context)} ({message})")
    return _NotFoundError(str(error)) if response.status == 404 else error


def _parse_event(zone: tzinfo, row: Json) -> BriefingItem | None:
    attendees: list[Json] = row.get("attendees") or []
    declined = any(user.get("self") and user.get("responseStatus") == "declined" for user in attendees)
    if declined or row.get("status") == "cancelled" or row.get("eventType") == "workingLocation":
        return None
    return BriefingItem(
        id=compute_id("event", row["id"]),
        kind="event",
        title=get_text(row, "summary") or "(no title)",
        detail=html.unescape(_HTML_TAG.sub(" ", get_text(row, "description"))),
        who=get_text(row, "organizer", "displayName") or get_text(row, "organizer", "email"),
        where=get_text(row, "location"),
        url=get_text(row, "htmlLink"),
        start=_parse_timestamp(row["start"], zone),
        end=_parse_timestamp(row["end"], zone),
        all_day=not get_text(row, "start", "dateTime"),
        busy=row.get("transparency") != "transparent",
    )


def _parse_timestamp(raw_time: Json, zone: tzinfo) -> datetime:
    if timestamp := get_text(raw_time, "dateTime"):
        return datetime.fromisoformat(timestamp).astimezone(zone)
    return datetime.combine(date.fromisoformat(raw_time["date"]), time(), zone)


def _parse_mail(preview: bool, row: Json) -> BriefingItem:
    headers = {field["name"].lower(): field["value"] for field in row.get("payload", {}).get("headers", [])}
    labels = set(row.get("labelIds", []))
    account = f"?{urlencode({'authuser': headers['delivered-to']})}" if "delivered-to" in headers else ""
    return BriefingItem(
        id=compute_id("mail", row["id"]),
        kind="mail",
        title=headers.get("subject") or "(no subject)",
        detail=html.unescape(get_text(row, "snippet")) if preview else "",
        who=headers.get("from", ""),
        where="Inbox",
        url=f"https://mail.google.com/mail/{account}#all/{quote(row['id'], safe='')}",
        start=datetime.fromtimestamp(int(row["internalDate"]) / 1000, UTC),
        # Ignore IMPORTANT, which Gmail sets automatically on most personal mail.
        priority="high" if "STARRED" in labels else "normal",
        bulk=bool(labels & _BULK_LABELS or headers.keys() & {"list-id", "list-unsubscribe"}),
    )
