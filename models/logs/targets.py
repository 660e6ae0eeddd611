"""Extracts the targets of an error: the hosts, services, devices, routes and jobs that its record names.

A template replaces these values with `*`. Client addresses, user names and ids are not targets.
"""

import re
from collections.abc import Callable, Iterator
from enum import StrEnum
from functools import cache, lru_cache
from hashlib import blake2b
from typing import NamedTuple

from .records import LogRecord

_MAX_TEXT_LENGTH = 1500
_MAX_RECORD_TARGETS = 12
_MAX_ROUTE_SEGMENTS = 5
_MIN_EPHEMERAL_PORT = 32768


class TargetType(StrEnum):
    HOST = "host"
    SERVICE = "service"
    DEVICE = "device"
    JOB = "job"
    ROUTE = "route"
    """The start of a URL path, such as `/api/orders`."""
    ENDPOINT = "endpoint"
    """A longer URL path. A separate type, so that many paths under one route do not hide other routes."""


class Target(NamedTuple):
    type: TargetType
    name: str

    @property
    def key(self) -> str:
        """The type and a hash of `name`, which is unmasked and must not be stored."""
        return f"{self.type}/{blake2b(self.name.encode(errors='replace'), digest_size=4).hexdigest()}"


_IP_ADDRESS = r"\d{1,3}(?:\.\d{1,3}){3}|\[[0-9a-f:]{2,39}\]"
_ID_PART = re.compile(r"(?<![a-z\d])(?:[a-z]*+\d{4}|(?=[a-z\d]{5})[a-z]*+\d++[a-z]++\d|[a-f\d]{8,}+\b).*")
_NUMBER_OR_ID = re.compile(r"\b[\da-f]{8,}\b|\d+")
_NUMBERED_PART = re.compile(r"(?<![a-z\d])[a-z]*+\d.*")
_SOURCE_FILE = re.compile(
    r"\.(?:py|go|[cm]?[jt]sx?|java|kt|scala|rb|rs|php|c|cc|cpp|h|hpp|cs|exs?|erl|lua|pl|sh|swift|ya?ml|conf)$"
)
_ROUTE_PREFIX = re.compile(r"api|rest|v\d{1,2}")
_ROUTE_WORD = re.compile(r"[a-z]{1,24}(?:[-_.][a-z]{1,24})?\d?")
_COLLECTION = re.compile(r".*[^s]s|u|user|profile|account")
_HTTP_FIELD = re.compile(r"method|status")
_ACCESS_LOG_MESSAGE = re.compile(r"HTTP \d{3}")


def _normalize_name(name: str) -> str:
    """Return `name` up to its first generated part, as in `web-7d9f8b6c-x2k4p`. Empty for a number or id."""
    name = _ID_PART.sub("", name).rstrip("-_.")
    return name if re.search("[a-z]", name) else ""


def _normalize_job(name: str) -> str:
    return _normalize_name(_NUMBERED_PART.sub("", name))


def _normalize_host(address: str) -> str:
    host, _, port = address.partition(":") if address[0] != "[" else address.partition("]:")
    if _SOURCE_FILE.search(host):
        return ""
    is_server_port = port.isdecimal() and int(port) < _MIN_EPHEMERAL_PORT
    if address[0] == "[" or re.fullmatch(_IP_ADDRESS, host):
        return address if is_server_port or not port else ""
    # A single word may be the key of a number, as in `pid:812`, so its port is dropped.
    has_port = is_server_port and ("." in host or host == "localhost")
    return (name := _normalize_name(host)) and (f"{name}:{port}" if has_port else name)


def _split_path(path: str) -> tuple[list[str], list[str]]:
    """Return the segments of the route and the remaining ones, with `*` in place of parameters."""
    route: list[str] = []
    remainder: list[str] = []
    previous = ""
    for segment in filter(None, path.split("/")[: _MAX_ROUTE_SEGMENTS + 1]):
        if not route or _ROUTE_PREFIX.fullmatch(route[-1]):
            route.append(segment if _ROUTE_WORD.fullmatch(segment) else _normalize_job(segment) or "*")
        else:
            is_parameter = _COLLECTION.fullmatch(previous) or not _ROUTE_WORD.fullmatch(segment)
            segment = "*" if is_parameter else segment
            remainder.append(segment)
        previous = segment
    return route, remainder


def _normalize_route(path: str) -> str:
    return "/" + "/".join(_split_path(path)[0])


def _normalize_endpoint(path: str) -> str:
    route, remainder = _split_path(path)
    return "/" + "/".join(route + remainder) if set(remainder) - {"*"} else ""


class _TargetRule(NamedTuple):
    type: TargetType
    pattern: str
    """Matches lowercase text. The group `name` is the target; a match without it is skipped."""
    normalize: Callable[[str], str] = _normalize_name
    in_access_log: bool = True
    """False if, in an access log, the rule would match clients and referrers."""


def _build_field_pattern(keys: str, value: str = r"[\w][\w.:/-]{0,80}+") -> str:
    """Return a pattern for `key=value`, `"key": "value"`, `key 'value'` and `key value`."""
    return rf"""\b(?:{keys})(?:[_.]?name)?\\?["']?(?: ?[=:] ?| )\\?["'`\[(]?(?P<name>{value})"""


_HOST = rf"(?:{_IP_ADDRESS}|[a-z][\w.-]{{0,120}}+)"
_ADDRESS = rf"{_HOST}(?::\d{{2,5}}\b)?"
_CLIENT = (
    rf"\b(?:from|by|for|client|peer|remote|src|source)[\w.]{{0,12}}+\W{{1,4}}(?:{_IP_ADDRESS})"
    r"""|\b(?:referr?er|user.?agent)\W{1,4}[^"]{0,200}"""
)
_REQUEST_PATH = (
    r"""\b(?:(?:get|head|post|put|patch|delete|options)"? |(?P<file_key>path"?[=:] ?)"""
    r"|server error: |service unavailable: |exception on "
    r"""|(?:route|endpoint|ur[il]|request_?(?:path|uri))"?[=:] ?)["']?(?:https?://[^/\s"]{1,200}+)?"""
    r"""(?P<name>/[^\s"'?#,;]{0,200})"""
)
_RULES = (
    _TargetRule(
        TargetType.HOST,
        rf"{_CLIENT}|(?<![\w.:/@-])(?P<name>{_HOST}:\d{{2,5}})\b(?![:.]\d)",
        _normalize_host,
        in_access_log=False,
    ),
    _TargetRule(
        TargetType.HOST,
        rf"{_CLIENT}|://(?:[^\s/@]{{1,200}}+@)?(?P<name>{_ADDRESS})",
        _normalize_host,
        in_access_log=False,
    ),
    _TargetRule(
        TargetType.HOST,
        r"\b(?:remote|client|entry for)[ .]host|"
        + _build_field_pattern(
            "host|server|upstream|backend|broker|node|reach|resolve|lookup|enotfound|eai_again"
            "|(?:connect|connecting|connection|route) to(?: server at)?",
            rf"(?!(?:host|server)(?:name)?:? ){_ADDRESS}",  # in "resolve host db1", the last key applies
        ),
        _normalize_host,
    ),
    _TargetRule(
        TargetType.SERVICE,
        _build_field_pattern("service|unit|container|app|database|db|queue|topic|plugin|integration"),
    ),
    _TargetRule(TargetType.SERVICE, r"(?<=\w)@(?P<name>[\w.-]{1,80})\.(?:service|timer)\b"),
    _TargetRule(TargetType.JOB, _build_field_pattern("job|task|cron|workflow|flow|dag"), _normalize_job),
    _TargetRule(TargetType.DEVICE, _build_field_pattern("device|disk|drive|interface|volume|pool|dataset")),
    _TargetRule(
        TargetType.DEVICE,
        r"\b(?P<name>nvme\d{1,3}(?:n\d{1,2})?|(?:sd|vd|xvd)[a-z]{1,2}|(?:md|dm-|mmcblk|ata|ada|eth|wlan|bond)"
        r"\d{1,3}|(?:en|wl)[ops]\d\w{0,10}|tty(?:usb|acm|s)\d{1,2})(?:p?\d{1,2})?\b",
        str,
        in_access_log=False,
    ),
    _TargetRule(TargetType.DEVICE, r"/dev/(?:mapper|md|zvol)/(?P<name>[\w/-]{1,80})", in_access_log=False),
    _TargetRule(TargetType.ROUTE, _REQUEST_PATH, _normalize_route),
    _TargetRule(TargetType.ENDPOINT, _REQUEST_PATH, _normalize_endpoint),
)


class TargetMention(NamedTuple):
    """The text in a record from which a rule derives a target."""

    type: TargetType
    text: str
    """In lowercase."""
    normalize: Callable[[str], str]
    """Returns the target's name, or an empty string if `text` names none."""


def extract_targets(record: LogRecord) -> list[Target]:
    """Return the distinct targets in the first line and the root cause of `record`."""
    targets = (Target(mention.type, mention.normalize(mention.text)) for mention in iter_mentions(record))
    return [target for target in dict.fromkeys(targets) if target.name][:_MAX_RECORD_TARGETS]


def iter_mentions(record: LogRecord) -> Iterator[TargetMention]:
    head = record.head
    text = f"{head.body[:_MAX_TEXT_LENGTH]}\n{record.root_cause.cause[:_MAX_TEXT_LENGTH]}".lower()
    is_access_log = _ACCESS_LOG_MESSAGE.fullmatch(head.message)
    is_request = _HTTP_FIELD.search(text)
    for rule, pattern in _select_rules(_NUMBER_OR_ID.sub("11", text)):
        if rule.in_access_log or not is_access_log:
            for match in pattern.finditer(text):
                is_file_path = match.groupdict().get("file_key") and not is_request
                if match["name"] and not is_file_path:
                    yield TargetMention(rule.type, match["name"], rule.normalize)
    # In a syslog header, the sending host precedes the program.
    header, separator, _ = head.text[:200].partition(f" {head.source}")
    if head.source and separator and (host := header.rpartition(" ")[2].lower()):
        yield TargetMention(TargetType.HOST, host, _normalize_host)


@lru_cache(256)
def _select_rules(text: str) -> tuple[tuple[_TargetRule, re.Pattern[str]], ...]:
    """Return the rules that match `text`, whose numbers are two digits long, which every rule accepts."""
    return tuple((rule, pattern) for rule, pattern in _compile_rules() if pattern.search(text))


@cache
def _compile_rules() -> list[tuple[_TargetRule, re.Pattern[str]]]:
    return [(rule, re.compile(rule.pattern)) for rule in _RULES]
