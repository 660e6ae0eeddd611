"""The outbound queue of one peer. The oldest messages are in memory, and the rest only in the database.

Ordering needs no sequence numbers: every transport starts at the oldest unconfirmed message, and the receiver
drops duplicate ids. Either side can therefore lose its database.
"""

import asyncio
import time
from collections import deque
from collections.abc import Callable

from ..models.common.times import get_utc_now
from ..models.hub.envelope import Envelope, HubDeliveryState, MessageRecord
from ..store.hub import messages
from ..store.hub.messages import PAGE_BYTES, PAGE_ROWS, BacklogStats
from .connection import PeerConnection
from .writer import GroupCommitWriter

MAX_MESSAGES, MAX_BYTES = 100_000, 256 * 2**20
BURST_RATE_PER_S = 50
BATCH_DELAY_S = 0.005
"""During a burst, messages without a waiter are sent at this interval, so the peer can batch commits."""


class HubOutbox:
    def __init__(self, peer: str, writer: GroupCommitWriter, wake: Callable[[], None]) -> None:
        self._peer, self._writer, self._wake = peer, writer, wake
        self._window: dict[str, MessageRecord] = {}
        self._window_bytes = self._bytes = 0
        self._loaded_serial = self._latest_serial = 0
        self._has_hooked = False
        self._waiters: dict[str, list[Callable[[HubDeliveryState], object]]] = {}
        self._progress_at = time.monotonic()
        self._overlap_times = deque[float](maxlen=BURST_RATE_PER_S)
        self._unsent: list[Envelope] = []
        """The tail of the window that has not been written to the connection yet."""
        self.connection: PeerConnection | None = None
        self.backlog = 0

    async def load_backlog(self) -> None:
        self._add_backlog(await self._writer.run_read(messages.get_backlog, self._peer))
        hooked = await self._writer.run_read(messages.get_backlog, self._peer, HubDeliveryState.HOOKED)
        self._has_hooked = hooked.message_count > 0

    @property
    def is_full(self) -> bool:
        return self.backlog >= MAX_MESSAGES or self._bytes >= MAX_BYTES

    @property
    def oldest_entry(self) -> MessageRecord | None:
        return next(iter(self._window.values()), None)

    @property
    def stalled_s(self) -> float:
        return time.monotonic() - self._progress_at if self.backlog else 0

    @property
    def is_bursting(self) -> bool:
        """Whether `BURST_RATE_PER_S` messages in the last second were added to a non-empty backlog."""
        return len(self._overlap_times) == BURST_RATE_PER_S and time.monotonic() - self._overlap_times[0] < 1

    @property
    def can_refill(self) -> bool:
        return self._loaded_serial < self._latest_serial and self._has_capacity

    @property
    def _has_capacity(self) -> bool:
        return len(self._window) < PAGE_ROWS and self._window_bytes < PAGE_BYTES

    def add_entry(self, entry: MessageRecord) -> None:
        """Add a message that has just been committed."""
        is_next = self._latest_serial <= self._loaded_serial < entry.serial
        if self.backlog:
            self._overlap_times.append(time.monotonic())
        else:
            self._progress_at = time.monotonic()
        self._add_backlog(BacklogStats(1, len(entry.envelope.text), entry.serial))
        if is_next and self._has_capacity:
            self._add_to_window([entry], defer=self.backlog > 1 and self.is_bursting)
            if self.connection:
                return
        self._wake()

    def confirm_delivery(self, message_id: str, state: HubDeliveryState) -> None:
        if not (entry := self._window.pop(message_id, None)):
            return
        size = len(entry.envelope.text)
        self.backlog -= 1
        self._bytes -= size
        self._window_bytes -= size
        self._progress_at = time.monotonic()
        self._has_hooked |= state is HubDeliveryState.HOOKED
        entry.state, entry.settled_at = state, get_utc_now()
        self._writer.enqueue_state_update(entry)
        for waiter in self._waiters.pop(message_id, ()):
            waiter(state)
        if self._loaded_serial < self._latest_serial:
            self._wake()

    async def wait_for_delivery(self, message_id: str, timeout_s: float) -> HubDeliveryState:
        loop = asyncio.get_running_loop()
        future: asyncio.Future[HubDeliveryState] = loop.create_future()

        def resolve_future(state: HubDeliveryState) -> None:
            if not future.done():
                future.set_result(state)

        self._flush_unsent()
        self._waiters.setdefault(message_id, []).append(resolve_future)
        timer = loop.call_later(timeout_s, self._cancel_wait, message_id)
        state = await future
        timer.cancel()
        return state

    def release_waiters(self) -> None:
        for message_id in list(self._waiters):
            self._cancel_wait(message_id)

    async def fill_window(self, agent: str) -> None:
        latest_serial = self._latest_serial
        entries = await self._writer.run_read(messages.list_queued, self._peer, self._loaded_serial)
        for entry in entries:
            size = len(entry.envelope.text)
            entry.envelope = entry.envelope.with_addresses(agent, self._peer)
            self._bytes += len(entry.envelope.text) - size
        if entries:
            self._add_to_window(entries)
        else:
            self._loaded_serial = max(self._loaded_serial, latest_serial)

    async def set_connection(self, connection: PeerConnection | None) -> None:
        """Switch to `connection`, and resend every unconfirmed message on it."""
        self.connection = None
        if connection and self._has_hooked:
            state = HubDeliveryState.QUEUED if connection.supports_acks else HubDeliveryState.FORWARDED
            hooked = await self._writer.run_write(messages.resolve_hooked, self._peer, state)
            self._has_hooked = False
            if connection.supports_acks:
                self._add_backlog(hooked)
                await self.reset_window()
        self.connection, self._progress_at = connection, time.monotonic()
        self._unsent = [entry.envelope for entry in self._window.values()]
        self._flush_unsent()

    async def reset_window(self) -> None:
        """Clear the in-memory window, so that it is reloaded from the database."""
        self._window, self._window_bytes, self._loaded_serial = {}, 0, 0
        await self._writer.flush_writes()

    def _add_backlog(self, added: BacklogStats) -> None:
        self.backlog += added.message_count
        self._bytes += added.size_bytes
        self._latest_serial = max(self._latest_serial, added.latest_serial)

    def _add_to_window(self, entries: list[MessageRecord], *, defer: bool = False) -> None:
        for entry in entries:
            self._window[entry.envelope.id] = entry
            self._window_bytes += len(entry.envelope.text)
        self._loaded_serial = entries[-1].serial
        if defer and not self._unsent:
            asyncio.get_running_loop().call_later(BATCH_DELAY_S, self._flush_unsent)
        self._unsent += [entry.envelope for entry in entries]
        if not defer:
            self._flush_unsent()

    def _flush_unsent(self) -> None:
        unsent, self._unsent = self._unsent, []
        if unsent and self.connection:
            self.connection.send_envelopes(unsent)

    def _cancel_wait(self, message_id: str) -> None:
        for waiter in self._waiters.pop(message_id, ()):
            waiter(HubDeliveryState.QUEUED)
