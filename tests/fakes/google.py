"""A fake of Google Calendar, Gmail and Google sign-in, with pagination, rate limits and errors."""

import base64
import html
import re
from datetime import UTC, datetime
from urllib.parse import unquote

from fakes.accounts import FakeOAuthApi
from fakes.server import Response

CALENDAR_SCOPE = "https://www.googleapis.com/auth/calendar.events.readonly"
GMAIL_SCOPE = "https://www.googleapis.com/auth/gmail.readonly"


class FakeGoogle(FakeOAuthApi):
    client_id = "1234567890-fake.apps.googleusercontent.com"
    client_secret = "GOCSPX-fake-secret"

    def __init__(self):
        super().__init__()
        self.calendars, self.messages = {"primary": []}, {}
        self.quota = 6000
        """Gmail's quota units remaining this minute. `messages.list` costs 5, and `messages.get` 20."""
        self.max_page_size = 2500
        """Google can return fewer rows than requested."""
        self.empty_first_page = False

    @property
    def settings(self):
        return {"client_id": self.client_id, "client_secret": self.client_secret, "base_url": self.url}

    def add_event(self, summary, start, end, calendar="primary", **fields):
        """Times have an offset. A date alone makes an all-day event."""
        events, key = self.calendars.setdefault(calendar, []), "dateTime" if "T" in start else "date"
        event = {"id": f"{calendar[0]}{len(events)}", "status": "confirmed"}
        event |= {"start": {key: start}, "end": {key: end}, "htmlLink": "https://calendar.example/event"}
        events.append(event | ({"summary": summary} if summary else {}) | fields)

    def add_mail(
        self, subject, received, labels=("INBOX", "UNREAD"), text="", sender="Grace <g@example.com>"
    ):
        key = f"{0x18C0000000000000 + len(self.messages):x}"
        headers = [{"name": "From", "value": sender}, {"name": "subject", "value": subject}]
        self.messages[key] = {
            "id": key,
            "threadId": key,
            "labelIds": list(labels),
            "snippet": html.escape(text),
            "internalDate": str(int(datetime.fromisoformat(received).timestamp() * 1000)),
            "payload": {"headers": [header for header in headers if header["value"]]},
        }
        return key

    def build_error(self, status, reason, message):
        errors = [{"domain": "global", "reason": reason, "message": message}]
        return Response({"error": {"code": status, "message": message, "errors": errors}}, status)

    def handle_api_request(self, request):
        if request.route == "/token":
            return self._handle_token(request)
        if (scopes := self.get_scopes(request)) is None:
            return self.build_error(401, "authError", "Invalid Credentials")
        if (
            request.method != "GET"
            or (GMAIL_SCOPE if "/gmail/" in request.route else CALENDAR_SCOPE) not in scopes
        ):
            return self.build_error(
                403, "insufficientPermissions", "Request had insufficient authentication scopes."
            )
        if "/gmail/" in request.route:
            self.quota -= 5 if request.route.endswith("/messages") else 20
            if self.quota < 0:
                return self.build_error(403, "userRateLimitExceeded", "User Rate Limit Exceeded")
        match [unquote(part) for part in request.route.split("/")[1:]]:
            case ["calendar", "v3", "calendars", name, "events"] if name in self.calendars:
                return self._list_events(request.query, self.calendars[name])
            case ["gmail", "v1", "users", "me", "messages"]:
                return self._list_messages(request)
            case ["gmail", "v1", "users", "me", "messages", key] if key in self.messages:
                return Response(self.messages[key])
        return self.build_error(404, "notFound", "Not Found")

    def _list_events(self, query, events):
        start, end = (datetime.fromisoformat(query[name]) for name in ("timeMin", "timeMax"))
        if not (start.tzinfo and end.tzinfo):
            return self.build_error(400, "badRequest", "Bad Request")
        if query.get("orderBy") == "startTime" and query.get("singleEvents") != "true":
            return self.build_error(
                400, "badRequest", "The requested ordering is not available for this query."
            )
        events = [
            row
            for row in events
            if _parse_timestamp(row["start"]) < end and _parse_timestamp(row["end"]) > start
        ]
        page, paging = self._get_page(
            query, sorted(events, key=lambda row: _parse_timestamp(row["start"])), 250, 2500
        )
        return Response({"kind": "calendar#events", "items": page} | paging)

    def _list_messages(self, request):
        search, labels = request.query.get("q", ""), set(request.lists.get("labelIds", []))
        any_labels = {name.upper() for name in re.findall(r"is:(\w+)", search.partition("{")[2])}
        after = max(map(int, re.findall(r"after:(\d+)", search)), default=0) * 1000
        matching = [
            {"id": row["id"], "threadId": row["threadId"]}
            for row in sorted(self.messages.values(), key=lambda row: -int(row["internalDate"]))
            if labels <= set(row["labelIds"]) and int(row["internalDate"]) > after
            if not any_labels or any_labels & set(row["labelIds"])
        ]
        page, paging = self._get_page(request.query, matching, 100, 500)
        return Response({"resultSizeEstimate": len(matching)} | ({"messages": page} if page else {}) | paging)

    def _get_page(self, query, rows, default_size, max_size):
        if self.empty_first_page and "pageToken" not in query:
            return [], {"nextPageToken": "page+0"}
        start = int(query.get("pageToken", "page+0").removeprefix("page+"))
        end = start + min(int(query.get("maxResults", default_size)), max_size, self.max_page_size)
        return rows[start:end], {"nextPageToken": f"page+{end}"} if end < len(rows) else {}

    def _handle_token(self, request):
        form = request.query
        basic = base64.b64decode(request.headers.get("Authorization", "").removeprefix("Basic ")).decode()
        client = basic or f"{form.get('client_id')}:{form.get('client_secret')}"
        if client != f"{self.client_id}:{self.client_secret}":
            return Response({"error": "invalid_client", "error_description": "Unauthorized"}, 401)
        match form["grant_type"]:
            case "authorization_code" if params := self._consume_code(form):
                return Response(
                    self._build_grant(
                        params["scope"], with_refresh_token=params.get("access_type") == "offline"
                    )
                )
            case "refresh_token" if scopes := self.refresh_tokens.get(form["refresh_token"]):
                return Response(self._build_grant(" ".join(scopes), with_refresh_token=False))
        return self.build_oauth_error("invalid_grant", "Token has been expired or revoked.")


def _parse_timestamp(time):
    if "date" in time:
        return datetime.fromisoformat(time["date"]).replace(tzinfo=UTC)
    return datetime.fromisoformat(time["dateTime"])
