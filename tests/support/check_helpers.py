"""Helpers for the tests of all check types."""

import socket
import threading
from contextlib import contextmanager, suppress

import pytest

from prefect_pulse.models.common.config_errors import ConfigError, validate_table
from prefect_pulse.tasks.checks import ProbeContext, get_check_class


def build_check(check_type, **keys):
    return validate_table(get_check_class(check_type), keys, "checks", "it")


def get_config_error(check_type, **keys):
    with pytest.raises(ConfigError) as caught:
        build_check(check_type, **keys)
    return str(caught.value)


@pytest.fixture(name="probe")
def probe_fixture(home, store, now):
    return ProbeContext("it", now, home, store)


@contextmanager
def serve_tcp(handler):
    """Yield a loopback port whose connections are passed to `handler`."""

    def handle_connection(connection):
        with connection, suppress(OSError):
            handler(connection)

    def accept_connections():
        with suppress(OSError):
            while True:
                threading.Thread(target=handle_connection, args=(server.accept()[0],), daemon=True).start()

    with socket.create_server(("127.0.0.1", 0)) as server:
        threading.Thread(target=accept_connections, daemon=True).start()
        try:
            yield server.getsockname()[1]
        finally:
            with suppress(OSError):
                server.shutdown(socket.SHUT_RDWR)


@contextmanager
def reserve_closed_port():
    """Yield a port that refuses connections and cannot be bound by another socket."""
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield reserved.getsockname()[1]
