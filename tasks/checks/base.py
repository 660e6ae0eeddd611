"""The interface of a check type."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta, tzinfo
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, NamedTuple

from pydantic import BeforeValidator, Field, StringConstraints

from ...models.checks.readings import Reading, Severity
from ...models.common.base import ConfigSection, coerce_to_list
from ...models.common.home import Home
from ...models.common.times import Duration
from ...models.incidents.incident import CONFIRMATION_COUNT
from ...models.relations import Resource

if TYPE_CHECKING:  # a dataclass field would resolve a lazy import, and `pulse import` needs no SQLAlchemy
    from ...store import Store


@dataclass(frozen=True)
class ProbeContext:
    """The inputs and resources of one probe."""

    name: str
    now: datetime
    home: Home
    store: Store
    zone: tzinfo = UTC
    saved_state: dict[str, Any] = field(default_factory=dict[str, Any])
    """State that the check keeps in memory between probes. It is lost on restart."""
    dry_run: bool = False
    """Set by `pulse check`: the probe must not store anything or advance a log cursor."""


class InspectionTool(NamedTuple):
    """The name and description of the LLM tool that calls `Check.inspect_target`."""

    name: str
    description: str


NonEmptyStrings = Annotated[tuple[Annotated[str, Field(min_length=1)], ...], BeforeValidator(coerce_to_list)]
_FilePattern = Annotated[str, StringConstraints(min_length=1, pattern=r"^[^\x00]*$")]


def _parse_metric_patterns(value: object) -> object:
    return (["*"] if value else []) if isinstance(value, bool) else coerce_to_list(value)


class Check(ConfigSection, ABC):
    """A `[checks.NAME]` table and its probe."""

    inspection_tool: ClassVar[InspectionTool | None] = None
    raises_own_alerts: ClassVar[bool] = False
    """Whether the check stores its own alerts. If so, an incident needs `unknown` or `opens_incident`."""
    needs_store: ClassVar[bool] = False
    """Whether probing requires Pulse's database. If so, a database outage does not fail the check."""
    delayed_metrics: ClassVar[tuple[str, ...]] = ()
    """Names or globs of the metrics that a first probe lacks, being rates since the previous probe."""

    type: str = ""
    every: Duration = timedelta(seconds=60)
    """The time between probes."""
    timeout: Duration = timedelta(seconds=10)
    """The timeout of one probe. An unresponsive target fails; a probe that does not return is `unknown`."""
    confirmations: Annotated[int, Field(ge=1, le=20)] = CONFIRMATION_COUNT
    """The number of consecutive probes that confirm a failure or a recovery."""
    severity: Severity | None = None
    """Overrides the severity of the check's failures."""
    depends_on: Annotated[tuple[str, ...], BeforeValidator(coerce_to_list)] = ()
    """This check's alerts are suppressed while one of these checks is failing."""
    service: Annotated[str, StringConstraints(strip_whitespace=True, max_length=100)] = ""
    """A group of checks that the status page lists together, and whose failures share an incident."""
    config_files: Annotated[tuple[_FilePattern, ...], BeforeValidator(coerce_to_list)] = ()
    """Files, directories or globs. An edit is recorded as a change, with a masked diff."""
    alert_on_anomaly: Annotated[tuple[str, ...], BeforeValidator(_parse_metric_patterns)] = ()
    """Metrics, as names or globs, whose anomalies open an incident. `true` selects all."""

    @property
    def interval(self) -> timedelta:
        """The time between probes."""
        return self.every

    @abstractmethod
    def run_probe(self, probe: ProbeContext) -> Reading:
        """Probe the target once. An exception means `unknown`; a `PulseError` is shown verbatim."""

    def list_resources(self) -> list[Resource]:
        """Return the ports, units and containers that the check watches. Sharing one relates two checks."""
        return []

    def list_warnings(self, home: Home) -> list[str]:
        """Return the likely configuration errors that a probe cannot report, for `pulse doctor`."""
        return []

    def inspect_target(self, probe: ProbeContext, part: str) -> str:
        """Return a read-only report for the LLM on the whole target, or on one `part` of it."""
        return self.run_probe(probe).message
