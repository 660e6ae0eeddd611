"""The hosts of a work pool, and the resources assigned to each."""

import re
from collections.abc import Mapping
from datetime import timedelta
from fnmatch import fnmatchcase
from typing import Annotated, Literal

from pydantic import AfterValidator, BeforeValidator, field_validator

from .common.base import ConfigSection, coerce_to_list
from .common.times import MINUTE, SECOND, Duration

SHARED_QUEUE = "default"
"""The work queue for runs that any worker may take. Every pool has it."""
DEFAULT_HOST = "main"
"""The host's name if the configuration has no `[hosts]`."""
HOST_VARIABLE = "PULSE_HOST"
"""The environment variable that names a worker's host."""

HostResourceKind = Literal["checks", "modules", "collectors"]
Patterns = Annotated[tuple[str, ...], BeforeValidator(coerce_to_list)]


def _validate_host_name(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._-]{0,62}", name):
        raise ValueError("a host's name has 1 to 63 letters, digits, dots, dashes and underscores")
    if name.lower() == SHARED_QUEUE:
        raise ValueError("this name is reserved for the queue that all hosts share")
    return name


HostName = Annotated[str, AfterValidator(_validate_host_name)]


class HostSettings(ConfigSection):
    """`[hosts.NAME]`, for `pulse deploy`. The first host has the vault and all unassigned resources."""

    checks: Patterns = ()
    """Names or globs of the checks that run on this host."""
    modules: Patterns = ()
    """Names or globs of the modules whose watched directories are on this host."""
    collectors: Patterns = ()
    """Names or globs of the collectors that run on this host."""
    silent_after: Duration = 3 * MINUTE
    """How long the host may fail to report before an incident opens."""

    @field_validator("silent_after")
    @classmethod
    def _validate_silent_after(cls, timeout: timedelta) -> timedelta:
        if timeout < 15 * SECOND:
            raise ValueError("must be at least 15s, because a host reports every few seconds")
        return timeout

    def has_resource(self, kind: HostResourceKind, name: str) -> bool:
        return any(name == pattern or fnmatchcase(name, pattern) for pattern in getattr(self, kind))


def find_owner_host(hosts: Mapping[str, HostSettings], kind: HostResourceKind, name: str) -> str:
    owners = (host for host, settings in hosts.items() if settings.has_resource(kind, name))
    return next(owners, next(iter(hosts)))


def get_host_deployment_name(host: str) -> str:
    return f"pulse-on-{host}"


def get_liveness_check_name(host: str) -> str:
    return f"host-{host}"
