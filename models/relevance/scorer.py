"""The scorer that uses only a module's priors, and the factory that selects a scorer."""

from collections.abc import Sequence
from datetime import UTC, tzinfo
from importlib.util import find_spec

from ..signals.event import SignalEvent
from .module import Module
from .scores import Score, TrainingExample
lazy from .learner import LearningScorer

TORCH_INSTALL_COMMAND = (
    "pip install torch --index-url https://download.pytorch.org/whl/cpu"
    " && pip install 'prefect-pulse[relevance]'"
)


class Scorer:
    """Needs no torch and is not trainable. `LearningScorer` has the same interface."""

    is_trainable = False

    def __init__(self, module: Module, zone: tzinfo = UTC) -> None:
        self.module, self.zone = module, zone

    def score_signals(
        self, signals: Sequence[SignalEvent], history: Sequence[SignalEvent] = ()
    ) -> list[Score]:
        """Return a score for each of `signals`, which follow `history` in chronological order."""
        return [Score.from_effects(self.module.compute_priors(signal, self.zone)) for signal in signals]

    def fit_examples(self, examples: Sequence[TrainingExample]) -> None:
        """Train on all `examples`, oldest first. Results for unchanged examples are reused."""

    def dump_weights(self, version: str = "") -> bytes:
        """Serialize the weights. `version` is any string that changes whenever the labels do."""
        return b""

    def load_weights(self, weights: bytes, version: str = "") -> bool:
        """Return False if `weights` are corrupt, or come from other labels, settings or code."""
        return False


def is_torch_installed() -> bool:
    return find_spec("torch") is not None


def create_scorer(module: Module, zone: tzinfo = UTC) -> Scorer:
    return LearningScorer(module, zone) if is_torch_installed() else Scorer(module, zone)
