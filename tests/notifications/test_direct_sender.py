from datetime import timedelta

import pytest
import sqlalchemy as sa

from fakes.slack import FakeSlack
from prefect_pulse.store import alerts
from prefect_pulse.store.checks import states
from prefect_pulse.tasks.notifications import direct_sender
from prefect_pulse.tasks.notifications.direct_sender import DirectSender
from prefect_pulse.tasks.pipeline import AlertPipeline
from support.polling import wait_until


@pytest.fixture
def slack():
    with FakeSlack() as slack:
        yield slack


def test_unwritable_database_is_reported_directly_and_alerts_follow_recovery(
    configure, home, slack, monkeypatch
):
    monkeypatch.setattr(direct_sender, "GRACE_PERIOD", timedelta(0))
    monkeypatch.setattr(direct_sender, "POLL_INTERVAL_S", 0.05)
    (backup := home.path / "backup").write_text("data")
    runtime = configure(f'{slack.to_toml()}[checks.backup]\ntype = "file"\npath = "backup"\nevery = "0.2s"')
    pipeline, is_read_only = AlertPipeline(runtime), False

    @sa.event.listens_for(runtime.store._engine, "checkout")
    def set_query_only(connection, *_):
        connection.execute(f"PRAGMA query_only={int(is_read_only)}")

    def get_check_states():
        with runtime.store.read_transaction() as db:
            return states.get_states(db)

    pipeline.start()
    try:
        wait_until(get_check_states)  # otherwise the first failed write could be a healthy reading
        is_read_only = True
        backup.unlink()
        [text] = wait_until(slack.get_texts)
        assert "can't store its alerts" in text and "readonly" in text and "backup" in text
        is_read_only = False
        wait_until(
            lambda: "backup is failing" in str(slack.get_texts()) and "stored again" in str(slack.get_texts())
        )
    finally:
        is_read_only = False
        pipeline.stop()
    assert sum("can't store" in text for text in slack.get_texts()) == 1


def test_direct_sender_notifies_after_grace_period_and_for_each_new_failure(configure, slack, now):
    runtime, errors, failing_checks = configure(f"{slack.to_toml()}[checks]"), ["disk full"], []
    sender = DirectSender(runtime, lambda: errors[0], lambda: failing_checks)

    def count_messages_at(seconds):
        sender.check_outage(now + timedelta(seconds=seconds))
        return len(slack.messages)

    assert count_messages_at(0) == 0
    errors[0] = ""
    assert count_messages_at(5) == 0
    errors[0] = "disk full"
    assert [count_messages_at(seconds) for seconds in (10, 30)] == [1, 1]
    failing_checks.append("site")
    assert [count_messages_at(seconds) for seconds in (40, 70, 3600)] == [1, 2, 2]
    errors[0] = ""
    sender.check_outage(now + timedelta(hours=2))
    with runtime.store.read_transaction() as db:
        assert [alert.summary[:34] for alert in alerts.list_pending(db)] == [
            "Alerts are stored again, after 2 h"
        ]
