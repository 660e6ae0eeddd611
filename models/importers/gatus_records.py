"""The mappings of a Gatus configuration."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, cast

from pydantic import BeforeValidator, ConfigDict, Field, ValidationInfo

from ..common.go_durations import parse_go_duration
from .plan import SourceRecord
from .secret_values import expand_variables


def _expand_value(value: object, info: ValidationInfo) -> object:
    """Expand the variables of a setting that cannot be an `env` reference. The context is the environment."""
    return expand_variables(value, cast(Mapping[str, str], info.context)) if isinstance(value, str) else value


def _parse_seconds(value: object) -> float:
    if (seconds := parse_go_duration(str(value))) is None:
        raise ValueError("expected a duration with a unit of h, m, s or ms")
    return seconds


_EXPAND = BeforeValidator(_expand_value)
_Text = Annotated[str, _EXPAND]
_Flag = Annotated[bool, _EXPAND]
_Count = Annotated[int, _EXPAND]
_Seconds = Annotated[float, BeforeValidator(_parse_seconds), _EXPAND]


class GatusRecord(SourceRecord):
    model_config = ConfigDict(alias_generator=lambda name: name.replace("_", "-"))

    def list_extra_keys(self) -> list[str]:
        return [key for key, value in (self.model_extra or {}).items() if value and value != "false"]


class GatusAlert(GatusRecord):
    type: _Text = ""
    enabled: _Flag | None = None
    failure_threshold: _Count = 0


class GatusMaintenance(GatusRecord):
    enabled: _Flag = True
    start: _Text = ""
    duration: _Seconds = 0
    timezone: _Text = "UTC"
    every: list[_Text] = []


class GatusClientCertificate(GatusRecord):
    certificate_file: _Text = ""
    private_key_file: _Text = ""


class Client(GatusRecord):
    insecure: _Flag = False
    ignore_redirect: _Flag = False
    timeout: _Seconds = 0
    proxy_url: str = ""
    tls: GatusClientCertificate = Field(default_factory=GatusClientCertificate)


class DnsQuery(GatusRecord):
    query_type: _Text
    query_name: _Text


class Heartbeat(GatusRecord):
    interval: _Seconds = 0


class BaseEndpoint(GatusRecord):
    name: _Text
    group: _Text = ""
    enabled: _Flag = True
    alerts: list[GatusAlert] = []
    maintenance_windows: list[Any] = []

    @property
    def key(self) -> str:
        """The name by which Gatus's API identifies the endpoint."""
        return "_".join(re.sub(r"[/_.,\s#+&]", "-", part.strip().lower()) for part in (self.group, self.name))


class GatusEndpoint(BaseEndpoint):
    url: str
    method: _Text = "GET"
    body: str = ""
    graphql: _Flag = False
    headers: dict[str, str | None] = {}
    interval: _Seconds = 0
    conditions: Annotated[list[str], Field(min_length=1)]
    dns: DnsQuery | None = None
    ssh: dict[str, Any] = {}
    client: Client = Field(default_factory=Client)


class ExternalEndpoint(BaseEndpoint):
    token: str
    heartbeat: Heartbeat = Field(default_factory=Heartbeat)


class Suite(GatusRecord):
    name: _Text = ""
    group: _Text = ""
    enabled: _Flag = True
    interval: _Seconds = 0
    endpoints: list[Any] = []
