import pytest
from schedule_harness import make_ok_reading, make_warning_reading, open_harness_factory

from fakes.anthropic import build_error_response, build_tool_reply
from prefect_pulse.flows.scheduled import scheduled_task
from prefect_pulse.models.common.base import PulseError
from prefect_pulse.store.checks import states
from prefect_pulse.tasks.schedules.scheduled_tasks import run_scheduled_task
from support.simulation import build_http_checks

CHECKS = build_http_checks("plex", "disk-space")


@pytest.fixture
def configure_task(configure, now):
    with open_harness_factory(configure, now) as create_harness:

        def configure_task(prompt="Plex is {plex_status}.", extra_toml="", brain="", checks=CHECKS):
            return create_harness(
                f"{checks}[tasks.report]\nat = \"08:00\"\nprompt = '{prompt}'\n{extra_toml}", brain
            )

        yield configure_task


def run_task_later(harness, **duration):
    """Advance the clock by `duration`, repeat the last readings, and run the task."""
    harness.advance_clock(**duration or {"hours": 1})
    with harness.runtime.store.read_transaction() as db:
        last_readings = {name: state.reading for name, state in states.get_states(db).items()}
    harness.probe_once(**dict.fromkeys(harness.runtime.resolved.checks, "ok") | last_readings)
    harness.advance_clock(seconds=1)
    return run_scheduled_task(harness.runtime, "report").state_name


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("{plex_status}: {plex_message}", "warn: slow"),
        ("{disk_space[gb_free]} {disk_space.gb_free:.0f} {disk_space_gb_free}", "12.3 12 12.3"),
        ("{disk-space.gb_free} {disk-space_status}", "12.3 ok"),
        ("{gb_free}", "12.3"),
        ("{plex.items} {disk_space.mounts[0].mount}", "7 /"),
        ("{shared} {status}", "(shared: not available) (status: not available)"),
        ("{game_status} {plex.__class__}", "(game_status: not available) (plex.__class__: not available)"),
        ('Answer like {"ok": true}', 'Answer like {"ok": true}'),
    ],
)
def test_template_is_rendered_from_latest_check_data(configure_task, template, expected):
    harness = configure_task(template)
    disk = make_ok_reading(gb_free=12.3, shared=1, mounts=[{"mount": "/"}])
    harness.probe_once(**{"plex": make_warning_reading("slow", shared=2, items=7), "disk-space": disk})
    run_task_later(harness)
    assert harness.prompts[0].startswith(f"## The request\n{expected}\n\n")


def test_task_sends_checks_and_tools_to_llm_and_response_to_its_address(configure_task):
    channels = '[channels.a]\ntype = "terminal"\n[channels.b]\ntype = "terminal"'
    harness = configure_task(extra_toml=f'channel = "b"\naddress = "C_HOMELAB"\n{channels}')
    harness.probe_until_confirmed(**{"plex": "critical", "disk-space": "ok"})
    harness.model.queue_replies(build_tool_reply(("past_incidents", {"check": "plex"})), "Plex is down.")
    assert scheduled_task.fn("report").state_name == "Sent"
    [notification] = harness.briefings
    assert (notification.channel, notification.address, harness.briefing_texts) == (
        "b",
        "C_HOMELAB",
        ["report\n\nPlex is down."],
    )
    assert '"status": "critical"' in harness.prompts[0] and "still open" in harness.prompts[0]
    assert harness.find_events("task.done")[0].data["tools"] == ['past_incidents {"check": "plex"}']


def test_check_with_missing_or_stale_reading_is_probed_first(configure_task):
    harness = configure_task("{todo.open} open", checks='[checks.todo]\ntype = "tasks"\n')
    (harness.runtime.home.path / "tasks.md").write_text("- [ ] Dust\n")
    run_scheduled_task(harness.runtime, "report")
    harness.probe_once(todo=make_ok_reading(open=7))
    harness.advance_clock(seconds=1)
    run_scheduled_task(harness.runtime, "report")
    harness.advance_clock(hours=9)
    run_scheduled_task(harness.runtime, "report")
    assert [prompt.splitlines()[1] for prompt in harness.prompts] == ["1 open", "7 open", "1 open"]


def test_task_calls_llm_on_every_run_by_default(configure_task):
    harness = configure_task()
    assert ([run_task_later(harness), run_task_later(harness)], len(harness.briefing_texts)) == (
        ["Sent", "Sent"],
        2,
    )


def test_only_if_changed_ignores_values_outside_template(configure_task):
    harness = configure_task("{plex.version}", "only_if_changed = true")
    state_names = []
    for reading in (
        make_ok_reading("31 ms", version=1),
        make_ok_reading("45 ms", version=1),
        make_ok_reading("45 ms", version=2),
        make_warning_reading("900 ms", version=2),
    ):
        harness.probe_once(plex=reading)
        state_names.append(run_task_later(harness))
    assert (state_names, len(harness.model.calls)) == (["Sent", "Unchanged", "Sent", "Sent"], 3)
    assert [event.data["reason"] for event in harness.find_events("task.skip")] == ["unchanged"]


def test_new_incident_or_manual_run_overrides_only_if_changed(configure_task):
    harness = configure_task(extra_toml="only_if_changed = true")
    harness.probe_once(plex="ok")
    run_task_later(harness)
    harness.probe_until_confirmed(plex="critical")
    harness.probe_until_confirmed(plex="ok")
    assert [run_task_later(harness), run_task_later(harness), scheduled_task.fn("report").state_name] == [
        "Sent",
        "Unchanged",
        "Sent",
    ]


@pytest.mark.parametrize(("brain", "reason"), [(None, "no model"), ("monthly_budget_usd = 0", "budget")])
def test_fallback_sends_rendered_prompt_once_a_day(configure_task, brain, reason):
    harness = configure_task(brain=brain)
    harness.probe_once(plex="ok")
    assert {run_task_later(harness), run_task_later(harness), run_task_later(harness, days=1)} == {
        "Unanswered"
    }
    assert len(harness.briefing_texts) == 2 and harness.briefing_texts[0].endswith("Plex is ok.")
    assert [event.data["reason"] for event in harness.find_events("task.skip")] == [reason] * 3


def test_unanswered_inputs_are_retried(configure_task):
    harness = configure_task(extra_toml="only_if_changed = true")
    harness.model.queue_replies(build_error_response(400))
    assert [run_task_later(harness), run_task_later(harness, days=1), run_task_later(harness)] == [
        "Unanswered",
        "Sent",
        "Unchanged",
    ]
    assert len(harness.find_events("task.error")) == 1


def test_prompt_is_bounded_and_lists_worst_checks(configure_task):
    names = [f"c{number}" for number in range(100)]
    harness = configure_task(checks=build_http_checks(*names))
    harness.probe_once(**dict.fromkeys(names, "ok") | {"c99": make_warning_reading("slow")})
    run_task_later(harness)
    assert '"c99"' in harness.prompts[0] and "60 checks, none worse than ok" in harness.prompts[0]


def test_unknown_task_error_suggests_name(configure_task):
    with pytest.raises(PulseError, match=r"no scheduled task 'reprot'.*report"):
        run_scheduled_task(configure_task().runtime, "reprot")
