"""Translates the conditions of one Gatus endpoint to check settings."""

import re
from dataclasses import dataclass, field
from functools import lru_cache

from .check_settings import (
    HTTP_STATUSES,
    RECORD_CHARACTER,
    build_record_condition,
    escape_record_text,
    format_literal,
    format_path,
    format_string,
)
from .gatus_syntax import GatusCondition, Placeholder, parse_placeholder
from .plan import Settings, format_seconds
from .secret_values import Secret, UnsupportedError, protect_text

DNS_RCODES = ("NOERROR", "FORMERR", "SERVFAIL", "NXDOMAIN", "NOTIMP", "REFUSED", "NOTAUTH", "NOTZONE")


@dataclass
class Expectations:
    """What the conditions of an endpoint require."""

    protocol: str
    """`http`, `tcp`, `ssh`, `icmp`, `dns` or `tls`."""
    record_type: str = ""
    statuses: frozenset[int] = HTTP_STATUSES
    rcodes: tuple[str, ...] = DNS_RCODES
    is_connected: bool = True
    max_latency_ms: float | None = None
    expiry_limits_s: dict[str, float] = field(default_factory=dict[str, float])
    """The minimum remaining validity, by placeholder name."""
    body_settings: dict[str, list[str | Secret]] = field(default_factory=dict[str, list[str | Secret]])

    def add_condition(self, condition: GatusCondition, is_secret: bool = False) -> None:
        """Raise `UnsupportedError` if `condition` has no equivalent for this protocol."""
        subject, other = condition.subject, parse_placeholder(condition.expected)
        if "CONTEXT" in (subject.name, other and other.name):
            raise UnsupportedError("checks share no context")
        if other and (subject.name, other.name, self.protocol) != ("BODY", "BODY", "http"):
            raise UnsupportedError("only two values of an HTTP body can be compared with each other")
        if subject.name != "BODY" and (subject.function or subject.path):
            raise UnsupportedError("functions and paths apply only to [BODY]")
        match subject.name, self.protocol:
            case "STATUS", "http":
                self.statuses &= _select_statuses(condition)
            case "STATUS", "ssh" if condition.accepts_value("0"):
                pass  # 0 means that the server sent its banner
            case "DNS_RCODE", "dns":
                self.rcodes = tuple(filter(condition.accepts_value, self.rcodes))
            case "CONNECTED", _ if condition.accepts_value("true") != condition.accepts_value("false"):
                self.is_connected &= condition.accepts_value("true")
            case "RESPONSE_TIME", "http" | "tcp" | "ssh" | "icmp" | "dns" if condition.operator[0] == "<":
                self.max_latency_ms = max(min(condition.number, self.max_latency_ms or condition.number), 1)
            case ("CERTIFICATE_EXPIRATION", "http" | "tls") | ("DOMAIN_EXPIRATION", _) if (
                condition.operator[0] == ">"
            ):
                limit_s = max(condition.number / 1000, self.expiry_limits_s.get(subject.name, 0))
                self.expiry_limits_s[subject.name] = limit_s
            case "BODY", "http":
                self._add_body_setting(*_translate_http_body(condition, other), is_secret)
            case ("BODY" | "IP", "dns") if (
                not subject.function and not subject.path and condition.is_equality
            ):
                self._add_body_setting(*_translate_dns_body(condition, self.record_type), is_secret)
            case "BODY", "tcp" if _is_substring_search(condition) and not self.body_settings:
                self._add_body_setting("contains", condition.substring or "", is_secret)
            case _:
                raise UnsupportedError(f"Pulse's {self.protocol} check cannot test it")

    def build_latency_settings(self) -> Settings:
        return {"max_latency": self.max_latency_ms and format_seconds(self.max_latency_ms / 1000)}

    def _add_body_setting(self, key: str, text: str, is_secret: bool) -> None:
        self.body_settings.setdefault(key, []).append(Secret(text) if is_secret else protect_text(text))


@lru_cache(256)
def _select_statuses(condition: GatusCondition) -> frozenset[int]:
    return frozenset(status for status in HTTP_STATUSES if condition.accepts_value(str(status)))


def _is_substring_search(condition: GatusCondition) -> bool:
    return (
        condition.subject == Placeholder("BODY", "", ())
        and bool(condition.substring)
        and condition.operator == "=="
    )


def _translate_http_body(condition: GatusCondition, other: Placeholder | None) -> tuple[str, str]:
    """Return the key of the setting and its value."""
    subject, operator = condition.subject, condition.operator
    if subject == Placeholder("BODY", "", ()) and condition.substring:
        return "contains" if operator == "==" else "lacks", condition.substring
    if subject.function == "has" and not subject.path:
        return "conditions", f"text($) {'!=' if condition.accepts_value('true') else '=='} ''"

    path = format_path(subject.path).removeprefix("$.")
    operand, negation = _apply_function(subject, path), "not " if operator == "!=" else ""
    if other:
        return "conditions", f"{operand} {operator} {_apply_function(other, format_path(other.path))}"
    if not condition.is_equality:
        comparison = f"{operand} {operator} {condition.number}"
    elif condition.glob is not None:
        comparison = f"{operand} {negation}like {format_string(condition.glob)}"
    else:
        literals = [format_literal(option) for option in condition.options]
        is_json = any(option.startswith(("{", "[")) for option in condition.options)
        if is_json or (operand == "$" and any(literal[0] in "'\"" for literal in literals)):
            operand = f"text({operand})"
        is_list = len(literals) > 1
        comparison = (
            f"{operand} {negation}in [{', '.join(literals)}]"
            if is_list
            else f"{operand} {operator} {literals[0]}"
        )
    # In Gatus, a missing value differs from every text, and is 0 in an ordering.
    if subject.path and subject.function != "has" and condition.accepts_value("(INVALID)"):
        comparison += f" or has({path}) == false"
    return "conditions", comparison


def _apply_function(placeholder: Placeholder, path: str) -> str:
    function = {"len": "size", "has": "has"}.get(placeholder.function)
    return f"{function}({path})" if function else path


def _translate_dns_body(condition: GatusCondition, record_type: str) -> tuple[str, str]:
    """Gatus compares one record of the answer, whose order varies. Here, all records are searched."""
    if record_type not in ("A", "AAAA", "CNAME", "MX", "NS", "PTR", "SRV", "TXT"):
        raise UnsupportedError(f"Gatus does not read {record_type} records")

    def normalize_value(value: str) -> str:
        return value if record_type == "TXT" else value.lower().removesuffix(".")

    if record_type in ("A", "AAAA") and (condition.glob is not None or condition.options[1:]):
        # Gatus passes reliably only if every address matches.
        if condition.glob is None:
            comparison = f"in [{', '.join(format_string(option.lower()) for option in condition.options)}]"
        else:
            comparison = f"like {format_string(condition.glob.lower())}"
        is_negated = condition.operator == "!="
        return (
            "conditions",
            f"values[*] not {comparison} or len(values) == 0" if is_negated else f"values[*] {comparison}",
        )
    if record_type == "SRV":  # Gatus's format is `target.:port`
        if condition.glob is not None:
            raise UnsupportedError("the format of an SRV record differs")
        pairs = (option.rpartition(":") for option in condition.options)
        patterns = [
            rf"\d+ \d+ {re.escape(port)} {escape_record_text(normalize_value(host))}"
            for host, _, port in pairs
        ]
    elif (glob := condition.glob) is not None:
        if "[" in glob:
            raise UnsupportedError("a pattern for a DNS record cannot have a character class")
        wildcards = {"*": f"{RECORD_CHARACTER}*", "?": RECORD_CHARACTER}
        patterns = [
            "".join(wildcards.get(char) or escape_record_text(char) for char in normalize_value(glob))
        ]
    elif condition.operator == "==" and condition.options == [condition.expected] != [""]:
        return "values", condition.expected
    elif condition.expected == "":
        return "conditions", f"len(values) {condition.operator} 0"
    else:
        patterns = [escape_record_text(normalize_value(option)) for option in condition.options]
    return "conditions", build_record_condition(
        record_type, f'(?:{"|".join(patterns)})"', condition.operator == "!="
    )
