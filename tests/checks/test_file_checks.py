import os
from dataclasses import replace
from datetime import date
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given
from hypothesis import strategies as st

from prefect_pulse.models.common.checkboxes import iter_checkboxes, parse_deadline
from prefect_pulse.models.common.times import HOUR
from support.check_helpers import build_check, get_config_error, probe_fixture  # noqa: F401

NOTES = """\
- [ ] Renew the domain 📅 2027-01-03
* [x] Paid due: 2026-12-01
  1. [/] Started, due 2027-01-04
> - [ ] Quoted
- [-] Cancelled due:2026-01-01
- [a link](https://example.com)
````md
```
- [ ] An example due 2020-01-01
```
````
<!--
- [ ] Commented out
-->
- [ ]
+ [] No space
"""


def write_backup(probe, name, hours_old, size=2000):
    file = probe.home.path / name
    file.parent.mkdir(exist_ok=True)
    file.write_bytes(b"x" * size)
    os.utime(file, (0, (probe.now - hours_old * HOUR).timestamp()))


@pytest.mark.parametrize("content", [NOTES, "\ufeff" + NOTES.replace("\n", "\r\n")])
def test_overdue_task_is_warning(probe, content):
    (probe.home.path / "tasks.md").write_bytes(content.encode())
    reading = build_check("tasks").run_probe(probe)
    assert reading.status == "warn"
    assert reading.message == "4 open tasks, 1 overdue\n- Renew the domain 📅 2027-01-03"
    assert (reading.data["due_today"], reading.data["done"]) == (1, 2)


def test_task_is_due_until_midnight_in_configured_timezone(probe):
    (probe.home.path / "tasks.md").write_text("- [ ] Call due 2027-01-03")
    assert build_check("tasks").run_probe(replace(probe, zone=ZoneInfo("Pacific/Pago_Pago"))).status == "ok"


def test_only_default_tasks_file_may_be_missing(probe):
    assert build_check("tasks", path="tasks.md").run_probe(probe).status == "ok"
    assert build_check("tasks", path="todo.md").run_probe(probe).status == "unknown"


@pytest.mark.parametrize("path", ["notes", "notes/**/*.md", "[notes]"])
def test_tasks_are_collected_from_directory_or_glob(probe, path):
    directory = probe.home.path / path.partition("/")[0]
    for name in ("a.md", "deep/b.md", ".trash/c.md", "d.txt"):
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text("- [ ] Task")
    assert build_check("tasks", path=path).run_probe(probe).data["open"] == 2


def test_oversized_tasks_file_is_rejected(probe):
    with (probe.home.path / "tasks.md").open("wb") as file:
        file.truncate(10_000_001)
    assert build_check("tasks").run_probe(probe).cause == "too large"


@pytest.mark.parametrize(
    "text",
    [
        *("due:2027-01-05", "(Due 2027/1/5)", "@due(2027-01-05 14:00)", "[due:: 2027-01-05]", "@2027-01-05"),
        *("⏳ 2026-01-01 📅 2027-01-05", "🗓️2027-01-05", "**Due:** [[2027-01-05]]", "by 5 Jan 2027"),
        *("DEADLINE: <2027-01-05 Tue>", "due on Tuesday, January 5th, 2027", "due date: 05.01.2027"),
    ],
)
def test_parse_deadline_accepts_supported_formats(text):
    assert parse_deadline(f"Pay {text}")[0] == date(2027, 1, 5)


@pytest.mark.parametrize(
    "text", ["Notes of 2027-01-05", "due 2027-02-30", "standby 2027-01-05", "due 1/5/2027"]
)
def test_parse_deadline_rejects_invalid_or_ambiguous_dates(text):
    assert parse_deadline(text)[0] is None


@given(
    st.lists(st.sampled_from(["- [ ] ", "```", "\n", "due ", "2027-", "1-", "99", "<!--", "é", " ", "May "]))
)
def test_iter_checkboxes_yields_at_most_one_per_line(pieces):
    text = "".join(pieces)
    lines = [box.line for box in iter_checkboxes(text)]
    assert lines == sorted(set(lines)) and len(lines) <= text.count("- [ ]")


@pytest.mark.parametrize("path", ["dumps", "dumps/*.gz"])
def test_file_check_uses_newest_match(probe, path):
    check = build_check("file", path=path, max_age="26h", min_size="1 kB")
    assert check.run_probe(probe).cause == "missing"
    write_backup(probe, "dumps/old.gz", 30)
    assert check.run_probe(probe).message.endswith("old.gz is 1 d 6 h old, expected at most 1 d 2 h")
    write_backup(probe, "dumps/new.gz", 2)
    assert check.run_probe(probe).status == "ok"
    write_backup(probe, "dumps/empty.gz", 1, size=0)
    assert check.run_probe(probe).message.endswith("empty.gz has 0 bytes, expected at least 1.0 kB")


def test_growing_file_is_exempt_from_min_size(probe):
    causes = []
    for size in (10, 20, 20):
        write_backup(probe, "dump", 0, size)
        causes.append(build_check("file", path="dump", min_size="1 MB").run_probe(probe).cause)
    assert causes == ["too small", "", "too small"]


def test_file_with_future_mtime_fails(probe):
    write_backup(probe, "dump", -100)
    assert build_check("file", path="dump", max_age="1d").run_probe(probe).cause == "dated in the future"


def test_file_size_limits_are_parsed_and_applied(probe):
    write_backup(probe, "dump", 0)
    assert build_check("file", path="dump", max_size="1KiB").run_probe(probe).cause == "too large"
    assert [build_check("file", path="a", min_size=size).min_size for size in (5, "10 MB", "1.5g")] == [
        5,
        1e7,
        1.5e9,
    ]
    for invalid in ("1,5 GB", "-1", "10 parsecs", True):
        assert "is not a size" in get_config_error("file", path="a", min_size=invalid)


@pytest.mark.parametrize(("encoding", "cause"), [("utf-16", "overdue tasks"), ("utf-16-le", "not text")])
def test_tasks_file_is_decoded_by_bom(probe, encoding, cause):
    (probe.home.path / "tasks.md").write_text(NOTES, encoding)
    assert build_check("tasks").run_probe(probe).cause == cause


def test_task_with_ambiguous_date_is_warning(probe):
    (probe.home.path / "tasks.md").write_text("- [ ] Pay due 1/5/2020")
    reading = build_check("tasks").run_probe(probe)
    assert (reading.status, reading.cause) == ("warn", "ambiguous dates") and "Pay" in reading.message
