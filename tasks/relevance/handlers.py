"""Calls a program's handlers with committed signals, scores and decisions, in a separate thread."""

import logging
from collections.abc import Callable, Sequence
from functools import partial

from ...models.common.masking import mask_secrets
from ...models.common.text import format_exception
from ...models.common.times import get_utc_now
from ...models.deployment_names import SCORING
from ...models.relevance.escalation import EscalationDecision
from ...models.relevance.scores import Score
from ...models.signals.event import SignalEvent
from ...store import Db, events
from ...store.relevance import decisions
from ...store.signals import queue
from ...utils.function_loader import call_function
from ..runtime.context import Runtime
from ..runtime.periodic_worker import PeriodicWorker

log = logging.getLogger(__name__)

PAGE_SIZE = 500
POLL_INTERVAL_S, BUSY_POLL_INTERVAL_S = 2.0, 0.1
HANDLER_TIMEOUT_S = 60

SignalHandler = Callable[[SignalEvent], object]
ScoreHandler = Callable[[str, SignalEvent, Score], object]
EscalationHandler = Callable[[EscalationDecision], object]


class HandlerDispatcher:
    """Reads from the database, so a slow handler uses no memory and delays only other handlers."""

    def __init__(self, runtime: Runtime) -> None:
        self.on_signal: list[SignalHandler] = []
        self.on_score: list[ScoreHandler] = []
        self.on_escalation: list[EscalationHandler] = []
        self._runtime = runtime
        self._loop: PeriodicWorker | None = None
        self._start_id = self._signal_cursor = self._decision_cursor = 0
        self._score_cursors: dict[str, int] = {}
        self._reported_errors: dict[str, type[BaseException]] = {}

    def initialize_cursors(self) -> None:
        """Skip everything that is already stored."""
        with self._runtime.store.read_transaction() as db:
            self._signal_cursor, self._decision_cursor = queue.get_last_id(db), decisions.get_last_id(db)
            self._skip_scores(db)

    def start(self) -> None:
        topics = [queue.TOPIC, decisions.TOPIC]
        self._loop = PeriodicWorker("handlers", self._run_iteration, self._runtime.store, topics)
        self._loop.start()

    def stop(self) -> None:
        loop, self._loop = self._loop, None
        if loop:
            loop.stop()

    def _run_iteration(self) -> float:
        modules = self._runtime.resolved.modules
        # One snapshot, so that no score is dispatched before its signal.
        with self._runtime.store.read_transaction() as db:
            if not self.on_signal:
                self._signal_cursor = queue.get_last_id(db)
            if not self.on_score:
                self._skip_scores(db)
            new_decisions = decisions.list_decisions_after(db, self._decision_cursor, PAGE_SIZE)
            new_signals = queue.list_received_after(db, self._signal_cursor, PAGE_SIZE)
            cursors = {name: self._score_cursors.get(name, self._start_id) for name in modules}
            pages = [queue.list_scored_after(db, name, cursors[name], PAGE_SIZE) for name in modules]
            expects_scores = bool(self.on_score) and queue.has_waiting(db, modules)
        for entry in new_signals:
            self._call_handlers(self.on_signal, entry.signal)
            self._signal_cursor = entry.id
        if len(new_signals) == PAGE_SIZE:
            return 0
        for page in pages:
            for entry in page:
                self._call_handlers(self.on_score, entry.module, entry.signal, entry.score)
                self._score_cursors[entry.module] = entry.id
        if any(len(page) == PAGE_SIZE for page in pages):
            return 0
        for decision in new_decisions:
            self._call_handlers(self.on_escalation, decision)
            self._decision_cursor = decision.id
        return BUSY_POLL_INTERVAL_S if expects_scores else POLL_INTERVAL_S

    def _skip_scores(self, db: Db) -> None:
        self._start_id, self._score_cursors = queue.get_last_id(db), queue.get_scoring_cursors(db)

    def _call_handlers(self, handlers: Sequence[Callable[..., object]], *arguments: object) -> None:
        for handler in tuple(handlers) if self._loop else ():
            try:
                call_function(partial(handler, *arguments), HANDLER_TIMEOUT_S)
            except (Exception, SystemExit) as error:
                self._report_error(getattr(handler, "__qualname__", repr(handler)), error)

    def _report_error(self, name: str, error: BaseException) -> None:
        """Report once per exception type, since a burst would repeat it for every signal."""
        if self._reported_errors.get(name) is not type(error):
            self._reported_errors[name] = type(error)
            text = f"The handler {name} raised {format_exception(error)}"
            log.error("%s", mask_secrets(text))
            with self._runtime.store.write_transaction() as db:
                events.add_event(db, "handler.failed", SCORING, text, get_utc_now())
