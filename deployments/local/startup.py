"""Starts the service despite an invalid `pulse.toml`, and notifies the user if it cannot start."""

import os
import socket
import time
import zlib
from collections.abc import Generator
from contextlib import contextmanager, suppress
from pathlib import Path

from ...models.checks.readings import Status
from ...models.common.base import PulseError
from ...models.common.config_errors import ConfigError
from ...models.common.home import Home
from ...models.common.masking import mask_secrets
from ...models.common.text import format_exception
from ...models.config.settings import Config, read_config_bytes
from ...models.notifications.notification import Message, MessageSection
from ...store import StoreError
from ...tasks.config.extensions import Extensions
from ...tasks.config.resolved_config import ResolvedConfig
from ...tasks.notifications.direct_sender import post_directly
from ...tasks.runtime.context import Runtime

NOTIFICATION_INTERVAL_S = 6 * 3600
"""A service manager may repeat a failed start every few seconds."""


def load_service_runtime(home: Home) -> Runtime:
    """Return a validated runtime, on the last valid configuration if `pulse.toml` is invalid."""
    try:
        return _load_valid_runtime(home, None)
    except ConfigError as error:
        if not home.last_good_config.exists():
            raise
        try:
            runtime = _load_valid_runtime(home, _read_last_good_config(home))
        except ConfigError:
            raise error from None
    runtime.started_on_last_good = True
    return runtime


@contextmanager
def report_start_failure(home: Home) -> Generator[None]:
    """Notify the user, without the database, of an error that prevents the start. Then raise it."""
    markers = [home.path / "start-failed"]
    if runtime_directory := os.environ.get("XDG_RUNTIME_DIR"):  # for a read-only home
        markers.append(Path(runtime_directory, f"pulse-start-failed-{zlib.crc32(bytes(home.path)):08x}"))
    try:
        yield
    except (ConfigError, StoreError, OSError) as error:
        cause = format_exception(error) if isinstance(error, OSError) else str(error)
        _notify_start_failure(home, cause, markers)
        if isinstance(error, OSError):
            raise PulseError(f"Pulse cannot start in {home.path}: {error}") from error
        raise
    for marker in markers:
        with suppress(OSError):
            marker.unlink()


def _load_valid_runtime(home: Home, config: Config | None) -> Runtime:
    runtime = Runtime(home, config)
    try:
        runtime.resolved.validate_all()
    except ConfigError:
        runtime.store.close()
        raise
    return runtime


def _read_last_good_config(home: Home) -> Config:
    config = Config.parse_toml(read_config_bytes(home.last_good_config))
    with suppress(ConfigError):  # heartbeat.json may be the invalid file
        return config.with_heartbeat_json(home.config)
    return config


def _notify_start_failure(home: Home, cause: str, markers: list[Path]) -> None:
    """Post at most once in `NOTIFICATION_INTERVAL_S`, as recorded by the first writable of `markers`."""
    for marker in markers:
        with suppress(OSError):
            if abs(time.time() - marker.stat().st_mtime) < NOTIFICATION_INTERVAL_S:
                return
    if not (marker := next(filter(_touch_file, markers), None)):
        return
    message = Message(
        title="Pulse can't start",
        severity=Status.CRITICAL,
        sections=(MessageSection(text=f"{mask_secrets(cause)}\nNothing is monitored until this is fixed."),),
        footer=socket.gethostname(),
    )
    for file in (home.config, home.last_good_config):
        with suppress(ConfigError):
            config = Config.parse_toml(read_config_bytes(file))
            if config.channels and post_directly(ResolvedConfig(home, config, Extensions()), message):
                return
    marker.unlink(missing_ok=True)


def _touch_file(file: Path) -> bool:
    try:
        file.touch(mode=0o600)
    except OSError:
        return False
    return True
