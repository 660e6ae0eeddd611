"""The parts of RDAP responses (RFC 9083) and of IANA's bootstrap file (RFC 9224) that Pulse reads."""

from datetime import UTC, datetime
from typing import Annotated, Any

from pydantic import AfterValidator, Field

from ..common.base import Model

_SUSPENDED_STATUSES = ("client hold", "server hold", "redemption period", "pending delete")


class RdapBootstrap(Model):
    services: list[tuple[list[str], list[str]]]
    """Pairs of domain suffixes and their servers' base URLs."""

    def find_server(self, domain: str) -> str | None:
        """Return the base URL for the longest matching suffix of `domain`, preferring HTTPS."""
        matches = [
            (len(suffix), url.startswith("https:"), url)
            for suffixes, urls in self.services
            for suffix in suffixes
            if domain.endswith(f".{suffix.lower()}")
            for url in urls
        ]
        return max(matches)[2] if matches else None


class RdapEvent(Model):
    action: str = Field("", alias="eventAction")
    date: Annotated[Any, AfterValidator(str)] = Field("", alias="eventDate")


class RdapDomain(Model):
    events: list[RdapEvent] = []
    status: list[str] = []

    @property
    def expires(self) -> datetime | None:
        """The earlier of the registry's and the registrar's expiry. An invalid date counts as none."""
        dates: list[datetime] = []
        for event in self.events:
            if event.action.lower() in ("expiration", "registrar expiration"):
                try:
                    date = datetime.fromisoformat(event.date.upper())
                except ValueError:
                    return None
                dates.append(date if date.tzinfo else date.replace(tzinfo=UTC))
        return min(dates, default=None)

    @property
    def suspensions(self) -> list[str]:
        """The statuses with which the domain does not resolve. Some servers use EPP's `clientHold`."""
        statuses = {status.lower().replace(" ", "") for status in self.status}
        return [status for status in _SUSPENDED_STATUSES if status.replace(" ", "") in statuses]
