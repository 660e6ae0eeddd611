"""Base classes of the collectors that `pulse login` signs in."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Annotated, Self

from pydantic import BeforeValidator, Field, model_validator

from ...models.briefing.items import BriefingItem
from ...models.common.base import coerce_to_list
from .api import HttpStatusError, Json, JsonApiClient, send_request
from .base import Collector, CollectorContext
from .errors import SignInExpiredError
from .http_client import CollectorHttpClient, CollectorResponse
from .login_prompt import LoginPrompt
from .tokens import StoredCredentials, TokenStore


def format_login_hint(context: CollectorContext) -> str:
    return f"run `pulse login {context.name}`"


def build_expired_error(context: CollectorContext, error_detail: str) -> SignInExpiredError:
    return SignInExpiredError(f"the sign-in has expired: {format_login_hint(context)} ({error_detail})")


def send_oauth_request(
    service: str, context: CollectorContext, method: str, url: str, secret: str, **request: object
) -> CollectorResponse:
    """Send an SDK's request with Pulse's limits. Return OAuth errors (400, 401) for the SDK to parse."""
    with CollectorHttpClient(service, context, build_error=HttpStatusError) as client:
        response = send_request(client, method, url, secret, **request)
    if response.status not in (200, 400, 401):
        raise response.to_error()
    response.parse_json()  # an SDK would log or raise a body that it cannot parse
    return response


class AccountCollector(Collector):
    """A collector that requires a sign-in."""

    @property
    @abstractmethod
    def issuer(self) -> str:
        """The settings for which a sign-in is valid."""

    @property
    def scopes(self) -> tuple[str, ...]:
        return ()

    @abstractmethod
    def acquire_secret(self, context: CollectorContext, prompt: LoginPrompt) -> str:
        """Sign in and return the secret to store."""

    def log_in(self, context: CollectorContext, prompt: LoginPrompt) -> None:
        """Sign in and store the credentials. A failure keeps the previous ones."""
        secret = self.acquire_secret(context, prompt)
        credentials = StoredCredentials(issuer=self.issuer, scopes=self.scopes, secret=secret)
        TokenStore(context.home, context.name).save_credentials(credentials)

    def run_preflight(self, context: CollectorContext) -> None:
        self.load_credentials(context)

    def load_credentials(self, context: CollectorContext) -> StoredCredentials:
        credentials = TokenStore(context.home, context.name).load_credentials()
        if credentials is None:
            raise SignInExpiredError(f"not signed in: {format_login_hint(context)}")
        if credentials.issuer != self.issuer or not set(self.scopes) <= set(credentials.scopes):
            raise SignInExpiredError(f"the settings have changed since sign-in: {format_login_hint(context)}")
        return credentials


class MailCalendarAccount(AccountCollector):
    """An account with calendars and an inbox."""

    private: bool = True
    """Whether to keep the items out of shared channels."""
    calendar: bool = True
    """Whether to read events."""
    calendars: Annotated[list[str], BeforeValidator(coerce_to_list)] = []
    """The calendars to read. Default: the primary calendar."""
    days: int = Field(default=1, ge=1, le=31)
    """The number of days of events to read, starting today."""
    mail: bool = True
    """Whether to read the inbox."""
    mail_days: int = Field(default=3, ge=0, le=366)
    """The number of days of mail to read before today."""
    unread_only: bool = True
    """Whether to read only unread mail. Flagged mail is always included."""
    preview: bool = False
    """Whether to read the start of each message body in addition to its headers."""
    max_mail: int = Field(default=500, ge=1, le=50_000)
    """The maximum number of messages, newest first. Exceeding it adds a warning."""

    @model_validator(mode="after")
    def _validate_sources(self) -> Self:
        if not (self.calendar or self.mail):
            raise ValueError("calendar and mail are both false, so there is nothing to read")
        return self

    @abstractmethod
    def connect_api(self, context: CollectorContext) -> JsonApiClient: ...

    @abstractmethod
    def iter_events(
        self, api: JsonApiClient, context: CollectorContext, start: str, end: str
    ) -> Iterable[BriefingItem | str]: ...

    @abstractmethod
    def iter_inbox_rows(self, api: JsonApiClient, context: CollectorContext) -> Iterator[Json]:
        """Yield the inbox messages, newest first."""

    @abstractmethod
    def convert_mail_rows(self, api: JsonApiClient, rows: Sequence[Json]) -> Iterable[BriefingItem | str]: ...

    def read_items(self, context: CollectorContext) -> Iterator[BriefingItem | str]:
        with self.connect_api(context) as api:
            if self.calendar:
                start, end = context.get_midnight(), context.get_midnight(self.days)
                # The service picks the time zone of all-day events, so request an extra day at each end.
                query_range = (context.get_midnight(days).isoformat() for days in (-1, self.days + 1))
                results = self.iter_events(api, context, *query_range)
                yield from (row for row in results if isinstance(row, str) or row.is_in_range(start, end))
            if self.mail:
                # List first: fetching the messages can exhaust the quota.
                rows = list(islice(self.iter_inbox_rows(api, context), self.max_mail + 1))
                yield from self.convert_mail_rows(api, rows[: self.max_mail])
                if len(rows) > self.max_mail:
                    yield f"Older mail was omitted: max_mail is {self.max_mail:,}."
