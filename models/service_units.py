"""The systemd and launchd units that keep Pulse running."""

import plistlib
import re
import shlex
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from .common.base import PulseError
from .common.home import Home

RESTART_DELAY_S = 10
_VARIABLE = r"[A-Za-z_][A-Za-z0-9_]*"


@dataclass(frozen=True)
class ServiceUnit(ABC):
    name: str
    description: str
    command: tuple[str, ...]
    home: Home
    user: str | None
    """The user that a system service runs as, or None for a user service."""

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,99}", self.name):
            raise PulseError(f"invalid service name {self.name!r}: use up to 100 of A-Z a-z 0-9 _ . -")
        for text in (str(self.home.path), *self.command):
            if not text.isprintable() or text.endswith((" ", "\\")):
                raise PulseError(
                    f"invalid path {text!r}: it has a control character, or ends in a space or \\"
                )

    @property
    def environment_file(self) -> Path:
        return self.home.path / f"{self.name}.env"

    @property
    def environment(self) -> dict[str, str]:
        """The unit's variables. A unit is world-readable, so they include no secret."""
        return {"PULSE_HOME": str(self.home.path), "PYTHONUNBUFFERED": "1"}

    @abstractmethod
    def get_path(self, user_config: Path) -> Path:
        """Return the unit's path. A system unit stays in the home, since installing it requires root."""

    @abstractmethod
    def render_file(self) -> str: ...

    @abstractmethod
    def list_enable_commands(self, file: Path) -> list[str]:
        """Return the shell commands that enable and start the service."""

    @abstractmethod
    def get_log_command(self) -> str:
        """Return the shell command that shows the service's output."""


class SystemdUnit(ServiceUnit):
    def get_path(self, user_config: Path) -> Path:
        return (self.home.path if self.user else user_config / "systemd/user") / f"{self.name}.service"

    def render_file(self) -> str:
        network = ["Wants=network-online.target", "After=network-online.target"]
        # systemd does not unquote paths, but it treats EnvironmentFile as a glob pattern.
        pattern = re.sub(r"[\\*?[{]", r"\\\g<0>", str(self.environment_file))
        lines = [
            "[Unit]",
            f"Description={self.description}",
            *(network if self.user else ()),
            "# Never stop restarting: a monitor that stays down sends no alerts.",
            "StartLimitIntervalSec=0",
            "",
            "[Service]",
            "Type=exec",
            *([f"User={self.user}"] if self.user else ()),
            f"ExecStart=:{' '.join(map(_quote_argument, self.command))}",  # the colon disables $ expansion
            f"WorkingDirectory={self.home.path}",
            *(f"Environment={_quote_argument('='.join(item))}" for item in self.environment.items()),
            f"EnvironmentFile={pattern}",
            f"SyslogIdentifier={self.name}",
            "Restart=always",
            f"RestartSec={RESTART_DELAY_S}",
            "# Pulse stops its own children, and replaces one that the kernel kills.",
            "KillMode=mixed",
            "OOMPolicy=continue",
            "",
            "[Install]",
            f"WantedBy={'multi-user' if self.user else 'default'}.target",
        ]
        return "".join(f"{line.replace('%', '%%')}\n" for line in lines)

    def list_enable_commands(self, file: Path) -> list[str]:
        systemctl = "sudo systemctl" if self.user else "systemctl --user"
        prerequisite = (
            f"sudo install -m 644 {shlex.quote(str(file))} /etc/systemd/system/"
            if self.user
            else "loginctl enable-linger"  # otherwise it runs only while the user is logged in
        )
        return [prerequisite, f"{systemctl} daemon-reload", f"{systemctl} enable --now {file.name}"]

    def get_log_command(self) -> str:
        return f"journalctl {'--unit' if self.user else '--user-unit'} {self.name}.service --follow"


class LaunchdUnit(ServiceUnit):
    def get_path(self, user_config: Path) -> Path:
        return (self.home.path if self.user else Path.home() / "Library/LaunchAgents") / f"{self.name}.plist"

    def render_file(self) -> str:
        # launchd has no environment files, so a shell sources the file and then execs Pulse.
        wrapper = ["/bin/sh", "-c", 'set -a && . "$0" && exec "$@"', str(self.environment_file)]
        job = {
            "Label": self.name,
            "ProgramArguments": [*wrapper, *self.command],
            "WorkingDirectory": str(self.home.path),
            "EnvironmentVariables": self.environment,
            "RunAtLoad": True,
            "KeepAlive": True,
            "ThrottleInterval": RESTART_DELAY_S,
            "StandardOutPath": self._log_path,
            "StandardErrorPath": self._log_path,
        }
        return plistlib.dumps(job | ({"UserName": self.user} if self.user else {})).decode()

    def list_enable_commands(self, file: Path) -> list[str]:
        if not self.user:
            return [f'launchctl bootstrap "gui/$(id -u)" {shlex.quote(str(file))}']
        return [
            f"sudo install -m 644 {shlex.quote(str(file))} /Library/LaunchDaemons/",
            f"sudo launchctl bootstrap system /Library/LaunchDaemons/{file.name}",
        ]

    def get_log_command(self) -> str:
        return f"tail -f {shlex.quote(self._log_path)}"

    @property
    def _log_path(self) -> str:
        return str(self.home.path / f"{self.name}.log")


def format_environment(variables: Mapping[str, str]) -> str:
    """Format `variables` as an environment file that systemd and a shell parse identically."""
    for name, value in variables.items():
        if not re.fullmatch(_VARIABLE, name):
            raise PulseError(f"invalid variable name {name!r}: use only A-Z a-z 0-9 _")
        if re.search("[\ud800-\udfff]", value):
            raise PulseError(f"the value of the variable {name} is not valid UTF-8")
    escaped = {name: re.sub(r'[\\"$`]', r"\\\g<0>", value) for name, value in variables.items()}
    return "".join(f'{name}="{value}"\n' for name, value in escaped.items())


def parse_variable_names(text: str) -> set[str]:
    return set(re.findall(rf"^\s*({_VARIABLE})=", text, re.MULTILINE))


def _quote_argument(argument: str) -> str:
    return '"' + re.sub(r'[\\"]', r"\\\g<0>", argument) + '"'
