from datetime import timedelta

from prefect_pulse.models.common.backoff import compute_backoff


def test_backoff_doubles_up_to_maximum():
    assert [compute_backoff(attempt, 1.0, 10.0) for attempt in range(-1, 6)] == [1, 1, 2, 4, 8, 10, 10]


def test_backoff_does_not_overflow_timedelta():
    assert compute_backoff(10**6, timedelta(days=1), timedelta(days=7)) == timedelta(days=7)
