"""Child processes that exit with their parent: each reads a pipe that closes however the parent dies."""

import logging
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from logging.handlers import RotatingFileHandler
from pathlib import Path

from ..models.common.masking import mask_secrets
from ..models.common.text import truncate_text
lazy from .preforked_process import PreforkedProcess

GRACE_PERIOD_S = 3
STOP_TIMEOUT_S = GRACE_PERIOD_S + 1
MAX_LOG_BYTES = 1_000_000


class ChildProcess:
    """Runs `python -m module`. Output lines for which `on_line` returns False go to `log_file`."""

    def __init__(
        self,
        module: str,
        *arguments: str,
        env: Mapping[str, str],
        cwd: Path | None = None,
        log_file: Path | None = None,
        on_line: Callable[[str], bool] = lambda _: False,
        on_exit: Callable[[], None] = lambda: None,
        preforked: PreforkedProcess | None = None,
    ) -> None:
        self.last_output_line = ""
        self._log_file, self._on_line, self._on_exit = log_file, on_line, on_exit
        self._exited = threading.Event()
        if preforked:
            preforked.run_module([module, *arguments], env, cwd)
        self._process = preforked or subprocess.Popen(
            [sys.executable, "-P", "-m", module, *arguments],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
            cwd=cwd,
            env={**env, "PYTHONIOENCODING": "utf-8"},
            process_group=0,  # only the parent gets Ctrl-C, because it may still need its children
        )
        name, output = f"pulse-{module.rpartition('.')[2]}", self._process.stdout
        threading.Thread(target=self._read_output, args=[output], name=name, daemon=True).start()

    @property
    def exit_code(self) -> int | None:
        if (code := self._process.poll()) is not None:
            self._exited.wait(1)  # for its last output; a grandchild may keep the pipe open for longer
        return code

    @property
    def exit_description(self) -> str:
        """A phrase such as "exited with 1: ...", or "" while the process runs."""
        if (code := self.exit_code) is None:
            return ""
        return f"was ended by signal {-code}" if code < 0 else f"exited with {code}: {self.last_output_line}"

    def send_line(self, line: str) -> None:
        with suppress(BrokenPipeError):  # the process is exiting, which `exit_code` will report
            print(line, file=self._process.stdin, flush=True)

    def stop(self, timeout_s: float = STOP_TIMEOUT_S) -> None:
        """Close the process's stdin, and kill it if it has not exited after `timeout_s`."""
        with suppress(BrokenPipeError):
            if self._process.stdin:
                self._process.stdin.close()
        try:
            self._process.wait(timeout_s)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()

    def _read_output(self, lines: Iterable[str]) -> None:
        if self._log_file:
            with suppress(OSError):  # failure messages name the file, even if the child wrote nothing
                self._log_file.touch()
        log_handler = self._log_file and RotatingFileHandler(
            self._log_file, maxBytes=MAX_LOG_BYTES, backupCount=1, encoding="utf-8", delay=True
        )
        for line in filter(None, map(str.rstrip, lines)):
            if not self._on_line(line):
                text = mask_secrets(line)
                self.last_output_line = truncate_text(text.strip(), 200)
                if log_handler:
                    with suppress(OSError):  # keep reading, or the full pipe would block the child
                        log_handler.handle(logging.makeLogRecord({"msg": text}))
        self._process.wait()
        self._exited.set()
        self._on_exit()
        if log_handler:
            log_handler.close()


def exit_with_parent(on_line: Callable[[str], None] = lambda _: None) -> None:
    """In the child, pass stdin's lines to `on_line`. At EOF, raise SIGTERM; exit after `GRACE_PERIOD_S`."""

    def wait_for_parent_exit() -> None:
        # Not `sys.stdin`: a thread blocked on it would hold its lock during interpreter shutdown.
        for line in os.fdopen(os.dup(sys.stdin.fileno()), encoding="utf-8"):
            on_line(line.strip())
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(GRACE_PERIOD_S)
        os._exit(1)

    threading.Thread(target=wait_for_parent_exit, daemon=True).start()
