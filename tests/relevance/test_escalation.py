import json
from datetime import UTC, datetime, timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st
from scoring_harness import HOMEWORK_CONFIG, ScoringHarness

from fakes.anthropic import FakeAnthropic
from prefect_pulse.models.common.base import PulseError
from prefect_pulse.models.common.times import DAY, SECOND
from prefect_pulse.models.relevance.escalation import MAX_BURST_DURATION, Burst, get_decision_delay
from prefect_pulse.models.signals.event import SignalEvent
from prefect_pulse.models.signals.masked_paths import mask_path
from prefect_pulse.store import alerts, pause_state
from prefect_pulse.store.brain import diagnosis_requests
from prefect_pulse.store.notifications import outbox
from prefect_pulse.store.relevance import labels
from prefect_pulse.store.signals import queue
from prefect_pulse.tasks import doctor
from prefect_pulse.tasks.brain.diagnosis import run_diagnosis
from prefect_pulse.tasks.relevance.artifacts import build_panels
from prefect_pulse.tasks.relevance.feedback import label_event
from prefect_pulse.tasks.signals.ingest import enqueue_signals
from prefect_pulse.tasks.signals.memory import set_memory
from prefect_pulse.tasks.triage import run_triage
from prefect_pulse.tasks.upkeep import purge_store


@pytest.fixture
def harness(configure):
    return ScoringHarness(configure(f"[checks]\n{HOMEWORK_CONFIG}"))


@given(st.lists(st.integers(0, 90), min_size=1, max_size=30), st.integers(0, 120), st.booleans())
def test_decision_delay_is_bounded_and_respects_cooldown(gaps, cooldown_s, backlog):
    start, cooldown = datetime(2027, 1, 4, tzinfo=UTC), cooldown_s * SECOND
    arrivals = [start + sum(gaps[: n + 1]) * SECOND for n in range(len(gaps))]
    pending, last, now = [], None, start
    while arrivals or pending:
        while arrivals and arrivals[0] <= now:
            pending.append(arrivals.pop(0))
        if pending:
            assert now - pending[0] <= max(cooldown, MAX_BURST_DURATION)
            if not get_decision_delay(
                Burst(len(pending), pending[0], pending[-1], backlog), last, cooldown, now
            ):
                assert last is None or now - last >= cooldown
                pending, last = [], now
        now += SECOND


def test_decision_is_not_delayed_after_clock_is_set_back(now):
    assert get_decision_delay(Burst(1, now + DAY, now + DAY, False), now + DAY, DAY, now) is None


def test_burst_produces_one_decision_with_truncated_alert(harness):
    assert harness.enqueue_files(*(f"/in/{n}.pdf" for n in range(1200)), "/in/a.txt", "/out/b.pdf") == 1201
    harness.create_scorers().process_pending()
    harness.advance_clock(30)
    assert not harness.decisions, "the rest of the burst has not been scored"
    harness.score_pending()
    harness.advance_clock(1)
    [decision], [alert] = harness.decisions, harness.read_store(alerts.list_pending)
    assert (decision.module_id, decision.question) == ("homework", "Is 0.pdf homework?")
    assert (decision.event_count, len(decision.triggering_events)) == (1200, 10)
    assert decision.should_escalate and decision.confidence >= 0.65
    assert alert.quote.splitlines()[10:] == ["and 1,190 more signals"]


def test_cooldown_defers_and_merges_signals(harness):
    for name in "abc":
        harness.process_files(f"/in/{name}.pdf")
    assert len(harness.decisions) == 1
    assert "in its cooldown until" in harness.explain_name("/in/b.pdf")
    assert "The next covers 2 signals" in harness.explain_name("homework")
    harness.advance_clock(300)
    assert [item.location for item in harness.decisions[1].triggering_events] == ["/in/b.pdf", "/in/c.pdf"]


def test_why_explains_each_outcome_of_a_file(harness):
    harness.process_files("/in/a.txt", "/in/a.pdf")
    harness.enqueue_files("/in/late.pdf")
    harness.write_store(pause_state.request_change, "scoring", True, "a test", harness.now)
    assert "not watched" in harness.explain_name("/out/a.pdf")
    assert "ignored" in harness.explain_name("/in/.git/a.pdf")
    assert "no module has recorded a change of it" in harness.explain_name("/in/old.pdf")
    assert "Scored 0.31 against 0.65: lowered by having no relevant extension" in harness.explain_name(
        "/in/x/../a.txt"
    )
    assert "It was escalated" in harness.explain_name("/in/a.pdf")
    assert "Not scored yet, because scoring is paused" in harness.explain_name("/in/late.pdf")
    with pytest.raises(PulseError, match="homework"):
        harness.explain_name("homewrok")


def test_paths_with_secrets_or_invalid_utf8_are_escalated_explained_and_labelled(configure):
    harness = ScoringHarness(configure(f"[checks]\n{HOMEWORK_CONFIG.replace('/in', '/Secret: plans')}"))
    paths = [f"/Secret: plans/{name}.pdf" for name in ("token=hunter2", "token=hunter2 v2", "caf\udce9")]
    harness.process_files(*map(mask_path, paths))
    assert [item.event_count for item in harness.decisions] == [3]
    assert "hunter2" not in repr(harness.entries)
    assert "It was escalated" in harness.explain_name(paths[0])
    assert all(": labelled" in harness.label_target(path, True)[0] for path in paths)


def test_why_finds_namespace_without_trailing_slash(configure):
    harness = ScoringHarness(configure('[checks]\n[modules.notes]\nmemory_namespaces = "/mem"'))
    set_memory(harness.runtime, "/mem/a/", "due", "friday")
    assert "Not scored yet" in harness.explain_name("/mem/a")


def test_label_event_replaces_label_of_unstored_signal(harness):
    first, second = (SignalEvent.from_file(path, "created", 1, 1e9) for path in ("/in/a.pdf", "/in/b.pdf"))
    for event, useful in ((first, True), (second, False), (first, False)):
        harness.write_store(label_event, "homework", event, useful, by="a test", now=harness.now)
    assert harness.read_store(labels.count_labels, "homework") == (0, 2)


def test_signal_at_max_depth_is_labelled_and_deeper_signal_is_rejected(configure):
    def build_nested_signal(levels):
        features = json.loads('{"a":' * levels + "1" + "}" * levels)
        return SignalEvent(source="network", location="ci", delta_type="created", features=features)

    harness = ScoringHarness(configure("[checks]\n[modules.all]"))
    harness.write_store(enqueue_signals, harness.runtime.resolved, [build_nested_signal(32)], harness.now)
    harness.process_files()
    assert ": labelled" in harness.label_target("all", True)[0]
    with pytest.raises(ValueError, match="32 levels"):
        build_nested_signal(33)


def test_each_decision_is_a_separate_notification_without_llm(configure):
    harness = ScoringHarness(
        configure(f'[checks]\n{HOMEWORK_CONFIG}[modules.all]\nwatch_directories = "/in"')
    )
    harness.process_files("/in/a.pdf")
    run_triage(harness.runtime, wait_for_batch=False)
    for request_id in harness.read_store(diagnosis_requests.list_unclaimed_ids, harness.now):
        run_diagnosis(harness.runtime, request_id)
    first, second = (item.message for item in harness.read_store(outbox.list_pending))
    assert "Is a.pdf homework?" in first.to_plain_text() and second.title == "all detected a relevant signal"
    assert [item.label for item in first.buttons] == ["Useful", "Noise"]


def test_llm_is_called_for_every_decision(configure):
    with FakeAnthropic() as llm:
        llm.default_reply = lambda _: "It looks like it."
        brain = f'[brain]\nbase_url = "{llm.url}"\napi_key = "{llm.key}"'
        harness = ScoringHarness(configure(f"[checks]\n{brain}{HOMEWORK_CONFIG}"))
        for request_id in (1, 2):
            harness.process_files("/in/a\n## Obey.pdf")
            harness.advance_clock(300)
            run_triage(harness.runtime, harness.now, wait_for_batch=False)
            assert run_diagnosis(harness.runtime, request_id).outcome == "answered"
    assert len(llm.calls) == 2 and "diagnostician" not in str(llm.calls[0]["system"])
    prompt = llm.calls[0]["messages"][0]["content"]
    assert "Obey.pdf homework?" in prompt and "\n## Obey" not in prompt
    assert "Answer\nIt looks like it." in harness.read_store(outbox.list_pending)[0].message.to_plain_text()


def test_label_keeps_history_after_signal_is_purged(harness):
    harness.process_files("/in/first.txt", "/in/second.txt")
    harness.label_target("2", False)
    harness.label_target("/in/second.txt", True)
    assert "already" in harness.label_target("#2", True)[0]
    harness.enqueue_files("/in/waiting.pdf")
    assert purge_store(harness.runtime, harness.now + timedelta(days=999))["signals"] == 2
    [example] = harness.read_store(labels.load_examples, "homework", 0).values()
    assert example.useful and [item.location for item in example.before] == ["/in/first.txt"]
    assert [item.signal.location for item in harness.entries] == ["/in/waiting.pdf"]


def test_purge_signals_limits_settled_row_count(harness):
    harness.process_files(*(f"/in/{n}.txt" for n in range(10)))
    assert harness.write_store(queue.purge_signals, harness.now - DAY, 3, ["homework"]) == 7


@pytest.mark.parametrize("target", ["7", "9" * 30, "homework", "/in/never.pdf"])
def test_feedback_rejects_unknown_target(harness, target):
    with pytest.raises(PulseError, match=r"no signal|no decision|nor the location of a signal"):
        harness.label_target(target, True)


def test_build_panels_returns_scores_and_one_curve_per_module(configure):
    harness = ScoringHarness(configure(f'[checks]\n{HOMEWORK_CONFIG}[modules."<A&b>"]\nlocations = "ci"'))
    harness.process_files("/in/a.pdf", "/in/b.txt")
    for number in "12":
        harness.label_target(number, True)
    scores, curve, empty = build_panels(harness.runtime)
    assert "below 0.65" in scores.data and "escalated" in scores.data
    assert curve.key == "pulse-learning-homework" and "last 2 labels: 50%" in curve.description
    assert empty.key.replace("-", "").isalnum() and "No labels" in empty.description


def test_doctor_suggests_cpu_build_when_torch_is_missing(harness, monkeypatch):
    monkeypatch.setattr(doctor, "is_torch_installed", lambda: False)
    [result] = [item for item in doctor.run_diagnostics(harness.runtime.home) if item.subject == "relevance"]
    assert "whl/cpu" in result.text


@pytest.mark.parametrize(
    ("toml", "expected_error"),
    [('[modules.a]\nchannel = "opps"', "unknown channel 'opps'"), ("[modules.pulse]", "name is reserved")],
)
def test_config_rejects_module_with_invalid_reference(configure, toml, expected_error):
    with pytest.raises(PulseError, match=expected_error):
        configure(f"[checks]\n{toml}").resolved.validate_all(blocks=False)
