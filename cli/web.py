"""`pulse web`."""

import sys
import time
from contextlib import suppress

from ..deployments.services.web import WebService
from ..models.common.base import PulseError
from ..tasks.runtime.context import Runtime
from ..web.logins import LOGIN_FILE, load_logins
from .common import open_runtime, print_line
from .config_follower import ConfigFollower
from .process import install_signal_handlers, log_to_terminal

CONFIG_POLL_INTERVAL_S = 2


def web() -> None:
    """Serve only the status page and /metrics, for use with workers. `pulse up` serves them by itself."""
    runtime = open_runtime()
    if not runtime.config.web.enabled:
        raise PulseError("the status page is disabled; remove `enabled = false` under [web]")
    install_signal_handlers()
    log_to_terminal()
    is_first_start = not (runtime.home.path / LOGIN_FILE).exists()
    service = WebService(runtime)
    service.start()
    try:
        if service.error:
            raise PulseError(service.error)
        for line in describe_page(runtime, is_first_start=is_first_start):
            print_line(line)
        follower = ConfigFollower(runtime)
        with suppress(KeyboardInterrupt):
            while True:
                time.sleep(CONFIG_POLL_INTERVAL_S)
                follower.refresh_runtime()
    finally:
        service.stop()


def describe_page(runtime: Runtime, *, is_first_start: bool) -> list[str]:
    """Return the banner's lines with the page's address and login."""
    login = f"in {runtime.home.path / LOGIN_FILE}"
    # Redirected output may be a log file that other users can read.
    if is_first_start and sys.stdout.isatty():
        user, password = next(iter(load_logins(runtime.home).items()))
        login = f"user {user}, password {password} (stored {login})"
    return [f"  Status page  {runtime.config.web.url}", f"  Login        {login}"]
