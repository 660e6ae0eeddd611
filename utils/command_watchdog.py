"""A process that enforces a command's timeout after Pulse was killed. Its arguments are PID and SECONDS."""

import os
import signal
import sys
from contextlib import suppress

import psutil


def enforce_timeout(pid: int, timeout_s: float) -> None:
    """Kill the process group of `pid`, unless that process exits within `timeout_s`."""
    with suppress(psutil.NoSuchProcess, ProcessLookupError, PermissionError):
        process = psutil.Process(pid)
        with suppress(psutil.TimeoutExpired):
            process.wait(timeout_s)
        # `is_running` detects a reused PID. An orphan stays a zombie if PID 1 does not reap it.
        if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
            os.killpg(pid, signal.SIGKILL)


if __name__ == "__main__":
    enforce_timeout(int(sys.argv[1]), float(sys.argv[2]))
