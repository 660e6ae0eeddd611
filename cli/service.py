"""`pulse service`."""

import getpass
import sys
from typing import Annotated, Literal

from cyclopts import Parameter

from ..deployments.local.unit_files import write_environment, write_unit
from ..models.common.base import PulseError
from ..models.common.home import Home
from ..models.config.settings import Config
from ..models.service_units import LaunchdUnit, SystemdUnit

Flag = Annotated[bool, Parameter(negative="")]


def service(
    *,
    hub: Flag = False,
    system: Flag = False,
    manager: Literal["systemd", "launchd"] = "launchd" if sys.platform == "darwin" else "systemd",
    name: str | None = None,
    force: Flag = False,
) -> None:
    """Write a unit that keeps `pulse up` running, and print the commands that enable it.

    Keys and tokens are copied from this shell to a file in PULSE_HOME that only you can read.

    Parameters
    ----------
    hub
        Run `pulse hub` instead.
    system
        Write a system service that runs as your user, instead of a user service. It needs no sudo.
    manager
        The service manager.
    name
        The service's name, by default prefect-pulse or prefect-pulse-hub. Each home needs its own.
    force
        Replace an existing unit of this name.
    """
    home = Home.from_environment()
    config = Config.read_file(home.config)
    unit = (SystemdUnit if manager == "systemd" else LaunchdUnit)(
        name=name or ("prefect-pulse-hub" if hub else "prefect-pulse"),
        description="Pulse agent message hub" if hub else "Pulse monitoring and alerting",
        command=(sys.executable, "-P", "-m", "prefect_pulse", "hub" if hub else "up"),
        home=home,
        user=getpass.getuser() if system else None,
    )
    try:
        file = write_unit(unit, force=force)
        variables = write_environment(unit, config, hub=hub)
    except OSError as error:
        raise PulseError(f"cannot write {error.filename or home.path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise PulseError(f"{unit.environment_file} is not valid UTF-8") from error

    print(f"Wrote {file}\nIts environment is {unit.environment_file}, which only you can read.")
    for label, names in (
        ("Copied from this shell", variables.added),
        ("Kept, although this shell has other values", variables.kept),
        ("Add these before you start it, since pulse.toml needs them", variables.missing),
    ):
        if names:
            print(f"  {label}: {', '.join(names)}")
    print("\nTo enable and start it:", *unit.list_enable_commands(file), sep="\n  ")
    print("\nTo see its output:", unit.get_log_command(), sep="\n  ")
