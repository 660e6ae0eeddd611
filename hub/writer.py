"""Database access for the event loop: pending writes share one commit, and none waits for a lock."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import NamedTuple

from ..models.hub.envelope import MessageRecord
from ..store import Db, Store, StoreError
from ..store.hub.messages import DatabaseBusyError, MessageBatchWriter

MAX_BATCH_SIZE = 500
STATE_FLUSH_DELAY_S = 0.02
"""How long a state update waits to share a commit with a message. Losing one only causes a resend."""
SLOW_COMMIT_S = 0.002
BUSY_RETRY_S, FAILED_RETRY_S = 0.002, 0.5

log = logging.getLogger(__name__)


class WriteRequest(NamedTuple):
    entries: Sequence[MessageRecord]
    on_stored: Callable[[], object]
    on_expired: Callable[[StoreError], object] | None = None
    """If set, the write is cancelled after `deadline`. Otherwise it is retried until it succeeds."""
    deadline: float = 0


class GroupCommitWriter:
    """Writes are committed, and their callbacks called, in the order in which they were added."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._batch_writer = MessageBatchWriter(store)
        self._loop = asyncio.get_running_loop()
        self._writes = deque[WriteRequest]()
        self._state_updates: list[MessageRecord] = []
        self._is_scheduled = False
        self._timer: asyncio.TimerHandle | None = None
        self._commit_future: asyncio.Future[None] | None = None
        self._last_error = ""
        self._needs_checkpoint = False

    def enqueue_write(self, write: WriteRequest) -> None:
        self._writes.append(write)
        self._schedule_commit()

    def enqueue_state_update(self, entry: MessageRecord) -> None:
        self._state_updates.append(entry)
        self._timer = self._timer or self._loop.call_later(STATE_FLUSH_DELAY_S, self._flush_state_updates)

    async def flush_writes(self) -> None:
        done = asyncio.Event()
        self.enqueue_write(WriteRequest((), done.set))
        await done.wait()

    async def run_read[*Args, T](self, query: Callable[[Db, *Args], T], *args: *Args) -> T:
        return await asyncio.to_thread(_run_query, self._store.read_transaction, lambda db: query(db, *args))

    async def run_write[*Args, T](self, query: Callable[[Db, *Args], T], *args: *Args) -> T:
        """Run `query` in its own transaction, after all pending writes. Use it only for rare writes."""
        await self.flush_writes()
        return await asyncio.to_thread(_run_query, self._store.write_transaction, lambda db: query(db, *args))

    def run_checkpoint(self) -> None:
        """Run a checkpoint if anything was committed since the last one. It blocks: call it in a thread."""
        if self._needs_checkpoint:
            self._needs_checkpoint = False
            self._batch_writer.run_checkpoint()

    def close(self) -> None:
        self._is_scheduled = True
        self._batch_writer.close()

    def _flush_state_updates(self) -> None:
        self._timer = None
        if self._state_updates:
            self._schedule_commit()

    def _schedule_commit(self) -> None:
        if not self._is_scheduled:
            self._is_scheduled = True
            self._loop.call_soon(self._commit_batch)

    def _commit_batch(self) -> None:
        writes = [self._writes.popleft() for _ in range(min(MAX_BATCH_SIZE, len(self._writes)))]
        entries = [entry for write in writes for entry in write.entries]
        updates, self._state_updates = self._state_updates, []
        started_at = time.monotonic()

        def on_done(error: BaseException | None) -> None:
            if error:
                self._state_updates[:0] = updates
                self._retry_writes(writes, error)
            else:
                self._on_committed(writes, time.monotonic() - started_at)

        commit = partial(self._batch_writer.commit_batch, entries, updates)
        if self._batch_writer.is_blocking:
            self._commit_future = self._loop.run_in_executor(None, commit)
            self._commit_future.add_done_callback(lambda future: on_done(future.exception()))
            return
        try:
            commit()
        except Exception as error:
            on_done(error)
        else:
            on_done(None)

    def _on_committed(self, writes: list[WriteRequest], duration_s: float) -> None:
        self._last_error, self._needs_checkpoint = "", True
        if duration_s > SLOW_COMMIT_S and len(writes) > MAX_BATCH_SIZE // 10:
            # Other SQLite writers poll for the lock, so during a burst it is released half of the time.
            self._loop.call_later(min(duration_s, 0.1), self._resume_commits)
        else:
            self._resume_commits()
        for write in writes:
            write.on_stored()

    def _retry_writes(self, writes: list[WriteRequest], error: BaseException) -> None:
        is_busy = isinstance(error, DatabaseBusyError)
        if not is_busy and str(error) != self._last_error:
            self._last_error = str(error)
            log.warning("Failed to store hub messages, retrying: %s", error)
        now = time.monotonic()
        for write in reversed(writes):
            if write.on_expired and write.deadline < now:
                write.on_expired(StoreError(str(error)))
            else:
                self._writes.appendleft(write)
        self._loop.call_later(BUSY_RETRY_S if is_busy else FAILED_RETRY_S, self._resume_commits, True)

    def _resume_commits(self, is_retry: bool = False) -> None:
        self._is_scheduled = False
        if self._writes or (self._state_updates and (is_retry or not self._timer)):
            self._schedule_commit()


def _run_query[T](begin: Callable[[], AbstractContextManager[Db]], query: Callable[[Db], T]) -> T:
    with begin() as db:
        return query(db)
