"""`PulseRegistry`: modules and handlers inside the user's own program."""

import threading
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from ...models.common.base import PulseError
from ...models.common.config_errors import format_suggestion
from ...models.common.times import get_utc_now
from ...models.relevance.escalation import EscalationDecision
from ...models.relevance.module import Module
from ...models.signals.event import SignalEvent
from ...tasks.config.resolved_config import ResolvedConfig
from ...tasks.relevance import feedback
from ...tasks.relevance.handlers import EscalationHandler, HandlerDispatcher, ScoreHandler, SignalHandler
from ...tasks.relevance.scoring import ScorerCache
from ...tasks.signals.memory import set_memory
from ...tasks.signals.roots import list_watch_roots
from .embedded import PulseBrain
lazy from ...blocks.brain import Brain


class PulseRegistry(PulseBrain):
    """Runs everything that `pulse up` runs, with modules and handlers added before or after `start`.

    Each `on_…` method returns its handler, so it can be used as a decorator.
    """

    def __init__(
        self,
        watch_dirs: Iterable[str | Path] | str | Path = (),
        *,
        brain: Brain | None = None,
        home: str | Path | None = None,
    ) -> None:
        super().__init__(brain, home=home)
        paths = [watch_dirs] if isinstance(watch_dirs, str | Path) else watch_dirs
        directories = tuple(Path(path).expanduser().absolute() for path in paths)
        self._apply_extensions(replace(self._runtime.resolved.extensions, watch_dirs=directories))
        self._handlers = HandlerDispatcher(self._runtime)
        self._scorers: tuple[ResolvedConfig, ScorerCache] | None = None
        self._scoring_lock = threading.Lock()

    @property
    def fingerprints(self) -> dict[str, Module]:
        """All modules, including those of `pulse.toml`."""
        return dict(self._runtime.resolved.modules)

    @property
    def watch_dirs(self) -> list[Path]:
        """All watch directories, including those of the modules."""
        return [Path(root.directory) for root in list_watch_roots(self._runtime.resolved)]

    def register_module(self, module_id: str, fingerprint: Module | Mapping[str, object]) -> None:
        """Add a module, or replace the one named `module_id` and keep its labels."""
        self._apply_extensions(self._runtime.resolved.extensions.with_module(module_id, fingerprint))

    def on_signal(self, handler: SignalHandler) -> SignalHandler:
        """Call `handler(event)` for each signal, whether or not it matches a module."""
        self._handlers.on_signal.append(handler)
        self._apply_extensions(replace(self._runtime.resolved.extensions, receives_all_signals=True))
        return handler

    def on_score(self, handler: ScoreHandler) -> ScoreHandler:
        """Call `handler(module_id, event, score)` for each score, above or below the threshold."""
        self._handlers.on_score.append(handler)
        return handler

    def on_escalation(self, handler: EscalationHandler) -> EscalationHandler:
        """Call `handler(decision)` for each decision. The channels are notified as well."""
        self._handlers.on_escalation.append(handler)
        return handler

    def score(self, module_id: str, events: SignalEvent | Sequence[SignalEvent]) -> float:
        """Return the score of the last of `events`. If the module has labels, this imports torch."""
        resolved = self._require_module(module_id)
        if not (window := [events] if isinstance(events, SignalEvent) else list(events)):
            raise ValueError("events must contain at least one event")
        with self._scoring_lock:
            if not self._scorers or self._scorers[0] is not resolved:
                scorers = ScorerCache(self._runtime.store, resolved.modules, resolved.config.timezone)
                self._scorers = resolved, scorers
            return self._scorers[1].score_signals(module_id, window[-1:], window[:-1])[0].value

    def feedback(
        self, about: EscalationDecision | SignalEvent, *, useful: bool, module_id: str | None = None
    ) -> None:
        """Label a decision's triggering events, or one event for the module `module_id`."""
        with self._runtime.store.write_transaction() as db:
            if isinstance(about, EscalationDecision):
                entries = feedback.list_decision_signals(db, about.id)
                feedback.label_signals(db, entries, useful, by="Python", now=get_utc_now())
                return
            if module_id is None and len(self.fingerprints) != 1:
                raise ValueError("module_id is required unless there is exactly one module")
            self._require_module(name := module_id or next(iter(self.fingerprints)))
            feedback.label_event(db, name, about, useful, by="Python", now=get_utc_now())

    def set_memory(self, namespace: str, key: str, value: str) -> None:
        """Store a memory. A change produces a signal."""
        set_memory(self._runtime, namespace, key, value)

    def start(self) -> None:
        """Return once the directories are watched. If the script then ends, Pulse runs until Ctrl-C."""
        if self._service:
            return
        self._handlers.initialize_cursors()
        super().start()
        self._handlers.start()

    def stop(self) -> None:
        self._handlers.stop()
        super().stop()

    def _require_module(self, module_id: str) -> ResolvedConfig:
        if module_id not in (modules := self._runtime.resolved.modules):
            raise PulseError(f"there is no module {module_id!r}{format_suggestion(module_id, modules)}")
        return self._runtime.resolved
