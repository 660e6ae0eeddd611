import gzip
import json
from compression import zstd

import pytest

LOG = """\
2027-01-04 10:00:00 INFO started
2027-01-04 10:00:10 ERROR job 1 stalled password=hunter2
  at the second step
2027-01-04 10:00:50 ERROR disk gone
2027-01-04 10:30:00 ERROR job 2 stalled password=hunter2
2027-01-04 10:31:00 WARN pool low
2027-01-06 10:00:00 ERROR job 3 stalled password=hunter2
"""


def parse_messages(process):
    assert process.returncode == 0, process.stderr
    return [(message["brain"], message["lines"]) for message in map(json.loads, process.stdout.splitlines())]


@pytest.mark.parametrize(("name", "compressor"), [("app.log.gz", gzip), ("app.log.zst", zstd)])
def test_replay_batches_by_log_minute_and_stores_nothing(pulse, home, name, compressor):
    (home.path / name).write_bytes(compressor.compress(LOG.encode()))
    assert parse_messages(pulse("replay", name, "--json")) == [(True, [2, 4]), (False, [7])]
    assert [file.name for file in home.path.iterdir()] == [name]


def test_replay_prints_notifications_and_cost(pulse, home):
    (home.path / "app.log").write_text(LOG)
    output = pulse("replay", "app.log").stdout
    assert "job 1 stalled password=***" in output
    assert "Would report 2 patterns in 2 notifications, with 1 LLM call: about $" in output


def test_replay_uses_rules_of_check_matching_file(pulse, home):
    (home.path / "app.log").write_text(LOG)
    home.config.write_text('[checks.app]\ntype = "log"\npath = "*.log"\nignore = "job"\nmatch = "pool"')
    assert parse_messages(pulse("replay", "app.log", "--json")) == [(True, [4]), (True, [6])]
    assert "unknown log check 'ap'" in pulse("replay", "app.log", "--check", "ap").stderr


def test_replay_without_timestamps_uses_one_line_per_second(pulse, home):
    (home.path / "app.log").write_text("ERROR one\n" + "INFO fine\n" * 58 + "ERROR two\nERROR three")
    process = pulse("replay", "app.log", "--json")
    assert parse_messages(process) == [(True, [1, 60]), (True, [61])]
    assert "one line per second" in process.stderr


def test_replay_reports_unreadable_file(pulse):
    process = pulse("replay", "nowhere.log")
    assert (process.returncode, process.stderr) == (
        2,
        "nowhere.log can't be read: No such file or directory\n",
    )
