"""Evaluates an untrained model on recorded signals."""

from collections.abc import Iterator, Sequence
from itertools import count, product
from pathlib import Path
from typing import Annotated, NamedTuple

from pydantic import BeforeValidator, ConfigDict, ValidationError

from ...models.common.base import PulseError, normalize_case
from ...models.common.text import truncate_text
from ...models.relevance.scorer import Scorer
from ...models.relevance.scores import HISTORY_LENGTH, MAX_LABELS, Score, TrainingExample
from ...models.signals.event import SignalEvent

MAX_LINE_LENGTH = 1_000_000
MAX_SIGNALS = 200_000
_BATCH_SIZE = 500
_RETRAIN_LABEL_INTERVAL = 100
"""Beyond `MAX_LABELS`, each training starts from scratch, so one per label would take hours."""


def _parse_label(label: object) -> object:
    return {"useful": True, "noise": False}.get(str(normalize_case(label)), label)


class RecordedSignal(SignalEvent):
    model_config = ConfigDict(extra="allow")  # so that `find_input_warnings` can name unknown keys

    label: Annotated[bool | None, BeforeValidator(_parse_label)] = None
    """1, true or `useful` if the signal should have been escalated."""


class ConfusionMatrix(NamedTuple):
    """Counts of labelled signals, by label and by the prediction made before training on that label."""

    true_positives: int
    false_negatives: int
    false_positives: int
    true_negatives: int

    @property
    def f1(self) -> float | None:
        denominator = 2 * self.true_positives + self.false_negatives + self.false_positives
        return 2 * self.true_positives / denominator if denominator else None


def read_signals(file: Path) -> list[RecordedSignal]:
    """Read the whole `file`, so that an invalid line fails before any scoring. Skip blank lines."""
    signals: list[RecordedSignal] = []
    try:
        with file.open(encoding="utf-8-sig", errors="replace") as stream:
            for line_number in count(1):
                if not (line := stream.readline(MAX_LINE_LENGTH + 1)):
                    break
                if line.strip():
                    signals.append(_parse_line(line, f"{file}, line {line_number}"))
                if len(signals) > MAX_SIGNALS:
                    raise PulseError(f"{file} has more than {MAX_SIGNALS:,} signals; split the file")
    except OSError as error:
        raise PulseError(f"failed to read {file}: {error.strerror}") from error
    if not signals:
        raise PulseError(f"{file} has no signals")
    return signals


def _parse_line(line: str, location: str) -> RecordedSignal:
    if len(line) > MAX_LINE_LENGTH:
        raise PulseError(f"{location}: the line is longer than {MAX_LINE_LENGTH:,} characters")
    try:
        return RecordedSignal.model_validate_json(line.strip())
    except ValidationError as error:
        first_error = error.errors()[0]
        reason = first_error["msg"].replace("at line 1 column", "at column").removeprefix("Value error, ")
        if not first_error["loc"]:
            reason += "; each line must be one JSON object, in UTF-8"
        raise PulseError(": ".join([location, *map(str, first_error["loc"]), reason])) from None


def find_input_warnings(signals: Sequence[RecordedSignal]) -> Iterator[str]:
    if unknown := dict.fromkeys(key for signal in signals for key in signal.model_extra or ()):
        keys = truncate_text(", ".join(map(repr, unknown)), 200)
        yield f"Unknown keys were ignored: {keys}. Valid keys are {', '.join(RecordedSignal.model_fields)}."
    timestamps = [signal.timestamp for signal in signals if "timestamp" in signal.model_fields_set]
    if timestamps and timestamps[0] > timestamps[-1]:
        yield "The first signal is newer than the last. Signals are read in order, so put the oldest first."


def evaluate_scorer(scorer: Scorer, signals: Sequence[RecordedSignal]) -> Iterator[Score]:
    """Yield each signal's score, and then train on its label if it has one."""

    def get_history(index: int) -> tuple[SignalEvent, ...]:
        return tuple(signals[max(index - HISTORY_LENGTH, 0) : index])

    examples: list[TrainingExample] = []
    start = 0
    for end, signal in enumerate(signals, 1):
        should_train = False
        if signal.label is not None:
            examples.append(TrainingExample(signal=signal, before=get_history(end - 1), useful=signal.label))
            should_train = len(examples) <= MAX_LABELS or len(examples) % _RETRAIN_LABEL_INTERVAL == 0
        if should_train or end - start == _BATCH_SIZE or end == len(signals):
            yield from scorer.score_signals(signals[start:end], get_history(start))
            start = end
        if should_train:
            scorer.fit_examples(examples)


def build_confusion_matrix(scored: list[tuple[RecordedSignal, Score]], threshold: float) -> ConfusionMatrix:
    outcomes = [(signal.label, score.value >= threshold) for signal, score in scored]
    return ConfusionMatrix(*map(outcomes.count, product((True, False), (True, False))))
