import json
import sys
from datetime import date

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from prefect_pulse.blocks.collectors.errors import (
    CollectorError,
    CollectorTimeoutError,
    MissingDependencyError,
    TransientError,
)
from prefect_pulse.models.briefing.item_parser import parse_items
from prefect_pulse.models.briefing.items import BriefingItem
from prefect_pulse.models.common.base import PulseError
from support.collector_helpers import BERLIN, TODAY, list_titles, run_collector
from support.polling import wait_until


@pytest.fixture
def collect_output(home):
    def collect_output(output, **settings):
        home.resolve_path("output").write_text(output if isinstance(output, str) else json.dumps(output))
        return run_collector(home, "command", command="cat output", **settings)

    return collect_output


def test_command_parses_open_taskwarrior_tasks(collect_output):
    invoice = {
        "id": 2,
        "uuid": "u-1",
        "description": "Send the invoice",
        "status": "pending",
        "due": "20270104T230000Z",
        "start": "20270103T090000Z",
        "priority": "H",
        "project": "work",
        "annotations": [{"entry": "20270101T000000Z", "description": "ask Ana"}],
    }
    others = [{"description": status, "status": status} for status in ("completed", "deleted", "recurring")]
    others.append({"description": "later", "status": "pending", "wait": "20270201T000000Z"})
    result = collect_output([invoice, *others])
    assert result.items == (
        BriefingItem(
            id="u-1",
            kind="task",
            title="Send the invoice",
            detail="ask Ana",
            where="work",
            due=date(2027, 1, 5),
            priority="high",
        ),
    )
    assert not result.warnings


@pytest.mark.parametrize(
    "output",
    [
        "One\r\n\r\n[2] Two\r\n",
        '\ufeff["One", "[2] Two"]',
        '{"Title": "One"}\n{"name": "[2] Two"}\n',
        '{"total": 2, "results": [{"content": "One"}, {"subject": "[2] Two"}]}',
        "- [ ] One\n- [x] Done\n\x1b[31m[2] Two\x1b[0m",
    ],
)
def test_command_parses_lines_and_json_variants(collect_output, output):
    assert list_titles(collect_output(output)) == ["One", "[2] Two"]


@pytest.mark.parametrize("output", ["", "\n", "[]", "[\n]\n", "null", '{"items": []}'])
def test_empty_output_yields_no_items(collect_output, output):
    assert collect_output(output).items == ()


def test_item_ids_are_order_independent_and_keep_duplicates(collect_output):
    first, second = collect_output("a\nb"), collect_output("c\nb\na\na")
    assert {item.id for item in first.items} < {item.id for item in second.items}
    assert len(second.items) == 4


@pytest.mark.parametrize(
    "due",
    ["2027-01-05", "2027-01-04T23:30:00z", "2027-01-05 09:00", "5 Jan 2027", 1799139600, "1799139600000"],
)
def test_due_date_uses_user_time_zone(collect_output, due):
    assert collect_output([{"title": "Tax", "dueDate": due}]).items[0].due == date(2027, 1, 5)


def test_entry_with_start_and_end_is_event(collect_output):
    timed, all_day = collect_output(
        [
            {"title": "Call", "start": "2027-01-04T08:00Z", "end": "2027-01-04 10:00"},
            {"title": "Fair", "kind": "Event", "start": "2027-01-04"},
        ]
    ).items
    assert (timed.kind, timed.start.hour, timed.end.hour, timed.all_day) == ("event", 9, 10, False)
    assert (all_day.all_day, all_day.end.day) == (True, 5)


@pytest.mark.parametrize(
    "start",
    [
        *("15.01.2027 15:00", "2027/01/15 15:00:00", "1/15/2027 3:00 PM", "15/01/2027, 15:00"),
        *("15 Jan 2027 3pm", "January 15, 2027 at 3 p.m.", "15-Jan-2027 14:00 UTC"),
        "Fri, 15 Jan 2027 09:00:00 -0500",
    ],
)
def test_parse_items_accepts_date_formats_with_time(start):
    [item] = parse_items([{"title": "Call", "start": start}], "event", TODAY, BERLIN)
    assert item.start.isoformat() == "2027-01-15T15:00:00+01:00"


@pytest.mark.parametrize("start", ["15 Jan 2027 after lunch", "15 Jan 2027 15:00 EST", "soon"])
def test_invalid_time_warns_and_is_not_all_day(start):
    warning, item = parse_items([{"title": "Call", "start": start}], "event", TODAY, BERLIN)
    assert start in warning and not item.all_day


def test_done_flag_accepts_numbers_and_words(collect_output):
    flags = [1, "TRUE", "yes", 0, "false", None]
    assert list_titles(collect_output([{"title": str(value), "done": value} for value in flags])) == [
        "0",
        "false",
        "None",
    ]


def test_ambiguous_date_in_line_warns(collect_output):
    assert "Entry 2: '1/2/2027' could be" in collect_output("Rent\nTax due 1/2/2027").warnings[0]


def test_invalid_entry_warns_and_keeps_others(collect_output):
    result = collect_output([{"title": "Tax", "due": "01/02/2027"}, {"colour": "red"}, *[7] * 20])
    assert [(item.title, item.due) for item in result.items] == [("Tax", None)]
    assert "'01/02/2027' could be 2 January or 1 February" in result.warnings[0]
    assert "has no title, only colour" in result.warnings[1]
    assert result.warnings[-1] == "And 12 more warnings."


@pytest.mark.parametrize(
    ("output", "reason"),
    [
        ('[{"title": "One"},\n{"ti', "invalid JSON.* line 2"),
        ("[" * 100_000, "invalid JSON"),
        ('{"error": "forbidden"}', "has no title, only error"),
        ('Syncing\n[\n{"title": "One"}\n]', "contains JSON, but starts with 'Syncing'"),
    ],
    ids=["truncated", "nested", "untitled", "banner"],
)
def test_invalid_output_raises_error(collect_output, output, reason):
    with pytest.raises(CollectorError, match=reason):
        collect_output(output)


KEYS = st.sampled_from(["title", "id", "kind", "due", "start", "end", "wait", "url", "priority", "date"])
SCALARS = (
    st.none() | st.integers() | st.floats() | st.text(max_size=9) | st.dates().map(str) | st.just("event")
)


@given(st.lists(st.dictionaries(KEYS, SCALARS | st.lists(SCALARS) | st.dictionaries(KEYS, SCALARS))))
def test_arbitrary_json_yields_unique_ids_or_error(entries):
    try:
        ids = [
            value.id
            for value in parse_items(entries, "task", TODAY, BERLIN)
            if isinstance(value, BriefingItem)
        ]
    except PulseError as error:
        assert "has no title" in str(error)
    else:
        assert len(ids) == len(set(ids))


@pytest.mark.parametrize(
    ("command", "error_class", "reason"),
    [
        ("no-such-program export", MissingDependencyError, "no-such-program is not installed"),
        (["sh", "-c", "no-such-program"], MissingDependencyError, "not found"),
        (["sh", "-c", "echo half; echo no $PIN >&2; exit 3"], TransientError, r"exited with 3: no \*\*\*$"),
        ("head -c 20000001 /dev/zero", CollectorError, "limit of 20 MB"),
    ],
)
def test_command_failure_maps_to_error_class(home, command, error_class, reason):
    with pytest.raises(CollectorError, match=reason) as failure:
        run_collector(home, "command", command=command, secrets={"PIN": "a-private-pin"})
    assert type(failure.value) is error_class


def test_hanging_command_is_killed(home):
    with pytest.raises(CollectorTimeoutError):
        run_collector(home, "command", command=["sh", "-c", "echo $$ > pid; exec sleep 60"], timeout="500ms")
    wait_until(lambda: not psutil.pid_exists(int(home.resolve_path("pid").read_text())))


@pytest.fixture
def collect_function(home, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))

    def collect_function(source, **settings):
        home.resolve_path("my_source.py").write_text(source)
        return run_collector(home, "python", **{"function": "my_source:items"} | settings)

    yield collect_function
    sys.modules.pop("my_source", None)


@pytest.mark.parametrize(
    "source",
    [
        "def items(): return [{'title': '2027-01-04'}]",
        "def items(context): yield str(context.day)",
        "async def items(): return '2027-01-04'",
        "async def items(): yield '2027-01-04'",
    ],
)
def test_function_can_return_or_yield(collect_function, source):
    assert list_titles(collect_function(source)) == ["2027-01-04"]


def test_infinite_generator_stops_at_max_items(collect_function):
    result = collect_function("def items():\n while True: yield 'again'", max_items=3)
    assert len(result.items) == 3
    assert "max_items" in result.warnings[0]


@pytest.mark.parametrize(
    ("source", "error_class", "reason"),
    [
        ("import no_such_library", MissingDependencyError, "needs the module no_such_library"),
        ("def items(): import no_such_library", MissingDependencyError, "needs the module no_such_library"),
        ("def items(): raise ConnectionError('reset')", TransientError, "reset"),
        ("def items(): raise KeyError('token=abc123')", CollectorError, r"KeyError: 'token=\*\*\*"),
        ("def items(): raise SystemExit(2)", CollectorError, "SystemExit"),
        ("def other(): pass", CollectorError, "load"),
        ("import time\ndef items(): time.sleep(5)", CollectorTimeoutError, "timeout"),
    ],
)
def test_function_failure_maps_to_error_class(collect_function, source, error_class, reason):
    with pytest.raises(CollectorError, match=reason) as failure:
        collect_function(source, timeout="100ms" if error_class is CollectorTimeoutError else "1m")
    assert type(failure.value) is error_class


def test_mistyped_module_is_not_missing_dependency(collect_function):
    with pytest.raises(CollectorError, match="its module belongs in") as failure:
        collect_function("", function="my_sauce:items")
    assert type(failure.value) is CollectorError


def test_markdown_structure_is_not_an_item(collect_output):
    output = collect_output("Today\n=====\n## Meetings\n- Call Ana\n***\n#12 Fix login\n---\n- [ ] Pay\n")
    assert (list_titles(output), output.warnings) == (["Call Ana", "#12 Fix login", "Pay"], ())


def test_closed_subtask_does_not_hide_its_entry(collect_output):
    assert list_titles(collect_output(["Move\n- [x] Pack"])) == ["Move - [x] Pack"]


@pytest.mark.parametrize(
    ("output", "expected_warning"),
    [
        ({"items": ["a"], "has_more": True}, "next page"),
        ({"items": ["a"], "errors": ["shard 2 failed"]}, "shard 2 failed"),
        ({"name": "Inbox", "items": ["a"]}, "nested items"),
        ([{"title": "a", "kind": "event"}], "without a start"),
        ("word " * 1100 + "due 2027-01-31", "first 5,000 characters"),
        ("a\0b\0", "not valid UTF-8"),
    ],
    ids=["page", "error", "nested", "start", "long", "encoding"],
)
def test_partly_read_output_warns(collect_output, output, expected_warning):
    (warning,) = collect_output(output).warnings
    assert expected_warning in warning


def test_next_page_that_follows_does_not_warn(collect_output):
    assert not collect_output('{"items": ["a"], "next": 2}\n{"items": ["b"], "next": null}').warnings


@pytest.mark.parametrize("output", [{"error": "expired", "items": []}, {"errors": ["expired"]}])
def test_reported_error_without_entries_is_a_failure(collect_output, output):
    with pytest.raises(CollectorError, match="expired"):
        collect_output(output)


def test_output_only_on_standard_error_warns(home):
    output = run_collector(home, "command", command=["sh", "-c", "echo not signed in >&2"])
    assert output.warnings == ("sh printed only to standard error: not signed in",)
