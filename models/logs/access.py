"""Finds the HTTP status in access log lines, and in the request lines of web frameworks."""

import re
from collections.abc import Iterable

HTTP_METHODS = "GET|POST|PUT|DELETE|PATCH|HEAD|OPTIONS|CONNECT|PROPFIND"
_METHOD = rf"(?:{HTTP_METHODS})"
_STATUS, _SERVER_ERROR = r"(?P<status>[1-5]\d\d)", r"(?P<status>5\d\d)(?![\w.])"
_TARGET = r'(?P<target>(?:/|https?://)[^\s"]*+)'
_REQUEST_LINE = r'"[A-Z]{3,8} (?P<target>[^ ]++) HTTP/[\d.]+"'

SERVER_ERROR_TOKEN = (
    r'5(?<=[ \t:=/|"m]5)\d\d(?![\w.])'
    # The value of a key, as in `size=512`, counts only if the key names a status. `\dm` ends a color code.
    r'(?i:(?<![a-z]=...)(?<![a-z]":...)|(?<=status=...)|(?<=code=...)|(?<=\dm=...)'
    r'|(?<=status":...)|(?<=code":...))'
)
REQUEST_MARKER = rf"{HTTP_METHODS}|HTTP/|Completed|Sent|[Ss]tatus|STATUS|[Cc]ode"
"""Every line that reports a 5xx response matches both this and `SERVER_ERROR_TOKEN`."""
has_server_error_token = re.compile(SERVER_ERROR_TOKEN).search
_has_method = re.compile(rf"{HTTP_METHODS}|HTTP/").search


def _compile_formats(*formats: str) -> tuple[re.Pattern[str], ...]:
    return tuple(map(re.compile, formats))


# The whole line describes a request, so its keywords are the client's text and are ignored.
_ACCESS_FORMATS = _compile_formats(
    rf"{_REQUEST_LINE} {_STATUS}\b",  # Common Log Format, Envoy
    rf'/[+-]?\d+ {_STATUS} \+?\d+ [^"]{{0,2000}}+(?:{_REQUEST_LINE})?(?<=")',  # HAProxy
    rf" {_STATUS} (?:\d{{3}}|-) \d+ \d+ {_REQUEST_LINE}",  # AWS load balancers
    rf'\] (?:\S++ \S++ )?{_STATUS} - {_METHOD} https? \S++ "{_TARGET}',  # Nginx Proxy Manager
    # The W3C format, with the default fields of IIS and of CloudFront.
    rf"^[\d-]{{10}} [\d:]{{8}} (?:\S++ ){{1,3}}{_METHOD} {_TARGET} "
    rf"\S++ \d+ (?:\S++ ){{2,7}}?{_STATUS} \d+ \d",
    rf"\t{_METHOD}\t\S++\t{_TARGET}\t{_STATUS}\t",
    rf"/{_STATUS} \d+ {_METHOD} (?P<target>\S++) \S++ [A-Z_]+/",  # Squid
    rf'\| ?{_STATUS} ?\|[^|]{{1,40}}\|[^|]{{1,60}}\| *{_METHOD}[ |]+"?{_TARGET}',  # Gin, Fiber
    rf"{_METHOD} {_TARGET} => generated [^(]{{1,80}}\(HTTP/[\d.]+ {_STATUS}\)",  # uWSGI
)
# These also occur inside messages, so they only raise the level of a quiet line.
_SERVER_ERROR_FORMATS = _compile_formats(
    # Morgan, Next.js, Serilog, Gitea, chi
    rf'{_METHOD}"? +"?{_TARGET}(?: HTTP/[\d.]+)?"?(?: (?:for|from) \S++)?(?: (?:[-|]|[-=]>|responded))? '
    rf"{_SERVER_ERROR}(?! ?(?:[mµn]?s|bytes)\b)",
    rf"(?<!\S){_SERVER_ERROR} {_METHOD} {_TARGET}",  # Tornado
    r"(?:Completed|Sent) (?P<status>5\d\d) (?:[A-Z][A-Za-z]+ ){0,4}in \d",  # Rails, Phoenix
    rf'method="?{_METHOD}\b.{{0,400}}?\bstatus(?:_code)?={_SERVER_ERROR}',  # key=value pairs after a header
)


def find_request(text: str) -> re.Match[str] | None:
    """Return the match, with the group `status`, if `text` is an access log line."""
    return _search_formats(_ACCESS_FORMATS, text) if _has_method(text) else None


def find_server_error(text: str) -> re.Match[str] | None:
    """Return the match, with the group `status`, if `text` reports a 5xx response."""
    if not has_server_error_token(text):
        return None
    request = find_request(text) or _search_formats(_SERVER_ERROR_FORMATS, text)
    return request if request and int(request["status"]) >= 500 else None


def _search_formats(formats: Iterable[re.Pattern[str]], text: str) -> re.Match[str] | None:
    return next(filter(None, (pattern.search(text) for pattern in formats)), None)
