"""A child that is forked early and runs a module later, so that it shares the parent's imported modules."""

import gc
import json
import multiprocessing
import multiprocessing.connection
import os
import runpy
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path


class PreforkedProcess:
    """Has the part of `subprocess.Popen`'s interface that `ChildProcess` uses.

    Create it before any thread starts or any database opens. Until `run_module`, the child only waits.
    """

    def __init__(self) -> None:
        (child_input, parent_output), (parent_input, child_output) = os.pipe(), os.pipe()
        self._process = multiprocessing.get_context("fork").Process(
            target=_wait_and_run, args=(child_input, child_output, [parent_input, parent_output]), daemon=True
        )
        gc.freeze()  # a collection writes to each object that it visits, which would copy the shared pages
        self._process.start()
        self._reap_lock = threading.Lock()
        """Of two threads that reap the child together, `multiprocessing` reports no exit code to one."""
        os.close(child_input)
        os.close(child_output)
        self.stdin = os.fdopen(parent_output, "w", encoding="utf-8")
        self.stdout = os.fdopen(parent_input, encoding="utf-8", errors="replace")

    def run_module(self, argv: Sequence[str], env: Mapping[str, str], cwd: Path | None) -> None:
        """Run the module `argv[0]` in the child, as `python -m` would."""
        print(json.dumps([argv, dict(env), str(cwd or ".")]), file=self.stdin, flush=True)

    def poll(self) -> int | None:
        with self._reap_lock:
            return self._process.exitcode

    def wait(self, timeout: float | None = None) -> None:
        if not multiprocessing.connection.wait([self._process.sentinel], timeout):
            raise subprocess.TimeoutExpired(self._process.name, timeout or 0)
        with self._reap_lock:
            self._process.join()

    def kill(self) -> None:
        self._process.kill()


def _wait_and_run(input_fd: int, output_fd: int, parent_fds: Sequence[int]) -> None:
    os.setpgid(0, 0)
    for signal_number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(signal_number, signal.SIG_DFL)
    for source, target in ((input_fd, 0), (output_fd, 1), (output_fd, 2)):
        os.dup2(source, target)
    for fd in (input_fd, output_fd, *parent_fds):
        os.close(fd)
    sys.stdin = os.fdopen(0, encoding="utf-8")
    if request := sys.stdin.readline():
        argv, env, cwd = json.loads(request)
        sys.argv[:] = argv
        os.environ.clear()
        os.environ.update(env)
        os.chdir(cwd)
        sys.modules.pop(argv[0], None)
        runpy.run_module(argv[0], run_name="__main__", alter_sys=True)
