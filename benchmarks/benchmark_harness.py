"""Shared by the benchmarks: a temporary home, and the test suite's fake servers and process runners."""

import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

from prefect_pulse.models.common.home import Home

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from fakes.anthropic import FakeAnthropic
from fakes.server import FakeServer, Response
from fakes.slack import FakeSlack
from support.polling import find_free_port, wait_until
from support.pulse_process import PulseProcess
from support.worker_pool import WorkerPool

__all__ = [
    "FakeAnthropic",
    "FakeServer",
    "FakeSlack",
    "PulseProcess",
    "Response",
    "WorkerPool",
    "create_temporary_home",
    "find_free_port",
    "format_http_checks",
    "wait_until",
]


@contextmanager
def create_temporary_home():
    with tempfile.TemporaryDirectory(prefix="pulse-benchmark-") as directory:
        yield Home(Path(directory))


def format_http_checks(url, check_count):
    """Return the TOML for checks c0, c1, … that request /0, /1, … once a minute."""
    return "".join(
        f'[checks.c{index}]\ntype = "http"\nurl = "{url}/{index}"\n' for index in range(check_count)
    )
