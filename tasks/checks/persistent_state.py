"""State that a check keeps across restarts.

It is cached in `saved_state`. Database errors are ignored, since the detected failure may cause them.
"""

from contextlib import suppress
from datetime import timedelta

from ...store.database.connection import StoreError
from ...store.database.key_value import StateMap
from ...utils.threads import run_with_timeout
from .base import ProbeContext


class PersistentState[T]:
    """The entry `name` of `values`. Each database access waits for at most `timeout`."""

    def __init__(self, probe: ProbeContext, values: StateMap[T], name: str, timeout: timedelta) -> None:
        self._probe, self._values, self._name, self._timeout = probe, values, name, timeout
        self._cache_key, self._stored_key = f"value/{name}", f"stored/{name}"

    def load_value(self) -> T | None:
        """Return the latest value. The database is read until one read succeeds."""

        def read_value() -> T | None:
            with self._probe.store.read_transaction() as db:
                return self._values.get(db, self._name)

        saved_state = self._probe.saved_state
        if self._stored_key not in saved_state:
            with suppress(StoreError, TimeoutError):
                saved_state[self._stored_key] = stored_value = run_with_timeout(self._timeout, read_value)
                if stored_value is not None:
                    saved_state[self._cache_key] = stored_value
        return saved_state.get(self._cache_key)

    def save_value(self, value: T) -> None:
        """Cache `value`, and write it if it differs from the stored one, which must have been read."""

        def write_value() -> None:
            with self._probe.store.write_transaction() as db:
                self._values.put(db, self._name, value)

        saved_state = self._probe.saved_state
        saved_state[self._cache_key] = value
        if not self._probe.dry_run and saved_state.get(self._stored_key, value) != value:
            with suppress(StoreError, TimeoutError):
                run_with_timeout(self._timeout, write_value)
                saved_state[self._stored_key] = value
