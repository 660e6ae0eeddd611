"""Logging, signal handling and a bounded exit, for the commands that run flows."""

import logging
import os
import signal
import sys
import threading

from ..models.common.masking import mask_secrets

EXIT_TIMEOUT_S = 3


class _MaskingFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return mask_secrets(super().format(record))


def log_to_terminal() -> None:
    """Print Pulse's own warnings. Prefect's warnings appear in its UI."""
    handler = logging.StreamHandler()
    handler.setFormatter(_MaskingFormatter("%(asctime)s  %(message)s", "%Y-%m-%d %H:%M:%S"))
    logger = logging.getLogger("prefect_pulse")
    logger.addHandler(handler)
    logger.setLevel(logging.WARNING)
    logger.propagate = False
    logging.raiseExceptions = False  # otherwise Prefect prints each log batch that it fails to send


def install_signal_handlers() -> None:
    """Make SIGTERM and SIGHUP raise `KeyboardInterrupt`, as SIGINT does."""
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, signal.default_int_handler)
    if signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:  # as it is under nohup
        signal.signal(signal.SIGHUP, signal.default_int_handler)


def schedule_exit(code: int) -> None:
    """Force an exit after `EXIT_TIMEOUT_S`. Prefect's exit hooks block for minutes if its API is down."""

    def terminate_process() -> None:
        try:
            sys.stdout.flush()
        finally:
            os._exit(code)

    timer = threading.Timer(EXIT_TIMEOUT_S, terminate_process)
    timer.daemon = True
    timer.start()
