import json
import re
from datetime import timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st

from prefect_pulse.models.brain.transcript import ToolRequest
from prefect_pulse.models.checks.readings import Reading
from prefect_pulse.models.common.times import get_utc_now
from prefect_pulse.models.notifications.notification import Message, MessageSection
from prefect_pulse.store import events
from prefect_pulse.store.briefing.state import BRIEFING_VARIANTS, LATEST_BRIEFING
from prefect_pulse.store.notifications import history
from prefect_pulse.tasks.mcp_server.provider import PulseToolProvider
from prefect_pulse.tasks.notifications.enqueue import enqueue_report
from prefect_pulse.tasks.read_tools.catalogue import build_read_tools
from prefect_pulse.tasks.read_tools.output import format_offset_page
from prefect_pulse.tasks.tools.tool import MAX_OUTPUT_LENGTH, execute_tool
from support.simulation import Simulation, build_http_checks


def call_tool(runtime, name, /, include_private=False, **arguments):
    tools = {tool.name: tool for tool in build_read_tools(runtime, include_private=include_private)}
    return execute_tool(tools, ToolRequest(id="1", name=name, input=arguments)).text


def read_all_pages(runtime, name, /, **arguments):
    """Return the records of every page, and the number of pages."""
    records, page_count = [], 0
    while True:
        page = [json.loads(line) for line in call_tool(runtime, name, **arguments).splitlines()]
        records, page_count = records + page, page_count + 1
        if not (match := re.search(r"(\w+)=(\d+)", page[-1].get("truncated", ""))):
            return records, page_count
        arguments[match[1]] = int(match[2])


def start_simulation(configure, names):
    return Simulation(configure(build_http_checks(*names)), get_utc_now() - timedelta(minutes=30))


def test_status_pages_list_each_check_once_and_report_staleness(configure):
    names = [f"c{index:03}" for index in range(120)]
    simulation = start_simulation(configure, names)
    simulation.probe_once(**dict.fromkeys(names, "ok"))
    records, page_count = read_all_pages(simulation.runtime, "get_status")
    assert page_count > 1 and [record["check"] for record in records if "check" in record] == names
    assert records[0]["checks"] == {"stale": 120} and "not running" in records[0]["stale"]
    assert records[1]["condition"] == "stale" and records[1]["last_status"] == "ok"
    assert '"matching":10' in call_tool(simulation.runtime, "get_status", match="C11")
    assert '"matching":0' in call_tool(simulation.runtime, "get_status", condition="ok")
    assert '"uptime"' in call_tool(simulation.runtime, "get_status", check="c007")


def test_incidents_are_filtered_and_explained(configure):
    simulation = start_simulation(configure, ["shop", "wiki"])
    runtime, failure = (
        simulation.runtime,
        Reading(status="error", message="HTTP 503", metrics={"latency_ms": 7}),
    )
    simulation.probe_until_confirmed(shop=failure)
    simulation.advance_clock(minutes=10)
    simulation.probe_until_confirmed(shop="ok", wiki=failure)

    def list_checks(**arguments):
        return [record["check"] for record in read_all_pages(runtime, "list_incidents", **arguments)[0][1:]]

    assert list_checks() == ["wiki", "shop"]
    assert list_checks(open_only=True) == list_checks(since="1m") == ["wiki"]
    assert list_checks(before_id=2) == list_checks(check="shop") == ["shop"]
    records, _ = read_all_pages(runtime, "get_incident", id=1)
    assert records[1]["state"] == "closed" and records[1]["message"] == "HTTP 503"
    assert {"alert.opened", "alert.recovered"} <= {record.get("type") for record in records}
    assert any("delivery" in record for record in records)
    assert "Incident #2 is open" in call_tool(runtime, "explain", name="2")
    simulation.recorder.flush_states()
    assert "latency_ms" in call_tool(runtime, "get_metric_history", check="shop")
    for name in ("list_incidents", "list_events", "get_status", "get_metric_history"):
        assert "shop" in call_tool(runtime, name, check="shpo")
    assert call_tool(runtime, "get_incident", id=9) == "there is no incident #9"


def test_event_pages_are_complete_and_omit_data(configure):
    runtime = configure("[checks]")
    with runtime.store.write_transaction() as db:
        for index in range(130):
            events.add_event(db, "digest.done", "report", f"run {index}", get_utc_now(), text="report body")
    records, page_count = read_all_pages(runtime, "list_events", type="digest")
    assert [record["text"] for record in records if "text" in record] == [f"run {n}" for n in range(130)][
        ::-1
    ]
    assert page_count == 3 and "report body" not in str(records)
    assert call_tool(runtime, "list_events", type="alert") == "No event matches."
    assert "expected a time" in call_tool(runtime, "list_events", since="last night")


def test_events_are_filtered_by_period(configure):
    runtime, now = configure("[checks]"), get_utc_now()
    with runtime.store.write_transaction() as db:
        for age_h in range(200, 0, -1):
            events.add_event(db, "upkeep.done", "upkeep", str(age_h), now - timedelta(hours=age_h))
    records, _ = read_all_pages(runtime, "list_events", since="90h 30m", until="20h 30m")
    assert [int(record["text"]) for record in records if "text" in record] == list(range(21, 91))
    assert call_tool(runtime, "list_events", until="30d") == "No event matches."


@pytest.mark.parametrize("has_variants", [True, False])
def test_private_briefing_items_need_include_private(configure, has_variants):
    runtime = configure("[checks]\n[briefing]\nprivate_in_ui = true")
    with runtime.store.write_transaction() as db:
        LATEST_BRIEFING.put(db, (get_utc_now() - timedelta(days=3), "- Dentist"))
        if has_variants:
            BRIEFING_VARIANTS.put(db, ("- 1 private item", "- Dentist"))
    text = call_tool(runtime, "get_briefing")
    assert "Dentist" not in text and "private item" in text and '"stale"' in text
    assert "Dentist" in call_tool(runtime, "get_briefing", include_private=True)


def test_log_search_masks_secrets_of_channels(configure):
    runtime = configure("""
        [checks.app]
        type = "log"
        path = "app.log"
        [channels.ops]
        type = "slack"
        token = "xoxb-opaque"
        channel = "#ops"
        [brain]
        api_key = "unpatterned-55120"
    """)
    (runtime.home.path / "app.log").write_text("INFO started\nERROR rejected unpatterned-55120\n")
    provider = PulseToolProvider(lambda: runtime, list)
    text, is_error = provider.call_tool("search_logs", {"check": "app", "text": "rejected"})
    assert not is_error and text.endswith("ERROR rejected ***")


@given(st.lists(st.integers(1, 7000), max_size=12))
def test_pages_are_bounded_and_cover_every_line(lengths):
    lines = [f"{index} {'-' * length}" for index, length in enumerate(lengths)]
    offset, indexes = 0, []
    while offset is not None:
        page = format_offset_page(lines, offset, header="header")
        assert len(page) <= MAX_OUTPUT_LENGTH
        indexes += map(int, re.findall(r"^(\d+) ", page, re.MULTILINE))
        offset = int(match[1]) if (match := re.search(r"offset=(\d+)", page)) else None
    assert indexes == list(range(len(lines)))


def test_notifications_are_searched_in_every_field_across_pages(configure, monkeypatch):
    runtime = configure("[checks]")
    section = MessageSection(heading="Straße", text='a "quoted" path', quote="C:\\data")
    messages = [Message(title="Oldest", sections=(section,), footer="host"), *[Message(title="x")] * 120]
    with runtime.store.write_transaction() as db:
        for index, message in enumerate(messages):
            enqueue_report(runtime, db, f"r{index}", message, runtime.config.main_channel, scheduled=False)
    for text in ("STRASSE", '"quoted" path', "c:\\data", "Oldest\n\nStraße", "host"):
        assert [
            record["about"] for record in read_all_pages(runtime, "list_notifications", text=text)[0]
        ] == [["r0"]]
    assert call_tool(runtime, "list_notifications", text="path quoted") == "No recent notification matches."
    monkeypatch.setattr(history, "MAX_SCANNED_ROWS", 100)
    before_id = int(re.search(r"before_id=(\d+)", call_tool(runtime, "list_notifications", text="Oldest"))[1])
    last_page = call_tool(runtime, "list_notifications", text="Oldest", before_id=before_id)
    assert "Oldest" in last_page and "before_id" not in last_page


def test_explain_knows_unused_actions_and_mcp_servers(configure):
    runtime = configure("""
        [checks.disk]
        type = "disk"
        [actions.clean]
        command = ["true"]
        checks = ["disk"]
        [mcp.git]
        command = ["false"]
        tools = ["git_log"]
    """)
    assert "offered by incidents of disk" in call_tool(runtime, "explain", name="clean")
    assert "The MCP server git" in call_tool(runtime, "explain", name="git")
    assert call_tool(runtime, "explain", name=7).endswith("(in `name`)")
