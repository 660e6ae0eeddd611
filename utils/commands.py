"""Runs user commands without a shell, with limits on time and output, and kills their child processes."""

import atexit
import os
import selectors
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ..models.common.base import PulseError
from ..models.common.masking import remove_partial_word

MAX_OUTPUT_BYTES = 65_536

_POLL_INTERVAL_S = 0.1
_WATCHDOG_DELAY_S = 1
"""Lets this process kill the command first, so that it reports a timeout and not a signal."""
_running_pids: set[int] = set()


class CommandResult(NamedTuple):
    exit_code: int | None
    """None after a timeout, and negative if a signal ended the process."""
    stdout: str
    stderr: str
    is_truncated: bool
    """Whether stdout exceeded `max_bytes`."""


def run_command(
    command: Sequence[str],
    directory: Path,
    timeout_s: float,
    *,
    environment: Mapping[str, str] | None = None,
    max_bytes: int = MAX_OUTPUT_BYTES,
    inherit_environment: bool = True,
    keep_children: bool = False,
    use_watchdog: bool = False,
) -> CommandResult:
    """Run `command` with `environment`. Raise `PulseError` if it cannot be started.

    With `keep_children`, the processes that it started survive its exit, but not its timeout.
    With `use_watchdog`, a separate process enforces the timeout if this one is killed.
    """
    deadline = time.monotonic() + timeout_s
    try:
        process = subprocess.Popen(
            [os.path.expanduser(command[0]), *command[1:]],  # noqa: PTH111 (a Path would drop the "./")
            cwd=directory if directory.is_dir() else None,
            env={**(os.environ if inherit_environment else {}), **(environment or {})},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            start_new_session=True,
        )
    except OSError as error:
        raise build_start_error(command, error) from error

    assert process.stdout and process.stderr
    stdout, stderr = bytearray(), bytearray()
    _running_pids.add(process.pid)
    watchdog = _start_watchdog(process.pid, timeout_s) if use_watchdog else None
    with process.stdout, process.stderr, selectors.PollSelector() as selector:
        selector.register(process.stdout, selectors.EVENT_READ, stdout)
        selector.register(process.stderr, selectors.EVENT_READ, stderr)
        try:
            _read_output(process, selector, deadline, max_bytes + 1, keep_children)
            exit_code = process.wait(max(deadline - time.monotonic(), 0))
        except subprocess.TimeoutExpired:
            exit_code = None
        finally:
            if not keep_children or process.returncode is None:
                _kill_process_group(process.pid)
            _running_pids.discard(process.pid)
            if watchdog:
                watchdog.kill()
                watchdog.wait()
            with suppress(subprocess.TimeoutExpired):  # uninterruptible, or owned by another user
                process.wait(1)
    output, errors = (_decode_output(buffer, max_bytes) for buffer in (stdout, stderr))
    return CommandResult(exit_code, output, errors, len(stdout) > max_bytes)


def _start_watchdog(pid: int, timeout_s: float) -> subprocess.Popen[bytes] | None:
    """Return None if it cannot be started, since the command is already running."""
    module = f"{__package__}.command_watchdog"
    with suppress(OSError):
        return subprocess.Popen(
            [sys.executable, "-P", "-m", module, str(pid), str(timeout_s + _WATCHDOG_DELAY_S)],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
    return None


def _decode_output(buffer: bytearray, max_bytes: int) -> str:
    text = buffer[:max_bytes].decode("utf-8-sig", errors="replace")
    return remove_partial_word(text) if len(buffer) > max_bytes else text


def _read_output(
    process: subprocess.Popen[bytes],
    selector: selectors.BaseSelector,
    deadline: float,
    max_bytes: int,
    keep_children: bool,
) -> None:
    """Read the pipes and discard the output beyond `max_bytes`, so that the process never blocks on them."""
    while selector.get_map() and (remaining_s := deadline - time.monotonic()) > 0:
        has_exited = process.poll() is not None
        if has_exited and not keep_children:
            _kill_process_group(process.pid)  # an orphaned child would keep the pipes open
        ready = selector.select(min(remaining_s, _POLL_INTERVAL_S))
        if has_exited and not ready:
            return
        for key, _ in ready:
            if chunk := os.read(key.fd, 65_536):
                key.data.extend(chunk[: max_bytes - len(key.data)])
            else:
                selector.unregister(key.fileobj)
        if has_exited and keep_children:
            return  # one read empties a pipe, and a child may write to it indefinitely


def build_start_error(command: Sequence[str], error: OSError) -> PulseError:
    return PulseError(f"{command[0]} can't be run: {error.strerror}; {_get_error_hint(error)}")


def _get_error_hint(error: OSError) -> str:
    if isinstance(error, FileNotFoundError):
        return "install it, or give its full path"
    if isinstance(error, PermissionError):
        return "make it executable for Pulse's user, as with chmod +x"
    return "a script needs a first line such as #!/bin/sh"


def _kill_process_group(group_id: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(group_id, signal.SIGKILL)


@atexit.register
def kill_running_commands() -> None:
    """Kill all running commands. They run in their own sessions, so Ctrl-C does not reach them."""
    for group_id in _running_pids.copy():
        _kill_process_group(group_id)
