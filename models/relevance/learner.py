"""The trainable scorer: priors, plus a regression on a signal's features, plus an LSTM over its history.

The weights depend only on the labels, so incremental and batch training give the same scores.
"""

import hashlib
import math
from collections import Counter
from collections.abc import Sequence
from datetime import UTC, tzinfo
from itertools import chain

from ..common.base import Model
from ..signals.event import SignalEvent
from .context_features import PriorSignal, select_context_features
from .features import extract_content_features, extract_metadata_features
from .lstm import SequenceInput, TrainedLstm
from .module import Module
from .regression import BIAS_FEATURE, DesignMatrix, FeatureRow
from .scorer import Scorer
from .scores import HISTORY_LENGTH, MAX_LABELS, Score, TrainingExample
from .tensors import to_floats, torch

_WEIGHTS_VERSION = 4
"""Increment it with any change to the features or the training, so that stored weights are rebuilt."""
_EXTENSION_FIELDS = {"relevant_extensions", "irrelevant_extensions"}
_PRIOR_FIELDS = {"watch_directories", "keywords", "active_hours", *_EXTENSION_FIELDS}
_BIAS_SHIFT = 0.3
"""Moves an uncertain score from 0.5 towards the default threshold, as false negatives cost more."""
_BATCH_SIZE = 512
_MIN_CONTRAST_SIGNALS, _MAX_CONTRAST_EXAMPLES = 3, 32
_MIN_LSTM_EXAMPLES, _MAX_LSTM_EXAMPLES = 16, 384
_MAX_TARGET_FEATURES = 8
_SAME_DIRECTORY, _SAME_NAME = "the same directory", "the same name"
type _Histories = Sequence[Sequence[SignalEvent]]


class _Weights(Model):
    features: dict[str, float] = {}
    confidence: float = 0
    """From 0 to 1: how far the labels generalize to signals unlike the labelled ones."""
    distinctive: frozenset[str] = frozenset()
    """Features that have their full weight regardless of `confidence`."""
    lstm: TrainedLstm | None = None


class LearningScorer(Scorer):
    is_trainable = True

    def __init__(self, module: Module, zone: tzinfo = UTC, *, lstm: bool = True) -> None:
        super().__init__(module, zone)
        self._use_lstm = lstm
        self._reset_state(_Weights())

    def score_signals(
        self, signals: Sequence[SignalEvent], history: Sequence[SignalEvent] = ()
    ) -> list[Score]:
        if not self._weights.features:
            return super().score_signals(signals)
        stream = [*history[-HISTORY_LENGTH:], *signals]
        scores: list[Score] = []
        for start in range(len(stream) - len(signals), len(stream), _BATCH_SIZE):
            batch = stream[start : start + _BATCH_SIZE]
            ends = range(start, start + len(batch))
            histories = [stream[max(end - HISTORY_LENGTH, 0) : end] for end in ends]
            lstm_effects = self._compute_lstm_effects(self._weights.lstm, batch, histories)
            scores += map(self._score_signal, batch, lstm_effects, strict=True)
        return scores

    def fit_examples(self, examples: Sequence[TrainingExample]) -> None:
        examples = examples[-MAX_LABELS:]
        if not examples:
            self._reset_state(_Weights())
            return
        pairs = enumerate(zip(examples, self._examples, strict=False))
        changed_indices = (index for index, (new, old) in pairs if new is not old and new != old)
        cached_count = min(next(changed_indices, len(self._examples)), len(examples))
        self._examples = list(examples)
        new_signals = [example.signal for example in examples[cached_count:]]
        priors = [self.module.compute_priors(signal, self.zone) for signal in new_signals]
        self._rows[cached_count:] = map(self._build_row, new_signals, priors, strict=True)
        self._offsets[cached_count:] = (sum(effect for _, effect in item) for item in priors)

        lstm, training_size = self._weights.lstm, _get_lstm_training_size(len(examples))
        if training_size != self._lstm_training_size or cached_count < training_size:
            lstm, self._lstm_training_size, cached_count = self._train_lstm(training_size), training_size, 0
        signals = [example.signal for example in examples[cached_count:]]
        histories = [example.before for example in examples[cached_count:]]
        lstm_effects = self._compute_lstm_effects(lstm, signals, histories)
        self._lstm_logits[cached_count:] = (logit for _, logit in lstm_effects)

        labels = [example.useful for example in examples]
        matrix = DesignMatrix(self._rows, labels)
        offsets = torch.tensor(self._offsets) + torch.tensor(self._lstm_logits)
        weights = matrix.fit_weights(offsets, matrix.compute_variances())
        confidence = 1 - math.exp(-min(labels.count(True), labels.count(False)) / 2)
        weights[0] += confidence * _BIAS_SHIFT
        features = dict(zip(matrix.features, to_floats(weights), strict=True))
        distinctive = self._find_distinctive_features() if confidence < 0.9 else frozenset[str]()
        self._weights = _Weights(features=features, confidence=confidence, distinctive=distinctive, lstm=lstm)

    def dump_weights(self, version: str = "") -> bytes:
        body = self._weights.model_dump_json().encode()
        return self._compute_checksum(body, version) + b"\n" + body

    def load_weights(self, weights: bytes, version: str = "") -> bool:
        checksum, _, body = weights.partition(b"\n")
        if checksum != self._compute_checksum(body, version):
            return False
        self._reset_state(_Weights.model_validate_json(body))
        return True

    def _compute_checksum(self, body: bytes, version: str) -> bytes:
        """Hash the serialized weights together with everything that they depend on."""
        priors = self.module.model_dump_json(include=_PRIOR_FIELDS)
        origin = _WEIGHTS_VERSION, self._use_lstm, priors, str(self.zone), version
        return hashlib.sha256(repr(origin).encode() + body).hexdigest().encode()

    def _reset_state(self, weights: _Weights) -> None:
        """Set `weights`, and clear what is cached between calls of `fit_examples`."""
        self._weights = weights
        self._lstm_training_size = -1
        self._examples: list[TrainingExample] = []
        self._rows: list[FeatureRow] = []
        self._offsets: list[float] = []
        self._lstm_logits: list[float] = []

    def _score_signal(self, signal: SignalEvent, lstm_effect: tuple[str, float]) -> Score:
        priors = self.module.compute_priors(signal, self.zone)
        row = self._build_row(signal, priors)
        weights, confidence = self._weights.features, self._weights.confidence
        # Until both classes have labels, the weights apply only to signals like the labelled ones.
        known_share = sum(feature in weights for feature in row.content) / len(row.content)
        scale = confidence + (1 - confidence) * known_share**4
        effects = {
            feature: weights.get(feature, 0) * (1 if feature in self._weights.distinctive else scale)
            for feature in (BIAS_FEATURE, *row.metadata, *row.content)
        }
        for reason, effect in priors:
            effects[reason] += effect
        return Score.from_effects([*effects.items(), lstm_effect])

    def _find_distinctive_features(self) -> frozenset[str]:
        """Return the features that are far more frequent in labelled signals than in their neighbours."""
        latest = self._examples[-_MAX_CONTRAST_EXAMPLES:]
        unlabelled = {(item.location, item.timestamp): item for example in latest for item in example.before}
        for example in latest:
            unlabelled.pop((example.signal.location, example.signal.timestamp), None)
        baseline = Counter(chain.from_iterable(map(self._extract_content_features, unlabelled.values())))
        feature_sets = {row.content for row in self._rows}
        labelled = Counter(chain.from_iterable(feature_sets))
        if min(len(feature_sets), len(unlabelled)) < _MIN_CONTRAST_SIGNALS:
            return frozenset()
        shares = {feature: count / len(feature_sets) for feature, count in labelled.items()}
        return frozenset(name for name in shares if shares[name] - baseline[name] / len(unlabelled) > 0.5)

    def _extract_content_features(self, signal: SignalEvent) -> tuple[str, ...]:
        return extract_content_features(signal, self.module.get_relative_path(signal.location))

    def _build_row(self, signal: SignalEvent, priors: Sequence[tuple[str, float]]) -> FeatureRow:
        """Build the signal's row. Each prior is also a feature, so that labels can override it."""
        shared = (*(reason for reason, _ in priors), *extract_metadata_features(signal, self.zone))
        return FeatureRow(self._extract_content_features(signal), shared)

    def _build_sequences(
        self, signals: Sequence[SignalEvent], histories: _Histories, allowed: frozenset[str] | None = None
    ) -> list[SequenceInput]:
        """Build the LSTM's inputs. With `allowed`, histories keep only those features, which is faster."""
        # Neighbours share most of their history, so each signal's features are extracted once.
        distinct = {id(item): item for history in (signals, *histories) for item in history}
        features = {
            key: (*self._extract_content_features(item), f"being {item.delta_type}")
            for key, item in distinct.items()
        }
        filtered = features
        if allowed is not None:
            filtered = {key: tuple(allowed.intersection(features[key])) for key in features}
        with_relations = allowed is None or not allowed.isdisjoint((_SAME_DIRECTORY, _SAME_NAME))
        locations = {key: _split_location(item) for key, item in distinct.items()} if with_relations else {}
        sequences: list[SequenceInput] = []
        for signal, history in zip(signals, histories, strict=True):
            priors: list[PriorSignal] = []
            for index in range(-min(len(history), HISTORY_LENGTH), 0):
                matched = filtered[key := id(history[index])]
                if locations:
                    matched += _get_relation_features(locations[id(signal)], locations[key])
                if matched:
                    age_s = max(signal.timestamp - history[index].timestamp, 0.0)
                    priors.append(PriorSignal(matched, -index, age_s))
            sequences.append(SequenceInput(features[id(signal)], priors))
        return sequences

    def _compute_lstm_effects(
        self, lstm: TrainedLstm | None, signals: Sequence[SignalEvent], histories: _Histories
    ) -> list[tuple[str, float]]:
        if not lstm:
            return [("", 0.0)] * len(signals)
        context_features = frozenset(context.feature for context in lstm.context_features)
        return lstm.compute_effects(self._build_sequences(signals, histories, context_features))

    def _train_lstm(self, count: int) -> TrainedLstm | None:
        """Train on the first `count` labels. Return None if history explains no regression residual."""
        labels = [example.useful for example in self._examples[:count]]
        if not self._use_lstm or count < _MIN_LSTM_EXAMPLES or len(set(labels)) < 2:
            return None
        matrix, offsets = DesignMatrix(self._rows[:count], labels), torch.tensor(self._offsets[:count])
        # Exclude rare features, which would memorize every label.
        variances = matrix.compute_variances() * (matrix.count_features() >= 5) / 4
        offsets += matrix.sum_by_row(matrix.fit_weights(offsets, variances))
        errors = matrix.sample_weights * (matrix.labels - offsets.sigmoid())
        hardest = errors.abs().argsort(descending=True, stable=True)[:_MAX_LSTM_EXAMPLES]
        examples = [self._examples[int(index)] for index in to_floats(hardest)]
        signals, histories = [item.signal for item in examples], [item.before for item in examples]
        sequences = self._build_sequences(signals, histories)
        context = select_context_features([sequence.history for sequence in sequences], errors[hardest])
        if not context:
            return None
        useful = [item.features for item, example in zip(sequences, examples, strict=True) if example.useful]
        lstm = TrainedLstm(context_features=tuple(context), target_features=_select_target_features(useful))
        return lstm.fit_weights(sequences, offsets[hardest], matrix.labels[hardest])


def _get_lstm_training_size(label_count: int) -> int:
    """Round `label_count` down, so that the LSTM is retrained only after about 10% more labels."""
    shift = max(label_count.bit_length() - 4, 0)
    return label_count >> shift << shift


def _select_target_features(useful: Sequence[tuple[str, ...]]) -> tuple[str, ...]:
    """Return the most frequent features of `useful`, without any that duplicates another's occurrences."""
    distinct: dict[tuple[bool, ...], str] = {}
    for feature, count in Counter(chain.from_iterable(useful)).most_common(8 * _MAX_TARGET_FEATURES):
        if count >= len(useful) / 8:
            distinct.setdefault(tuple(feature in features for features in useful), feature)
    return tuple(distinct.values())[:_MAX_TARGET_FEATURES]


def _split_location(signal: SignalEvent) -> tuple[str, str]:
    directory, _, name = signal.location.rpartition("/")
    return directory, name.partition(".")[0] or name


def _get_relation_features(location: tuple[str, str], other: tuple[str, str]) -> tuple[str, ...]:
    return (_SAME_DIRECTORY,) * (location[0] == other[0]) + (_SAME_NAME,) * (location[1] == other[1])
