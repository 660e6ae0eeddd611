"""Concurrent LLM calls whose reservations do not all fit the budget."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from brain_harness import open_harness

from prefect_pulse.models.brain.errors import ModelCallError, ModelErrorReason
from prefect_pulse.tasks.brain import meter
from prefect_pulse.tasks.brain.diagnosis import finish_without_call

PRICES = "input_usd_per_mtok = 0\noutput_usd_per_mtok = 1000\nmax_tokens = 2000\nmonthly_budget_usd = 3\n"
"""One reservation of $2 fits."""


@pytest.fixture
def harness(configure):
    with open_harness(configure) as harness:
        yield harness


def reserve_call(harness):
    (usage_meter,) = meter.build_meters(harness.runtime, harness.runtime.resolved.brain, "diagnosis")
    call, _ = usage_meter.reserve_call({"max_tokens": 2000}, "diagnosis", None, routine=False)
    return usage_meter, call


@pytest.mark.parametrize(("settings", "budget_usd"), [(PRICES, 3), ("monthly_budget_usd = 0.7", 0.7)])
def test_blocked_call_waits_for_the_call_in_flight(harness, monkeypatch, settings, budget_usd):
    harness.configure_brain(settings)
    is_waiting, totals_usd, wait_for_settlement = threading.Event(), [], meter.wait_for_settlement

    def build_reply(body):
        assert is_waiting.wait(30)
        totals_usd.append(harness.get_spend().usd)
        return "The disk is full."

    monkeypatch.setattr(
        meter, "wait_for_settlement", lambda *arguments: is_waiting.set() or wait_for_settlement(*arguments)
    )
    harness.model.default_reply = build_reply
    with ThreadPoolExecutor() as executor:
        futures = [executor.submit(harness.send_prompt) for _ in range(2)]
    assert [future.result().text for future in futures] == ["The disk is full."] * 2
    assert max(totals_usd) <= budget_usd and not harness.list_internal_alerts()


def test_request_stays_queued_while_a_call_in_flight_holds_the_budget(harness):
    harness.configure_brain(PRICES)
    reserve_call(harness)
    assert not finish_without_call(harness.runtime, harness.enqueue_request())


def test_call_is_refused_without_waiting_if_the_reservation_is_final(harness, monkeypatch):
    harness.configure_brain(PRICES)
    usage_meter, call = reserve_call(harness)
    failure = ModelCallError(ModelErrorReason.TIMEOUT, "slow", maybe_billed=True)
    usage_meter.record_failure(call, failure, is_outage=False)
    monkeypatch.setattr(meter, "wait_for_settlement", lambda *_: pytest.fail("the call waited"))
    assert harness.get_call_error().reason is ModelErrorReason.BUDGET


@pytest.mark.parametrize(("first_timeout", "second_timeout"), [("1s", "1h"), ("1h", "1s")])
def test_wait_ends_at_the_timeout_of_either_call(harness, first_timeout, second_timeout):
    harness.configure_brain(f'{PRICES}timeout = "{first_timeout}"')
    reserve_call(harness)
    harness.configure_brain(f'{PRICES}timeout = "{second_timeout}"')
    assert harness.get_call_error().reason is ModelErrorReason.BUDGET
    assert not harness.model.calls
