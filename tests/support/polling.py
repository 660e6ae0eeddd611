import socket
import time


def wait_until(condition, timeout=30, description=""):
    """Poll `condition` until it returns a truthy value, and return it. Fail after `timeout` seconds."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, (
            f"timed out after {timeout} s waiting for {description or condition}"
        )
        time.sleep(0.05)
    return result


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]
