from datetime import timedelta

import pytest
from peer_harness import FakeAgent, run_hub, write_registry

from fakes.slack import FakeSlack
from prefect_pulse.blocks.channels.base import DeliveryError
from prefect_pulse.models.common.times import SECOND, get_utc_now
from prefect_pulse.models.config.settings import Config
from prefect_pulse.models.failover import select_failover_channel
from prefect_pulse.models.notifications.notification import (
    Message,
    MessageSection,
    Notification,
    NotificationState,
)
from prefect_pulse.store.notifications import outbox
from prefect_pulse.tasks.brain.check_tools import build_dry_probe
from prefect_pulse.tasks.notifications.dispatcher import deliver_pending
from prefect_pulse.tasks.notifications.sender import NotificationSender
from support.polling import wait_until

TOML = '[checks.attic]\ntype = "peer"\n[channels.out]\ntype = "peer"\npeer = "attic"\n'


def build_notification(title, **fields):
    message = Message(
        title=title, severity="critical", sections=[MessageSection(text="password=hunter2hunter2")]
    )
    times = {"created_at": get_utc_now(), "not_before": get_utc_now()}
    return Notification(key=title, channel="out", purpose="alert", message=message, **times, **fields)


def probe_peer(runtime):
    return runtime.resolved.checks["attic"].run_probe(build_dry_probe(runtime, "attic"))


def test_alert_for_offline_peer_fails_over_and_is_delivered_once(home, configure, monkeypatch):
    write_registry(home, attic={})
    with FakeSlack() as slack:
        runtime = configure(TOML + slack.to_toml())
        assert (probe_peer(runtime).status, probe_peer(runtime).cause) == ("unknown", "no hub")
        with run_hub(home):
            assert (probe_peer(runtime).status, probe_peer(runtime).cause) == ("critical", "unreachable")
            with pytest.raises(DeliveryError, match="attic is not connected"):
                runtime.resolved.get_channel("out").verify_settings()
            with runtime.store.write_transaction() as db:
                first = outbox.enqueue_notification(db, build_notification("web is down", wake_id=1))
            monkeypatch.setattr(
                "prefect_pulse.models.notifications.channel_queue.FAILOVER_DELAY", timedelta()
            )
            NotificationSender(runtime, "out").send_next()
            assert [notification.channel for notification in deliver_pending(runtime, SECOND / 2)] == ["out"]
            assert "attic is unreachable" in str(slack.messages)

            with runtime.store.write_transaction() as db:
                outbox.attach_diagnosis(
                    db, 1, MessageSection(heading="Likely cause", text="the disk is full"), get_utc_now()
                )
                outbox.enqueue_notification(db, build_notification("web is back", parent_id=first))
            monkeypatch.setattr("prefect_pulse.tasks.notifications.sender.LATE_THRESHOLD", timedelta())
            with FakeAgent(home, "attic") as attic:
                assert (
                    probe_peer(runtime).status == "ok"
                    and runtime.resolved.get_channel("out").verify_settings()
                )
                assert deliver_pending(runtime, 20 * SECOND) == []
    alert, diagnosis, recovery = (envelope["payload"] for envelope in attic.received)
    assert (alert["body"], alert["severity"]) == ("web is down\n\npassword=***", "critical")
    assert "url" not in alert
    assert diagnosis["body"] == "web is down\n\nLikely cause\nthe disk is full"
    assert recovery["subject"] == "web is back"
    assert len({envelope["conversationId"] for envelope in attic.received}) == 1
    with runtime.store.read_transaction() as db:
        assert outbox.get_notification(db, first).state is NotificationState.SENT


def test_missing_registry_or_peer_is_permanent_error(home, configure):
    runtime = configure(TOML)
    assert probe_peer(runtime).cause == "no registry"
    for expected_error in ("agent-registry.json not found", "no peer 'attic'.*atic"):
        with pytest.raises(DeliveryError, match=expected_error) as caught:
            runtime.resolved.get_channel("out").post_message(Message(title="hello"))
        assert caught.value.permanent
        write_registry(home, atic={})


def test_module_notification_does_not_fail_over_to_peer():
    config = Config.parse_toml(f'{TOML}[channels.ops]\ntype = "slack"\n[modules.fleet]'.encode())
    undeliverable = {
        name: build_notification("x", checks=[name]).model_copy(update={"channel": "ops"})
        for name in ("web", "fleet")
    }
    assert [
        select_failover_channel(config, [notification], {"ops"}) for notification in undeliverable.values()
    ] == [
        "out",
        "terminal",
    ]


def test_peer_receives_url_in_body_and_payload(home, configure):
    write_registry(home, attic={})
    channel, url = configure(TOML).resolved.get_channel("out"), "https://pulse.example.org/incidents/1"
    with run_hub(home), FakeAgent(home, "attic") as attic:
        channel.post_message(Message(title="web is down", url=url))
        wait_until(lambda: attic.received)
    payload = attic.received[0]["payload"]
    assert (payload["body"], payload["url"]) == (f"web is down\n\n{url}", url)


def test_alert_does_not_fail_over_to_peer_with_restricted_checks():
    config = Config.parse_toml(
        f'{TOML}[channels.ops]\ntype = "slack"\n[peers.attic]\nchecks = "web"'.encode()
    )
    notification = build_notification("x", checks=["web"]).model_copy(update={"channel": "ops"})
    assert select_failover_channel(config, [notification], {"ops"}) == "terminal"
