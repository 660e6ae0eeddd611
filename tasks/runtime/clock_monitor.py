"""Watches the wall clock, and corrects the stored times when it is set back."""

import socket
from datetime import timedelta

from ...models.common.clock import CLOCK_TOLERANCE, ClockSample
from ...models.common.times import MINUTE, format_duration
from ...models.deployment_names import PULSE
from ...store import Store, clock, events

POLL_INTERVAL_S = 2.0
SAMPLE_INTERVAL = MINUTE
"""How often a sample is stored. It bounds the error of a step that is measured across a reboot."""


class ClockMonitor:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._sample: ClockSample | None = None
        self._needs_correction = True
        """Set at the start and after a step, since work in flight may still store a time from before it."""

    def check_clock(self) -> float:
        """Store a sample if one is due or the clock was stepped. Return the seconds until the next call."""
        current, previous = ClockSample.read_clocks(), self._sample
        if (
            previous is None
            or abs(current.get_step(previous)) > CLOCK_TOLERANCE
            or current.time - previous.time >= SAMPLE_INTERVAL
        ):
            self._store_sample()
        return POLL_INTERVAL_S

    def _store_sample(self) -> None:
        host = socket.gethostname()
        with self._store.write_transaction() as db:
            sample, stored = ClockSample.read_clocks(), clock.CLOCK_SAMPLES.get(db, host)
            rollback = -sample.get_step(stored) if stored else timedelta()
            is_set_back = rollback > CLOCK_TOLERANCE
            if is_set_back or self._needs_correction:
                clock.correct_times(db, sample.time, rollback)
            if is_set_back:
                clock.SCHEDULES_OUTDATED.put(db, True)
                text = f"The clock of {host} was set back by {format_duration(rollback)}."
                events.add_event(db, "clock.set_back", PULSE, text, sample.time)
            clock.CLOCK_SAMPLES.put(db, host, sample)
        self._sample, self._needs_correction = sample, is_set_back
