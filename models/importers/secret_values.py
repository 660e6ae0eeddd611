"""Values that must not appear in the generated TOML, and references to environment variables."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from urllib.parse import quote

from ..common.masking import MASK, is_secret_header, is_secret_name, mask_secrets

# Unicode private-use characters delimit a variable's name, so that no parser interprets the reference.
VARIABLE_REFERENCE = re.compile("\ue000(\\w+)\ue001")

_SHELL_VARIABLE = re.compile(r"\$\$|\$\{([A-Za-z_]\w*)\}|\$([A-Za-z_]\w*)", re.ASCII)
_CREDENTIAL_IN_URL = re.compile(
    r"^[^/]*//[^/]*@|[?&;][\w.-]{0,40}(?:key|token|auth|sig|pass|pw|secret|code)[\w.-]{0,40}=", re.IGNORECASE
)
_RANDOM_TOKEN = re.compile(
    r"(?<![A-Za-z0-9])(?=[A-Za-z]*+\d)(?=\d*+[A-Za-z])[A-Za-z0-9]{16}|(?:-[\da-f]{4}){4}"
)
_QUOTED_OR_ASSIGNED = re.compile(r"(?s)([=:<>]=?|\bcontains\b|\bmatches\b).*")


@dataclass(frozen=True)
class Secret:
    """A value that is written as `{ env = "NAME" }`. It may contain variable references."""

    value: str

    def __repr__(self) -> str:
        return "Secret()"


class UnsupportedError(Exception):
    """Pulse has no equivalent of a monitor or a setting. The message is printed, so it has no secret."""


def mark_variables(text: str) -> str:
    """Replace `$NAME` and `${NAME}` with a `VARIABLE_REFERENCE`, and `$$` with `$`."""
    return _SHELL_VARIABLE.sub(
        lambda match: "$" if match[0] == "$$" else f"\ue000{match[1] or match[2]}\ue001", text
    )


def unmark_variables(text: str) -> str:
    return VARIABLE_REFERENCE.sub(r"${\1}", text)


def has_variables(text: str) -> bool:
    return bool(VARIABLE_REFERENCE.search(text))


def expand_variables(text: str, environment: Mapping[str, str]) -> str:
    """Substitute each reference from `environment`. Raise `UnsupportedError` if a variable is not set."""
    for name in VARIABLE_REFERENCE.findall(text):
        if name not in environment:
            raise UnsupportedError(f"the value of ${name} is required; set it and import again")
    return VARIABLE_REFERENCE.sub(lambda match: environment[match[1]], text)


def quote_url_part(text: object) -> str:
    """Percent-encode `text`, except for its variable references."""
    return (
        quote(str(text), safe="", errors="replace")
        .replace("%EE%80%80", "\ue000")
        .replace("%EE%80%81", "\ue001")
    )


def protect_url(url: str) -> str | Secret:
    """Return `url` as a `Secret` if it has a variable, credentials or a token."""
    path = url.partition("//")[2].partition("/")[2] or url.partition("?")[2]
    is_secret = has_variables(url) or _CREDENTIAL_IN_URL.search(url) or _RANDOM_TOKEN.search(path)
    return Secret(url) if is_secret or mask_secrets(url) != url else url


def protect_text(text: str) -> str | Secret:
    """Return `text`, such as a keyword or a condition, as a `Secret` if it may contain one."""
    return Secret(text) if has_variables(text) or redact_text(text) != text else text


def protect_headers(headers: Mapping[str, str]) -> dict[str, str | Secret]:
    return {
        name: Secret(value) if value and is_secret_header(name, value) else protect_url(value)
        for name, value in headers.items()
    }


def redact_text(text: str) -> str:
    """Mask the secrets in `text`, including a value that is compared with a field such as `token`."""
    operator = _QUOTED_OR_ASSIGNED.search(text)
    if operator and is_secret_name(text[: operator.start()].rstrip(" !\"']")):
        return f"{text[: operator.end(1)]} {MASK}"
    if token := _RANDOM_TOKEN.search(text):
        text = text[: token.start()].rstrip("0123456789abcdef") + MASK
    return mask_secrets(text)
