import re
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path

import pytest
from heartbeat_harness import OK_REPLY, build_notify_reply, open_harness, run_flow
from prefect import get_client
from prefect.client.schemas.filters import FlowRunFilter

from fakes.anthropic import build_error_response, build_text_reply, build_tool_reply
from fakes.server import FakeServer, Response
from prefect_pulse.flows.heartbeat import heartbeat
from prefect_pulse.models.chat.inbox import Destination, LastConversation
from prefect_pulse.models.checks.readings import Reading
from prefect_pulse.models.common.times import get_utc_now
from prefect_pulse.models.incidents.incident import CheckState
from prefect_pulse.models.notifications.notification import NotificationState, Purpose
from prefect_pulse.store import events, pause_state
from prefect_pulse.store.brain.state import OUTAGE
from prefect_pulse.store.checks import states
from prefect_pulse.store.heartbeat import LAST_RESPONSE_TIME
from prefect_pulse.store.notifications import outbox
from prefect_pulse.tasks.brain.diagnosis import diagnose_check
from prefect_pulse.tasks.chat.last_conversation import save_conversation
from prefect_pulse.tasks.checks import ProbeContext
from prefect_pulse.tasks.operations.why import explain_name
from support.model_calls import list_calls
from support.polling import wait_until

HOUR = timedelta(hours=1)
GATED = '[heartbeat]\ngate = "level"\n[tools.level]\ncommand = "cat level.txt"'


@pytest.fixture
def harness(configure):
    with open_harness(configure) as harness:
        yield harness


def format_window(start, end):
    """Return a TOML window from `start` to `end` hours from now."""
    return f'{{ start = "{get_utc_now() + start * HOUR:%H:%M}", end = "{get_utc_now() + end * HOUR:%H:%M}" }}'


def test_heartbeat_delivers_message_and_records_routine_call(harness):
    assert harness.run_heartbeat(build_notify_reply("BTC fell 8%.\nThe password=hunter2 leaked.")) == "done"
    (text,) = harness.deliver_messages()
    assert "BTC fell 8%.\nThe password=*** leaked." in text and "matters" not in text
    data = harness.list_events()[-1].data
    assert data["text"].startswith("BTC fell") and data["reason"] == "It matters." and data["duration"] > 0
    (call,) = harness.query_store(list_calls)
    assert (call.purpose, call.routine) == ("heartbeat", True)


def test_duplicate_is_suppressed_across_restart(harness):
    assert [
        harness.run_heartbeat(build_notify_reply("Disk at 97%")),
        harness.run_heartbeat(build_notify_reply("Disk at 98%")),
    ] == ["done", "done"]
    harness.configure_heartbeat()
    assert harness.run_heartbeat(build_notify_reply("disk  at\n97%")) == "duplicate"
    assert [
        notification.message.sections[0].text for notification in harness.query_store(outbox.list_pending)
    ] == [
        "Disk at 97%",
        "Disk at 98%",
    ]
    assert "Disk at 97%" in harness.last_prompt and "Disk at 98%" in harness.last_prompt


@pytest.mark.parametrize(
    "changes",
    [
        {"state": NotificationState.FAILED},
        {"state": NotificationState.SENT, "sent_at": get_utc_now() - 25 * HOUR},
    ],
)
def test_failed_or_expired_message_is_not_a_duplicate(harness, changes):
    harness.run_heartbeat(build_notify_reply("Disk at 97%"))
    with harness.runtime.store.write_transaction() as db:
        outbox.save_progress(db, outbox.list_pending(db)[0].model_copy(update=changes))
    assert harness.run_heartbeat(build_notify_reply("Disk at 97%")) == "done"
    assert "97%" not in harness.last_prompt


def test_concurrent_runs_queue_one_notification(harness):
    harness.model.default_reply = build_notify_reply("Disk at 97%")
    with ThreadPoolExecutor() as pool:
        names = pool.map(lambda _: run_flow().state_name, range(3))
    assert sorted(names) == ["Duplicate", "Duplicate", "Queued"]
    assert len(harness.query_store(outbox.list_pending)) == 1


def test_why_distinguishes_rule_skip_from_ok_reply(harness, pulse):
    assert harness.run_heartbeat() == "ok"
    harness.configure_heartbeat(f"[heartbeat]\nactive_hours = {format_window(2, 3)}")
    assert [harness.run_heartbeat(), harness.run_heartbeat(scheduled=False)] == ["outside hours"] * 2
    assert len(harness.model.calls) == 1 and not harness.query_store(outbox.list_pending)
    output = pulse("why", "heartbeat").stdout
    assert "found nothing to report: All is calm." in output and "is outside the active hours" in output


def test_why_explains_unconfigured_heartbeat(configure):
    [reason] = explain_name(configure(), "heartbeat", get_utc_now(), deployments=[], last=5).reasons
    assert "disabled: pulse.toml has no [heartbeat] table" in reason


def test_manual_diagnosis_offers_user_tools(harness):
    harness.configure_heartbeat('[checks.todo]\ntype = "tasks"\n[tools.clock]\ncommand = ["date"]')
    diagnose_check(harness.runtime, "todo")
    assert "clock" in [tool["name"] for tool in harness.model.calls[0]["tools"]]


def test_prompt_file_is_created_once_and_read_on_each_run(harness, home):
    harness.run_heartbeat()
    assert "developing problems" in (home.path / "heartbeat.md").read_text()
    assert "developing problems" in harness.last_prompt and "<!--" not in harness.last_prompt
    harness.write_file("heartbeat.md", "\ufeff# Mine\r\nWatch the café.\r\n")
    harness.run_heartbeat()
    assert "\n# Mine\nWatch the café.\n" in harness.last_prompt and "developing" not in harness.last_prompt
    harness.write_file("heartbeat.md", "\ufeff# Mine\r\n<!-- Watch the café. -->\r\n")
    assert harness.run_heartbeat() == "empty" and len(harness.model.calls) == 2


@pytest.mark.parametrize(
    ("content", "expected_error"),
    [(b"caf\xe9", "not saved as UTF-8"), (b"x" * 100_001, "larger than 100 kB")],
    ids=[0, 1],
)
def test_unreadable_prompt_file_alerts_once(harness, content, expected_error):
    harness.write_file("heartbeat.md", content)
    assert [harness.run_heartbeat(), harness.run_heartbeat()] == ["error", "error"]
    (alert_event,) = harness.query_store(events.find_events, types=["alert.trouble"])
    assert f"heartbeat.md is {expected_error}" in alert_event.text and not harness.model.calls


def save_reading(harness, name, age=0 * HOUR, **reading):
    at = get_utc_now() - age
    state = CheckState(name=name, type="file", every=60, reading=Reading(**reading), checked_at=at, since=at)
    with harness.runtime.store.write_transaction() as db:
        states.save_states(db, [state])


def test_prompt_replaces_stale_readings(harness):
    harness.configure_heartbeat(
        '[heartbeat]\n[checks.fresh]\ntype = "memory"\n[checks.stale]\ntype = "file"\npath = "gone"'
    )
    save_reading(harness, "fresh", status="warn", message="from the monitor")
    save_reading(harness, "stale", 5 * HOUR, status="ok", message="from long ago")
    harness.run_heartbeat()
    assert "from the monitor" in harness.last_prompt
    assert "gone" in harness.last_prompt and "from long ago" not in harness.last_prompt


def test_empty_reply_alerts_only_at_max_tokens(harness):
    assert [harness.run_heartbeat(build_text_reply("")), harness.run_heartbeat()] == ["empty", "ok"]
    assert not harness.query_store(events.find_events, types=["brain.out", "alert.trouble"])
    assert [harness.run_heartbeat(build_text_reply("", "max_tokens")), harness.run_heartbeat()] == [
        "empty",
        "ok",
    ]
    (alert_event,) = harness.query_store(events.find_events, types=["alert.trouble"])
    assert "brain.max_tokens" in alert_event.text


def test_run_without_response_records_reason(harness, configure):
    assert harness.run_heartbeat("STATUS: CHAT_YES") == "empty"
    assert [harness.run_heartbeat(build_error_response(529)), harness.run_heartbeat()] == [
        "error",
        "backing off",
    ]
    harness.configure_heartbeat(brain="max_turns = 3")
    assert harness.run_heartbeat(build_error_response(401)) == "error"
    assert harness.list_events()[-1].data["reason"] == "unauthorized"
    harness.configure_heartbeat(brain="monthly_budget_usd = 0")
    assert harness.run_heartbeat() == "budget"
    harness.runtime = configure("[heartbeat]")
    assert harness.run_heartbeat() == "no model"
    harness.configure_heartbeat("")
    assert harness.run_heartbeat() == "off"
    assert len(harness.model.calls) == 3 and not harness.query_store(outbox.list_pending)


def test_paused_heartbeat_runs_only_manually(harness):
    with harness.runtime.store.write_transaction() as db:
        pause_state.request_change(db, "heartbeat", True, "a test", get_utc_now())
    assert [harness.run_heartbeat(), harness.run_heartbeat(scheduled=False)] == ["paused", "ok"]


def test_gate_opens_on_tool_output_change_or_manual_run(harness):
    harness.configure_heartbeat(GATED)
    harness.write_file("level.txt", "x " * 5000 + "1")
    assert [harness.run_heartbeat(), harness.run_heartbeat()] == ["ok", "unchanged"]
    harness.configure_heartbeat(GATED)
    assert [harness.run_heartbeat(), harness.run_heartbeat(scheduled=False)] == ["unchanged", "ok"]
    harness.write_file("level.txt", "x " * 5000 + "2")
    assert [harness.run_heartbeat(), harness.run_heartbeat()] == ["ok", "unchanged"]
    (harness.runtime.home.path / "level.txt").unlink()
    assert [harness.run_heartbeat(), harness.run_heartbeat()] == ["ok", "unchanged"]
    assert "cat ended with exit 1" in harness.last_prompt and len(harness.model.calls) == 4


@pytest.mark.parametrize(("hours", "expected"), [(23, "unchanged"), (25, "ok"), (-1, "ok")])
def test_gate_opens_after_max_age_or_clock_step(harness, hours, expected):
    harness.configure_heartbeat(GATED)
    harness.run_heartbeat()
    with harness.runtime.store.write_transaction() as db:
        LAST_RESPONSE_TIME.put(db, get_utc_now() - hours * HOUR)
    assert [harness.run_heartbeat(), harness.run_heartbeat()] == [expected, "unchanged"]


def test_reasoning_without_opening_tag_is_not_sent(harness):
    assert harness.run_heartbeat("The disk looks fine, so I stay silent. </think> HEARTBEAT_OK") == "ok"


def test_gate_stays_open_after_failed_call(harness):
    harness.configure_heartbeat(GATED)
    harness.write_file("level.txt", "1")
    assert harness.run_heartbeat(build_error_response(401)) == "error"
    with harness.runtime.store.write_transaction() as db:
        OUTAGE.delete(db)
    assert harness.run_heartbeat() == "ok"


def test_gate_ignores_drifting_check_values(harness):
    harness.configure_heartbeat('[heartbeat]\ngate = ["disk"]\n[checks.disk]\ntype = "disk"')
    outcomes = []
    for status, free, parts in [
        ("ok", 30, ""),
        ("ok", 29, ""),
        ("warn", 9, "a"),
        ("warn", 8, "a"),
        ("warn", 8, "ab"),
    ]:
        save_reading(
            harness, "disk", status=status, message=f"{free}% free", data={"free": free}, parts=[*parts]
        )
        outcomes.append(harness.run_heartbeat())
    assert outcomes == ["ok", "unchanged", "ok", "unchanged", "ok"]


def test_gate_opens_on_new_log_pattern(harness, home):
    harness.configure_heartbeat('[heartbeat]\ngate = "app"\n[checks.app]\ntype = "log"\npath = "app.log"')
    outcomes = []
    for line in [
        "",
        "INFO fine",
        "ERROR queue 1 stalled",
        "ERROR queue 2 stalled",
        "ERROR no route to the bank",
    ]:
        with (home.path / "app.log").open("a") as log:
            print(line, file=log)
        harness.runtime.resolved.checks["app"].run_probe(
            ProbeContext("app", get_utc_now(), home, harness.runtime.store)
        )
        outcomes.append(harness.run_heartbeat())
    assert outcomes == ["ok", "unchanged", "ok", "unchanged", "ok"]


def test_destination_is_last_conversation_unless_channel_is_set(harness):
    second = harness.chat.to_toml("second") + "allowed_users = [7]\n"
    harness.configure_heartbeat(second + "[heartbeat]")
    harness.run_heartbeat(build_notify_reply("one"))
    with harness.runtime.store.write_transaction() as db:
        save_conversation(
            db,
            LastConversation(
                destination=Destination(channel="second", address="7"), user="7", written_at=get_utc_now()
            ),
        )
    harness.run_heartbeat(build_notify_reply("two"))
    harness.configure_heartbeat(second + '[heartbeat]\nchannel = "second"')
    harness.run_heartbeat(build_notify_reply("three"))
    queued = harness.query_store(outbox.list_pending)
    assert [(notification.channel, notification.address) for notification in queued] == [
        ("phone", ""),
        ("second", "7"),
        ("second", ""),
    ]
    assert {notification.purpose for notification in queued} == {Purpose.BRIEFING}


def test_quiet_hours_defer_only_scheduled_runs(harness):
    harness.configure_heartbeat(top_level=f"quiet_hours = {format_window(-1, 2)}")
    harness.run_heartbeat(build_notify_reply("can wait"))
    harness.run_heartbeat(build_notify_reply("asked for"), scheduled=False)
    (text,) = harness.deliver_messages()
    (deferred,) = harness.query_store(outbox.list_pending)
    assert "asked for" in text and deferred.not_before > get_utc_now() + HOUR / 2


def test_flow_returns_typed_result_and_applies_gate_only_when_scheduled(harness):
    harness.configure_heartbeat(GATED)
    harness.model.queue_replies(build_notify_reply("It fell."), build_error_response(401))
    queued, skipped = run_flow(), run_flow()
    assert (queued.state_name, skipped.state_name) == ("Queued", "Unchanged") and "It fell." in queued.message
    assert not skipped.is_failed and heartbeat.fn().is_failed


@pytest.mark.usefixtures("prefect_api")
def test_flow_run_records_tasks_and_state(harness):
    harness.model.queue_replies(build_notify_reply("It fell."))
    state = heartbeat(return_state=True)
    assert (state.name, state.result().event_type) == ("Queued", "heartbeat.done")
    run_filter = FlowRunFilter(id={"any_": [state.state_details.flow_run_id]})
    expected = ["evaluate-gate", "build-prompt", "call-llm", "claude-haiku-5-5", "queue-notification"]
    with get_client(sync_client=True) as client:

        def list_task_names():
            runs = client.read_task_runs(flow_run_filter=run_filter)
            return sorted(run.name.rpartition("-")[0] for run in runs if run.state_type == "COMPLETED")

        wait_until(lambda: list_task_names() == sorted(expected))


def test_documented_market_watch_example(harness):
    prices = {"BTC": 95_000, "ETH": 3000}

    def serve_market(request):
        symbol = request.path.removeprefix("/quotes/")
        before = {"BTC": 95_000, "ETH": 3000}
        return Response({"now": prices[symbol], "before": before[symbol]} if symbol in prices else "No news.")

    page = (Path(__file__).parents[2] / "docs/heartbeat.md").read_text()
    with FakeServer(serve_market) as server:
        example = page.partition("## Example: a market watch")[2].replace(":8700", f":{server.port}")
        for name, content in re.findall(r"^`(\S+)`:\n\n```\w+\n(.*?)^```", example, re.M | re.S):
            harness.write_file(name, content)
        harness.configure_heartbeat(re.search(r"```toml\n(.*?)```", example, re.S)[1])
        assert harness.run_heartbeat(OK_REPLY) == "ok"
        prices["BTC"] = 94_100
        assert harness.run_heartbeat() == "unchanged"
        prices["BTC"] = 87_200
        tool_reply = build_tool_reply(("quote", {"symbol": "BTC"}), ("positions", {}))
        assert (
            harness.run_heartbeat(
                tool_reply, build_notify_reply("BTC is at $87,200, $1,200 above your stop-loss.")
            )
            == "done"
        )
        prompt, (quote, positions) = harness.last_prompt, harness.tool_results
        prices["BTC"] = 85_700
        assert [harness.run_heartbeat(), harness.run_heartbeat()] == ["ok", "unchanged"]
    assert "my stop-loss" in prompt and '\\"BTC\\": -5' in prompt and "No news." in prompt
    assert "87200" in quote and "BTC,long,0.4,86000" in positions
    assert "$1,200 above your stop-loss" in harness.deliver_messages()[0]
