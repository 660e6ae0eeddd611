"""The chat service: one listener per bot, one worker for commands and one for questions."""

from collections import defaultdict
from contextlib import suppress
from math import inf
from time import monotonic

from ...models.chat.chat_event import ChatEvent
from ...models.chat.inbox import LastConversation
from ...models.common.base import PulseError
from ...models.common.times import get_utc_now
from ...store import inbox
from ..config.resolved_config import ResolvedConfig
from ..runtime.context import Runtime
from ..runtime.periodic_worker import PeriodicWorker
from .deployment_control import DeploymentControl, DeploymentRunner
from .inbox_worker import InboxWorker
from .ingest import ChatBot, ingest_event
from .last_conversation import delete_conversations
from .listener import ChatListener
lazy from ...blocks.channels.base import Channel

POLL_INTERVAL_S, RETRY_DELAY_S = 1.0, 5.0
STOP_TIMEOUT_S = 2.0
SAVED_BLOCK_POLL_INTERVAL_S = 60.0


class ChatService:
    def __init__(self, runtime: Runtime, control: DeploymentControl, runner: DeploymentRunner) -> None:
        self._runtime, self._control = runtime, control
        self._applied_config: ResolvedConfig | None = None
        self._next_reload_at = inf
        self._listeners: dict[str, ChatListener] = {}
        self._workers = [PeriodicWorker("chat", self._apply_config, runtime.store)]
        for name, questions in (("chat-commands", False), ("chat-questions", True)):
            process_next = InboxWorker(runtime, control, runner, questions=questions).process_next
            self._workers.append(PeriodicWorker(name, process_next, runtime.store, [inbox.TOPIC]))

    def start(self) -> None:
        for worker in self._workers:
            worker.start()

    def stop(self) -> None:
        """Stop without waiting for LLM calls or long polls. Pending messages wait for the next start."""
        deadline = monotonic() + STOP_TIMEOUT_S
        self._workers[0].stop(STOP_TIMEOUT_S)
        components = [*self._listeners.values(), *self._workers[1:]]
        for component in components:
            component.stop(0)
        for component in components:
            component.stop(max(deadline - monotonic(), 0))

    def _apply_config(self) -> float:
        for listener in self._listeners.values():
            listener.check_stability()
        resolved = self._runtime.resolved
        if resolved is self._applied_config and monotonic() < self._next_reload_at:
            return POLL_INTERVAL_S
        channels = _load_available_channels(resolved)
        self._reconcile_listeners(_group_by_bot(channels))

        def is_revoked(conversation: LastConversation) -> bool:
            channel = channels.get(conversation.destination.channel)
            return channel is not None and conversation.user not in channel.allowed_users

        with self._runtime.store.write_transaction() as db:
            delete_conversations(db, is_revoked)
        if len(channels) < len(resolved.config.routes):
            return RETRY_DELAY_S
        self._applied_config = resolved
        has_saved_block = any(
            "block" in (route.model_extra or {}) for route in resolved.config.routes.values()
        )
        self._next_reload_at = monotonic() + SAVED_BLOCK_POLL_INTERVAL_S if has_saved_block else inf
        return POLL_INTERVAL_S

    def _reconcile_listeners(self, bots: dict[str, ChatBot]) -> None:
        for connection_key in self._listeners.keys() - bots.keys():
            self._listeners.pop(connection_key).stop()
        for connection_key, bot in bots.items():
            if connection_key in self._listeners:
                self._listeners[connection_key].bot = bot
            else:
                self._listeners[connection_key] = ChatListener(self._runtime.store, bot, self._on_event)
                self._listeners[connection_key].start()

    def _on_event(self, bot: ChatBot, event: ChatEvent) -> None:
        ingest_event(self._runtime, self._control, bot, event, get_utc_now())


def _load_available_channels(resolved: ResolvedConfig) -> dict[str, Channel]:
    """Return the channels that can be loaded. A saved Block cannot while Prefect is unavailable."""
    channels: dict[str, Channel] = {}
    for name in resolved.config.routes:
        with suppress(PulseError):
            channels[name] = resolved.get_channel(name)
    return channels


def _group_by_bot(channels: dict[str, Channel]) -> dict[str, ChatBot]:
    """Group `channels` by connection key, omitting the bots that have no allowed users."""
    channels_by_connection: dict[str, dict[str, Channel]] = defaultdict(dict)
    for name, channel in channels.items():
        if connection_key := channel.get_connection_key():
            channels_by_connection[connection_key][name] = channel
    return {
        connection_key: ChatBot(connection_key, group)
        for connection_key, group in channels_by_connection.items()
        if any(channel.allowed_users for channel in group.values())
    }
