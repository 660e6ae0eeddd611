"""Ranks observations as causes of a failure, by dependency, timing and magnitude. It is pure."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

RELATED_WEIGHT, DEPENDENT_WEIGHT, SAME_HOST_WEIGHT, UNRELATED_WEIGHT = 0.9, 0.6, 0.55, 0.08
EXPLAINED_DISCOUNT = 0.5
"""The share of its score that an observation loses if a dependency has an equally strong one."""
MIN_COVERAGE_WEIGHT = 0.5
"""The least weight of a dependency whose dependents deviate less than those of another."""


class Observation(NamedTuple):
    component: str
    magnitude: float
    """The strength of the deviation, from 0 to 1."""
    age_s: float = 0
    """The time between the observation and the interval in which the failure started."""
    half_life_s: float = 60
    """The `age_s` at which the score is halved."""


class RankedObservation(NamedTuple):
    observation_index: int
    score: float


@dataclass(frozen=True)
class ComponentGraph:
    dependencies: Mapping[str, Collection[str]]
    """The components that each component depends on. Cycles are allowed."""
    related: Collection[str] = field(default_factory=frozenset[str])
    """The components that are related to the failing ones in an unknown direction."""
    same_host: Collection[str] = field(default_factory=frozenset[str])
    """The components that share only a host with the failing ones."""

    def find_dependencies(self, component: str) -> set[str]:
        """Return the transitive dependencies of `component`, without itself."""
        visited, pending = {component}, [component]
        while pending:
            unvisited = set(self.dependencies.get(pending.pop(), ())) - visited
            visited |= unvisited
            pending += unvisited
        return visited - {component}


def rank_observations(
    observations: Sequence[Observation], graph: ComponentGraph, failing: Collection[str]
) -> list[RankedObservation]:
    """Return `observations` by descending probability of having caused the failure of `failing`.

    A score is the product of the magnitude, a timing weight and a dependency weight. A failure propagates
    to dependents, so an observation is discounted as far as one in a dependency explains it.
    """
    strengths = [item.magnitude * 0.5 ** (max(item.age_s, 0) / item.half_life_s) for item in observations]
    peaks: dict[str, float] = {}
    for observation, strength in zip(observations, strengths, strict=True):
        peaks[observation.component] = max(strength, peaks.get(observation.component, 0))
    dependencies = {component: graph.find_dependencies(component) for component in {*peaks, *failing}}
    upstream = set[str]().union(*(dependencies[component] for component in failing))
    coverage_weights = _compute_coverage_weights(peaks, dependencies, upstream)

    weights: dict[str, float] = {}
    for component, peak in peaks.items():
        if component in upstream or component in failing:
            weight = coverage_weights.get(component, 1)
        elif not dependencies[component].isdisjoint(failing):
            weight = DEPENDENT_WEIGHT
        elif component in graph.related:
            weight = RELATED_WEIGHT
        else:
            weight = SAME_HOST_WEIGHT if component in graph.same_host else UNRELATED_WEIGHT
        dependency_peak = max((peaks.get(name, 0) for name in dependencies[component]), default=0)
        explained_share = min(dependency_peak / peak, 1) if peak else 0
        weights[component] = weight * (1 - EXPLAINED_DISCOUNT * explained_share**2)

    ranked = (
        RankedObservation(index, strengths[index] * weights[observation.component])
        for index, observation in enumerate(observations)
    )
    return sorted(ranked, key=lambda item: -item.score)


def _compute_coverage_weights(
    peaks: Mapping[str, float], dependencies: Mapping[str, set[str]], upstream: set[str]
) -> dict[str, float]:
    """Weight each component of `upstream` by the deviation of its dependents, which it would explain."""
    coverages = {
        component: sum(peak for name, peak in peaks.items() if component in dependencies[name])
        for component in peaks.keys() & upstream
    }
    # A component that barely deviates explains nothing, however many dependents it has.
    min_peak = max(peaks.values(), default=0) / 2
    best = max((coverage for name, coverage in coverages.items() if peaks[name] >= min_peak), default=0)
    return {name: min(max(value / best, MIN_COVERAGE_WEIGHT), 1) for name, value in coverages.items() if best}
