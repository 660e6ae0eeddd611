"""`pulse relevance`."""

import sys
from collections.abc import Sequence
from pathlib import Path

from cyclopts import App
from rich.console import Console
from rich.progress import track

from ..models.common.base import PulseError
from ..models.common.config_errors import format_suggestion
from ..models.common.home import Home
from ..models.common.text import format_count, truncate_text
from ..models.config.settings import Config
from ..models.relevance.module import Module
from ..models.relevance.scorer import TORCH_INSTALL_COMMAND, create_scorer
from ..models.relevance.scores import Score
from ..tasks.config.resolved_config import ResolvedConfig
from ..tasks.relevance import evaluation
from ..tasks.relevance.evaluation import RecordedSignal
from .common import JsonFlag, console, open_runtime, print_json, print_table

app = App(name="relevance", help="Evaluate the relevance model on recorded signals.")

_SUMMARY_PART_COUNT = 4
_MAX_MISTAKES_SHOWN = 5


@app.command
def evaluate(file: Path, /, *, module: str | None = None, as_json: JsonFlag = False) -> None:
    """Score recorded signals with a new model, training on each label after its score. Stores nothing.

    Parameters
    ----------
    file
        One JSON signal per line, oldest first. A line may have a label: 1 for useful, 0 for noise.
    module
        The module whose priors and threshold apply. Default: one with no settings.
    """
    home = Home.from_environment()
    config = Config.read_file(home.config)
    settings = Module() if module is None else _get_module(module, home, config)
    signals = evaluation.read_signals(file)
    for warning in evaluation.find_input_warnings(signals):
        print(warning, file=sys.stderr)
    scorer = create_scorer(settings, config.timezone)
    if not scorer.is_trainable:
        print(f"Without torch, only the priors are used. Run: {TORCH_INSTALL_COMMAND}", file=sys.stderr)
    stream, stderr = evaluation.evaluate_scorer(scorer, signals), Console(stderr=True)
    is_hidden = not stderr.is_terminal
    scores = list(track(stream, "Scoring", len(signals), console=stderr, transient=True, disable=is_hidden))
    if not as_json:
        _print_summary(signals, scores, settings.default_threshold)
        return
    print_json(
        {
            "score": score.value,
            "wakes": score.value >= settings.default_threshold,
            "label": signal.label,
            "location": signal.location,
            "reasons": score.reasons,
        }
        for signal, score in zip(signals, scores, strict=True)
    )


def _get_module(name: str, home: Home, config: Config) -> Module:
    # A module that a program has registered is only in the database.
    modules = (ResolvedConfig(home, config) if name in config.modules else open_runtime().resolved).modules
    if name not in modules:
        raise PulseError(f"there is no module {name!r}{format_suggestion(name, modules)}")
    return modules[name]


def _print_summary(signals: Sequence[RecordedSignal], scores: Sequence[Score], threshold: float) -> None:
    labelled = [pair for pair in zip(signals, scores, strict=True) if pair[0].label is not None]
    total = format_count(len(signals), "signal")
    high_count = sum(score.value >= threshold for score in scores)
    print(f"{total}, {len(labelled):,} labelled. {high_count:,} reached {threshold:g}.")
    if not labelled:
        print('To measure the model, give some lines "label": 1 (useful) or 0 (noise).')
        return
    print("\nEach signal was scored before training on its label:")
    part_size = -(-len(labelled) // _SUMMARY_PART_COUNT)
    rows: list[list[str]] = []
    for start in range(0, len(labelled), part_size):
        part = labelled[start : start + part_size]
        matrix = evaluation.build_confusion_matrix(part, threshold)
        f1 = "-" if matrix.f1 is None else f"{matrix.f1:.2f}"
        rows.append([f"{start + 1}-{start + len(part)}", *map(str, matrix), f1])
    print_table(["Labels", "True pos.", "False neg.", "False pos.", "True neg.", "F1"], rows)
    mistakes = [(signal, score) for signal, score in labelled if (score.value >= threshold) != signal.label]
    rows = []
    for signal, score in mistakes[-_MAX_MISTAKES_SHOWN:]:
        text = truncate_text(signal.text or signal.location, 120)
        rows.append([text, "useful" if signal.label else "noise", f"{score.value:.2f}", score.why])
    if rows:
        console.print("\nThe latest misclassifications:")
        print_table(["Signal", "Label", "Score", "Why"], rows)
