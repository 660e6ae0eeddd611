"""Recent mail from an IMAP server. Folders are opened read-only, and messages are fetched with PEEK."""

import imaplib
import re
import ssl
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import datetime
from itertools import batched
from typing import Annotated, Any, Literal, cast

from pydantic import BeforeValidator, Field, SecretStr
lazy from imap_tools.errors import MailboxFolderSelectError, MailboxLoginError, UnexpectedCommandStatusError
lazy from imap_tools.mailbox import BaseMailBox, MailBox, MailBoxStartTls

from ...models.briefing.items import BriefingItem
from ...models.common.base import coerce_to_list, normalize_case
from ...models.common.masking import register_secret
from ...models.common.text import format_count
from ...models.common.times import DAY
from .base import Collector, CollectorContext
from .errors import CollectorError, SignInExpiredError, TransientError
from .http_client import CONNECT_TIMEOUT_S, build_connection_error, create_client_ssl_context
from .imap_messages import (
    HEADERS,
    MAX_HEADER_BYTES,
    MAX_PREVIEW_BYTES,
    FetchResponse,
    build_mail_item,
    extract_preview,
    group_by_uid,
)

BATCH_SIZE = 200

_MONTHS = ("Jan", "Feb", "Mar", "Apr", "May", "Jun", "Jul", "Aug", "Sep", "Oct", "Nov", "Dec")
_TRANSIENT_ERROR = re.compile(r"(?i)\[(?:UNAVAILABLE|INUSE|LIMIT|SERVERBUG|THROTTLED)\]|too many|try again")


class ImapCollector(Collector):
    """The recent mail of an IMAP account. Nothing is marked as read."""

    _block_type_name = "Pulse IMAP Collector"

    host: str = Field(pattern=r"^[^\s/@]+$")
    """The IMAP server."""
    port: int | None = Field(default=None, ge=1, le=65535)
    """Default: 993, or 143 with STARTTLS."""
    security: Annotated[Literal["tls", "starttls"] | None, BeforeValidator(normalize_case)] = None
    """Default: `starttls` on port 143, otherwise `tls`. The certificate is always verified."""
    ca_file: str | None = None
    """The certificate of a private CA, or the server's own if it is self-signed."""
    username: str = Field(min_length=1)
    """The account's login."""
    password: SecretStr
    """The account's password, or an app password."""
    folders: Annotated[list[str], BeforeValidator(coerce_to_list)] = Field(default=["INBOX"], min_length=1)
    """The folders to read."""
    mail_days: int = Field(default=3, ge=0, le=366)
    """The number of days of mail to read before today."""
    unread_only: bool = True
    """Whether to read only unread mail. Flagged mail is always included."""
    preview: bool = False
    """Whether to read the start of each message body in addition to its headers."""
    private: bool = True

    def run_preflight(self, context: CollectorContext) -> None:
        if not self.password.get_secret_value():
            raise CollectorError("the password is empty")
        if not all(name.isprintable() for name in (self.username, *self.folders)):
            raise CollectorError("the username or a folder name contains a control character")

    def read_items(self, context: CollectorContext) -> Iterator[BriefingItem | str]:
        with self._open_session(context) as mailbox:
            folder_errors: list[str] = []
            for folder in self.folders:
                if error_text := self._select_folder(mailbox, folder, context):
                    folder_errors.append(f"failed to open the folder {folder}: {error_text}")
                    yield f"The folder {folder} was skipped: {error_text}"
                else:
                    yield from self._iter_mail(mailbox, folder, context)
            if len(folder_errors) == len(self.folders):
                raise CollectorError(folder_errors[0])

    @contextmanager
    def _open_session(self, context: CollectorContext) -> Generator[BaseMailBox]:
        try:
            mailbox = self._connect_mailbox(context)
            try:
                self._sign_in(mailbox, context)
                yield mailbox
            finally:
                with suppress(OSError, imaplib.IMAP4.error):
                    mailbox.client.sock.settimeout(1)
                    mailbox.client.logout()
                with suppress(OSError):
                    mailbox.client.shutdown()
        except (OSError, imaplib.IMAP4.abort) as error:
            context.seconds_left()  # raises if the deadline has passed, which explains `error`
            raise build_connection_error(self.host, error) from None
        except (imaplib.IMAP4.error, UnexpectedCommandStatusError) as error:
            raise self._build_server_error(_get_server_message(error)) from None

    def _connect_mailbox(self, context: CollectorContext) -> BaseMailBox:
        use_starttls = self.security == "starttls" or (self.security is None and self.port == 143)
        connect, port = (MailBoxStartTls, self.port or 143) if use_starttls else (MailBox, self.port or 993)
        ssl_context = create_client_ssl_context(self.ca_file, context)
        timeout_s = min(context.seconds_left(), CONNECT_TIMEOUT_S)
        try:
            return connect(self.host, port, timeout=timeout_s, ssl_context=ssl_context)
        except ssl.SSLError as error:
            if error.reason != "WRONG_VERSION_NUMBER":
                raise
            raise CollectorError(f'{self.host}:{port} does not use TLS; try security = "starttls"') from None
        except imaplib.IMAP4.abort as error:
            if "TLS not supported" not in str(error):
                raise
            raise CollectorError(f"{self.host} offers no STARTTLS, so the password was not sent") from None

    def _sign_in(self, mailbox: BaseMailBox, context: CollectorContext) -> None:
        register_secret(password := self.password.get_secret_value())
        is_plain = all(text.isascii() and text.isprintable() for text in (self.username, password))
        _apply_deadline(mailbox, context)
        try:
            (mailbox.login if is_plain else mailbox.login_utf8)(self.username, password, initial_folder=None)
        except imaplib.IMAP4.abort:
            raise
        except (MailboxLoginError, imaplib.IMAP4.error) as error:
            if _TRANSIENT_ERROR.search(message := _get_server_message(error)):
                raise self._build_server_error(message) from None
            hint = "check the username and password, which for many providers must be an app password"
            raise SignInExpiredError(f"{self.host} refused the sign-in ({message}); {hint}") from None

    def _select_folder(self, mailbox: BaseMailBox, folder: str, context: CollectorContext) -> str | None:
        """Open `folder` read-only. Return the server's error message on a permanent failure."""
        _apply_deadline(mailbox, context)
        try:
            cast(Any, mailbox.folder).set(folder, readonly=True)
        except MailboxFolderSelectError as error:
            if _TRANSIENT_ERROR.search(message := _get_server_message(error)):
                raise
            return message
        return None

    def _iter_mail(
        self, mailbox: BaseMailBox, folder: str, context: CollectorContext
    ) -> Iterator[BriefingItem | str]:
        since = context.get_midnight(-self.mail_days)
        uids = sorted(map(int, mailbox.uids(self._build_search_criteria(since), charset=None)), reverse=True)
        header_part = f"[HEADER.FIELDS ({HEADERS})]<0.{MAX_HEADER_BYTES}>"
        body_part = f"[TEXT]<0.{MAX_PREVIEW_BYTES}>"
        unread_count = incomplete_count = 0
        for batch in batched(uids, BATCH_SIZE, strict=False):
            headers = self._fetch_parts(mailbox, batch, header_part, context)
            bodies = self._fetch_parts(mailbox, batch, body_part, context) if self.preview else {}
            if missing_uids := ",".join(str(uid) for uid in batch if uid not in headers):
                # Search again, to exclude messages that were deleted since the first search.
                unread_count += len(mailbox.uids(f"UID {missing_uids}", charset=None))
            for uid in filter(headers.__contains__, batch):
                head, body = headers[uid], bodies.get(uid)
                preview = (body and extract_preview(head.data, body.data)) if self.preview else ""
                item = build_mail_item(head, preview or "", folder)
                if item.start is None or item.start >= since:
                    incomplete_count += preview is None or len(head.data) >= MAX_HEADER_BYTES
                    yield item
        if unread_count:
            yield f"{format_count(unread_count, 'message')} in {folder} could not be read."
        if incomplete_count:
            yield f"{format_count(incomplete_count, 'message')} in {folder} could be read only in part."

    def _build_search_criteria(self, since: datetime) -> str:
        day = since - 2 * DAY  # the server compares dates only, in its own time zone
        flag_filter = " OR UNSEEN FLAGGED" if self.unread_only else ""
        return f"UNDELETED SINCE {day.day}-{_MONTHS[day.month - 1]}-{day.year}{flag_filter}"

    def _fetch_parts(
        self, mailbox: BaseMailBox, uids: Sequence[int], part: str, context: CollectorContext
    ) -> dict[int, FetchResponse]:
        """Fetch `part` directly: the library's `fetch` downloads whole messages or headers, of any size."""
        _apply_deadline(mailbox, context)
        data_items = f"(UID FLAGS INTERNALDATE BODY.PEEK{part})"
        status, lines = mailbox.client.uid("FETCH", ",".join(map(str, uids)), data_items)
        if status != "OK":
            raise TransientError(f"FETCH failed on {self.host}: {_decode_lines(lines)}")
        return group_by_uid(lines)

    def _build_server_error(self, message: str) -> CollectorError:
        error_class = TransientError if _TRANSIENT_ERROR.search(message) else CollectorError
        return error_class(f"{self.host} returned an error: {message}")


def _apply_deadline(mailbox: BaseMailBox, context: CollectorContext) -> None:
    mailbox.client.sock.settimeout(context.seconds_left())


def _get_server_message(error: Exception) -> str:
    return _decode_lines(getattr(error, "command_result", (None, error.args))[1])


def _decode_lines(lines: Sequence[object]) -> str:
    return " ".join(line.decode(errors="replace") if isinstance(line, bytes) else str(line) for line in lines)
