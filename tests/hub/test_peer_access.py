from datetime import UTC, datetime, timedelta

from hypothesis import given
from hypothesis import strategies as st

from prefect_pulse.models.common.times import DAY, HOUR, MINUTE, SECOND
from prefect_pulse.models.hub.peer_access import IDLE_RESET_PERIOD, NoReplyReason, PeerAccess, PeerUsage

START = datetime(2027, 1, 4, 10, tzinfo=UTC)


def submit_request(usage, at, access=None):
    reason = usage.get_rejection_reason(access or PeerAccess(), at, at)
    return reason, usage.with_request(at) if reason else usage.with_accepted_request(at, at)


@given(st.lists(st.integers(0, 3600), min_size=21, max_size=21))
def test_request_loop_with_delays_under_one_hour_hits_a_limit(delays):
    usage, now, reasons = PeerUsage(), START, []
    for delay in delays:
        reason, usage = submit_request(usage, now := now + delay * SECOND)
        reasons.append(reason)
    assert any(reasons)


@given(st.lists(st.integers(0, 4 * 3600), max_size=150))
def test_replies_never_exceed_daily_limit(gaps):
    usage, now, answered = PeerUsage(), START, []
    for gap in gaps:
        reason, usage = submit_request(usage, now := now + gap * SECOND, PeerAccess(answers_a_day=3))
        answered += [] if reason else [now]
    assert all(later - earlier >= DAY for earlier, later in zip(answered, answered[3:], strict=False))


def test_consecutive_limit_resets_only_after_idle_period():
    usage, reasons = PeerUsage(), []
    for turn in range(30):
        reason, usage = submit_request(usage, now := START + turn * 5 * MINUTE)
        reasons.append(reason)
    assert reasons == [None] * 5 + [NoReplyReason.CONSECUTIVE_LIMIT] * 25
    assert submit_request(usage, now + IDLE_RESET_PERIOD)[0] is None


def test_requests_every_two_hours_are_never_rejected():
    usage = PeerUsage()
    for turn in range(100):
        reason, usage = submit_request(usage, START + turn * 2 * HOUR)
        assert reason is None


def test_future_timestamps_do_not_block_peer():
    usage = PeerUsage()
    for _ in range(5):
        _, usage = submit_request(usage, START + timedelta(days=400))
    assert submit_request(usage, START, PeerAccess(answers_a_day=5))[0] is None
