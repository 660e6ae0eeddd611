"""The model of `pulse.toml`. Checks and Blocks stay raw tables, so that parsing imports none of them."""

import os
import re
import tomllib
from datetime import datetime, time, timedelta
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Annotated, Any, Self
from zoneinfo import ZoneInfo

from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field, SecretStr, model_validator
lazy from tzlocal import get_localzone

from ..actions.settings import Action
from ..alerts.maintenance import MaintenanceWindow
from ..audit.settings import AuditSettings
from ..briefing.settings import BriefingSettings
from ..checks.readings import Severity, Status
from ..cleanup import CleanupSettings
from ..common.base import ConfigSection, coerce_to_list, normalize_case
from ..common.config_errors import ConfigError, format_unknown_name, validate_table
from ..common.masking import register_secret
from ..common.times import DAY, DailyWindow, Duration, Zone
from ..curate.settings import CurateSettings
from ..heartbeat.settings import HeartbeatSettings, parse_heartbeat_json
from ..hub.peer_access import PeerAccess
from ..intake.settings import IntakeSettings
from ..mcp import McpServerSettings
from ..nag.commitments import NagSettings
from ..pool import DEFAULT_HOST, HostName, HostSettings
from ..relevance.module import Module
from ..schedules.scheduled_tasks import DigestSettings
from ..web import WebSettings

TERMINAL = "terminal"
"""The channel used when none is configured."""
HEARTBEAT_JSON = "heartbeat.json"
MAX_CONFIG_BYTES = 10_000_000


def validate_name(name: str) -> str:
    if not 0 < len(name) <= 100 or not name.isprintable() or name != name.strip():
        raise ValueError("a name must have 1 to 100 printable characters and no surrounding whitespace")
    return name


Name = Annotated[str, AfterValidator(validate_name)]
Table = dict[str, Any]


def _get_local_zone() -> ZoneInfo:
    return get_localzone()


def _require_url(scheme_pattern: str) -> AfterValidator:
    def validate_url(url: SecretStr | None) -> SecretStr | None:
        if url:
            if not re.match(rf"{scheme_pattern}://\S", url.get_secret_value(), re.IGNORECASE):
                raise ValueError("expected a URL with a scheme, like https://…")
            register_secret(url.get_secret_value())
        return url

    return AfterValidator(validate_url)


def _validate_retention(keep: timedelta) -> timedelta:
    if keep < DAY:
        raise ValueError('retention must be at least 1 day; write it with a unit, like "30d"')
    return keep


class ServerSettings(ConfigSection):
    port: Annotated[int, Field(ge=1, le=65535)] = 4200
    """The loopback port of the local Prefect server."""


class ChannelRoute(ConfigSection):
    """The routing keys of a `[channels.NAME]` table. All other keys are fields of its Block."""

    model_config = ConfigDict(extra="allow")

    type: Annotated[str | None, BeforeValidator(normalize_case)] = None
    checks: Annotated[tuple[str, ...], BeforeValidator(coerce_to_list)] = ()
    """Names or globs of the checks whose alerts are routed to this channel."""
    severity: Severity | None = None
    """The minimum severity routed to this channel."""
    escalate_after: Duration | None = None
    """Receive only the incidents unacknowledged for this long: critical ones, unless `severity` is set."""

    @property
    def is_peer(self) -> bool:
        return self.type == "peer" or str((self.model_extra or {}).get("block")).startswith("peer-channel/")

    def matches_alert(self, check: str, severity: Status) -> bool:
        if self.escalate_after or not (self.checks or self.severity):
            return False
        return self._matches_check(check) and severity.rank >= (self.severity or Status.OK).rank

    def matches_escalation(self, check: str, severity: Status) -> bool:
        is_severe = severity.rank >= (self.severity or Status.CRITICAL).rank
        return bool(self.escalate_after) and is_severe and self._matches_check(check)

    def _matches_check(self, check: str) -> bool:
        return not self.checks or any(fnmatchcase(check, pattern) for pattern in self.checks)


class Config(ConfigSection):
    timezone: Zone = Field(default_factory=_get_local_zone)
    """Default: the system time zone."""
    database_url: Annotated[SecretStr | None, _require_url(r"[\w+]+")] = None
    """Default: SQLite in the home directory."""
    default_channel: str | None = None
    """Receives alerts that match no route. Default: the first channel without a route, else the first."""
    watchdog_url: Annotated[SecretStr | None, _require_url("https?")] = None
    """Requested once a minute while the check scheduler is healthy."""
    python: Path | None = None
    """A Python file with `CUSTOM_PULSE_CHECKS` and `CUSTOM_BRAIN_TASKS`."""
    keep: Annotated[Duration, AfterValidator(_validate_retention)] = 400 * DAY
    """The retention period of events, resolved incidents and hourly rollups of metrics."""
    quiet_hours: DailyWindow | None = None
    """Non-critical alerts are deferred until this window ends."""
    vault: Path = Path("vault")
    """The directory of Markdown notes. It may be an Obsidian vault."""

    server: ServerSettings = ServerSettings()
    """The local Prefect server."""
    web: WebSettings = WebSettings()
    """The status page and `/metrics`."""
    intake: IntakeSettings = IntakeSettings()
    """Alerts from other tools."""
    brain: Table = {}
    """The LLM and its budget."""
    channels: dict[Name, ChannelRoute] = {}
    """Notification channels. Default: the terminal."""
    checks: dict[Name, Table] | None = None
    """Defining any check replaces the default checks."""
    actions: dict[Name, Action] = {}
    """Fixed commands that a person can approve during an incident."""
    tasks: dict[Name, Table] = {}
    """LLM tasks: conditional with `when`, or scheduled with `at`, `every` or `cron`."""
    tools: dict[Name, Table] = {}
    """Custom tools for the LLM."""
    mcp: dict[Name, Table] = {}
    """MCP servers whose allowlisted tools the LLM may call."""
    mcp_server: McpServerSettings = McpServerSettings()
    """Pulse's own MCP server."""
    modules: dict[Name, Module] = {}
    """File, note and network signals to score for relevance and escalate."""
    peers: dict[Name, PeerAccess] = {}
    """Access rights of peers that have `mayAsk` in the registry."""
    heartbeat: HeartbeatSettings | None = None
    """A periodic review by the LLM."""
    digests: DigestSettings = DigestSettings()
    """The morning briefing and the evening summary."""
    collectors: dict[Name, Table] = {}
    """The sources of the briefing."""
    briefing: BriefingSettings = BriefingSettings()
    """The daily briefing, which classifies the collected items."""
    nag: NagSettings = NagSettings()
    """Reminders of commitments."""
    audit: AuditSettings = AuditSettings()
    """The weekly audit."""
    curate: CurateSettings | None = None
    """Notes from Claude Code transcripts. Disabled without this table."""
    cleanup: CleanupSettings = CleanupSettings()
    """Cleanup of developer tool caches."""
    maintenance: dict[Name, MaintenanceWindow] = {}
    """Maintenance windows, during which alerts are deferred."""
    hosts: dict[HostName, HostSettings] = {}
    """The hosts that `pulse deploy` distributes work across. `pulse up` runs everything locally."""

    @classmethod
    def parse_toml(cls, content: bytes) -> Config:
        if len(content) > MAX_CONFIG_BYTES:
            raise ConfigError(f"the file is larger than {MAX_CONFIG_BYTES // 1_000_000} MB")
        try:
            table = tomllib.loads(content.decode("utf-8-sig"))
        except UnicodeDecodeError as error:
            raise ConfigError(f"invalid UTF-8 (at byte {error.start})") from error
        except (tomllib.TOMLDecodeError, RecursionError) as error:
            raise ConfigError(f"invalid TOML: {error}{_get_toml_hint(str(error))}") from error
        return validate_table(cls, table)

    @classmethod
    def read_file(cls, file: Path) -> Config:
        return cls.parse_toml(read_config_bytes(file)).with_heartbeat_json(file)

    def with_heartbeat_json(self, file: Path) -> Config:
        """Return a copy with `heartbeat` loaded from a `heartbeat.json` next to `file`, if any."""
        if not (json_file := file.with_name(HEARTBEAT_JSON)).exists():
            return self
        if self.heartbeat:
            raise ConfigError(f"heartbeat: also configured in {HEARTBEAT_JSON}; remove one of the two")
        return self.model_copy(update={"heartbeat": parse_heartbeat_json(read_config_bytes(json_file))})

    def get_database_url(self) -> str | None:
        """Return the effective database URL, or None for SQLite in the home directory."""
        configured_url = self.database_url.get_secret_value() if self.database_url else None
        return os.environ.get("PULSE_DATABASE_URL") or configured_url

    def find_maintenance(self, check: str, time: datetime) -> str | None:
        """Return the name of a maintenance window that covers `check` at `time`."""
        windows = self.maintenance.items()
        return next((name for name, item in windows if item.is_active_for(check, time, self.timezone)), None)

    @model_validator(mode="after")
    def _validate_channel_references(self) -> Self:
        references = {"default_channel": self.default_channel}
        for table in ("heartbeat", "cleanup", "digests", "nag", "audit", "briefing"):
            settings = getattr(self, table)
            references[f"{table}.channel"] = settings and settings.channel
        for key, name in references.items():
            if name is not None and name not in self.routes:
                raise ValueError(f"{key}: {format_unknown_name('channel', name, self.routes)}")
        if self.routes[name := self.main_channel].escalate_after:
            raise ValueError(
                f"channels.{name}.escalate_after: the default channel must receive alerts immediately; "
                "make a channel without escalate_after the default"
            )
        return self

    @property
    def routes(self) -> dict[str, ChannelRoute]:
        """The effective channels; never empty."""
        return self.channels or {TERMINAL: ChannelRoute(type=TERMINAL)}

    @property
    def effective_hosts(self) -> dict[str, HostSettings]:
        """The hosts of the work pool; never empty."""
        return self.hosts or {DEFAULT_HOST: HostSettings()}

    @property
    def main_host(self) -> str:
        return next(iter(self.effective_hosts))

    @property
    def main_channel(self) -> str:
        def get_rank(name: str) -> tuple[bool, bool]:
            route = self.routes[name]
            return bool(route.escalate_after), bool(route.checks or route.severity)

        return self.default_channel or min(self.routes, key=get_rank)

    @property
    def has_escalation(self) -> bool:
        return any(route.escalate_after for route in self.channels.values())

    @property
    def briefing_channel(self) -> str:
        return self.briefing.channel or self.digests.channel or self.main_channel

    @property
    def briefing_time(self) -> time | None:
        return self.briefing.at or self.digests.morning

    def get_peer_access(self, channel: str) -> PeerAccess | None:
        route = self.routes[channel]
        return self.peers.get(str((route.model_extra or {}).get("peer"))) if route.is_peer else None

    def is_visible_on_channel(self, channel: str, check: str) -> bool:
        """Return whether `channel` may show `check` in the evidence and members of another check's alert."""
        route = self.routes[channel]
        if not route.is_peer:
            return True
        access = self.get_peer_access(channel)
        is_routed = not route.checks or any(fnmatchcase(check, pattern) for pattern in route.checks)
        return is_routed and (not access or access.is_check_visible(check))

    def get_alert_channels(self, check: str, severity: Status) -> list[str]:
        names = [name for name, route in self.routes.items() if route.matches_alert(check, severity)]
        return names or [self.main_channel]


def _get_toml_hint(error_message: str) -> str:
    if error_message.startswith("Unescaped"):
        return r"; put a regular expression in single quotes, like '\d+'"
    if error_message.startswith(("Invalid value", "Expected newline")):
        return '; put strings and durations in straight quotes, like "5m"'
    return ""


def read_config_bytes(file: Path) -> bytes:
    """Return the content of `file`, or empty bytes if it does not exist."""
    try:
        with file.open("rb") as stream:
            return stream.read(MAX_CONFIG_BYTES + 1)
    except FileNotFoundError:
        return b""
    except OSError as error:
        raise ConfigError(f"cannot read the file: {error.strerror}", file=file.name) from error
