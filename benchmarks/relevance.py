"""Compare the relevance model, with and without its LSTM, to logistic regression on hashed words and bigrams.

python benchmarks/relevance.py streams DIRECTORY   # each labelled *.jsonl in DIRECTORY
python benchmarks/relevance.py generated           # seeded synthetic streams, by label count
python benchmarks/relevance.py sequence            # a file that is relevant only shortly after another
python benchmarks/relevance.py speed
"""

import argparse
import random
import re
import sys
import time
import zlib
from itertools import pairwise
from pathlib import Path
from statistics import mean, median

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "relevance"))

from signal_streams import (
    GENERATORS,
    build_examples,
    compute_f1,
    generate_sequence,
    generate_stream,
    train_and_compute_f1,
)

from prefect_pulse.models.relevance.learner import LearningScorer
from prefect_pulse.models.relevance.module import Module
from prefect_pulse.models.relevance.scorer import Scorer
from prefect_pulse.models.relevance.scores import Score
from prefect_pulse.models.relevance.tensors import torch
from prefect_pulse.tasks.relevance.evaluation import evaluate_scorer, read_signals

SEEDS = range(5)
BUCKET_COUNT = 4096


class RegressionScorer(Scorer):
    """Logistic regression with balanced classes and an L2 penalty, C = 10. Shares no code with the model."""

    def __init__(self):
        super().__init__(Module())
        self.weights = torch.zeros(BUCKET_COUNT + 1)

    def encode_signals(self, signals):
        rows = torch.zeros(len(signals), BUCKET_COUNT + 1)
        rows[:, -1] = 10  # the intercept, scaled so that the penalty barely affects it
        for row, signal in zip(rows, signals, strict=True):
            words = re.findall(r"[a-z]+", (signal.text or signal.location).lower())
            terms = (*words, *map(" ".join, pairwise(words)))
            row[[zlib.crc32(term.encode()) % BUCKET_COUNT for term in terms]] = 1
        return rows

    def score_signals(self, signals, history=()):
        return [
            Score(value=value) for value in (self.encode_signals(signals) @ self.weights).sigmoid().tolist()
        ]

    def fit_examples(self, examples):
        rows = self.encode_signals([example.signal for example in examples]).double()
        labels = torch.tensor([float(example.useful) for example in examples]).double()
        class_weights = 0.5 / torch.where(labels > 0, labels.mean(), 1 - labels.mean())
        kernel, dual = 10 * rows @ rows.T, torch.zeros_like(labels)
        for _ in range(15):  # Newton's method in the dual
            probabilities = (kernel @ dual).sigmoid()
            curvature = class_weights * probabilities * (1 - probabilities)
            jacobian = curvature[:, None] * kernel + torch.eye(len(labels))
            dual += torch.linalg.solve(jacobian, class_weights * (labels - probabilities) - dual)
        self.weights = (10 * rows.T @ dual).float()


MODELS = {
    "model": lambda: LearningScorer(Module()),
    "without LSTM": lambda: LearningScorer(Module(), lstm=False),
    "regression": RegressionScorer,
}


def print_row(title, values):
    print(f"{title:<34}", *(f"{value:>13{'' if isinstance(value, str) else '.2f'}}" for value in values))


def evaluate_streams(directory):
    """Spread about 100 labels over each stream, and compute F1 on the unlabelled rest of its second half."""
    print_row("F1", MODELS)
    rows = []
    for file in sorted(directory.glob("*.jsonl")):
        signals = read_signals(file)
        step = max(round(len(signals) / 100), 2)
        partly_labelled = [
            signal.model_copy(update={"label": None}) if index % step else signal
            for index, signal in enumerate(signals)
        ]
        test_indexes = [index for index in range(len(signals) // 2, len(signals)) if index % step]
        runs = [list(evaluate_scorer(model(), partly_labelled)) for model in MODELS.values()]
        rows.append(
            [
                compute_f1(
                    [run[index] for index in test_indexes], [signals[index].label for index in test_indexes]
                )
                for run in runs
            ]
        )
        print_row(file.stem, rows[-1])
    print_row("mean", map(mean, zip(*rows, strict=True)))


def evaluate_generated():
    print_row("F1 on the next 400, mean of 5", MODELS)
    for label_count, noise_rate in (10, 0), (30, 0), (100, 0), (100, 0.05):
        rows = []
        for kind in GENERATORS:
            streams = [
                add_label_noise(generate_stream(kind, label_count + 400, seed), label_count, noise_rate)
                for seed in SEEDS
            ]
            rows.append(
                [
                    mean(train_and_compute_f1(model(), samples, label_count) for samples in streams)
                    for model in MODELS.values()
                ]
            )
            print_row(f"  {kind}", rows[-1])
        print_row(f"{label_count} labels, {noise_rate:.0%} of them wrong", map(mean, zip(*rows, strict=True)))


def add_label_noise(samples, label_count, noise_rate):
    flipped = set(random.Random(0).sample(range(label_count), round(label_count * noise_rate)))
    return [
        (signal, is_relevant != (index in flipped)) for index, (signal, is_relevant) in enumerate(samples)
    ]


def evaluate_sequences():
    print_row("F1 on the next 500, mean of 5", [*MODELS, "model's worst"])
    for rule in "signals", "seconds", "pairs":
        for label_count in 100, 300, 1000:
            streams = [generate_sequence(rule, label_count + 500, seed) for seed in SEEDS]
            runs = [
                [train_and_compute_f1(model(), samples, label_count) for samples in streams]
                for model in MODELS.values()
            ]
            print_row(f"{rule}, {label_count} labels", [*map(mean, runs), min(runs[0])])


def measure_speed():
    """Time training and scoring. The label count passes 1,024, at which the LSTM is retrained."""
    print_row("", ["signals/s", "rebuild s", "update s", "slowest s"])
    for name, samples in (
        ("log_texts", generate_stream("log_texts", 11_030)),
        ("pairs", generate_sequence("pairs", 11_030)),
    ):
        learner, labelled = LearningScorer(Module()), build_examples(samples[:1030])
        rebuild_s = measure_duration(learner.fit_examples, labelled[:1000])
        update_times = [
            measure_duration(learner.fit_examples, labelled[:count]) for count in range(1001, 1031)
        ]
        rate = 10_000 / measure_duration(learner.score_signals, [signal for signal, _ in samples[1030:]])
        print_row(
            f"{name}, 1,000 labels", [f"{rate:,.0f}", rebuild_s, median(update_times), max(update_times)]
        )


def measure_duration(function, argument):
    start_time = time.perf_counter()
    function(argument)
    return time.perf_counter() - start_time


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    subparsers = parser.add_subparsers(required=True)
    for title, function in (
        ("generated", evaluate_generated),
        ("sequence", evaluate_sequences),
        ("speed", measure_speed),
    ):
        subparsers.add_parser(title).set_defaults(run=function)
    streams_parser = subparsers.add_parser("streams")
    streams_parser.add_argument("directory", type=Path)
    streams_parser.set_defaults(run=evaluate_streams)
    arguments = vars(parser.parse_args())
    arguments.pop("run")(**arguments)
