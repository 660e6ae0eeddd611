"""The log patterns, mutes and deferred alerts that release 0.2.0 stored keep their effect."""

from contextlib import closing

import pytest
from released_state import SAVED_AT, load_state

from prefect_pulse.models.common.times import DAY, MINUTE
from prefect_pulse.models.logs import batch, carry_over, normalization
from prefect_pulse.store import Store, alerts, logs
from prefect_pulse.tasks.checks import ProbeContext
from prefect_pulse.tasks.checks.types.log import LogCheck


class UpgradedLogs:
    def __init__(self, home, store, tables):
        self.home, self.store, self.now = home, store, SAVED_AT
        self.samples = [row["sample"] for row in tables["log_kinds"] if row["check"] == "app"]

    def append_and_probe(self, *lines, name="app", after=2 * MINUTE):
        """Append `lines` to the log of the check `name`, probe, and return the new alerts."""
        self.now += after
        with (self.home.path / f"{name}.log").open("a") as file:
            file.writelines(f"{line}\nINFO next\n" for line in lines)
        LogCheck(path=f"{name}.log").run_probe(ProbeContext(name, self.now, self.home, self.store))
        with self.store.read_transaction() as db:
            return [alert for alert in alerts.list_pending(db) if alert.raised_at == self.now]


@pytest.fixture
def upgraded(home):
    tables = load_state(home, slack_url="http://127.0.0.1:1", llm_url="http://127.0.0.1:1")
    with closing(Store.open_and_migrate(home)) as store:
        yield UpgradedLogs(home, store, tables)


@pytest.fixture
def changed_normalization(monkeypatch):
    """Give every record a template that differs from the released one."""
    for module in (batch, carry_over):
        monkeypatch.setattr(
            module, "normalize_record", lambda record: f"{normalization.normalize_record(record)} changed"
        )


def test_known_pattern_notifies_only_new_target_and_level(upgraded):
    assert upgraded.append_and_probe(*upgraded.samples) == []
    new_alerts = upgraded.append_and_probe(
        "ERROR I/O error on /dev/sdb1, sector 8", "FATAL upstream 192.0.2.7:8080 timed out after 30s"
    )
    assert [(alert.transition, alert.part) for alert in new_alerts] == [
        ("level_raised", "9fd943d26057"),
        ("new_target", "c4fb5b5b5385"),
    ]


def test_frequent_pattern_learns_its_targets_for_one_day(upgraded):
    with upgraded.store.write_transaction() as db:
        db.execute(logs.log_patterns.update().values(count=500))
    lines = [f"ERROR connection to db{number}.example.com:5432 refused" for number in range(6)]
    assert upgraded.append_and_probe(*lines[:3]) == []
    assert upgraded.append_and_probe(*lines[:5], after=DAY / 2) == []
    assert [alert.quote for alert in upgraded.append_and_probe(*lines, after=DAY / 2)] == lines[5:]


@pytest.mark.usefixtures("changed_normalization")
def test_patterns_and_mutes_survive_changed_normalization(upgraded):
    assert upgraded.append_and_probe(*upgraded.samples) == []
    assert upgraded.append_and_probe("ERROR thumbnail cache is stale", after=30 * DAY) == []
    with upgraded.store.read_transaction() as db:
        assert [pattern.count for _, pattern in logs.list_muted(db)] == [3]


@pytest.mark.usefixtures("changed_normalization")
def test_journal_pattern_survives_changed_normalization(upgraded):
    with upgraded.store.read_transaction() as db:
        patterns = logs.list_patterns(db, "journal")
    assert carry_over.build_id_aliases(patterns, normalization.TemplateMiner()) == {
        normalization.compute_pattern_id("app | queue stalled changed", True): "313c12db277b"
    }


def test_deferred_record_is_listed(upgraded):
    (alert,) = upgraded.append_and_probe(name="flood")
    assert alert.summary.endswith("3 more records, such as")
    assert alert.quote == "ERROR wvolqov iwvlpot zyhhwut"
