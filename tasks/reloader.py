"""Reloads the configuration when its files change."""

from datetime import datetime, timedelta
from pathlib import Path

from ..models.common.config_errors import ConfigError
from ..models.common.home import write_atomically
from ..models.common.text import format_exception
from ..models.common.times import MINUTE, get_utc_now
from ..models.config.settings import HEARTBEAT_JSON, Config, read_config_bytes
from ..store import alerts, events
from ..store.config import CONFIG_ERROR
from .brain.diagnostics import record_settings
from .changes.pulse_config import record_config_edit
from .config.defaults import list_token_warnings
from .config.resolved_config import ResolvedConfig
from .runtime.context import Runtime
lazy from .mcp.discovery import get_listings

_INVALID_CONFIG_GRACE = 5 * MINUTE


class ConfigReloader:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._python_file = runtime.config.python
        # The file may have changed since the runtime read it, so the first stable poll always compares.
        self._last_signature: object = self._get_signature()
        self._applied_signature: object = None
        self._had_content = runtime.started_on_last_good
        self._rejection: tuple[datetime, str] | None = None
        self._skip_grace_period = False

    def poll_config(self) -> bool:
        """Reload the configuration if it changed. Return whether a change is pending for the next poll."""
        signature, previous = self._get_signature(), self._last_signature
        self._last_signature = signature
        # An editor may be in the middle of saving, so the signature must match on two consecutive polls.
        if signature != previous or signature == self._applied_signature:
            self._notify_if_still_invalid()
        else:
            self._reload_config(is_first=self._applied_signature is None)
            self._applied_signature = signature
        return signature != self._applied_signature

    def _reload_config(self, *, is_first: bool) -> None:
        runtime, home, now = self._runtime, self._runtime.home, get_utc_now()
        try:
            content = read_config_bytes(home.config)
            if not content.strip() and self._had_content:
                raise ConfigError("the file is missing or empty")
            config = Config.parse_toml(content).with_heartbeat_json(home.config)
            self._python_file = config.python
            unchanged = is_first and config == runtime.config
            resolved = runtime.resolved
            if not unchanged:
                resolved = ResolvedConfig(home, config, resolved.extensions)
            resolved.validate_all()
        except Exception as cause:
            error = cause if isinstance(cause, ConfigError) else ConfigError(format_exception(cause))
            text = f"{error}\nThe last valid configuration remains active."
            with runtime.store.write_transaction() as db:
                CONFIG_ERROR.put(db, str(error))
                events.add_event(db, "config.rejected", "config", text, now, problems=error.problems)
            # After a restart nobody is editing the file, so the grace period does not apply.
            self._rejection = now, text
            self._skip_grace_period = is_first and runtime.started_on_last_good
            return

        database_changed = config.database_url != runtime.config.database_url
        with runtime.store.write_transaction() as db:
            CONFIG_ERROR.delete(db)
            if "block" not in config.brain:
                record_settings(db, resolved.brain)  # for `pulse status` in a shell without the API key
            runtime.resolved = resolved  # before the commit, which notifies subscribers
            if not unchanged:
                restart = ["The new database_url needs a restart."] if database_changed else []
                text = " ".join(["Configuration reloaded.", *restart, *list_token_warnings(config)])
                events.add_event(db, "config.applied", "config", text, now)
        write_atomically(home.last_good_config, content.decode())
        record_config_edit(runtime, content)
        if config.mcp:
            get_listings(runtime, timedelta())  # so that the first diagnosis has the servers' tools
        self._rejection, self._had_content = None, bool(content.strip())

    def _notify_if_still_invalid(self) -> None:
        """Send an alert once the grace period has passed; until then the user is probably still editing."""
        if not self._rejection:
            return
        (rejected_at, text), now = self._rejection, get_utc_now()
        if self._skip_grace_period or abs(now - rejected_at) > _INVALID_CONFIG_GRACE:
            with self._runtime.store.write_transaction() as db:
                alerts.add_internal_alert(db, f"config/{rejected_at.timestamp()}", text, now)
            self._rejection = None

    def _get_signature(self) -> object:
        home = self._runtime.home
        python_file = self._python_file and home.resolve_path(self._python_file)
        files = (home.config, home.path / HEARTBEAT_JSON, python_file)
        return [_get_file_version(file) for file in files if file]


def _get_file_version(file: Path) -> tuple[int, ...] | None:
    try:
        stat = file.stat()
    except OSError, ValueError:
        return None
    return stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns
