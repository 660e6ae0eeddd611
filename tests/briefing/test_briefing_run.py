import json
import threading
from datetime import time, timedelta

import pytest
import time_machine
from briefing_harness import (
    BriefingHarness,
    build_brain_toml,
    build_collector_toml,
    make_classifier,
    parse_prompt_items,
)

from fakes.anthropic import FakeAnthropic, build_error_response, build_text_reply, build_tool_reply
from prefect_pulse.deployments.catalogue import build_deployments
from prefect_pulse.models.checks.readings import Reading, Status
from prefect_pulse.models.common.base import PulseError
from prefect_pulse.models.nag.commitments import Commitment
from prefect_pulse.models.schedules.schedule import build_daily_schedules
from prefect_pulse.store import nag
from prefect_pulse.tasks.briefing.circuit_breaker import reset_breaker
from prefect_pulse.tasks.briefing.diagnostics import diagnose_briefing
from prefect_pulse.tasks.operations.briefing import get_latest_briefing
from prefect_pulse.tasks.operations.why import explain_name
from prefect_pulse.tasks.schedules.digest import run_digest
from support.simulation import Simulation

PRIVATE = '[briefing]\nchannel = "me"\n[channels.ops]\ntype = "terminal"\n[channels.me]\ntype = "terminal"\n'


@pytest.fixture(autouse=True)
def clock(now):
    with time_machine.travel(now, tick=False) as clock:
        yield clock


@pytest.fixture
def model():
    with FakeAnthropic() as model:
        yield model


def test_single_llm_call_classifies_all_items(configure, model):
    overdue = {"title": "File taxes", "due": "2027-01-02"}
    toml = build_collector_toml("todo") + build_collector_toml("notes") + build_brain_toml(model)
    harness = BriefingHarness(
        configure, toml, todo=["Sign", "Forward", "Forgotten", overdue], notes=["Twice", "Advert"]
    )
    model.queue_replies(
        make_classifier(
            PREP=["Sign", "Twice"], DISPATCH=["Forward", "i99"], SKIP=["Advert", "Twice", "File taxes"]
        )
    )
    harness.run_briefing()
    (call,) = model.calls
    assert "tools" not in call
    titles_by_bucket = {
        name: [line[2:].partition(" (")[0] for line in text.splitlines()]
        for name, text in harness.sections.items()
    }
    assert sorted(titles_by_bucket.pop("YOURS")) == ["File taxes", "Forgotten", "Twice"]
    assert titles_by_bucket == {"PREP": ["Sign"], "DISPATCH": ["Forward"], "SKIP": ["Advert"]}
    assert "2 items that it did not classify" in harness.sent_texts[0]
    assert "returned 1 unknown id" in harness.sent_texts[0]


@pytest.mark.parametrize(
    ("settings", "reply", "calls", "expected_reason"),
    [
        ("monthly_budget_usd = 0", "", 0, "budget"),
        ("", build_error_response(529), 1, "529"),
        ("", "I would rather chat.", 1, "invalid classification"),
        ("", build_tool_reply(("shell", {})), 1, "gave no final answer"),
        ("", build_text_reply("", "pause_turn"), 1, "gave no final answer"),
    ],
)
def test_rules_classify_when_llm_fails(configure, model, settings, reply, calls, expected_reason):
    harness = BriefingHarness(
        configure,
        build_collector_toml("a") + build_brain_toml(model, settings),
        a=[{"title": "Reply", "kind": "mail"}],
    )
    model.default_reply = reply
    harness.run_briefing()
    assert len(model.calls) == calls
    assert "Reply" in harness.sections["DISPATCH"]
    assert expected_reason in harness.sent_texts[0].partition("Classified by rules")[2]


def test_llm_is_not_called_after_preflight_rejects_key(configure, model):
    harness = BriefingHarness(configure, build_collector_toml("a") + build_brain_toml(model), a=["Sign"])
    model.key = "another"
    harness.run_briefing()
    assert "401" in harness.sent_texts[0].partition("Classified by rules: ")[2]
    assert not [row for row in harness.events if row.type.startswith("brain")]


def test_second_run_sends_only_after_change(configure, model, clock):
    harness = BriefingHarness(
        configure,
        build_collector_toml("a") + build_collector_toml("b") + build_brain_toml(model),
        a=["Sign"],
        b="down",
    )
    model.default_reply = make_classifier(YOURS=["Sign"])
    assert harness.run_briefing().state_name == "Sent"
    assert next(iter(harness.sections)) == "Missing"
    clock.shift(3600)
    harness.set_items(b="down for 61 minutes")
    assert harness.run_briefing().state_name == "Unchanged"
    assert (harness.count_runs("a"), harness.count_runs("b"), len(model.calls), len(harness.sent_texts)) == (
        1,
        2,
        1,
        1,
    )

    harness.set_items(b=[])
    assert harness.run_briefing().state_name == "Sent"
    assert "Missing" not in harness.sections
    assert harness.run_briefing(force=True).state_name == "Unchanged"
    harness.set_items(a=["Sign", "Call"])
    assert harness.run_briefing().state_name == "Unchanged"
    harness.run_briefing(force=True)
    assert "updated" in harness.sent_texts[-1]
    assert harness.sections["YOURS"] == "• Call (a, new)\n• Sign (a)"


def test_failed_forced_run_keeps_window(configure):
    harness = BriefingHarness(
        configure, build_collector_toml("a") + build_collector_toml("b"), a=["Sign"], b=[]
    )
    harness.run_briefing()
    harness.set_items(a="down", b=["Call"])
    harness.run_briefing(force=True)
    assert "Sign" in harness.sections["YOURS"]
    assert "a: Data from 10:00" in harness.sections["Incomplete"]


def test_settings_change_invalidates_window(configure):
    BriefingHarness(configure, build_collector_toml("a"), a=["Sign"]).run_briefing()
    harness = BriefingHarness(configure, build_collector_toml("a", 'kind = "mail"'))
    harness.run_briefing()
    assert "Sign" in harness.sections["DISPATCH"]


def test_carry_over_count_survives_missing_source(configure, clock):
    harness = BriefingHarness(configure, build_collector_toml("a"))
    for items in (["Sign", "Call"], "down", ["Sign", "Read"]):
        harness.set_items(a=items)
        harness.run_briefing()
        clock.shift(timedelta(days=1))
    assert harness.sections["YOURS"] == "• Sign (a, third day)\n• Read (a)"


def test_breaker_opens_after_three_failures_and_notifies_once(configure, now):
    harness = BriefingHarness(configure, build_collector_toml("a"), a="the disk is on fire")
    for _ in range(5):
        harness.run_briefing(force=True)
    assert harness.count_runs("a") == 3
    briefing, breaker_notification = harness.sent_texts
    assert "Missing" in briefing
    assert "pulse breaker reset a" in breaker_notification
    assert "the disk is on fire" in breaker_notification
    reasons = explain_name(harness.runtime, "a", now, deployments=[], last=5).reasons
    assert "skipped until `pulse breaker reset a`" in " ".join(reasons)
    assert next(diagnose_briefing(harness.runtime))[1] is Status.ERROR

    harness.set_items(a=["Sign"])
    with harness.runtime.store.write_transaction() as db:
        with pytest.raises(PulseError, match="no collector 'z'"):
            reset_breaker(harness.runtime, db, "z", now, by="a test")
        reset_breaker(harness.runtime, db, "A", now, by="a test")
    harness.run_briefing()
    assert "Sign" in harness.sent_texts[-1]


def test_briefing_is_sent_on_day_breaker_opens(configure, clock):
    harness = BriefingHarness(configure, build_collector_toml("a"), a="down")
    for _ in range(3):
        harness.run_briefing()
        clock.shift(timedelta(days=1))
    assert [row.message.title for row in harness.notifications[2:]] == [
        "Circuit breaker opened for collector a",
        "Briefing for Wednesday 6 January",
    ]


def test_private_stub_redacts_program_output(configure):
    script = 'command = ["sh", "-c", "echo Biopsy; exit 127"]'
    harness = BriefingHarness(
        configure, f'{PRIVATE}[collectors.a]\ntype = "command"\nprivate = true\n{script}'
    )
    result = harness.run_briefing()
    assert "exited with 127" in harness.sections["Missing"]
    assert "Biopsy" not in repr((result, harness.events))


def test_breaker_cooldown_allows_one_run_and_success_closes_it(configure, clock):
    harness = BriefingHarness(
        configure, build_collector_toml("a") + '[briefing]\nbreaker_cooldown = "1h"', a="down"
    )
    for seconds in (0, 0, 0, 3000, 700, 60):
        clock.shift(seconds)
        harness.run_briefing()
    assert (harness.count_runs("a"), len(harness.sent_texts)) == (4, 2)
    harness.set_items(a=[])
    clock.shift(3600)
    harness.run_briefing()
    assert harness.get_breaker("a").failures == 0


def test_missing_program_is_stub_not_failure(configure):
    harness = BriefingHarness(configure, '[collectors.a]\ntype = "command"\ncommand = ["no-such-program"]')
    for _ in range(4):
        harness.run_briefing()
    assert harness.get_breaker("a").failures == 0
    assert "no-such-program is not installed" in harness.sections["Missing"]
    assert "install it" in (harness.vault / "Agents/a/windows/2027-01-04.md").read_text()
    assert next(diagnose_briefing(harness.runtime))[1] is Status.WARN


def test_empty_day_skips_llm_and_notification(configure, model):
    harness = BriefingHarness(configure, build_collector_toml("a") + build_brain_toml(model), a=[])
    assert harness.run_briefing().state_name == "Quiet"
    assert (model.calls, harness.sent_texts) == ([], [])


def test_stopped_run_sends_nothing_and_counts_no_failure(configure):
    harness, stop = BriefingHarness(configure, build_collector_toml("a"), a=["Sign"]), threading.Event()
    stop.set()
    assert harness.run_briefing(stop=stop).state_name == "Stopped"
    assert (harness.sent_texts, harness.get_breaker("a").failures) == ([], 0)


@pytest.mark.parametrize(
    ("toml", "expected_error"),
    [
        (build_collector_toml("a", "private = true"), "briefing.channel: .*the collector a is private"),
        (build_collector_toml("a") + '[briefing]\nchannel = "nowhere"', "unknown channel 'nowhere'"),
        (build_collector_toml("Secretary"), "this name is reserved or too similar"),
        (build_collector_toml("a") + build_collector_toml("A"), "this name is reserved or too similar"),
        ('[collectors.a]\ntype = "comand"', "command"),
        (build_collector_toml("a", "retrys = 1"), "retries"),
    ],
)
def test_invalid_config_is_rejected(configure, toml, expected_error):
    with pytest.raises(PulseError, match=expected_error):
        configure(toml).resolved.validate_all()


def test_private_items_reach_only_briefing_channel_and_vault(configure, model, now):
    toml = (
        PRIVATE
        + build_collector_toml("inbox", "private = true")
        + build_collector_toml("todo")
        + build_brain_toml(model)
    )
    toml += build_collector_toml("broken", "private = true\nretries = 0")
    hour = {"kind": "event", "start": "2027-01-04T11:00:00Z", "end": "2027-01-04T12:00:00Z"}
    harness = BriefingHarness(
        configure,
        toml,
        inbox=[{"title": "Biopsy", **hour}],
        todo=[{"title": "Standup", **hour}],
        broken="Biopsy?",
    )
    model.default_reply = json.dumps(
        {"YOURS": ["i1", "i2"], "advice": {"i1": "Biopsy first", "i2": "Biopsy first"}}
    )
    result = harness.run_briefing()
    harness.run_briefing()
    harness.run_briefing()
    assert {row.channel for row in harness.notifications} == {"me"}
    assert "Standup (todo, conflicts with Biopsy)" in harness.sent_texts[0]
    assert "Biopsy" in (harness.vault / "Agents/secretary/windows/2027-01-04.md").read_text()
    assert "Standup (todo, conflicts with a private event)" in result.markdown
    in_chat = explain_name(harness.runtime, "broken", now, deployments=[], last=9)
    assert "Biopsy" not in repr((result, harness.events, in_chat))


def test_commitments_exclude_direct_messages(configure, now):
    harness = BriefingHarness(configure, build_collector_toml("a"), a=[])
    with harness.runtime.store.write_transaction() as db:
        for text, address in (("Send the contract", ""), ("Buy a ring", "D1")):
            due = {"due_at": now + timedelta(days=1), "all_day": True, "created_at": now}
            nag.save_commitment(db, Commitment(text=text, address=address, **due))
    harness.run_briefing()
    assert harness.sections == {"YOURS": "• Send the contract (commitment, due tomorrow)"}
    for include_private in (None, True, False):
        briefings = get_latest_briefing(harness.runtime, include_private=include_private)
        assert ("Send the contract" in str(briefings)) is (include_private is not False)


def test_prompt_and_message_are_bounded_for_5000_items(configure, model):
    tickets = [
        {"id": str(n), "title": f"Ticket {n} {'long ' * 20}", "detail": "word " * 40} for n in range(4999)
    ]
    harness = BriefingHarness(
        configure,
        build_collector_toml("flood") + build_collector_toml("home") + build_brain_toml(model),
        flood=tickets,
        home=["Feed the cat"],
    )
    model.default_reply = make_classifier(YOURS=[])
    harness.run_briefing()
    assert len(json.dumps(model.calls)) < 50_000
    assert "Feed the cat" in [row["title"] for row in parse_prompt_items(model.calls[0])]
    assert len(harness.sent_texts[0]) < 3000
    assert "Feed the cat" in harness.sent_texts[0]
    assert "and 4,988 more from flood" in harness.sent_texts[0]
    assert (harness.vault / "Agents/secretary/windows/2027-01-04.md").read_text().count("- Ticket") == 4999


@pytest.mark.parametrize("change_case", [str, str.capitalize])
def test_vault_applies_template_and_learnings_and_keeps_edits(configure, model, change_case):
    harness = BriefingHarness(
        configure,
        build_collector_toml("a") + build_brain_toml(model),
        a=["Sign", {"title": "Hello", "kind": "mail"}],
    )
    directory = harness.vault / "Agents/a"
    directory.mkdir(parents=True)
    (directory / change_case("TEMPLATE.md")).write_bytes(b"\xef\xbb\xbf# My {{ Date }}\r\n{{tasks}}\r\n")
    (directory / change_case("LEARNINGS.md")).write_text("Greetings can be skipped.")
    harness.run_briefing()
    window = directory / "windows/2027-01-04.md"
    assert window.read_text() == "# My 2027-01-04\n- Sign (a)\n\n## Mail\n\n- Hello (a)\n"
    assert "Greetings can be skipped." in model.calls[0]["system"]

    window.write_text("mine")
    harness.run_briefing(force=True)
    assert window.read_text() == "mine"
    assert "Sign" in (directory / "windows/2027-01-04 (2).md").read_text()


def test_briefing_is_sent_when_vault_is_unwritable(configure):
    harness = BriefingHarness(configure, build_collector_toml("a"), a=["Sign"])
    harness.vault.write_text("a file")
    harness.run_briefing()
    assert "Sign" in harness.sent_texts[0]
    assert "The vault has no copy" in harness.sent_texts[0]
    assert list(diagnose_briefing(harness.runtime))[-1][1] is Status.ERROR


def test_briefing_replaces_morning_digest_with_single_llm_call(configure, model, now):

    check = '[checks.site]\ntype = "tcp"\nhost = "127.0.0.1"\nport = 1\n'
    harness = BriefingHarness(
        configure,
        f'[digests]\nmorning = "7:15"\n{check}{build_collector_toml("a")}{build_brain_toml(model)}',
        a=["Sign"],
    )
    deployments = build_deployments(harness.runtime.resolved)
    assert "morning-briefing" not in deployments
    assert deployments["briefing"].schedules == build_daily_schedules(
        time(7, 15), harness.runtime.config.timezone
    )

    simulation = Simulation(harness.runtime, now)
    simulation.probe_once(site=Reading(status=Status.WARN, message="slow to answer"))
    simulation.recorder.flush_states()
    model.default_reply = json.dumps({"YOURS": ["i1"], "systems": "It can wait."})
    harness.run_briefing()
    assert "slow to answer" in harness.sections["Warnings"]
    assert harness.sections["What"] == "It can wait."
    assert run_digest(harness.runtime, "evening").state_name == "Quiet"
    assert (len(model.calls), len(harness.sent_texts)) == (1, 1)
