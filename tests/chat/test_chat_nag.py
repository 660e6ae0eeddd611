import pytest
from chat_harness import SERVICES, open_chat_harness

from prefect_pulse.models.briefing.circuit_breaker import CircuitBreaker
from prefect_pulse.models.common.times import DAY, get_utc_now
from prefect_pulse.store import nag
from prefect_pulse.store.briefing import circuit_breakers
from prefect_pulse.tasks.nag.reminders import send_reminders


@pytest.fixture(params=SERVICES)
def harness(request, configure, monkeypatch):
    with open_chat_harness(request.param, configure, monkeypatch) as harness:
        # Quiet hours that exclude the current time, since the outbox uses the real clock.
        hour = (get_utc_now().hour + 12) % 24
        harness.write_config(heartbeat='[collectors.todo]\ntype = "command"\ncommand = ["true"]')
        quiet_hours = f'quiet_hours = {{ start = "{hour}:00", end = "{hour}:01" }}'
        harness.runtime = configure(f"{quiet_hours}\n{harness.runtime.home.config.read_text()}")
        yield harness.start()
        assert not harness.model.calls


def send_reminder(harness):
    [_] = harness.collect_posts(send_reminders, harness.runtime, get_utc_now())
    return harness.last_post


def test_nag_commands_and_buttons_update_their_own_commitment(harness):
    assert "1 day overdue" in harness.send_message("nag add send the contract by yesterday")[0]
    harness.send_message("nag add pay rent --due yesterday")
    post = send_reminder(harness)
    assert "Done: #2 pay rent" in harness.simulate_press("Done #2", post)[0]
    harness.simulate_press("Snooze #1", post)
    [remaining] = harness.read_store(nag.list_open)
    assert remaining.text == "send the contract" and remaining.snoozed_until > get_utc_now()

    harness.submit_readings(web="critical")
    harness.get_reply("snooze 3 days", thread=post)
    assert harness.read_store(nag.get_commitment, 1).snoozed_until > get_utc_now() + DAY
    assert not harness.get_incident("web").snoozed_until
    assert "specify a commitment" in harness.get_reply("done")
    assert "Done: #1" in harness.get_reply("done", thread=post)
    assert "ambiguous" in harness.get_reply("nag add taxes by 01/02")


def test_commitment_from_direct_message_is_hidden_in_channel(harness):
    harness.get_reply("remind me yesterday to see the doctor")
    assert "doctor" in harness.get_reply("nag list")
    assert "doctor" not in "".join(
        harness.send_message("nag list")
        + harness.send_message("nag done 1")
        + harness.send_message("why nag")
    )
    assert "doctor" in harness.simulate_press("Done", send_reminder(harness))[0]


def test_breaker_reset_command_closes_the_circuit_breaker(harness):
    with harness.runtime.store.write_transaction() as db:
        circuit_breakers.save_breaker(db, CircuitBreaker(collector="todo", failures=3))
    assert "no collector 'tood'" in harness.get_reply("breaker reset tood")
    assert "is reset" in harness.get_reply("breaker reset TODO")
    assert not harness.read_store(circuit_breakers.get_breaker, "todo").is_open
