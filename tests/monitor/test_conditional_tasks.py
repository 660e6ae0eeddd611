import pytest
from hypothesis import given
from hypothesis import strategies as st

from prefect_pulse.models.alerts.alert import Alert
from prefect_pulse.models.alerts.conditional_tasks import render_prompt
from prefect_pulse.models.checks.readings import Reading, Status
from prefect_pulse.store import alerts
from prefect_pulse.tasks.operations.why import explain_name
from support.simulation import build_http_checks

LOW_DISK = """
[tasks.cleanup]
when = "gb_free < 10"
prompt = "Only {gb_free:.1f} GB are free on {mount}. What can go?"
"""


def build_reading(gigabytes, status=Status.OK):
    return Reading(status=status, message="looked", data={"gb_free": gigabytes})


def list_prompts(sim):
    with sim.runtime.store.read_transaction() as db:
        return [
            alert.prompt
            for request in sim.diagnosis_requests
            for alert in alerts.get_alerts(db, request.alert_ids)
        ]


def test_task_fires_once_while_condition_is_true_and_names_check(simulate):
    sim = simulate(build_http_checks("nas", "web") + LOW_DISK)
    for gigabytes in (50, 9.44, 9, 11, 8):
        sim.probe_until_confirmed(nas=build_reading(gigabytes), web="ok")
        sim.restart_recorder()
    [prompt] = list_prompts(sim)
    assert "'nas'" in prompt
    assert "Only 9.4 GB are free on (mount: not available)" in prompt
    assert sim.titles == ["nas needs attention"]


def test_task_rearms_after_condition_stays_false(simulate):
    sim = simulate(build_http_checks("nas") + LOW_DISK)
    for gigabytes in (5, *[50] * 12, 5):
        sim.probe_until_confirmed(nas=build_reading(gigabytes))
    assert len(list_prompts(sim)) == 2


def test_why_lists_checks_that_match_condition(simulate):
    sim = simulate(build_http_checks("nas", "web") + LOW_DISK)
    for gigabytes, expected_checks in ((50, "no check"), (5, "nas"), (50, "no check")):
        sim.probe_until_confirmed(nas=build_reading(gigabytes), web=build_reading(50))
        [reason] = explain_name(sim.runtime, "cleanup", sim.now, deployments=[], last=5).reasons
        assert f"matches {expected_checks}." in reason


def test_task_prompt_is_appended_to_incident_alert(simulate):
    sim = simulate(
        build_http_checks("web") + '[tasks.medic]\nwhen = \'status == "error"\'\nprompt = "Down! {message}"'
    )
    sim.probe_until_confirmed(web="critical")
    sim.probe_until_confirmed(web="critical")
    assert sim.titles == ["web is failing"]
    assert list_prompts(sim) == ["The task 'medic' fired for the check 'web':\nDown! it is critical"]


def test_task_with_check_ignores_other_checks(simulate):
    sim = simulate(build_http_checks("nas", "web") + LOW_DISK + 'check = "nas"')
    sim.probe_until_confirmed(web=build_reading(1))
    assert sim.titles == []


def test_raising_condition_is_reported_once_and_keeps_alert(simulate):
    sim = simulate(build_http_checks("web") + '[tasks.bad]\nwhen = "1 / 0"\nprompt = "?"')
    sim.probe_until_confirmed(web="critical")
    sim.probe_until_confirmed(web="critical")
    text = "\n".join(notification.message.to_plain_text() for notification in sim.notifications)
    assert (text.count("ZeroDivisionError"), text.splitlines().count("web is failing")) == (1, 1)


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("{a:.1f} {b[0]} {my-check}", "1.2 x ok"),
        ("{b:.1f}", "['x']"),
        ('Reply as {"cause": "text"}', 'Reply as {"cause": "text"}'),
        ("unclosed {a", "unclosed {a"),
        ("{{literal}} {}", "{literal} {}"),
    ],
)
def test_render_prompt_substitutes_available_fields(template, expected):
    assert render_prompt(template, {"a": 1.23, "b": ["x"], "my-check": "ok"}) == expected


@given(st.text("{}[].:!ab0rf ", max_size=14))
def test_render_prompt_never_raises(template):
    assert isinstance(render_prompt(template, {"a": 1.5, "b": {"a": None}}), str)


def test_global_task_joins_log_alert_and_ignores_repeats(simulate):
    task_table = """[tasks.medic]\nwhen = "status == 'error'"\nprompt = "Why?"\n"""
    sim = simulate(task_table + '[checks.app]\ntype = "log"\npath = "a.log"')
    new_pattern = Alert(
        key="k",
        check="app",
        transition="new",
        severity="error",
        summary="",
        raised_at=sim.now,
        needs_diagnosis=True,
    )
    with sim.runtime.store.write_transaction() as db:
        alerts.add_alert(db, new_pattern)
    for status in ("error", *["ok"] * 12, "error"):
        sim.probe_until_confirmed(app=status)
    assert sim.titles == ["app logged a new problem"]
    assert list_prompts(sim)[0].endswith("Why?")


def test_missing_field_of_named_check_is_logged_once(simulate):
    sim = simulate(build_http_checks("nas") + LOW_DISK + 'check = "nas"')
    sim.probe_until_confirmed(nas="ok")
    [event] = sim.find_events("task")
    assert "gb_free" in event.text
