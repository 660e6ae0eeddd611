"""Keeps each module's scorer trained on its labels. Using a module that has labels imports torch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import tzinfo
from pathlib import Path

from ...models.common.base import Model
from ...models.common.times import Zone, get_utc_now
from ...models.relevance.module import Module
from ...models.relevance.scorer import Scorer, create_scorer
from ...models.relevance.scores import HISTORY_LENGTH, MAX_LABELS, Score, TrainingExample
from ...models.signals.event import SignalEvent
from ...store import Store
from ...store.relevance import labels
from ...store.signals import queue

BATCH_SIZE = 500
PROGRESS_LINE = "progress"  # printed by the scoring process after each batch; other lines are error output
"""The scoring process prints this after each batch. Any other line is part of an error."""


class ScoringConfig(Model):
    """One line of the scoring process's stdin. It does not read pulse.toml, which may be half edited."""

    home: Path
    database_url: str | None
    modules: dict[str, Module]
    zone: Zone
    linger_s: float
    use_labels: bool


@dataclass
class _CachedScorer:
    scorer: Scorer
    last_label_id: int = 0
    """The latest label that the scorer was trained on."""
    examples: dict[int, TrainingExample] = field(default_factory=dict[int, TrainingExample])


class ScorerCache:
    """With `use_labels=False`, only the priors are used and torch is not imported."""

    def __init__(
        self, store: Store, modules: Mapping[str, Module], zone: tzinfo, *, use_labels: bool = True
    ) -> None:
        self._store, self._modules, self._zone, self._use_labels = store, modules, zone, use_labels
        self._scorers: dict[str, _CachedScorer] = {}

    def process_pending(self) -> bool:
        """Train on new labels, and score one batch per module. Return whether there was any work."""
        with self._store.read_transaction() as db:
            stale_modules = labels.list_stale_modules(db, self._modules)
        for name in stale_modules:
            self._save_weights(name, self._get_scorer(name))  # even if untrained, or the module stays stale
        scored = [self._score_batch(name) for name in self._modules]
        return bool(stale_modules) or any(scored)

    def score_signals(
        self, name: str, events: Sequence[SignalEvent], history: Sequence[SignalEvent] = ()
    ) -> list[Score]:
        return self._get_scorer(name).scorer.score_signals(events, history)

    def _score_batch(self, name: str) -> bool:
        with self._store.read_transaction() as db:
            if not (batch := queue.list_waiting(db, name, BATCH_SIZE)):
                return False
            history = queue.list_preceding(db, name, batch[0].id, HISTORY_LENGTH)
        scores = self.score_signals(name, [entry.signal for entry in batch], history)
        by_id = {entry.id: score for entry, score in zip(batch, scores, strict=True)}
        with self._store.write_transaction() as db:
            queue.put_scores(db, by_id, self._modules[name].default_threshold, get_utc_now())
        return True

    def _get_scorer(self, name: str) -> _CachedScorer:
        with self._store.read_transaction() as db:
            last_label_id = max(labels.list_latest_ids(db, name, 1), default=0)
        module = self._modules[name]
        if not (last_label_id and self._use_labels):
            return _CachedScorer(Scorer(module, self._zone), last_label_id)
        if name not in self._scorers:
            self._scorers[name] = cached = _CachedScorer(create_scorer(module, self._zone))
            with self._store.read_transaction() as db:
                weights = labels.get_weights(db, name)
            if cached.scorer.load_weights(weights, str(last_label_id)):
                cached.last_label_id = last_label_id
        if (cached := self._scorers[name]).last_label_id != last_label_id:
            self._train_scorer(name, cached)
        return cached

    def _train_scorer(self, name: str, cached: _CachedScorer) -> None:
        with self._store.read_transaction() as db:
            ids = labels.list_latest_ids(db, name, MAX_LABELS)
            from_id = max(cached.examples, default=ids[0] - 1) + 1
            examples = cached.examples | labels.load_examples(db, name, from_id)
        cached.examples = {label_id: examples[label_id] for label_id in ids}
        cached.scorer.fit_examples(list(cached.examples.values()))
        cached.last_label_id = ids[-1]
        self._save_weights(name, cached)

    def _save_weights(self, name: str, cached: _CachedScorer) -> None:
        weights = cached.scorer.dump_weights(str(cached.last_label_id))
        with self._store.write_transaction() as db:
            labels.put_weights(db, name, weights, cached.last_label_id)
