from concurrent.futures import ThreadPoolExecutor
from datetime import time
from pathlib import Path

import pytest
from pydantic import ValidationError
from schedule_harness import make_ok_reading, make_warning_reading, open_harness_factory

from fakes.anthropic import build_error_response
from prefect_pulse.flows.digest import digest
from prefect_pulse.models.checks.readings import Reading, Status
from prefect_pulse.models.schedules.scheduled_tasks import DigestSettings
from prefect_pulse.store import logs, pause_state
from prefect_pulse.store.schedules import DIGEST_STATE
from prefect_pulse.tasks.checks import ProbeContext
from prefect_pulse.tasks.schedules.digest import build_digest, run_digest
from support.simulation import build_http_checks

WEB = build_http_checks("web", "db")
LOG = '[checks.app]\ntype = "log"\npath = "app.log"\n'


@pytest.fixture
def create_harness(configure, now):
    with open_harness_factory(configure, now) as create_harness:
        yield create_harness


def run_digest_later(harness, part="morning", hours=12):
    harness.advance_clock(hours=hours)
    return run_digest(harness.runtime, part).state_name


def run_real_probe(harness, name):
    runtime = harness.runtime
    probe = ProbeContext(name, harness.now, runtime.home, runtime.store, runtime.config.timezone)
    harness.probe_once(**{name: runtime.resolved.checks[name].run_probe(probe)})


def append_log(harness, *lines):
    harness.advance_clock(seconds=1)
    with (harness.runtime.home.path / "app.log").open("a") as file:
        file.writelines(f"{line}\n" for line in (*lines, "INFO that is all"))
    run_real_probe(harness, "app")


def test_digest_without_new_items_is_skipped_with_event(create_harness):
    harness = create_harness(WEB)
    harness.probe_until_confirmed(web="ok", db="ok")
    result = digest.fn("morning")
    assert (result.state_name, harness.briefing_texts, harness.model.calls) == ("Quiet", [], [])
    [event] = harness.find_events("digest")
    assert (event.type, event.subjects, event.text) == ("digest.skip", ("morning-briefing",), result.message)


def test_warning_is_explained_once_despite_drifting_numbers(create_harness):
    harness = create_harness(WEB)
    harness.model.queue_replies("It is busy.")
    harness.probe_once(web=make_warning_reading("took 3.1 s"))
    assert run_digest_later(harness) == "Sent"
    assert "web (new): took 3.1 s" in harness.briefing_texts[0] and "It is busy." in harness.briefing_texts[0]
    for seconds in range(4, 14):
        harness.probe_once(web=make_warning_reading(f"took {seconds}.5 s"))
        assert run_digest_later(harness, "evening", hours=96) == "Quiet"
    assert len(harness.model.calls) == 1 and "tools" not in harness.model.calls[0]


def test_changed_warning_is_new_and_unchanged_ones_are_not_explained(create_harness):
    harness = create_harness(WEB)
    harness.probe_once(web=make_warning_reading("slow", "slow"), db=make_warning_reading("lagging", "lag"))
    run_digest_later(harness)
    harness.probe_once(web=make_warning_reading("the certificate expires", "expiry"))
    run_digest_later(harness)
    assert "web (new): the certificate expires\n• db (unchanged): lagging" in harness.briefing_texts[1]
    assert "certificate" in harness.prompts[1] and "lagging" not in harness.prompts[1]


def test_recurring_warning_is_reported_without_second_call(create_harness):
    harness = create_harness(WEB)
    state_names = []
    for reading in (make_warning_reading("slow"), make_ok_reading(), make_warning_reading("slow")):
        harness.probe_once(web=reading)
        state_names.append(run_digest_later(harness))
    assert (state_names, len(harness.model.calls)) == (["Sent", "Quiet", "Sent"], 1)


def test_nightly_transient_warning_is_reported_once(create_harness):
    harness = create_harness(WEB)
    for _ in range(12):
        harness.probe_once(web=make_warning_reading("slow"))
        harness.probe_once(web="ok")
        run_digest_later(harness, hours=24)
    [text] = harness.briefing_texts
    assert "web (transient): slow" in text


def test_diagnosed_incident_is_summarized_without_call(create_harness):
    harness = create_harness(WEB)
    harness.probe_once(web=make_warning_reading("slow"))
    harness.probe_until_confirmed(web="critical")
    harness.run_diagnoses()
    harness.probe_until_confirmed(web="ok")
    assert [run_digest_later(harness), run_digest_later(harness)] == ["Sent", "Quiet"]
    assert "recovered: it is critical — Likely cause: the service" in harness.briefing_texts[0]
    assert "Spend\n1 call" in harness.briefing_texts[0] and len(harness.model.calls) == 1


def test_open_incident_is_new_again_only_on_recovery(create_harness):
    harness = create_harness(WEB)
    harness.probe_until_confirmed(web="critical")
    harness.run_diagnoses()
    assert [run_digest_later(harness), run_digest_later(harness)] == ["Sent", "Quiet"]
    harness.probe_until_confirmed(web="ok")
    assert run_digest_later(harness) == "Sent"
    assert "failing since Mon 10:00" in harness.briefing_texts[0] and "recovered" in harness.briefing_texts[1]
    assert len(harness.model.calls) == 1


def test_incident_confirmed_after_digest_is_in_next_digest(create_harness):
    harness = create_harness(WEB)
    harness.probe_once(web="critical")
    assert run_digest(harness.runtime, "morning").state_name == "Quiet"
    harness.probe_until_confirmed(web="critical")
    assert run_digest(harness.runtime, "evening").state_name == "Sent"
    assert harness.model.calls == []  # its own diagnosis is in progress


def test_undiagnosed_incident_is_explained(create_harness):
    harness = create_harness(WEB)
    harness.model.queue_replies(build_error_response(400), "The pool ran dry.")
    harness.probe_until_confirmed(web="critical")
    harness.run_diagnoses()
    harness.probe_until_confirmed(web="ok")
    run_digest_later(harness)
    assert "The pool ran dry." in harness.briefing_texts[0] and "it is critical" in harness.prompts[-1]


def test_incident_is_not_explained_while_respond_is_paused(create_harness):
    harness = create_harness(WEB)
    with harness.runtime.store.write_transaction() as db:
        pause_state.request_change(db, "respond", True, "a test", harness.now)
    harness.probe_until_confirmed(web="critical")
    harness.run_diagnoses()
    assert (run_digest_later(harness), harness.model.calls) == ("Sent", [])


def test_digest_omits_changes_during_maintenance(create_harness):
    harness = create_harness(f'{WEB}[maintenance.patching]\nstart = "09:00"\nend = "11:00"')
    harness.probe_until_confirmed(web="critical", db="warn")
    harness.probe_until_confirmed(web="ok", db="ok")
    assert run_digest_later(harness) == "Quiet"


def test_concurrent_digests_send_once(create_harness):
    harness = create_harness(WEB)
    run_digest_later(harness)
    harness.probe_once(web=make_warning_reading("slow"))
    harness.advance_clock(days=5)
    with ThreadPoolExecutor() as pool:
        state_names = pool.map(
            lambda part: run_digest(harness.runtime, part).state_name, ["morning", "evening"]
        )
    assert (sorted(state_names), len(harness.briefing_texts), len(harness.model.calls)) == (
        ["Quiet", "Sent"],
        1,
        1,
    )


def test_digest_is_skipped_when_another_process_saved_state(create_harness):
    harness = create_harness(WEB)

    def save_newer_state(body):
        with harness.runtime.store.write_transaction() as db:
            DIGEST_STATE.put(db, build_digest(harness.runtime, db, harness.now).build_next_state())
        return "It is busy."

    harness.model.queue_replies(save_newer_state)
    harness.probe_once(web=make_warning_reading("slow"))
    assert (run_digest_later(harness), harness.briefing_texts) == ("Skipped", [])


@pytest.mark.parametrize(
    ("brain", "reason", "footer"),
    [
        (None, "no model", ""),
        ("monthly_budget_usd = 0", "budget", "Not explained: another call could exceed"),
    ],
)
def test_digest_is_sent_unexplained_without_llm_or_budget(create_harness, brain, reason, footer):
    harness = create_harness(WEB, brain)
    harness.probe_once(web=make_warning_reading("slow"))
    assert [run_digest_later(harness), run_digest_later(harness)] == ["Sent", "Quiet"]
    assert harness.briefings[0].message.footer[: len(footer) or None] == footer
    assert harness.find_events("digest.done")[0].data["reason"] == reason


def test_log_warning_is_new_once_and_error_while_recurring(create_harness):
    harness = create_harness(LOG)
    append_log(harness)
    append_log(harness, *["WARNING cache is cold"] * 3)
    assert (
        run_digest_later(harness) == "Sent"
        and "app (new), 3 times: WARNING cache is cold" in harness.briefing_texts[0]
    )
    append_log(harness, "WARNING cache is cold", "ERROR payment refused")
    assert run_digest_later(harness) == "Quiet"
    append_log(harness, *["ERROR payment refused"] * 4)
    assert [run_digest_later(harness, hours=0), run_digest_later(harness, hours=0)] == ["Sent", "Quiet"]
    assert (
        "app, 4 more times: ERROR payment refused" in harness.briefing_texts[1]
        and len(harness.model.calls) == 1
    )

    with harness.runtime.store.write_transaction() as db:
        for pattern in logs.list_patterns(db, "app"):
            logs.set_muted(db, "app", pattern.id)
    append_log(harness, "ERROR payment refused")
    assert run_digest_later(harness) == "Quiet"


def test_system_log_counts_trigger_no_digest_and_are_not_sent_to_llm(create_harness):
    harness = create_harness(f"{LOG}system = true\n{WEB}")
    append_log(harness)
    append_log(harness, "ERROR private matter")
    assert run_digest_later(harness) == "Quiet"
    append_log(harness, "ERROR private matter")
    harness.probe_once(web=make_warning_reading("slow"))
    assert run_digest_later(harness) == "Sent" and "private matter" in harness.briefing_texts[0]
    assert "slow" in str(harness.model.calls) and "private" not in str(harness.model.calls)


def test_task_is_new_when_it_becomes_overdue(create_harness):
    harness = create_harness('[checks.todo]\ntype = "tasks"')
    (harness.runtime.home.path / "tasks.md").write_text("- [ ] Renew the domain due:2027-01-05\n- [ ] Dust\n")
    state_names = []
    for _ in range(4):
        run_real_probe(harness, "todo")
        state_names.append(run_digest_later(harness, hours=24))
    assert (state_names, harness.model.calls) == (["Quiet", "Quiet", "Sent", "Quiet"], [])
    assert "Overdue: Renew the domain" in harness.briefing_texts[0] and "• Dust" in harness.briefing_texts[0]


def test_disk_is_new_at_each_forecast_threshold(create_harness):
    harness = create_harness('[checks.disk]\ntype = "disk"')
    state_names = []
    for free, hours in [(400, 900), (300, 150), (280, 130), (250, 40), (240, 30)]:
        mount = {"mount": "/", "percent_used": 70, "gb_free": free, "gb_total": 1000, "hours_to_full": hours}
        harness.probe_once(
            disk=make_ok_reading(mounts=[mount]).model_copy(update={"metrics": {"gb_free /": free + 20}})
        )
        state_names.append(run_digest_later(harness))
    assert state_names == ["Quiet", "Sent", "Quiet", "Sent", "Quiet"]
    assert "/ is 70% full, 300.0 GB free (-20.0 GB), full in about 6 d 6 h" in harness.briefing_texts[0]


def test_digest_uses_its_channel_and_respects_quiet_hours(create_harness):
    channels = '[channels.a]\ntype = "terminal"\n[channels.b]\ntype = "terminal"\n[digests]\nchannel = "b"\n'
    harness = create_harness(f'quiet_hours = {{ start = "21:00", end = "7:00" }}\n{channels}{WEB}')
    harness.probe_once(web=make_warning_reading("slow"))
    run_digest_later(harness)
    assert (harness.briefings[0].channel, harness.briefings[0].not_before.time()) == ("b", time(7))


def test_message_and_prompt_are_bounded_for_300_checks(create_harness):
    names = [f"c{number}" for number in range(300)]
    harness = create_harness(build_http_checks(*names))
    harness.probe_once(**{name: make_warning_reading("slow " * 100) for name in names[50:]})
    harness.probe_until_confirmed(
        **dict.fromkeys(names[:50], Reading(status=Status.ERROR, message="down " * 100))
    )
    assert [run_digest_later(harness), run_digest_later(harness)] == ["Sent", "Quiet"]
    assert (
        len(harness.briefing_texts[0]) < 4500 and "and 242 more, 242 of them new" in harness.briefing_texts[0]
    )
    [prompt] = harness.prompts
    assert len(prompt) < 15_000


def test_digest_times_can_be_changed_or_disabled():
    assert DigestSettings(morning="7am", evening=False) == DigestSettings(morning=time(7), evening=None)
    with pytest.raises(ValidationError, match="or false to disable"):
        DigestSettings(morning=True)


def test_simulation_reports_every_failure_and_diagnoses_each_cause_once(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    from month import simulate_month

    result = simulate_month(days=3, failure_count=6, cause_count=3, tool_turns=1)
    assert (result.notified_failure_count, result.notified_warning_count) == (6, 2)
    assert (result.call_count, result.calls_by_purpose) == (8, {"diagnosis": 6, "digest": 2})
