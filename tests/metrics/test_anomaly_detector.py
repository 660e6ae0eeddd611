import math
import random
from datetime import UTC, datetime, timedelta

import pytest

from prefect_pulse.models.checks.readings import Reading, Status
from prefect_pulse.models.common.times import DAY, HOUR, MINUTE
from prefect_pulse.models.metrics.anomaly import Anomaly, AnomalyKind
from prefect_pulse.models.metrics.detector import AnomalyDetector
from prefect_pulse.models.metrics.tracker import MAX_TRACKED_METRICS, CheckTracker
from prefect_pulse.store.metrics import detectors

START = datetime(2027, 1, 4, tzinfo=UTC)  # a Monday
STEP = 5 * MINUTE
SAMPLES_PER_DAY = DAY // STEP


def generate_series(days, get_level, noise=2, seed=1):
    """Return a sample for each `STEP`: `get_level(day)` plus Gaussian noise."""
    generator = random.Random(seed)
    return [
        (START + index * STEP, get_level(index / SAMPLES_PER_DAY) + generator.gauss(0, noise))
        for index in range(days * SAMPLES_PER_DAY)
    ]


def get_daily_level(day):
    return 100 - 50 * math.cos(2 * math.pi * day)


def detect_anomalies(series, since_day=0):
    detector = AnomalyDetector()
    anomalies = [detector.observe_sample(time, value) for time, value in series]
    return [anomaly for anomaly in anomalies if anomaly and anomaly.time >= START + since_day * DAY]


def track_series(tracker, series, metric="memory_bytes", limit=None):
    data = {"limits": {metric: limit}} if limit else {}
    anomalies = []
    for time, value in series:
        reading = Reading(status=Status.OK, message="", metrics={metric: value}, data=data)
        anomalies += tracker.observe_reading(reading, time, STEP).values()
    return anomalies


@pytest.mark.parametrize("value", [840, 1])
def test_spike_is_reported_once_at_its_sample(value):
    series = generate_series(5, lambda day: 60)
    spike_time = START + 4 * DAY
    series[4 * SAMPLES_PER_DAY] = spike_time, value
    [anomaly] = detect_anomalies(series, since_day=4)
    assert (anomaly.kind, anomaly.time, anomaly.value) == (AnomalyKind.SPIKE, spike_time, value)
    assert 50 < anomaly.usual_low < 60 < anomaly.usual_high < 70


def test_message_states_value_and_usual_range():
    anomaly = Anomaly(START, AnomalyKind.SPIKE, 840, 40, 90, is_seasonal=True)
    assert anomaly.format_message("latency_ms") == "latency 840 ms; usually 40 to 90 ms at this hour"


def test_level_shift_within_range_of_earlier_spikes_is_reported():
    series = generate_series(6, lambda day: 60 if day < 5 else 72)
    for index in range(50, 5 * SAMPLES_PER_DAY - 100, 97):
        series[index] = series[index][0], 65 + index % 89
    anomaly = detect_anomalies(series, since_day=5)[0]
    assert anomaly.kind is AnomalyKind.LEVEL_SHIFT
    assert anomaly.time - (START + 5 * DAY) <= HOUR


def test_metric_that_stops_varying_is_reported():
    series = generate_series(6, lambda day: 50, noise=10)
    series[5 * SAMPLES_PER_DAY :] = [(time, 50) for time, _ in series[5 * SAMPLES_PER_DAY :]]
    anomalies = detect_anomalies(series, since_day=5)
    assert anomalies[0].time - (START + 5 * DAY) <= 3 * HOUR
    assert anomalies[0].kind in (AnomalyKind.VARIANCE, AnomalyKind.LEVEL_SHIFT)


def test_increased_variance_within_usual_range_is_reported():
    series = generate_series(6, get_daily_level, noise=0.5)
    for index in range(50, 5 * SAMPLES_PER_DAY, 97):
        series[index] = series[index][0], series[index][1] + (-1) ** index * 12
    for index in range(5 * SAMPLES_PER_DAY + 60, 5 * SAMPLES_PER_DAY + 100):
        series[index] = series[index][0], series[index][1] + (-1) ** index * 4
    assert [anomaly.kind for anomaly in detect_anomalies(series, since_day=5)] == [AnomalyKind.VARIANCE]


def test_missing_daily_peak_is_reported():
    series = generate_series(8, lambda day: min(get_daily_level(day), 90 if day > 7 else 200))
    anomaly = detect_anomalies(series, since_day=7)[0]
    assert anomaly.kind is AnomalyKind.DAILY_PATTERN
    assert anomaly.value < anomaly.usual_low
    assert anomaly.format_message("requests").endswith("at this hour")


def test_weekday_load_on_a_saturday_is_reported():
    def get_level(day):
        return get_daily_level(day) if day % 7 < 5 or int(day) == 33 else 50

    anomaly = detect_anomalies(generate_series(34, get_level), since_day=33)[0]
    assert anomaly.kind is AnomalyKind.WEEKLY_PATTERN
    assert anomaly.format_message("requests").endswith("at this hour on Saturdays")


@pytest.mark.parametrize("seed", [1, 2, 3])
@pytest.mark.parametrize("get_level", [lambda day: 100, get_daily_level, lambda day: 100 + day / 10])
def test_normal_series_has_few_false_positives(get_level, seed):
    series = generate_series(21, get_level, seed=seed)
    anomalies = detect_anomalies(series)
    assert len(anomalies) <= len(series) / 600


def test_change_below_minimum_of_unit_is_ignored():
    series = generate_series(2, lambda day: 2 if day < 1 else 9, noise=0.1)
    assert track_series(CheckTracker(), series, "latency_ms") == []
    assert track_series(CheckTracker(), series, "queue_length") != []


def test_result_does_not_depend_on_later_samples():
    series = generate_series(6, lambda day: 100 * 2 ** int(day))
    anomalies, prefix = detect_anomalies(series), series[: 3 * SAMPLES_PER_DAY + 10]
    assert 0 < len(detect_anomalies(prefix)) < len(anomalies)
    assert detect_anomalies(prefix) == [anomaly for anomaly in anomalies if anomaly.time <= prefix[-1][0]]


def test_gap_is_no_anomaly_and_keeps_baseline():
    series = generate_series(12, get_daily_level)
    del series[8 * SAMPLES_PER_DAY : round(10.5 * SAMPLES_PER_DAY)]
    assert detect_anomalies(series, since_day=10) == []
    spike_time = series[8 * SAMPLES_PER_DAY][0]
    series[8 * SAMPLES_PER_DAY] = spike_time, 400
    assert detect_anomalies(series, since_day=10)[0].time == spike_time


def test_growth_has_time_to_exhaustion_and_stays_active_until_it_stops():
    tracker = CheckTracker()
    series = generate_series(4, lambda day: 1e9 + 1e9 * min(day, 2), noise=1e6)
    anomalies = track_series(tracker, series[: 2 * SAMPLES_PER_DAY], limit=4e9)
    growth = next(anomaly for anomaly in anomalies if anomaly.kind is AnomalyKind.GROWTH)
    assert abs(growth.time + growth.time_to_limit - (START + 3 * DAY)) < 3 * HOUR
    assert "it reaches 4.0 GB in about 3 d" in growth.format_message("memory_bytes")
    assert tracker.active_anomalies["memory_bytes"].kind is AnomalyKind.GROWTH
    track_series(tracker, series[2 * SAMPLES_PER_DAY :], limit=4e9)
    assert tracker.active_anomalies == {}


@pytest.mark.parametrize("get_level", [lambda day: 1e9 + 1e7 * day, lambda day: 1e9 + 1e9 * (day > 1)])
def test_slow_growth_and_single_step_have_no_forecast(get_level):
    anomalies = track_series(CheckTracker(), generate_series(3, get_level, noise=1e6), limit=4e9)
    assert AnomalyKind.GROWTH not in [anomaly.kind for anomaly in anomalies]


def test_state_is_bounded():
    tracker, series = CheckTracker(), generate_series(45, lambda day: 1e9)
    track_series(tracker, series[: 16 * SAMPLES_PER_DAY])
    size = len(detectors.serialize_tracker(tracker))
    track_series(tracker, series[16 * SAMPLES_PER_DAY :])
    assert len(detectors.serialize_tracker(tracker)) < 1.2 * size < 20_000
    for index in range(100):
        track_series(tracker, [(series[-1][0] + timedelta(hours=index + 1), 1)], f"metric_{index}")
    assert len(tracker.metrics) == MAX_TRACKED_METRICS


def test_stored_state_gives_same_anomalies(store):
    series = generate_series(4, lambda day: 1e9 * 1.5 ** int(day) + 1e8 * day, noise=1e7)
    series[300:304] = zip(
        (time for time, _ in series[300:304]), [math.nan, math.inf, -math.inf, 1e308], strict=True
    )
    tracker = CheckTracker()
    track_series(tracker, series[:600], limit=6e9)
    with store.write_transaction() as db:
        detectors.save_trackers(db, {"app": detectors.serialize_tracker(tracker), "corrupt": b"invalid"})
        stored = detectors.load_trackers(db, ["app", "corrupt"])
    assert stored == {"app": tracker}
    anomalies = track_series(tracker, series[600:], limit=6e9)
    assert anomalies
    assert track_series(stored["app"], series[600:], limit=6e9) == anomalies
