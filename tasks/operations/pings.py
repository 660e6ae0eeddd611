"""Records pings, and maps the tokens of ping URLs to checks."""

from collections.abc import Mapping
from urllib.parse import quote

from ...models.checks.ping_tokens import hash_token
from ...models.checks.pings import Ping
from ...models.common.base import PulseError, normalize_case
from ...models.common.config_errors import format_suggestion
from ...models.common.masking import register_secret
from ...models.common.times import get_utc_now
from ...store.checks import pings
from ..runtime.context import Runtime
lazy from ..checks.types.ping import PingCheck


class PingIndex:
    """Finds checks by their credentials, without a query."""

    def __init__(self, runtime: Runtime, generated_tokens: Mapping[str, str]) -> None:
        self.resolved, self.generated_tokens = runtime.resolved, generated_tokens
        self._by_token: dict[bytes, dict[str | None, str]] = {}
        self._by_slug: dict[str, str] = {}
        for name, check in self.resolved.checks.items():
            if not isinstance(check, PingCheck):
                continue
            if token := check.token.get_secret_value() if check.token else generated_tokens.get(name):
                register_secret(token)
                self._by_token.setdefault(hash_token(token), {})[check.slug] = name
            if check.slug:
                self._by_slug[check.slug] = name

    def find_by_token(self, token: str) -> list[str]:
        """Return the checks that have `token`. Checks that share one differ in their slugs."""
        return list(self._by_token.get(hash_token(token), {}).values())

    def find_by_ping_key(self, ping_key: str, slug: str) -> list[str]:
        expected_key, name = self.resolved.ping_key, self._by_slug.get(slug.lower())
        return [name] if expected_key and hash_token(expected_key) == hash_token(ping_key) and name else []

    def find_by_token_and_slug(self, token: str, slug: str) -> list[str]:
        """A check without a slug matches any `slug`."""
        by_slug = self._by_token.get(hash_token(token), {})
        return [name] if (name := by_slug.get(slug.lower()) or by_slug.get(None)) else []


def load_ping_index(runtime: Runtime, previous: PingIndex | None) -> PingIndex:
    """Return `previous` if the configuration and the generated tokens are unchanged, else a new index."""
    with runtime.store.read_transaction() as db:
        tokens = pings.GENERATED_TOKENS.get_all(db)
    is_current = previous and previous.resolved is runtime.resolved and previous.generated_tokens == tokens
    return previous if previous and is_current else PingIndex(runtime, tokens)


def record_ping(runtime: Runtime, name: str, ping: Ping) -> None:
    _require_ping_check(runtime, name)
    record_pings(runtime, [(name, ping)])


def record_pings(runtime: Runtime, batch: list[tuple[str, Ping]]) -> None:
    """Commit the pings of known checks in one transaction."""
    with runtime.store.write_transaction() as db:
        pings.record_pings(db, batch)


def get_ping_url(runtime: Runtime, name: str, *, rotate: bool = False) -> str:
    """Return the check's ping URL, generating its token if it has none. `rotate` replaces that token."""
    _require_ping_check(runtime, name)
    check = runtime.resolved.checks[name]
    if isinstance(check, PingCheck) and check.token:
        if rotate:
            raise PulseError(f"the token of {name!r} is configured; change or remove checks.{name}.token")
        token = check.token.get_secret_value()
    else:
        with runtime.store.write_transaction() as db:
            stored_token = None if rotate else pings.GENERATED_TOKENS.get(db, name)
            token = stored_token or pings.generate_token(db, name, get_utc_now())
    return f"{runtime.config.web.url}/ping/{quote(token, safe='')}"


def _require_ping_check(runtime: Runtime, name: str) -> None:
    # Read the raw tables: building the checks needs environment variables that cron does not set.
    types = {key: normalize_case(table.get("type")) for key, table in (runtime.config.checks or {}).items()}
    ping_checks = [key for key, check_type in types.items() if check_type == "ping"]
    if name not in ping_checks:
        hint = (
            format_suggestion(name, ping_checks) or f'; add one with type = "ping" to {runtime.home.config}'
        )
        if name in types:
            raise PulseError(f"{name!r} is a check of the type {types[name]}, not ping{hint}")
        raise PulseError(f"there is no ping check {name!r}{hint}")
