"""Rejects ping checks that one URL would address together."""

from collections.abc import Mapping

from ...models.checks.ping_tokens import hash_token
from ...models.common.config_errors import ConfigError
from ..checks import Check
lazy from ..checks.types.ping import PingCheck


def validate_ping_addresses(checks: Mapping[str, Check]) -> None:
    """Slugs are unique. Checks may share a token, as in Gatus, only if each has a slug."""
    by_slug: dict[str, str] = {}
    by_token: dict[bytes, str] = {}
    for name, check in checks.items():
        if check.type != "ping" or not isinstance(check, PingCheck):  # the first test avoids the import
            continue
        if check.slug and (other := by_slug.setdefault(check.slug, name)) != name:
            raise ConfigError(f"checks.{name}.slug: {check.slug!r} is also the slug of {other!r}")
        if check.token:
            other = by_token.setdefault(hash_token(check.token.get_secret_value()), name)
            if other != name and not (check.slug and other in by_slug.values()):
                raise ConfigError(f"checks.{name}.token: this should differ from that of {other!r}")
