"""Scores the root-cause ranking on the PetShop data set: python benchmarks/petshop.py DIRECTORY.

DIRECTORY is a scenario, or contains scenarios. Each has `graph.csv`, `noissue/metrics.csv`, and cases with
`metrics.csv` and `target.json`. The true cause is read only to score the result.
"""

import argparse
import csv
import json
from collections import defaultdict
from pathlib import Path
from statistics import fmean, quantiles

from prefect_pulse.models.evidence.magnitudes import estimate_deviation_magnitude
from prefect_pulse.models.evidence.ranking import ComponentGraph, Observation, rank_observations

MIN_BASELINE_SAMPLES = 20

type Series = dict[float, float]
type Metrics = dict[tuple[str, str, str], Series]


def read_rows(path: Path) -> list[list[str]]:
    with path.open(newline="") as stream:
        return list(csv.reader(stream))


def read_graph(path: Path) -> ComponentGraph:
    (_, *names), *rows = read_rows(path)
    return ComponentGraph(
        {
            caller: [name for name, weight in zip(names, weights, strict=True) if float(weight or 0)]
            for caller, *weights in rows
        }
    )


def read_metrics(path: Path) -> Metrics:
    """Return the values by timestamp, for each component, metric and statistic."""
    components, metric_names, statistics, _, *rows = read_rows(path)
    keys = list(zip(components, metric_names, statistics, strict=True))[1:]
    metrics: Metrics = defaultdict(dict)
    for timestamp, *values in rows:
        for key, value in zip(keys, values, strict=True):
            if value:
                metrics[key][float(timestamp)] = float(value)
    return metrics


def list_observations(
    baseline: Metrics, case: Metrics, target_metric: tuple[str, str], failed_at: float
) -> list[Observation]:
    """Return each component's deviation in the metric that failed, from `failed_at` on."""
    observations: list[Observation] = []
    for key, series in case.items():
        usual_values = list(baseline.get(key, {}).values())
        values = [value for timestamp, value in series.items() if timestamp >= failed_at]
        if key[1:] == target_metric and values and len(usual_values) >= MIN_BASELINE_SAMPLES:
            usual_low, *_, usual_high = quantiles(usual_values, n=20)
            magnitude = estimate_deviation_magnitude(fmean(values), usual_low, usual_high)
            observations.append(Observation(key[0], magnitude))
    return observations


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    directory: Path = parser.parse_args().directory
    correct_count = case_count = 0
    for graph_path in sorted(directory.rglob("graph.csv")):
        graph, baseline = read_graph(graph_path), read_metrics(graph_path.parent / "noissue/metrics.csv")
        for target_path in sorted(graph_path.parent.rglob("target.json")):
            case = json.loads(target_path.read_text())
            target, metrics = case["target"], read_metrics(target_path.with_name("metrics.csv"))
            target_metric = target["metric"], target["agg"]
            observations = list_observations(baseline, metrics, target_metric, target["timestamp"])
            ranked = rank_observations(observations, graph, [target["node"]])
            first = observations[ranked[0].observation_index].component if ranked else target["node"]
            print(f"{target_path.parent.relative_to(directory)}: {first}")
            correct_count += first == case["root_cause"]["node"]
            case_count += 1
    if not case_count:
        parser.error(f"{directory} contains no scenario with graph.csv and target.json")
    print(f"top-1 {correct_count}/{case_count}")


if __name__ == "__main__":
    main()
