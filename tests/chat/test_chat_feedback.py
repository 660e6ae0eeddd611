import pytest
from chat_harness import SERVICES, open_chat_harness

from prefect_pulse.models.common.times import get_utc_now
from prefect_pulse.models.signals.event import SignalEvent
from prefect_pulse.store.brain import diagnosis_requests
from prefect_pulse.store.relevance import labels
from prefect_pulse.tasks.brain.diagnosis import run_diagnosis
from prefect_pulse.tasks.relevance.escalation import escalate_signals
from prefect_pulse.tasks.relevance.scoring import ScorerCache
from prefect_pulse.tasks.signals.ingest import enqueue_signals
from prefect_pulse.tasks.triage import run_triage


def escalate_signal(harness, text):
    runtime = harness.runtime
    signal = SignalEvent(source="log", location="ci", delta_type="created", features={"text": text})
    with runtime.store.write_transaction() as db:
        enqueue_signals(db, runtime.resolved, [signal], get_utc_now())
    ScorerCache(
        runtime.store, runtime.resolved.modules, runtime.config.timezone, use_labels=False
    ).process_pending()
    escalate_signals(runtime, gather=False)
    run_triage(runtime, wait_for_batch=False)
    run_diagnosis(runtime, *harness.read_store(diagnosis_requests.list_unclaimed_ids, get_utc_now()))
    harness.wait_until_idle()
    return harness.last_post


@pytest.mark.parametrize("service", SERVICES)
def test_useful_and_noise_buttons_label_their_own_signals(service, configure, monkeypatch):
    with open_chat_harness(service, configure, monkeypatch) as harness:
        harness.write_config(heartbeat='[modules.builds]\ncooldown = "0.001s"')
        harness.start()
        old, new = escalate_signal(harness, "old build"), escalate_signal(harness, "new build")
        [reply] = harness.simulate_press("Useful", old)
        assert "old build" in reply and harness.read_store(labels.count_labels, "builds") == (1, 0)
        harness.simulate_press("Noise", old)
        assert harness.read_store(labels.count_labels, "builds") == (0, 1)
        assert "new build" in harness.get_reply("useful", thread=new)
        assert "already" in harness.get_reply("useful builds")
        assert "Not done" in harness.get_reply("noise")
        assert not harness.send_message("useful")
        assert "2 labels" in harness.get_reply("why builds")
