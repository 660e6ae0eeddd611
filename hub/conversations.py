"""The conversation endpoints and the hub's maintenance tasks. Every call blocks: run it in a thread."""

import logging
from collections.abc import Callable, Iterator, Mapping
from datetime import datetime, timedelta
from functools import partial
from typing import Any

from ..models.common.base import PulseError
from ..models.common.times import HOUR, MINUTE, get_utc_now
from ..models.hub.conversations import (
    Conversation,
    ConversationListQuery,
    CreateConversationRequest,
    ParkRequest,
    RoundsQuery,
    parse_model,
    parse_request,
)
from ..models.hub.envelope import generate_id
from ..models.hub.registry import AgentRegistry
from ..store import Db, Store
from ..store.hub import conversations
from .audit_log import HubAuditLog
from .import_export import import_changes

ACTIONS = ("park", "resume", "complete")
MAX_ROUNDS_BYTES = 16 << 20
"""The size limit for the rounds in one response. `roundCount` shows whether some were omitted."""

RetentionGetter = Callable[[], timedelta]
"""Returns the retention period. It is called before each purge, because `keep` may have been raised."""

_BATCH_SIZE = 500

log = logging.getLogger(__name__)


class ConversationService:
    """Methods return None for an unknown conversation, and raise `InvalidMessageError` for invalid input."""

    def __init__(
        self, store: Store, registry: AgentRegistry, get_retention: RetentionGetter | None = None
    ) -> None:
        self._store, self._registry, self._get_retention = store, registry, get_retention
        self._agent = registry.agent
        self._audit_log = HubAuditLog(store, registry.audit_log_path)
        self._next_sweep, self._next_purge = get_utc_now(), get_utc_now() + HOUR
        self._last_errors: dict[str, str] = {}

    def list_conversations(self, query: Mapping[str, str]) -> dict[str, Any]:
        page, capacity = parse_model(ConversationListQuery, dict(query)), MAX_ROUNDS_BYTES
        results: list[dict[str, Any]] = []
        with self._store.read_transaction() as db:
            ids, total = conversations.list_page_ids(db, page)
            for item in conversations.load_conversations(db, ids, self._agent):
                if page.rounds and capacity > 0:
                    rounds, size = conversations.load_rounds(db, item.conversation_id, max_bytes=capacity)
                    item, capacity = item.with_rounds(rounds), capacity - size
                results.append(item.as_json())
        return {"conversations": results, "total": total}

    def get_conversation(self, conversation_id: str, query: Mapping[str, str]) -> dict[str, Any] | None:
        after = parse_model(RoundsQuery, dict(query)).after
        with self._store.read_transaction() as db:
            if not (conversation := conversations.get_conversation(db, conversation_id, self._agent)):
                return None
            rounds, _ = conversations.load_rounds(db, conversation_id, after, MAX_ROUNDS_BYTES)
        return conversation.with_rounds(rounds).as_json()

    def create_conversation(self, body: Mapping[str, Any]) -> dict[str, Any] | None:
        """Create a conversation. If its id exists, return that conversation unchanged."""
        request, now = parse_request(CreateConversationRequest, body), get_utc_now()
        conversation_id = request.conversation_id or generate_id("conv")
        with self._store.write_transaction() as db:
            if not conversations.get_conversation(db, conversation_id, self._agent):
                conversation = request.build_conversation(conversation_id, self._agent, now)
                conversations.save_conversations(db, [conversation])
        return self.get_conversation(conversation_id, {})

    def apply_action(self, conversation_id: str, action: str, body: dict[str, Any]) -> dict[str, Any] | None:
        request = parse_request(ParkRequest, body if action == "park" else {})
        transitions = {
            "park": partial(Conversation.mark_parked, until=request.resume_at, reason=request.resume_reason),
            "resume": Conversation.mark_active,
            "complete": Conversation.mark_complete,
        }
        with self._store.write_transaction() as db:
            if not (conversation := conversations.get_conversation(db, conversation_id, self._agent)):
                return None
            conversations.save_conversations(db, [transitions[action](conversation, get_utc_now())])
        self._schedule_sweep(request.resume_at)
        return self.get_conversation(conversation_id, {})

    def import_directory(self) -> None:
        self._try_task("Importing conversations", self._import_changes)

    def run_maintenance(self) -> None:
        """Run the due tasks. A failing task is logged once and retried, and blocks no other task."""
        now = get_utc_now()
        self._try_task("Writing the audit file", partial(self._audit_log.write_pending, now))
        if now >= self._next_sweep:
            self._try_task("Resuming and timing out conversations", partial(self._apply_timeouts, now))
        if (keep := self._get_retention) and now >= self._next_purge:
            self._next_purge = now + HOUR
            self._try_task("Purging conversations", lambda: purge_conversations(self._store, now - keep()))

    def _import_changes(self) -> None:
        directory = self._registry.conversations_dir
        result = import_changes(self._store, directory, self._agent)
        for name, reason in result.problems.items():
            log.warning("%r was not imported: %s", str(directory / name), reason)
        if result.conversations or result.rounds:
            log.info("%s from %s", result.summary, directory)

    def _apply_timeouts(self, now: datetime) -> None:
        """Resume or time out conversations. This is a full table scan, so it runs only when needed."""
        timeout = self._registry.conversation_timeout
        self._next_sweep = now + min(MINUTE, timeout / 10)
        list_due = partial(conversations.list_overdue_ids, now=now, idle_since=now - timeout)
        for ids in _iter_id_batches(self._store, list_due):
            with self._store.write_transaction() as db:
                overdue = conversations.load_conversations(db, ids, self._agent)
                conversations.save_conversations(db, [item.apply_timeouts(now, timeout) for item in overdue])
        with self._store.read_transaction() as db:
            self._schedule_sweep(conversations.get_next_resume_time(db))

    def _schedule_sweep(self, deadline: datetime | None) -> None:
        if deadline and deadline < self._next_sweep:
            self._next_sweep = deadline

    def _try_task(self, task_name: str, task: Callable[[], object]) -> None:
        try:
            task()
        except (OSError, PulseError) as error:
            if self._last_errors.get(task_name) != str(error):
                log.warning("%s failed: %s", task_name, error)
            self._last_errors[task_name] = str(error)
        else:
            self._last_errors.pop(task_name, None)


def purge_conversations(store: Store, before: datetime) -> int:
    """Delete conversations idle since `before`, and return their number. Batching bounds lock time."""
    deleted = 0
    for ids in _iter_id_batches(store, partial(conversations.list_stale_ids, before=before)):
        with store.write_transaction() as db:
            deleted += conversations.purge_conversations(db, ids, before)
    while True:
        with store.write_transaction() as db:
            if conversations.purge_orphan_messages(db, before, _BATCH_SIZE) < _BATCH_SIZE:
                return deleted


def _iter_id_batches(store: Store, list_ids: Callable[[Db, str, int], list[str]]) -> Iterator[list[str]]:
    """Yield batches of ids from `list_ids`, without holding the write lock."""
    last_id = ""
    while True:
        with store.read_transaction() as db:
            ids = list_ids(db, last_id, _BATCH_SIZE)
        if not ids:
            return
        yield ids
        last_id = ids[-1]
