"""The result of an import: the tables for each source item, and what could not be converted."""

import unicodedata
from collections import Counter
from collections.abc import Generator, Iterable, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Literal, cast

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from ..alerts.alert import SELF_CHECK_NAME
from ..common.base import PulseError
from ..incidents.incident import CONFIRMATION_COUNT
from .secret_values import UnsupportedError, unmark_variables

MAX_MONITORS = 20_000
MAX_CONFIRMATIONS = 20
_MAX_SLUG_LENGTH = 80

Section = Literal["checks", "channels", "maintenance"]
Settings = dict[str, Any]


class SourceRecord(BaseModel):
    """A record of another tool. A null value selects the field's default; unknown keys are kept."""

    model_config = ConfigDict(extra="allow", defer_build=True, coerce_numbers_to_str=True)

    @model_validator(mode="before")
    @classmethod
    def _remove_null_values(cls, value: object) -> object:
        if not isinstance(value, dict):
            return value
        return {key: item for key, item in cast(Settings, value).items() if item is not None}


@dataclass(eq=False)
class Table:
    section: Section
    name: str
    settings: Settings
    is_enabled: bool = True
    """If false, the table is written as a comment."""
    monitors: list[SourceItem] | None = None
    """For a channel or a maintenance window, the monitors that it applies to. None: all."""


@dataclass(eq=False)
class SourceItem:
    """A monitor, notification provider or maintenance window of the source tool."""

    section: Section
    label: str
    tables: list[Table] = field(default_factory=list[Table])
    notes: list[str] = field(default_factory=list[str])
    """What has no equivalent or behaves differently."""

    @property
    def enabled_tables(self) -> list[Table]:
        return [table for table in self.tables if table.is_enabled]

    def disable_tables(self, reason: str) -> None:
        self.notes.append(f"commented out: {reason}")
        for table in self.tables:
            table.is_enabled = False

    def note_unconverted(self, keys: Iterable[str], prefix: str = "") -> None:
        if names := ", ".join(f"{prefix}{key}" for key in keys):
            self.notes.append(f"no equivalent: {names}")

    def convert_confirmations(self, count: int) -> int | None:
        """Return `count` within Pulse's limits, or None if that is the default."""
        if count > MAX_CONFIRMATIONS:
            self.notes.append(f"confirmations is {MAX_CONFIRMATIONS}, the maximum, instead of {count}")
        return None if count == CONFIRMATION_COUNT else max(1, min(count, MAX_CONFIRMATIONS))


@dataclass
class ImportPlan:
    tool: str
    """The source tool's display name."""
    variable_prefix: str
    items: list[SourceItem] = field(default_factory=list[SourceItem])
    notes: list[str] = field(default_factory=list[str])
    """Notes that concern no single item."""

    def __post_init__(self) -> None:
        self._name_counts = Counter[tuple[Section, str]]({("checks", SELF_CHECK_NAME): 1})

    @contextmanager
    def convert_item(self, section: Section, label: object) -> Generator[SourceItem]:
        """Add an item. If its conversion fails, record the reason instead of raising."""
        item = SourceItem(section, unmark_variables(str(label))[:200])
        self.items.append(item)
        try:
            yield item
        except (UnsupportedError, ValidationError) as error:
            reason = format_validation_error(error) if isinstance(error, ValidationError) else error
            item.tables.clear()
            item.notes.insert(0, f"not imported: {reason}")

    def add_table(
        self, item: SourceItem, name: str, settings: Settings, monitors: list[SourceItem] | None = None
    ) -> Table:
        """Add a table with a unique name derived from `name`. Unset and empty settings are omitted."""
        unique_name = slug = _slugify_name(name) or "unnamed"
        while self._name_counts[item.section, unique_name]:
            self._name_counts[item.section, slug] += 1
            unique_name = f"{slug}-{self._name_counts[item.section, slug]}"
        self._name_counts[item.section, unique_name] = 1
        settings = {key: value for key, value in settings.items() if value not in (None, "", [], {})}
        item.tables.append(Table(item.section, unique_name, settings, monitors=monitors))
        return item.tables[-1]

    def list_items(self, section: Section) -> list[SourceItem]:
        return [item for item in self.items if item.section == section]

    def resolve_references(self) -> None:
        """Set `checks` in each channel and maintenance window to the enabled checks of its monitors."""
        all_names = _list_check_names(self.list_items("checks"))
        routed_names = set[str]()
        for item in self.items:
            for table in item.enabled_tables:
                if table.monitors is None:
                    continue
                if not (names := _list_check_names(table.monitors)):
                    item.disable_tables("no enabled check uses it")
                    break
                table.settings["checks"] = (
                    "*" if table.section == "channels" and names == all_names else names
                )
                routed_names.update(names if table.section == "channels" else ())
        channels = [table for item in self.list_items("channels") for table in item.enabled_tables]
        if all_names and not channels:
            self.notes.append("no channel was imported, so alerts go to the terminal until you add one")
        elif names := [name for name in all_names if name not in routed_names]:
            self.notes.append(
                f"these checks have no route, so they notify the default channel, {channels[0].name}: "
                + ", ".join(names[:10])
                + (f" and {len(names) - 10} more" if names[10:] else "")
            )


def _list_check_names(monitors: Iterable[SourceItem]) -> list[str]:
    return list(dict.fromkeys(table.name for monitor in monitors for table in monitor.enabled_tables))


def _slugify_name(name: str) -> str:
    """Keep the letters and digits of any script. The result has no glob character and no dot."""
    text = unicodedata.normalize("NFC", name[:200].lower())
    words = "".join(char if char == "_" or unicodedata.category(char)[0] in "LMN" else " " for char in text)
    return "-".join(words.split())[:_MAX_SLUG_LENGTH].rstrip("-")


def format_validation_error(error: ValidationError) -> str:
    """Name the invalid keys without their values, which may be secrets."""
    return "; ".join(
        f"{'.'.join(map(str, details['loc'])) or 'record'}: "
        + ("expected a mapping" if details["type"] == "model_type" else details["msg"])
        for details in error.errors()[:3]
    ).replace("Value error, ", "")


def format_seconds(seconds: float) -> str:
    """Format a duration exactly, in the largest unit that divides it."""
    milliseconds = round(seconds * 1000)
    units = {"d": 86_400_000, "h": 3_600_000, "m": 60_000, "s": 1000, "ms": 1}
    return next(f"{milliseconds // size}{unit}" for unit, size in units.items() if milliseconds % size == 0)


def get_label(record: object, *keys: str) -> str:
    """Join the values of `keys` in a record that has not been validated."""
    values = cast(Mapping[str, object], record) if isinstance(record, dict) else dict[str, object]()
    parts = (values.get(key) for key in keys)
    return "/".join(str(part) for part in parts if part and isinstance(part, str | int)) or "unnamed"


def require_monitor_limit(monitor_count: int) -> None:
    if monitor_count > MAX_MONITORS:
        raise PulseError(f"it has {monitor_count:,} monitors; the limit is {MAX_MONITORS:,}")
