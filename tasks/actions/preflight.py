"""Resolves what an action's process needs, before a run and for `pulse doctor`."""

import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from ...models.actions.settings import Action
from ...models.checks.readings import Status
from ...models.common.base import PulseError
from ...models.common.home import Home
from ...models.common.masking import is_secret_name, register_secret
from ..runtime.context import Runtime


def resolve_process(action: Action, home: Home) -> tuple[Path, dict[str, str]]:
    """Return the working directory and the environment. Raise `PulseError` if a part is missing."""
    environment = action.filter_environment(os.environ)
    for name in action.pass_environment:
        if name not in environment:
            raise PulseError(f"The variable {name} in pass_environment is not set")
        if is_secret_name(name):
            register_secret(environment[name])
    if not (directory := home.resolve_path(action.directory)).is_dir():
        raise PulseError(f"The directory {directory} does not exist")
    return directory, environment


def diagnose_actions(runtime: Runtime) -> Iterator[tuple[str, Status, str]]:
    """Run no command. A problem is only a warning, since a service or a worker has another environment."""
    for name, action in runtime.config.actions.items():
        try:
            status, text = Status.OK, f"would run {_find_program(action, runtime.home)}"
        except PulseError as error:
            status, text = Status.WARN, f"cannot run on this host: {error}"
        yield f"action {name}", status, text


def _find_program(action: Action, home: Home) -> str:
    directory, _ = resolve_process(action, home)
    program = os.path.expanduser(action.command[0])  # noqa: PTH111 (a Path would drop the "./")
    if not (path := shutil.which(str(directory / program) if os.sep in program else program)):
        raise PulseError(f"{program} is missing or not executable")
    return path
