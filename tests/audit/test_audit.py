import json
import tomllib
from datetime import UTC

import pytest
import time_machine

from prefect_pulse.models.alerts.alert import Alert
from prefect_pulse.models.audit.drift import detect_drift
from prefect_pulse.models.audit.learnings import find_conflicts, parse_learnings
from prefect_pulse.models.audit.markdown_parser import LinkIndex, extract_links
from prefect_pulse.models.brain.calls import ModelCall
from prefect_pulse.models.briefing.template import render_window
from prefect_pulse.models.briefing.windows import CollectionRecord, CollectionResult, CollectorWindow
from prefect_pulse.models.checks.readings import Reading, Status
from prefect_pulse.models.common.markdown import format_inline
from prefect_pulse.models.common.times import DAY, get_utc_now
from prefect_pulse.models.config.settings import Config
from prefect_pulse.models.incidents.incident import Transition
from prefect_pulse.store import alerts
from prefect_pulse.store.brain import calls
from prefect_pulse.store.briefing import windows
from prefect_pulse.store.notifications import outbox
from prefect_pulse.tasks.audit.run import build_report, publish_report
from prefect_pulse.tasks.checks.types.memory import MemoryCheck
from prefect_pulse.tasks.config.resolved_config import ResolvedConfig
from prefect_pulse.tasks.vault import Vault
from support.simulation import build_http_checks

TODO = '[collectors.todo]\ntype = "command"\ncommand = ["true"]\n'


def run_audit(runtime, scheduled=True):
    return publish_report(runtime, build_report(runtime, get_utc_now()), scheduled=scheduled).state_name


def list_sent_texts(runtime):
    with runtime.store.read_transaction() as db:
        return [row.message.to_plain_text() for row in outbox.list_pending(db)]


def test_audit_without_findings_sends_nothing_despite_spend(configure):
    runtime = configure(TODO)
    with runtime.store.write_transaction() as db:
        calls.add_call(
            db, ModelCall(started_at=get_utc_now(), purpose="chat", routine=False, model="m", usd=4.5)
        )
    assert run_audit(runtime) == "Quiet"
    assert not list_sent_texts(runtime) and not Vault.from_runtime(runtime).root.exists()
    assert build_report(runtime, get_utc_now()).spend[-1] == "This month: $4.50 of $5.00."


def test_finding_is_repeated_after_four_weeks_or_on_manual_run(configure, now):
    runtime = configure(TODO)
    vault = Vault.from_runtime(runtime)
    vault.write_note("Sessions/a.md", "See [[b]] and [[gone]].")
    vault.write_note("Sessions/b.md", "")
    (vault.root / "own.md").write_text("[[not Pulse's business]]")
    state_names = []
    for week in range(5):
        with time_machine.travel(now + 7 * week * DAY):
            state_names.append(run_audit(runtime))
    assert state_names == ["Sent", "Unchanged", "Unchanged", "Unchanged", "Sent"]
    assert run_audit(runtime, scheduled=False) == "Sent"
    for text in (list_sent_texts(runtime)[0], vault.read_note("Agents/audit/reports/2027-01-04.md")):
        assert "Sessions/a.md: It links to 1 missing note: gone." in text and "Spend" in text
        assert "business" not in text
    assert vault.read_note("Sessions/a.md") == "See [[b]] and [[gone]]."


def test_flow_publishes_findings_artifact(configure, prefect_api):
    from prefect.artifacts import Artifact

    from prefect_pulse.flows.audit import audit as flow

    Vault.from_runtime(configure()).write_note("a.md", "[[gone]]")
    assert flow(return_state=True).name == "Sent"
    assert json.loads(Artifact.get("pulse-audit").data)[0]["About"] == "a.md"


def test_link_index_follows_obsidian_rules_and_ignores_code():
    index = LinkIndex(["A/Note.md", "A/B/two words.md", "pic.png"])
    text = (
        "[[note]] [[A/Note#part|shown]] ![[pic.png]] [x](B/two%20words.md) [x](<../pic.png>) [x](#top) "
        f"[x](https://example.com/a) `[[code]]` {format_inline('[[mail]] [x](y)')}\n```\n[[fenced]]\n```\n"
        "[[B/Note]] [x](../Note.md)"
    )
    assert [row for row in extract_links(text) if not index.has_target(row, source_note="A/c.md")] == [
        "B/Note",
        "../Note.md",
    ]


def test_template_check_finds_unknown_placeholder_and_missing_heading(configure, now):
    runtime, template = configure(TODO), "# {{name}} on {{date}}\n## Chores\n{{tasks}}\n"
    vault, note = Vault.from_runtime(runtime), "Agents/todo/windows/2027-01-04.md"
    window = CollectorWindow(
        collector="todo", day=now.date(), result=CollectionResult.OK, collected_at=now, note=note
    )
    with runtime.store.write_transaction() as db:
        windows.save_window(db, window)
    vault.write_note(note, render_window(window, template, UTC))
    file = vault.root / "Agents/todo/TEMPLATE.md"
    file.write_text(template.replace("\n", "\r\n"), encoding="utf-8-sig")
    assert not build_report(runtime, now).findings

    (vault.root / note).write_text("# todo on 2027-01-04\n")
    file.write_text(template + "{{taks}}")
    unknown, missing = build_report(runtime, now).findings
    assert "{{taks}}" in unknown.text and '"Chores", which is missing from 2027-01-04.md' in missing.text


@pytest.mark.parametrize(
    ("first", "second", "expected_verb"),
    [
        ("Skip newsletters from Acme.", "2027-01-02: always ignore the Acme newsletter", "repeats"),
        ("Skip mail from Dana", "Never skip Dana emails", "contradicts"),
        ("Invoices go to DISPATCH", "Invoices are YOURS", "contradicts"),
        ("Ignore CI mail", "CI mail is important", "contradicts"),
        ("Dana works on Fridays", "Dana doesn't work on Fridays", "contradicts"),
        ("The standup is at 9:00", "The standup is at 10am", "contradicts"),
        ("The standup is at 9:00", "The standup is at 9 a.m.", "repeats"),
        ("The review is at 14:30", "The review is at 2.30 PM", "repeats"),
        ("Skip mail from Dana", "Mail from Eli is YOURS", None),
        ("Never skip invoices", "Invoices are YOURS", None),
        ("Skip ticket 12", "Skip ticket 13", None),
        ("Skip meetings at 7am", "Skip meetings at 8pm", None),
    ],
)
def test_find_conflicts_pairs_repeats_and_contradictions(first, second, expected_verb):
    text = f"# Learnings\n<!-- - {first}\n-->\n- {first}\n\n1. {second}\n"
    texts = [row.text for row in find_conflicts(parse_learnings("L.md", text))]
    assert len(texts) == bool(expected_verb) and all(f"{expected_verb} line 4" in row for row in texts)


def test_collector_learnings_are_compared_with_secretary_learnings(configure, now):
    runtime = configure(TODO)
    Vault.from_runtime(runtime).write_note("Agents/secretary/LEARNINGS.md", "- Skip invoices\n")
    Vault.from_runtime(runtime).write_note("Agents/todo/LEARNINGS.md", "- Invoices are\n  always mine\n")
    [finding] = build_report(runtime, now).findings
    assert "contradicts line 1 of Agents/secretary/LEARNINGS.md" in finding.text


@pytest.mark.parametrize(
    ("days", "expected_fingerprints"),
    {
        ".....00.....00": [],
        ".....0000": ["empty"],
        "..0000..000": [],
        "0000000000": [],
        ".....s..": [],
        ".....sss": ["slow"],
        ".....xx": [],
        ".....xxx": ["stale"],
        ".....-------": ["stale"],
        ".....=======": ["frozen"],
        "============": [],
    }.items(),
)
def test_detect_drift_compares_with_own_history(now, days, expected_fingerprints):
    """Each character is a day: normal (.), empty (0), slow (s), failed (x), unchanged (=) or no run (-)."""
    runs = [
        CollectionRecord(
            collector="mail",
            day=(started_at := now - (len(days) - number) * DAY).date(),
            started_at=started_at,
            result=CollectionResult.FAILED if day == "x" else CollectionResult.OK,
            found=0 if day == "0" else 12,
            seconds=9 if day == "s" else 1,
            digest="same" if day == "=" else str(number),
        )
        for number, day in enumerate(days)
        if day != "-"
    ]
    assert [
        row.fingerprint for row in detect_drift("mail", runs, now, is_paused=False, is_blocked=False)
    ] == expected_fingerprints


@pytest.mark.parametrize(
    ("result", "is_blocked"), [(CollectionResult.FAILED, True), (CollectionResult.SKIPPED, False)]
)
def test_breaker_reset_is_proposed_only_if_open(now, result, is_blocked):
    timestamps = [now - days * DAY for days in (2, 1, 0)]
    runs = [
        CollectionRecord(collector="mail", day=started_at.date(), started_at=started_at, result=result)
        for started_at in timestamps
    ]
    [finding] = detect_drift("mail", runs, now, is_paused=False, is_blocked=is_blocked)
    assert ("reset its breaker" in finding.proposal) == is_blocked


def simulate_failures(simulation, hours_apart, **readings):
    initial_count = len(simulation.notifications)
    for _ in range(4):
        simulation.probe_until_confirmed(**readings)
        simulation.probe_until_confirmed(**dict.fromkeys(readings, "ok"))
        simulation.advance_clock(hours=hours_apart, minutes=-2)
    return len(simulation.notifications) - initial_count


def get_proposals(simulation):
    return {row.subject: row.setting for row in build_report(simulation.runtime, simulation.now).findings}


def test_proposed_maintenance_window_suppresses_nightly_failures(simulate, configure):
    simulation = simulate(build_http_checks("web"))
    assert simulate_failures(simulation, 24, web="critical") == 8
    setting = get_proposals(simulation)["web"]
    assert setting == '[maintenance.web]\nstart = "09:55"\nend = "10:06"\nchecks = ["web"]'
    simulation.runtime = configure(f"{simulation.runtime.home.config.read_text()}\n{setting}")
    simulation.restart_recorder()
    assert not get_proposals(simulation) and simulate_failures(simulation, 24, web="critical") == 0


def test_correlated_checks_get_one_way_dependency(simulate):
    simulation = simulate(build_http_checks("db", "web"))
    simulate_failures(simulation, 7, db="critical", web="critical")
    assert get_proposals(simulation) == {
        "db": '[checks.db]\nseverity = "warn"',
        "web": '[checks.web]\ndepends_on = ["db"]',
    }


def build_failure(cause, message="failed"):
    return Reading(status=Status.ERROR, message=message, cause=cause)


@pytest.mark.parametrize(
    ("table", "reading", "setting"),
    [
        ({"type": "memory"}, MemoryCheck().evaluate_memory(34, 1000), {"error_below": 3}),
        ({"type": "cpu"}, build_failure("busy CPU"), {"window": "4m"}),
        ({"type": "disk"}, build_failure("space on /", "/ is 92% full"), {"error": 93}),
        ({"type": "ping", "every": "1h"}, build_failure("late"), {"grace": "7m"}),
        ({"type": "file", "path": "x", "max_age": "24h"}, build_failure("too old"), {"max_age": "25h"}),
        (
            {"type": "http", "url": "http://127.0.0.1:1"},
            build_failure("slow", "took 1,900 ms"),
            {"max_latency": "3s"},
        ),
        ({"type": "tcp", "host": "127.0.0.1", "port": 1}, build_failure("timeout"), {"timeout": "30s"}),
    ],
)
def test_proposed_threshold_is_valid_config(simulate, home, table, reading, setting):
    simulation = simulate(
        '[checks."my nas"]\n' + "".join(f"{key} = {json.dumps(value)}\n" for key, value in table.items())
    )
    simulate_failures(simulation, 7, **{"my nas": reading})
    assert tomllib.loads(get_proposals(simulation)["my nas"]) == {"checks": {"my nas": setting}}
    assert ResolvedConfig(home, Config(checks={"my nas": table | setting})).checks


def test_long_outage_is_noisy_only_while_open_and_unacknowledged(simulate):
    simulation = simulate(build_http_checks("web"))
    for _ in range(7):
        simulation.probe_until_confirmed(web="critical")
        simulation.advance_clock(hours=20)
    assert get_proposals(simulation) == {"web": "pulse ack web"}
    simulation.probe_until_confirmed(web="ok")
    assert not get_proposals(simulation)


def test_noisy_log_gets_mute_proposal(simulate, now):
    simulation = simulate('[checks.app]\ntype = "log"\npath = "app.log"')
    with simulation.runtime.store.write_transaction() as db:
        for number, pattern in enumerate("abbbbb"):
            fields = {"check": "app", "severity": Status.ERROR, "summary": "again", "raised_at": now}
            alerts.add_alert(
                db, Alert(key=str(number), transition=Transition.RETURNED, part=pattern, **fields)
            )
    assert get_proposals(simulation) == {"app": "pulse mute app b"}
