"""File locks that are released when their process exits, however it exits. Does not import Prefect."""

import fcntl
import os
import time
from pathlib import Path

from ..models.common.base import PulseError
from ..models.common.home import Home

LOCK_FILE, HUB_LOCK_FILE = "pulse.lock", "hub.lock"


class PidLock:
    def __init__(self, file: Path) -> None:
        self._file = file
        self._descriptor: int | None = None

    def acquire_lock(self, timeout_s: float) -> bool:
        descriptor = os.open(self._file, os.O_RDWR | os.O_CREAT, 0o600)
        deadline = time.monotonic() + timeout_s
        while not _try_lock(descriptor, fcntl.LOCK_EX):
            if time.monotonic() >= deadline:
                os.close(descriptor)
                return False
            time.sleep(0.05)
        os.write(descriptor, f"{os.getpid():<20}".encode())
        self._descriptor = descriptor
        return True

    def release_lock(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None

    def get_holder_pid(self) -> int | None:
        try:
            with self._file.open("rb") as stream:
                return None if _try_lock(stream.fileno(), fcntl.LOCK_SH) else int(stream.read() or 0)
        except FileNotFoundError:
            return None


def _try_lock(descriptor: int, lock_type: int) -> bool:
    try:
        fcntl.flock(descriptor, lock_type | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def get_running_pid(home: Home) -> int | None:
    return PidLock(home.path / LOCK_FILE).get_holder_pid()


def get_hub_pid(home: Home) -> int | None:
    return PidLock(home.path / HUB_LOCK_FILE).get_holder_pid()


def acquire_home_lock(home: Home) -> PidLock:
    return _acquire_lock(home, LOCK_FILE, "Pulse")


def acquire_hub_lock(home: Home) -> PidLock:
    return _acquire_lock(home, HUB_LOCK_FILE, "A hub")


def _acquire_lock(home: Home, file: str, label: str) -> PidLock:
    home.create_directory()
    lock = PidLock(home.path / file)
    # The timeout covers a concurrent `get_holder_pid`, and the exit of a process that was just killed.
    if not lock.acquire_lock(timeout_s=1):
        raise PulseError(f"{label} is already running in {home.path}, as process {lock.get_holder_pid()}")
    return lock


def ensure_not_running(home: Home) -> None:
    """Raise `PulseError` if `home` is locked, so that a slow start-up fails early."""
    acquire_home_lock(home).release_lock()
