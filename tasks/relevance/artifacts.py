"""The artifacts of the `scoring` flow: the recent scores, and each module's learning curve."""

import re
from collections.abc import Sequence
from hashlib import sha256
from html import escape

from ...models.common.charts import BOTTOM, LEFT, RIGHT, SERIES_COLOR, get_y_coordinate, render_chart
from ...models.common.text import format_count, truncate_text
from ...store.relevance import labels
from ...store.signals import queue
from ..orchestration.artifacts import Panel, build_table_panel
from ..runtime.context import Runtime
from .diagnostics import format_outcome
from .feedback import format_label

MAX_RECENT_SIGNALS = 50
MAX_LABELS_PLOTTED = 1000
ACCURACY_WINDOW = 20


def build_panels(runtime: Runtime) -> list[Panel]:
    with runtime.store.read_transaction() as db:
        recent = queue.list_latest(db, MAX_RECENT_SIGNALS)
        modules = runtime.resolved.modules
        outcomes = {name: labels.list_prediction_outcomes(db, name, MAX_LABELS_PLOTTED) for name in modules}
    rows = [
        {
            "Number": str(entry.id),
            "Time": f"{entry.received_at.astimezone(runtime.config.timezone):%F %T}",
            "Module": entry.module,
            "Signal": entry.headline,
            "Score": f"{entry.score.value:.2f}" if entry.score else "",
            "Outcome": format_outcome(entry),
            "Label": "" if entry.useful is None else format_label(entry.useful),
            "Why": entry.score.why if entry.score else "",
        }
        for entry in recent
    ]
    count = format_count(len(rows), "signal")
    hint = f"The latest {count}. Label one with `pulse feedback NUMBER useful` or `noise`."
    curves = [_build_curve_panel(*entry) for entry in outcomes.items()]
    return [build_table_panel("pulse-scores", hint, rows), *curves]


def _build_curve_panel(module: str, outcomes: list[bool]) -> Panel:
    # Artifact keys allow only these characters, and must be unique per module.
    slug = re.sub(r"[^a-z0-9-]+", "-", module.lower())
    slug += "" if slug == module else f"-{sha256(module.encode()).hexdigest()[:6]}"
    description = "No labels yet, so only the priors are used."
    if outcomes:
        window = format_count(min(len(outcomes), ACCURACY_WINDOW), "label")
        description = f"Accuracy on the last {window}: {_compute_rolling_accuracy(outcomes)[-1]:.0%}."
    chart = _render_learning_curve(module, outcomes)
    return Panel(f"pulse-learning-{slug}", "image", description, chart, fingerprint=chart)


def _compute_rolling_accuracy(outcomes: Sequence[bool]) -> list[float]:
    """Return, after each label, the share of correct predictions among the last `ACCURACY_WINDOW`."""
    windows = (outcomes[max(end - ACCURACY_WINDOW, 0) : end] for end in range(1, len(outcomes) + 1))
    return [sum(window) / len(window) for window in windows]


def _render_learning_curve(module: str, outcomes: Sequence[bool]) -> str:
    accuracies = _compute_rolling_accuracy(outcomes)
    step = (RIGHT - LEFT) / max(len(accuracies), 1)
    heights = [f"{get_y_coordinate(accuracy):.1f}" for accuracy in accuracies]
    points = " ".join(f"{LEFT + index * step:.1f},{y}" for index, y in enumerate(heights, 1))
    shapes = [f'<polyline points="{points}" fill="none" stroke="{SERIES_COLOR}" stroke-width="2"/>']
    if heights:
        shapes.append(f'<circle cx="{RIGHT}" cy="{heights[-1]}" r="3" fill="{SERIES_COLOR}"/>')
    captions = (
        (LEFT, "start", "0"),
        ((LEFT + RIGHT) // 2, "middle", f"labels of {escape(truncate_text(module, 60))}"),
        (RIGHT, "end", f"{len(accuracies):,}"),
    )
    for x, anchor, text in captions:
        shapes.append(f'<text x="{x}" y="{BOTTOM + 20}" text-anchor="{anchor}">{text}</text>')
    return render_chart(shapes, lambda accuracy: f"{accuracy:.0%}")
