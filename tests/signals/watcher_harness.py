"""Runs the real file watcher on a real directory, and reads the signals that it stores."""

import itertools
from pathlib import Path

from prefect_pulse.store.signals import queue
from prefect_pulse.tasks.signals.diagnostics import list_watch_problems
from prefect_pulse.tasks.signals.roots import RootRegistry, list_watch_roots
from prefect_pulse.tasks.signals.service import SignalService
from support.polling import wait_until


def list_stored_signals(runtime):
    with runtime.store.read_transaction() as db:
        return [entry.signal for entry in queue.list_received_after(db, 0, 100_000)]


class WatcherHarness:
    """Each `with` starts the service, and is entered once the initial scan has finished."""

    def __init__(self, runtime, directory):
        self.runtime, self.directory = runtime, directory
        self._sentinels = (directory / f"sentinel-{number}" for number in itertools.count())
        self._consumed_count = 0

    def __enter__(self):
        self.service = SignalService(self.runtime)
        self.service.start()
        wait_until(self._is_scanned)
        return self

    def __exit__(self, *_):
        self.service.stop()

    def list_problems(self):
        with self.runtime.store.read_transaction() as db:
            return list_watch_problems(db)

    def wait_for_signals(self, min_count):
        """Wait for `min_count` signals, and then for a sentinel file's, to catch any extra signal."""
        wait_until(lambda: len(self._list_unconsumed()) >= min_count, description=f"{min_count} signals")
        sentinel = next(self._sentinels)
        sentinel.write_text("x")
        wait_until(
            lambda: any(signal.location == str(sentinel) for signal in list_stored_signals(self.runtime))
        )
        new_signals = self._list_unconsumed()
        self._consumed_count += len(new_signals)
        return sorted(
            (str(Path(signal.location).relative_to(self.directory)), signal.delta_type)
            for signal in new_signals
        )

    def _list_unconsumed(self):
        return [
            signal for signal in list_stored_signals(self.runtime) if "/sentinel-" not in signal.location
        ][self._consumed_count :]

    def _is_scanned(self):
        roots = RootRegistry(self.runtime.store)
        roots.replace_roots(list_watch_roots(self.runtime.resolved))
        return not any(root.new_since for root in roots.all)
