"""Maintains one connection to a chat service, reconnecting with backoff."""

import logging
import threading
from collections.abc import Callable
from hashlib import sha256
from time import monotonic

from ...blocks.channels.base import DeliveryError
from ...models.chat.chat_event import ChatEvent
from ...models.common.backoff import compute_backoff
from ...models.common.times import get_utc_now
from ...store import Db, Store, StoreError, alerts, events
from ...store.inbox import LISTENER_ERRORS
from .ingest import ChatBot

log = logging.getLogger(__name__)

INITIAL_BACKOFF_S, MAX_BACKOFF_S = 0.5, 30.0
PERMANENT_ERROR_RETRY_S = 120.0
STABLE_AFTER_S = 45.0
"""A connection that has been open this long, which exceeds every timeout, counts as established."""


def get_last_error(db: Db, channel: str) -> str:
    """Return the last connection error of `channel`, which may be from an earlier process."""
    return LISTENER_ERRORS.get(db, channel) or ""


class ChatListener:
    def __init__(self, store: Store, bot: ChatBot, on_event: Callable[[ChatBot, ChatEvent], None]) -> None:
        self.bot = bot
        """Replaced after a configuration change that keeps the connection key."""
        self._store, self._on_event = store, on_event
        self._failures = 0
        self._attempt_started_at: float | None = None
        """The start time of the current attempt. None once the connection is established."""
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._run, name="pulse-chat-listener", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def stop(self, wait_s: float = 0) -> None:
        self._stopped.set()
        self._thread.join(wait_s)

    def check_stability(self) -> None:
        """Mark a long-lived connection as established. Call this periodically: an idle one has no events."""
        if (started_at := self._attempt_started_at) and monotonic() - started_at > STABLE_AFTER_S:
            self._mark_connected()

    def _run(self) -> None:
        while not self._stopped.is_set():
            self._attempt_started_at = monotonic()
            try:
                channel = next(channel for channel in self.bot.channels.values() if channel.allowed_users)
                channel.receive_events(self._receive_event, self._stopped)
                delay_s = INITIAL_BACKOFF_S
            except Exception as error:
                self._attempt_started_at = None
                if self._stopped.is_set():
                    return
                delay_s = self._handle_failure(DeliveryError.from_exception(error))
            self._stopped.wait(delay_s)

    def _receive_event(self, event: ChatEvent) -> None:
        self._on_event(self.bot, event)
        if self._attempt_started_at:
            self._mark_connected()

    def _mark_connected(self) -> None:
        self._attempt_started_at, self._failures = None, 0
        with self._store.write_transaction() as db:
            for name in self.bot.channels:
                if get_last_error(db, name):
                    LISTENER_ERRORS.delete(db, name)
                    events.add_event(db, "chat.back", name, f"Chat on {name} reconnected.", get_utc_now())

    def _handle_failure(self, error: DeliveryError) -> float:
        """Record `error`, and return the seconds to wait before reconnecting."""
        try:
            self._record_error(error)
        except StoreError as store_error:
            log.error("Failed to record the chat error %r: %s", str(error), store_error)
        backoff = compute_backoff(self._failures, INITIAL_BACKOFF_S, MAX_BACKOFF_S)
        self._failures += 1
        return PERMANENT_ERROR_RETRY_S if error.permanent else max(backoff, min(error.retry_after or 0, 3600))

    def _record_error(self, error: DeliveryError) -> None:
        names = [name for name, channel in self.bot.channels.items() if channel.allowed_users]
        text, now = f"Chat on {', '.join(names)} is disconnected: {str(error).rstrip('.')}.", get_utc_now()
        with self._store.write_transaction() as db:
            previous_error = get_last_error(db, names[0])
            if not previous_error or (error.permanent and previous_error != str(error)):
                events.add_event(db, "chat.down", names, text, now, permanent=error.permanent)
            for name in names:
                LISTENER_ERRORS.put(db, name, str(error))
            if error.permanent and previous_error != str(error):
                key = f"chat/{self.bot.connection_key}/{now:%F}/{sha256(text.encode()).hexdigest()[:12]}"
                summary = f"{text} Messages and buttons are not answered until this is fixed."
                alerts.add_internal_alert(db, key, summary, now)
