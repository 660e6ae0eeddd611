from fakes.server import FakeServer, Response
from fakes.slack import FakeSlack
from prefect_pulse.cli.incidents import list_incidents
from prefect_pulse.cli.status import status
from prefect_pulse.cli.why import why
from prefect_pulse.store import events
from prefect_pulse.store.notifications import outbox
from prefect_pulse.tasks.monitor import scheduler
from prefect_pulse.tasks.pipeline import AlertPipeline
from support.polling import wait_until
from support.simulation import build_http_checks


def test_related_checks_are_staggered_over_their_interval(configure, monkeypatch):
    runtime = configure(build_http_checks("a", "b", "c", extra='service = "shop"') + build_http_checks("d"))
    probe_times = {name: [] for name in "abcd"}
    monkeypatch.setattr(scheduler, "monotonic", lambda: now)

    def record_probe(runtime, name, check, saved_state, on_result):
        probe_times[name].append(now)
        finished.append((on_result, scheduler.build_timeout_result(name, check)))

    finished, now = [], 0
    monkeypatch.setattr(scheduler, "start_probe", record_probe)
    check_scheduler = scheduler.CheckScheduler(runtime, lambda result: None, lambda: None)
    check_scheduler.set_checks(runtime.resolved.checks)
    for now in range(1, 121):  # noqa: B007
        check_scheduler.run_iteration()
        while finished:
            on_result, result = finished.pop()
            on_result(result)
    assert probe_times == {"a": [1, 60, 120], "b": [1, 23, 83], "c": [1, 46, 106], "d": [1, 61]}


def test_log_error_probes_related_check_and_later_error_edits_post(configure, home, capsys):
    log = home.path / "app.log"
    log.write_text("")

    def append_line(line):
        with log.open("a") as stream:
            stream.write(f"{line}\nINFO request finished\n")

    def has_started():
        with runtime.store.read_transaction() as db:
            return events.find_events(db, types=["log.started"]) and site.requests

    def list_pending():
        with runtime.store.read_transaction() as db:
            return outbox.list_pending(db)

    with FakeServer(lambda _: Response("", 500 if log.read_text() else 200)) as site, FakeSlack() as slack:
        runtime = configure(
            f"{slack.to_toml()}\n"
            f'[checks.site]\ntype = "http"\nurl = "{site.url}"\nevery = "1h"\nservice = "shop"\n'
            '[checks.app-log]\ntype = "log"\npath = "app.log"\nevery = "1s"\nservice = "shop"\n'
        )
        pipeline = AlertPipeline(runtime)
        pipeline.start()
        try:
            wait_until(has_started, 30)
            append_line("ERROR OperationalError: connection refused")
            [notification] = wait_until(list_pending, 30)
            with runtime.store.write_transaction() as db:
                outbox.attach_diagnosis(db, notification.wake_id, None, notification.created_at)
            wait_until(slack.get_texts, 30)
            append_line("ERROR the payment queue is full")
            wait_until(lambda: "payment queue" in slack.get_texts()[0], 30)
        finally:
            pipeline.stop()
        assert len(slack.get_texts()) == 1
    assert notification.checks == ("site", "app-log")
    assert "connection refused" in notification.message.headline[:100]
    for print_report in (status, list_incidents):
        print_report()
        assert "Members: app-log" in capsys.readouterr().out
    why("site")
    assert "Probable cause: app-log: " in capsys.readouterr().out
