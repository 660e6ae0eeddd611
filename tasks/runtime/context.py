"""The runtime: the home directory, the database, the active configuration and the running services."""

import os
from typing import ClassVar

from ...models.common.home import Home
from ...models.config.deployed import DeployedConfig
from ...models.config.settings import Config
from ...models.pool import HOST_VARIABLE, HostResourceKind, find_owner_host, get_liveness_check_name
from ...store import Store, deployed_config
from ..config.extensions import Extensions
from ..config.resolved_config import ResolvedConfig


class Runtime:
    _current: ClassVar[Runtime | None] = None

    def __init__(
        self, home: Home, config: Config | None = None, extensions: Extensions | None = None
    ) -> None:
        self.home = home
        self.resolved = ResolvedConfig(
            home, config or Config.read_file(home.config), extensions or Extensions()
        )
        """Replaced as a whole after a valid edit, so read it again for each unit of work."""
        self.database_url = self.config.get_database_url()
        self.store = Store.open_and_migrate(home, self.database_url)
        self.host: str | None = None
        """On a worker, the name of its host, or "" if it serves only the shared queue."""
        self.deployed_config: DeployedConfig | None = None
        """The deployed configuration, if it is the active one."""
        self.started_on_last_good = False
        """Whether `pulse.toml` was invalid at the start, so that the last valid configuration was loaded."""
        self.running_services: list[object] = []
        """The started services that a flow in this process must use instead of starting its own."""
        if self.database_url and not config and not home.config.exists():
            with self.store.read_transaction() as db:
                self.deployed_config = deployed_config.get_deployed_config(db)
            if self.deployed_config:
                self.resolved = ResolvedConfig(
                    home, self.deployed_config.build_config(), self.resolved.extensions
                )
                self.host = os.environ.get(HOST_VARIABLE, "").strip()

    @property
    def config(self) -> Config:
        return self.resolved.config

    @property
    def has_vault(self) -> bool:
        return self.host in (None, self.config.main_host)

    def is_local(self, kind: HostResourceKind, name: str) -> bool:
        """Return whether this process may run the check, module or collector `name`."""
        return self.host is None or find_owner_host(self.config.effective_hosts, kind, name) == self.host

    def get_host(self, name: str) -> str | None:
        """Return the host that the check or module `name` monitors, or None outside a work pool."""
        hosts = self.config.effective_hosts
        if self.host is None:
            return None
        if monitored_host := next((host for host in hosts if get_liveness_check_name(host) == name), None):
            return monitored_host
        if name in self.resolved.modules:
            return find_owner_host(hosts, "modules", name)
        return find_owner_host(hosts, "checks", name) if name in self.resolved.checks else None

    def find_service[T](self, service_class: type[T]) -> T | None:
        return next(
            (service for service in self.running_services if isinstance(service, service_class)), None
        )

    @classmethod
    def get_current(cls) -> Runtime:
        """Return the runtime for flows, whose parameters can carry only names."""
        return cls._current or cls(Home.from_environment()).set_current()

    def set_current(self) -> Runtime:
        Runtime._current = self
        return self
