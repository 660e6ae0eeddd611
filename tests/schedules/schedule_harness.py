"""A Pulse home with a simulated clock and a fake LLM."""

from contextlib import contextmanager

import time_machine

from fakes.anthropic import FakeAnthropic
from prefect_pulse.models.checks.readings import Reading, Status
from prefect_pulse.models.notifications.notification import Purpose
from prefect_pulse.tasks.brain.diagnosis import list_pending_requests, run_diagnosis
from support.simulation import Simulation


def make_warning_reading(message, cause="", **data):
    return Reading(status=Status.WARN, message=message, cause=cause, data=data)


def make_ok_reading(message="fine", **data):
    return Reading(status=Status.OK, message=message, data=data)


@contextmanager
def open_harness_factory(configure, now):
    with FakeAnthropic() as model, time_machine.travel(now, tick=False) as clock:

        def create_harness(toml, brain=""):
            """Return a harness for `toml`. With `brain=None`, no LLM is configured."""
            table = f'[brain]\nbase_url = "{model.url}"\napi_key = "{model.key}"\n{brain}'
            runtime = configure(f'timezone = "UTC"\n{toml}\n{"" if brain is None else table}')
            return ScheduleHarness(runtime, now, clock, model)

        yield create_harness


class ScheduleHarness(Simulation):
    def __init__(self, runtime, now, clock, model):
        super().__init__(runtime, now)
        self.clock, self.model = clock, model

    def advance_clock(self, **duration):
        super().advance_clock(**duration)
        self.recorder.flush_states()
        self.clock.move_to(self.now)

    def run_diagnoses(self):
        for wake_id in list_pending_requests(self.runtime):
            run_diagnosis(self.runtime, wake_id)

    @property
    def briefings(self):
        return [
            notification for notification in self.notifications if notification.purpose is Purpose.BRIEFING
        ]

    @property
    def briefing_texts(self):
        return [notification.message.to_plain_text() for notification in self.briefings]

    @property
    def prompts(self):
        return [call["messages"][0]["content"] for call in self.model.calls]
