from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest
from brain_harness import make_alert
from hypothesis import given
from hypothesis import strategies as st

from prefect_pulse.models.brain.budget import BudgetLedger, BudgetLimit
from prefect_pulse.models.brain.calls import CallState, ModelCall, Spend, TokenUsage
from prefect_pulse.models.brain.diagnoses import compute_batch_signature
from prefect_pulse.models.brain.errors import ModelCallError, ModelErrorReason
from prefect_pulse.models.brain.outages import apply_failure
from prefect_pulse.models.brain.settings import BrainSettings, parse_brain_settings
from prefect_pulse.models.common.config_errors import ConfigError
from prefect_pulse.store.brain import calls
from prefect_pulse.tasks.brain.prices import compute_cost, estimate_diagnosis_usd

JANUARY_22 = datetime(2027, 1, 22, 12, tzinfo=UTC)
"""Ten days remain in the month."""
DEFAULTS = BrainSettings()


def make_call(at, usd=1.0, **fields):
    return ModelCall(
        **{"started_at": at, "purpose": "diagnosis", "routine": False, "model": "m", "usd": usd} | fields
    )


def test_ledger_limits_routine_calls_daily_and_incident_calls_monthly():
    ledger = BudgetLedger(
        now=JANUARY_22, month=Spend(usd=3.05), today=Spend(usd=0.05), routine_today=Spend(usd=0.05)
    )
    assert ledger.get_daily_budget(5) == pytest.approx(0.2)
    assert ledger.find_exceeded_limit(DEFAULTS, 0.04, routine=True) is None
    assert ledger.find_exceeded_limit(DEFAULTS, 0.06, routine=True) is BudgetLimit.ROUTINE_SHARE
    assert ledger.find_exceeded_limit(DEFAULTS, 1.9, routine=False) is None
    assert ledger.find_exceeded_limit(DEFAULTS, 2.0, routine=False) is BudgetLimit.MONTH


def test_ledger_limits_call_count_only_for_unpriced_model():
    half = BudgetLedger(now=JANUARY_22, today=Spend(calls=50), routine_today=Spend(calls=50))
    assert half.find_exceeded_limit(DEFAULTS, None, routine=True) is BudgetLimit.ROUTINE_CALLS
    assert half.find_exceeded_limit(DEFAULTS, None, routine=False) is None
    full = BudgetLedger(now=JANUARY_22, today=Spend(calls=100))
    assert full.find_exceeded_limit(DEFAULTS, None, routine=False) is BudgetLimit.CALLS
    assert full.find_exceeded_limit(DEFAULTS, 0, routine=True) is None


def test_zero_budget_blocks_unpriced_model():
    assert BudgetLedger(now=JANUARY_22).find_exceeded_limit(
        BrainSettings(monthly_budget_usd=0), None, routine=False
    )


@given(st.lists(st.tuples(st.floats(0.0001, 2), st.floats(0, 1), st.booleans(), st.booleans()), max_size=80))
def test_no_call_sequence_exceeds_budget(attempts):
    now, month, today, routine_today = JANUARY_22, Spend(), Spend(), Spend()
    for max_usd, used_fraction, routine, next_day in attempts:
        if next_day and now.day < 31:
            now, today, routine_today = now + timedelta(days=1), Spend(), Spend()
        ledger = BudgetLedger(now=now, month=month, today=today, routine_today=routine_today)
        if ledger.find_exceeded_limit(DEFAULTS, max_usd, routine=routine) is None:
            call = make_call(now, max_usd * used_fraction)
            month, today = month.add_call(call), today.add_call(call)
            routine_today = routine_today.add_call(call) if routine else routine_today
        assert month.usd <= 5
        assert routine_today.usd <= ledger.get_daily_budget(5) / 2 + 1e-9


def test_ledger_uses_configured_time_zone(store):
    zone = ZoneInfo("Europe/Berlin")
    with store.write_transaction() as db:
        for at in ("2027-02-28T22:59", "2027-02-28T23:01", "2027-03-28T21:59", "2027-03-28T22:01"):
            calls.add_call(db, make_call(datetime.fromisoformat(f"{at}Z")))
        calls.add_call(db, make_call(datetime(2027, 3, 10, tzinfo=UTC), 0, state=CallState.REJECTED))
        ledger = calls.load_ledger(db, datetime(2027, 3, 29, 8, tzinfo=UTC), zone)
        days = calls.sum_by_day(db, datetime(2027, 1, 1, tzinfo=UTC), zone)
    assert (ledger.month.usd, ledger.today.usd) == (3, 1)
    assert [(f"{spend.day:%m-%d}", spend.calls) for spend in days] == [
        (day, 1) for day in ("02-28", "03-01", "03-28", "03-29")
    ]


def test_purge_calls_keeps_current_month(store):
    with store.write_transaction() as db:
        for days_ago in (60, 20, 0):
            calls.add_call(db, make_call(JANUARY_22 - timedelta(days=days_ago)))
        assert calls.purge_calls(db, JANUARY_22 - timedelta(days=1)) == 1
        assert calls.load_ledger(db, JANUARY_22, UTC).month.usd == 2


def test_backoff_doubles_from_one_minute_to_one_hour(now):
    outage, delays = None, []
    for _ in range(8):
        outage = apply_failure(outage, ModelCallError(ModelErrorReason.OVERLOADED, "529"), "f", now)
        delays.append((outage.until - now) / timedelta(minutes=1))
        now = outage.until
    assert delays == [1, 2, 4, 8, 16, 32, 60, 60]


@given(
    st.lists(st.tuples(st.integers(0, 5000), st.none() | st.integers(-10, 86400)), min_size=1, max_size=20)
)
def test_later_failure_does_not_shorten_retry_after(failures):
    outage, now, requested_until = None, JANUARY_22, JANUARY_22
    for gap, retry_after in failures:
        now += timedelta(seconds=gap)
        delay = None if retry_after is None else timedelta(seconds=retry_after)
        outage = apply_failure(
            outage, ModelCallError(ModelErrorReason.RATE_LIMITED, "429", retry_after=delay), "f", now
        )
        requested_until = max(requested_until, now + (delay or timedelta(0)))
        assert max(requested_until, now + timedelta(minutes=1)) <= outage.until <= now + timedelta(days=1)


def test_concurrent_failures_do_not_double_backoff(now):
    failure = ModelCallError(ModelErrorReason.TIMEOUT, "slow")
    second = apply_failure(apply_failure(None, failure, "f", now), failure, "f", now)
    assert second.until == now + timedelta(minutes=1)


@pytest.mark.parametrize(
    ("first", "second", "expected_equal"),
    [
        ("Only 9.5 GB (91%) left", "Only 1,200 GB (7%) left", True),
        ("It is -3 degrees", "It is 12 degrees", True),
        ("Is sda1 failing?", "Is sda2 failing?", False),
        ("Is web-1 failing?", "Is web-2 failing?", False),
        ("What can go?", "Who filled it?", False),
    ],
)
def test_signature_ignores_quantities_in_prompt(first, second, expected_equal):
    assert (
        compute_batch_signature([make_alert(prompt=first)])
        == compute_batch_signature([make_alert(prompt=second)])
    ) is expected_equal


def test_compute_cost_uses_list_price_and_cache_discount():
    assert compute_cost(DEFAULTS, TokenUsage(input=10_000, output=1000)) == pytest.approx(0.0015)
    assert compute_cost(DEFAULTS, TokenUsage(input=10_000, cache_read=10_000, output=0)) == pytest.approx(
        0.0001
    )


def test_diagnosis_estimate_follows_brain_table():
    assert estimate_diagnosis_usd({"model": "anthropic/claude-haiku-5-5"}) == estimate_diagnosis_usd({}) > 0
    assert estimate_diagnosis_usd({"api_key": {"env": "NOT_SET_HERE"}}) == estimate_diagnosis_usd({})
    assert estimate_diagnosis_usd({"model": "my-alias"}) is None
    assert estimate_diagnosis_usd({"block": "pulse-brain/main"}) is None
    assert (
        estimate_diagnosis_usd({"model": "my-alias", "input_usd_per_mtok": 0, "output_usd_per_mtok": 0}) == 0
    )


@pytest.mark.parametrize(
    ("table", "expected_error"),
    [
        ({"budget": 5}, "did you mean 'monthly_budget_usd'"),
        ({"monthly_budget_usd": -1}, "brain.monthly_budget_usd"),
        ({"monthly_budget_usd": float("inf")}, "brain.monthly_budget_usd"),
        ({"base_url": "localhost:11434"}, "brain.base_url: expected a URL"),
        ({"input_usd_per_mtok": 1}, "set both"),
        ({"model": " "}, "brain.model"),
    ],
)
def test_invalid_setting_error_names_key(table, expected_error):
    with pytest.raises(ConfigError, match=expected_error):
        parse_brain_settings(table)


@pytest.mark.parametrize("suffix", ["", "/", "/v1", "/v1/", "/v1/messages"])
def test_base_url_is_normalized(suffix):
    assert (
        parse_brain_settings({"base_url": f"http://127.0.0.1:4000{suffix}"}).base_url
        == "http://127.0.0.1:4000"
    )
