"""A fake of Microsoft Graph's calendar and mail and of Entra sign-in, with pagination, limits and errors."""

import json
import re
import time
from datetime import UTC, datetime
from urllib.parse import unquote, urlencode

from fakes.accounts import FakeOAuthApi, encode_base64url
from fakes.server import Response

TENANT = "99999999-8888-7777-6666-555555555555"
_FILTER = re.compile(r"receivedDateTime ge (?P<since>\S+Z)")


class FakeGraph(FakeOAuthApi):
    def __init__(self):
        super().__init__()
        self.calendars, self.inbox, self.deleted = {"Calendar": []}, [], []
        self.quota = 10_000
        """The number of requests remaining before throttling starts."""
        self.security_defaults = False
        self.pending_polls = 0
        self.next_link_base = None
        """Overrides the base URL of pagination links."""

    @property
    def settings(self):
        return {"client_id": self.client_id, "base_url": f"{self.url}/v1.0", "login_url": self.url}

    def add_event(self, subject, start, end, calendar="Calendar", **fields):
        """Times are in UTC. A date alone makes an all-day event."""
        events = self.calendars.setdefault(calendar, [])
        event = {"id": f"AAMk{calendar}{len(events)}=", "subject": subject, "isAllDay": "T" not in start}
        for name, timestamp in (("start", start), ("end", end)):
            formatted = f"{datetime.fromisoformat(timestamp):%Y-%m-%dT%H:%M:%S}.0000000"
            event[name] = {"dateTime": formatted, "timeZone": "UTC"}
        event |= {"isCancelled": False, "showAs": "busy", "bodyPreview": "", "location": {"displayName": ""}}
        event |= {"responseStatus": {"response": "accepted"}, "organizer": _build_recipient("Grace Hopper")}
        events.append(event | {"webLink": "https://outlook.example/calendar/item"} | fields)

    def add_mail(self, subject, received, mailbox="inbox", **fields):
        messages = getattr(self, mailbox)
        message = {"id": f"AAMk{mailbox}{len(messages)}=", "subject": subject, "receivedDateTime": received}
        message |= {"from": _build_recipient("Grace Hopper"), "isRead": False, "importance": "normal"}
        message |= {"bodyPreview": "", "flag": {"flagStatus": "notFlagged"}}
        messages.append(message | {"webLink": "https://outlook.example/mail/item"} | fields)

    def build_error(self, status, code, message, **headers):
        inner = {"date": "2027-01-04T10:00:00", "request-id": "94fb3b52-452a-4535-a601-69e0a90e3aa2"}
        return Response({"error": {"code": code, "message": message, "innerError": inner}}, status, headers)

    def handle_api_request(self, request):
        if not request.route.startswith("/v1.0/"):
            return self._handle_entra(request, *request.route[1:].split("/", 1))
        if (scopes := self.get_scopes(request)) is None:
            return self.build_error(401, "InvalidAuthenticationToken", "Lifetime validation failed.")
        self.quota -= 1
        if self.quota < 0:
            return self.build_error(
                429, "TooManyRequests", "Please retry again later.", **{"Retry-After": "2.128"}
            )
        required_scope = "Calendars.Read" if "calendar" in request.route else "Mail.ReadBasic"
        if "Mail" in required_scope and ("Mail.Read" in scopes or "body" in request.query.get("$select", "")):
            required_scope = "Mail.Read"
        if request.method != "GET" or required_scope not in scopes:
            return self.build_error(
                403, "ErrorAccessDenied", "Access is denied. Check credentials and try again."
            )
        match [unquote(part) for part in request.route.split("/")[2:]]:
            case ["me", "calendars"]:
                return self._get_page(
                    request, [{"id": f"A/{name}=", "name": name} for name in self.calendars]
                )
            case ["me", "calendarView"]:
                return self._list_events(request, self.calendars["Calendar"])
            case ["me", "calendars", key, "calendarView"] if key[2:-1] in self.calendars:
                return self._list_events(request, self.calendars[key[2:-1]])
            case ["me", "mailFolders", "inbox", "messages"]:
                return self._list_messages(request, self.inbox)
            case ["me", "messages"]:
                return self._list_messages(request, self.inbox + self.deleted)
        return self.build_error(404, "ErrorItemNotFound", "The specified object was not found in the store.")

    def _list_events(self, request, events):
        try:
            start, end = (_parse_timestamp(request.query[name]) for name in ("startDateTime", "endDateTime"))
        except KeyError, ValueError:
            return self.build_error(400, "ErrorInvalidParameter", "This request requires a time window.")
        events = [row for row in events if _parse_timestamp(row["start"]["dateTime"]) < end]
        return self._get_page(
            request, [row for row in events if _parse_timestamp(row["end"]["dateTime"]) >= start]
        )

    def _list_messages(self, request, messages):
        filter_text, order = request.query.get("$filter", ""), request.query.get("$orderby", "").split(" ")[0]
        if filter_text and not filter_text.startswith(order):
            return self.build_error(400, "InefficientFilter", "The restriction or sort order is too complex.")
        if filter_text and not (match := _FILTER.fullmatch(filter_text)):
            return self.build_error(400, "BadRequest", "Invalid filter clause")
        if filter_text:
            messages = [row for row in messages if row["receivedDateTime"] >= match["since"]]
        return self._get_page(
            request, sorted(messages, key=lambda row: row["receivedDateTime"], reverse=True)
        )

    def _get_page(self, request, rows):
        skip, top = int(request.query.get("$skip", 0)), min(int(request.query.get("$top", 10)), 1000)
        selected = request.query.get("$select")
        if top > 100 and not selected:
            return self.build_error(504, "UnknownError", "Gateway timeout")
        names = {"id", *selected.split(",")} if selected else None
        page = [{k: v for k, v in row.items() if not names or k in names} for row in rows[skip : skip + top]]
        body = {"value": page}
        if skip + top < len(rows):
            query = urlencode(request.query | {"$skip": skip + top})
            body["@odata.nextLink"] = f"{self.next_link_base or self.url}{request.route}?{query}"
        return Response(body)

    def _handle_entra(self, request, tenant, path):
        if tenant not in ("common", "organizations", "consumers", TENANT):
            return self.build_oauth_error("invalid_tenant", f"AADSTS90002: Tenant '{tenant}' not found.")
        root, form = f"{self.url}/{tenant}/oauth2/v2.0", request.query
        if path == "v2.0/.well-known/openid-configuration":
            names = {"authorization": "authorize", "token": "token", "device_authorization": "devicecode"}
            endpoints = {f"{name}_endpoint": f"{root}/{last}" for name, last in names.items()}
            return Response(endpoints | {"issuer": f"{self.url}/{TENANT}/v2.0"})
        if form.get("client_id") != self.client_id:
            return self.build_oauth_error("unauthorized_client", "AADSTS700016: Application was not found.")
        if path == "oauth2/v2.0/devicecode":
            self.consent = form
            flow = {
                "device_code": self._generate_token(self._codes, form),
                "user_code": "FJ3K9QLMN",
                "interval": 0,
            }
            message = f"To sign in, open the page {self.url}/device and enter the code FJ3K9QLMN."
            return Response(flow | {"expires_in": 900, "message": message})
        match form["grant_type"]:
            case "authorization_code" if params := self._consume_code(form):
                return self._build_token_response(params)
            case "refresh_token" if scopes := self.refresh_tokens.get(form["refresh_token"]):
                if not set(form["scope"].split()) <= scopes:
                    return self.build_oauth_error("invalid_grant", "AADSTS65001: The user has not consented.")
                return self._build_token_response(form)
            case "urn:ietf:params:oauth:grant-type:device_code":
                return self._poll_device_code(form)
        expired = "AADSTS700082: The refresh token has expired due to inactivity.\r\nTrace ID: 0000aaaa"
        return self.build_oauth_error("invalid_grant", expired)

    def _poll_device_code(self, form):
        if self.pending_polls:
            self.pending_polls -= 1
            return self.build_oauth_error("authorization_pending", "AADSTS70016: Authorization is pending.")
        if self.security_defaults:
            return self.build_oauth_error(
                "invalid_grant", "AADSTS530035: Access has been blocked by security defaults."
            )
        if not self.consents:
            return self.build_oauth_error(
                "authorization_declined", "AADSTS70000: The user denied the request."
            )
        return self._build_token_response(self._codes.pop(form["device_code"]))

    def _build_token_response(self, params):
        claims = {"aud": self.client_id, "iss": f"{self.url}/{TENANT}/v2.0", "exp": int(time.time()) + 3600}
        claims |= {"sub": self.user, "oid": self.user, "tid": TENANT, "preferred_username": self.user}
        claims["nonce"] = params.get("nonce")
        grant = self._build_grant(params["scope"], with_refresh_token="offline_access" in params["scope"])
        grant["id_token"] = f"{_encode_json({'alg': 'none'})}.{_encode_json(claims)}."
        return Response(grant | {"client_info": _encode_json({"uid": self.user, "utid": TENANT})})


def _encode_json(value):
    return encode_base64url(json.dumps(value).encode())


def _build_recipient(name):
    return {"emailAddress": {"name": name, "address": f"{name.split()[0].lower()}@example.com"}}


def _parse_timestamp(text):
    timestamp = datetime.fromisoformat(text)
    return timestamp if timestamp.tzinfo else timestamp.replace(tzinfo=UTC)
