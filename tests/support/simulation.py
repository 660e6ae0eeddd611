"""Drives the real recorder and triage on a simulated clock."""

from datetime import timedelta
from ipaddress import IPv4Address
from zlib import crc32

from prefect_pulse.models.brain.diagnosis_requests import DiagnosisRequest
from prefect_pulse.models.checks.readings import Reading, Status
from prefect_pulse.models.notifications.notification import Notification, Purpose
from prefect_pulse.store import events
from prefect_pulse.store.brain import diagnosis_requests
from prefect_pulse.store.database.schema import load_all
from prefect_pulse.store.notifications import outbox
from prefect_pulse.tasks.monitor.probe import ProbeResult, evaluate_conditions
from prefect_pulse.tasks.monitor.recorder import IncidentRecorder
from prefect_pulse.tasks.triage import run_triage


def build_http_checks(*names, extra=""):
    """Return the TOML of checks that share no port, so that only `extra` can relate them."""
    return "".join(
        f'[checks.{name}]\ntype = "http"\nurl = "http://{_get_loopback_host(name)}:1/"\n{extra}\n'
        for name in names
    )


def _get_loopback_host(name):
    return IPv4Address("127.0.0.2") + crc32(name.encode()) % 2**23


class Simulation:
    def __init__(self, runtime, now):
        self.runtime, self.now = runtime, now
        self.restart_recorder()

    def restart_recorder(self):
        self.recorder = IncidentRecorder(self.runtime)

    def probe_once(self, **readings):
        """Record one probe of each named check. A value is a `Reading` or a status."""
        resolved = self.runtime.resolved
        results: list[ProbeResult] = [
            evaluate_conditions(
                name, resolved.checks[name], _to_reading(value), resolved.conditional_tasks, self.now
            )
            for name, value in readings.items()
        ]
        self.recorder.record_results(results)
        self.advance_clock(seconds=2)

    def probe_until_confirmed(self, **readings):
        """Record enough probes to confirm the readings, then advance the clock to a full minute."""
        for _ in range(3):
            self.probe_once(**readings)
            self.advance_clock(seconds=8)
        self.advance_clock(seconds=30)

    def advance_clock(self, **duration):
        self.now += timedelta(**duration)
        run_triage(self.runtime, self.now)

    @property
    def notifications(self):
        with self.runtime.store.read_transaction() as db:
            return load_all(db, Notification, outbox.notifications.select().order_by("id"))

    @property
    def titles(self):
        """The titles of the alert notifications, without the cause that follows the colon."""
        return [notification.message.title.partition(": ")[0] for notification in self.alert_notifications]

    @property
    def alert_notifications(self):
        return [notification for notification in self.notifications if notification.purpose is Purpose.ALERT]

    @property
    def diagnosis_requests(self):
        with self.runtime.store.read_transaction() as db:
            return load_all(db, DiagnosisRequest, diagnosis_requests.requests.select().order_by("id"))

    def find_events(self, *types):
        with self.runtime.store.read_transaction() as db:
            return events.find_events(db, types=types)


def _to_reading(value):
    return value if isinstance(value, Reading) else Reading(status=Status(value), message=f"it is {value}")
