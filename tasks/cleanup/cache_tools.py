"""Detects processes that use a cache, and runs the cleanup command of the cache's tool."""

import math
import re
import shutil
from contextlib import suppress
from datetime import timedelta
from functools import partial
from pathlib import Path

import psutil

from ...models.common.base import PulseError
from ...models.common.text import truncate_text
from ...models.common.times import DAY, MINUTE, format_duration
from ...utils.commands import run_command
from .caches import CacheDirectory

COMMAND_TIMEOUT = 10 * MINUTE
MANUAL_COMMANDS = {"npm": "npm cache clean --force", "pip": "pip cache purge"}

_PROGRAMS = {"brew": ("brew",), "npm": ("npm",), "pip": ("pip3", "pip")}
_INTERPRETER = re.compile(r"(python|node|ruby|bash|sh)[\d.]*", re.IGNORECASE)


def find_process_using(cache: CacheDirectory) -> str | None:
    """Describe a process that is the cache's tool, runs from the cache or has one of its files open."""
    root = cache.path.resolve()
    for process in psutil.process_iter():
        with suppress(psutil.Error):  # the process has exited, or belongs to another user
            names = _get_process_names(process) if cache.kind.program_pattern else ()
            if any(re.fullmatch(cache.kind.program_pattern, name, re.IGNORECASE) for name in names) or any(
                Path(name).is_relative_to(root)
                for name in (process.exe(), process.cwd(), *(file.path for file in process.open_files()))
            ):
                return f"{process.name()} (process {process.pid})"
    return None


def _get_process_names(process: psutil.Process) -> list[str]:
    """Return the candidate names: npm sets its title to `npm install`, and the other tools are scripts."""
    arguments = [Path(argument).name for argument in process.cmdline() if not argument.startswith("-")]
    script = arguments[1:2] if arguments and _INTERPRETER.fullmatch(arguments[0]) else []
    return [process.name(), process.name().partition(" ")[0], *script]


def clean_with_tool(cache: CacheDirectory, age: timedelta) -> bool:
    """Run the tool's cleanup command, restricted to `cache.path`. Return False if it is not on PATH."""
    program = next(filter(None, map(shutil.which, _PROGRAMS.get(cache.kind.name, ()))), None)
    if program is None:
        return False
    run_tool, path = partial(_run_tool, cache, program), cache.path
    if cache.kind.name == "npm":
        run_tool("cache", "clean", "--force", f"--cache={path}", "--no-update-notifier")
    elif cache.kind.name == "pip":
        run_tool("cache", "purge", f"--cache-dir={path}", "--disable-pip-version-check")
    else:
        # By default, `brew cleanup` also uninstalls old versions and unneeded formulae.
        environment = {"HOMEBREW_CACHE": str(path), "HOMEBREW_NO_AUTOREMOVE": "1"}
        installed = run_tool("list", "--formula", "-1", **environment).split()
        environment["HOMEBREW_NO_CLEANUP_FORMULAE"] = ",".join(installed)
        run_tool("cleanup", f"--prune={math.ceil(age / DAY)}", **environment)
    return True


def _run_tool(cache: CacheDirectory, *command: str, **environment: str) -> str:
    result = run_command(command, cache.path, COMMAND_TIMEOUT.total_seconds(), environment=environment)
    if result.exit_code is None:
        raise PulseError(f"{cache.kind.name} did not finish within {format_duration(COMMAND_TIMEOUT)}")
    if result.exit_code:
        first_line = truncate_text(result.stderr.strip().partition("\n")[0], 200)
        raise PulseError(f"{cache.kind.name} exited with {result.exit_code}: {first_line}".removesuffix(": "))
    return result.stdout
