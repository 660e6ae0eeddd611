"""The `run` command. A request commits with its reply, and is deleted before it starts, so it runs once."""

import logging
from concurrent.futures import Future
from datetime import datetime
from functools import partial

from ...models.chat.inbox import RESULT_KEY_SUFFIX, InboxMessage
from ...models.common.base import PulseError
from ...models.common.masking import mask_secrets
from ...models.common.text import format_user_error
from ...models.common.times import HOUR, get_utc_now
from ...models.notifications.audience import Audience
from ...models.notifications.notification import Message
from ...store import Db, events
from ...store.inbox import RUN_REQUESTS
from ...store.notifications import outbox
from ...utils.threads import run_in_thread
from ..operations.messages import list_notifications, redact_events
from ..runtime.context import Runtime
from .audience import get_audience
from .deployment_control import DeploymentControl, DeploymentRunner
from .replies import ReplyBuilder, build_reply, build_reply_notification

log = logging.getLogger(__name__)

MAX_REQUEST_AGE = HOUR
MAX_SCANNED_ROWS = 20


class RunDispatcher:
    def __init__(self, runtime: Runtime, control: DeploymentControl, runner: DeploymentRunner) -> None:
        self._runtime, self._control, self._runner = runtime, control, runner
        self._runs: dict[str, Future[None]] = {}

    def prepare_request(self, message: InboxMessage, name: str) -> ReplyBuilder:
        if name in self._runtime.config.actions and name not in self._control.list_names():
            raise PulseError(f"{name} is an action; approve it with the button on its incident's alert")
        return partial(self._add_request, message, self._control.resolve_name(name))

    def start_requested_runs(self) -> None:
        store = self._runtime.store
        with store.read_transaction() as db:
            if not RUN_REQUESTS.get(db):
                return
        with store.write_transaction() as db:
            requests = RUN_REQUESTS.get(db) or {}
            RUN_REQUESTS.delete(db)
        for name, message in requests.items():
            self._runs[name] = run_in_thread(partial(self._run_and_report, name, message))

    def _add_request(self, message: InboxMessage, name: str, db: Db, now: datetime) -> Message:
        if name in self._runs and not self._runs[name].done():
            return build_reply(f"{name} is already running.")
        RUN_REQUESTS.put(db, (RUN_REQUESTS.get(db) or {}) | {name: message})
        text = f"A run of {name} was requested from chat by {message.author}."
        events.add_event(db, "chat.run", (name, message.channel), text, now, user=message.event.user)
        return build_reply(f"Running {name}.")

    def _run_and_report(self, name: str, message: InboxMessage) -> None:
        try:
            text = self._run_deployment(name, message)
        except Exception as error:
            text = f"The run of {name} failed.\n{format_user_error(error)}"
            log.warning("%s", mask_secrets(text))
        if text:
            with self._runtime.store.write_transaction() as db:
                reply = build_reply_notification(message, build_reply(text), get_utc_now())
                outbox.enqueue_notification(
                    db, reply.model_copy(update={"key": reply.key + RESULT_KEY_SUFFIX})
                )

    def _run_deployment(self, name: str, message: InboxMessage) -> str:
        """Run `name` and describe the outcome. Return "" if the run itself notifies this conversation."""
        runtime, started_at = self._runtime, get_utc_now()
        if started_at - message.received_at > MAX_REQUEST_AGE:
            raise PulseError("Pulse was stopped before the run started. If you still need it, send it again.")
        with runtime.store.read_transaction() as db:
            last_event_id = events.get_last_id(db)
        self._runner(name)
        with runtime.store.read_transaction() as db:
            audience = Audience(conversation=message.destination)
            queued = list_notifications(db, audience, MAX_SCANNED_ROWS, since=started_at)
            recent = events.find_events(db, about=name, after_id=last_event_id, last=MAX_SCANNED_ROWS)
        if any(name in entry.checks and entry.created_at >= started_at for entry in queued):
            return ""
        outcomes = [event for event in recent if not event.type.startswith(("notice.", "chat."))][-1:]
        details = [event.text for event in redact_events(runtime, outcomes, get_audience(runtime, message))]
        return "\n".join([f"The run of {name} has ended.", *details])
