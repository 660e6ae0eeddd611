"""The inputs and outputs of the relevance model."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

from ..common.base import Model
from ..common.run_result import RunResult
from ..signals.event import SignalEvent

HISTORY_LENGTH = 16
"""The number of preceding signals that the model reads with each signal."""
MAX_LABELS = 5000
"""The model is trained on at most this many of the latest labels."""

_MAX_REASONS = 3
_MIN_EFFECT = 0.1


class FeatureContribution(Model):
    text: str
    effect: float
    """The contribution to the score's log-odds. A negative effect lowers the score."""


class Score(Model):
    value: float
    reasons: tuple[FeatureContribution, ...] = ()
    """The strongest first."""

    @classmethod
    def from_effects(cls, effects: Iterable[tuple[str, float]]) -> Self:
        """Sum the log-odds of `effects`, and keep the strongest reasons of each sign."""
        ranked = sorted(effects, key=lambda pair: -abs(pair[1]))
        positive = [pair for pair in ranked if pair[1] >= _MIN_EFFECT][:_MAX_REASONS]
        negative = [pair for pair in ranked if pair[1] <= -_MIN_EFFECT][:_MAX_REASONS]
        strongest = sorted(positive + negative, key=lambda pair: -abs(pair[1]))
        value = round((1 + math.tanh(sum(effect for _, effect in ranked) / 2)) / 2, 4)
        reasons = (FeatureContribution(text=text, effect=round(effect, 2)) for text, effect in strongest)
        return cls(value=value, reasons=tuple(reasons))

    @property
    def why(self) -> str:
        """An explanation such as `raised by the extension .pdf; lowered by the word "draft"`."""
        sides = {
            "raised": [reason.text for reason in self.reasons if reason.effect > 0],
            "lowered": [reason.text for reason in self.reasons if reason.effect < 0],
        }
        explanation = "; ".join(f"{verb} by {', '.join(texts)}" for verb, texts in sides.items() if texts)
        return explanation or "no feature has a significant effect"


class TrainingExample(Model):
    """A labelled signal, with everything that retraining needs."""

    signal: SignalEvent
    before: tuple[SignalEvent, ...] = ()
    """Up to `HISTORY_LENGTH` preceding signals of the module, oldest first."""
    useful: bool


@dataclass(frozen=True)
class ScoringResult(RunResult):
    matched_count: int
    """How many of the run's `signals` matched a module."""
