import pytest

from prefect_pulse.models.evidence.ranking import ComponentGraph, Observation, rank_observations

GRAPH = ComponentGraph({"web": ["app"], "app": ["db"], "cdn": ["web"]}, related={"log"}, same_host={"cron"})


def rank_components(observations, graph=GRAPH):
    ranked = rank_observations(observations, graph, ["web"])
    return [observations[item.observation_index].component for item in ranked]


@pytest.mark.parametrize(
    ("observations", "expected"),
    [
        ([Observation("web", 0.8), Observation("app", 0.8), Observation("db", 0.7)], "db"),
        ([Observation("app", 0.8), Observation("db", 0.1)], "app"),
        ([Observation("db", 0.9, age_s=600), Observation("app", 0.5)], "app"),
        ([Observation("other", 1), Observation("cron", 0.7), Observation("log", 0.6)], "log"),
        ([Observation("cdn", 0.9), Observation("web", 0.7)], "web"),
    ],
)
def test_first_rank_follows_dependency_timing_and_magnitude(observations, expected):
    assert rank_components(observations)[0] == expected


def test_cycle_and_zero_magnitude_are_ranked():
    graph = ComponentGraph({"web": ["app"], "app": ["web"]})
    assert rank_components([Observation("web", 0), Observation("app", 0.5)], graph) == ["app", "web"]


def test_dependency_that_explains_more_failures_ranks_first():
    graph = ComponentGraph({"web": ["db", "cache"], "worker": ["db"]})
    observations = [Observation(name, 0.7) for name in ("web", "worker", "cache", "db")]
    assert rank_components(observations, graph)[0] == "db"
