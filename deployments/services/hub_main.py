"""Entry point of the hub under `pulse up`. It reads no pulse.toml, and leaves retention to `upkeep`."""

import logging
import os
import sys

from ...models.common.base import PulseError
from ...models.common.home import Home
from ...utils.child_process import exit_with_parent
from ...utils.pid_lock import acquire_hub_lock
lazy from ...hub.server import run_hub


def main() -> None:
    os.nice(10)  # checks have priority when the CPU is saturated
    exit_with_parent()
    logging.basicConfig(format="%(asctime)s  %(message)s")
    logging.getLogger("prefect_pulse.hub").setLevel(logging.INFO)
    home = Home.from_environment()
    try:
        acquire_hub_lock(home)  # before the slow import, so that a `pulse hub` started meanwhile is refused
        run_hub(home, os.environ.get("PULSE_DATABASE_URL") or None)
    except PulseError as error:
        sys.exit(" ".join(str(error).split()))  # the parent reports the last line


if __name__ == "__main__":
    main()
