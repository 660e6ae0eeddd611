"""Applies configuration edits in a process that only reads. The process that runs the checks records them."""

from contextlib import suppress

from ..models.common.base import PulseError
from ..store import deployed_config
from ..tasks.runtime.context import Runtime


class ConfigFollower:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._applied_version: object = None
        self.refresh_runtime()

    def refresh_runtime(self) -> Runtime:
        """Load a new edit or deployment if it is valid, and return the runtime."""
        runtime, config = self._runtime, self._runtime.home.config
        with suppress(PulseError, OSError):
            with runtime.store.read_transaction() as db:
                version = (
                    deployed_config.get_config_version(db),
                    config.exists() and config.stat().st_mtime_ns,
                )
            previous_version, self._applied_version = self._applied_version, version
            if previous_version not in (None, version):
                reloaded = Runtime(runtime.home)
                reloaded.store.close()
                reloaded.resolved.validate_all(blocks=False)
                runtime.resolved = reloaded.resolved
        return runtime
