"""Converts Uptime Kuma's monitors, notifications and maintenance windows."""

from collections import defaultdict
from contextlib import suppress
from datetime import date, datetime

from ..common.text import format_count
from ..common.times import DAY, parse_time_of_day
from .channels import ProviderSettings
from .kuma_channels import CHANNEL_BUILDERS
from .kuma_checks import MonitorConverter
from .kuma_records import (
    KumaExport,
    KumaMaintenance,
    KumaNotification,
    Monitor,
    parse_json_column,
    remove_empty_columns,
)
from .maintenance import build_recurring_window
from .plan import ImportPlan, Settings, SourceItem, get_label
from .secret_values import UnsupportedError, redact_text

_WEEKDAYS = ("sun", "mon", "tue", "wed", "thu", "fri", "sat", "sun")
_NOTIFICATION_METADATA = {"id", "name", "type", "isDefault", "applyExisting", "active", "userId"}
_MAX_GROUP_DEPTH = 50


def convert_kuma(export: KumaExport) -> ImportPlan:
    return _ExportConverter(export).build_plan()


class _ExportConverter:
    def __init__(self, export: KumaExport) -> None:
        self._export = export
        self._plan = ImportPlan("Uptime Kuma", "KUMA")
        self._rows = {str(row.get("id")): row for row in export["monitor"]}
        self._members = defaultdict[str, list[SourceItem]](list)
        """The item of each monitor id. A group's id has those of its descendants."""
        self._settings: Settings = {}
        for row in export["setting"]:
            with suppress(ValueError):
                self._settings[str(row.get("key"))] = parse_json_column(row.get("value"))

    def build_plan(self) -> ImportPlan:
        plan = self._plan
        converter = MonitorConverter(plan, self._export, self._settings)
        parent_ids = {str(row.get("parent")) for row in self._export["monitor"]}
        for row in self._export["monitor"]:
            if row.get("type") != "group":
                self._convert_monitor(converter, row)
            elif str(row.get("id")) not in parent_ids:
                plan.notes.append(f"the group {get_label(row, 'name')} is empty and is omitted")
        self._convert_notifications()
        links = self._index_links("maintenance")
        for row in self._export["maintenance"]:
            with plan.convert_item("maintenance", get_label(row, "title")) as item:
                window = KumaMaintenance.model_validate(remove_empty_columns(row))
                plan.add_table(item, window.title, self._build_window(window), links[str(window.id)])
                if not window.active:
                    item.disable_tables("it is paused")
        if page_count := len(self._export["status_page"]):
            plan.notes.append(f"no equivalent: {format_count(page_count, 'public status page')}")
        if tagged_ids := {str(row.get("monitor_id")) for row in self._export["monitor_tag"]}:
            plan.notes.append(f"no equivalent: the tags of {format_count(len(tagged_ids), 'monitor')}")
        if any(row.get("description") for row in self._export["monitor"]):
            plan.notes.append("no equivalent: the descriptions of monitors")
        if any(row.get("maxretries") and row.get("type") != "push" for row in self._export["monitor"]):
            plan.notes.append(
                "retries became confirmations, which run 10 s apart instead of at the retry interval"
            )
        return plan

    def _convert_monitor(self, converter: MonitorConverter, row: Settings) -> None:
        groups = self._list_ancestors(row)
        with self._plan.convert_item("checks", get_label(row, "name")) as item:
            for member in (row, *groups):
                self._members[str(member.get("id"))].append(item)
            monitor = Monitor.model_validate(remove_empty_columns(row))
            service = " / ".join(get_label(group, "name") for group in reversed(groups))[-100:]
            converter.add_checks(item, monitor, service)
            if not monitor.active:
                item.disable_tables("it is paused")
            elif any(group.get("active") == 0 for group in groups):
                item.disable_tables("its group is paused")
        if not item.tables and (target := row.get("hostname")):
            item.notes.append(f"its host is {redact_text(str(target))}")

    def _list_ancestors(self, row: Settings) -> list[Settings]:
        """Return the groups that contain `row`, innermost first."""
        ancestors: dict[str, Settings] = {}
        while row.get("parent") and len(ancestors) < _MAX_GROUP_DEPTH:
            if (parent_id := str(row["parent"])) in ancestors or parent_id not in self._rows:
                break
            row = ancestors[parent_id] = self._rows[parent_id]
        return list(ancestors.values())

    def _index_links(self, table: str) -> defaultdict[str, list[SourceItem]]:
        """Return the monitors that are linked to each row of `table`, by the row's id."""
        links = defaultdict[str, list[SourceItem]](list)
        for link in self._export[f"monitor_{table}"]:
            links[str(link.get(f"{table}_id"))] += self._members[str(link.get("monitor_id"))]
        return links

    def _convert_notifications(self) -> None:
        links = self._index_links("notification")
        for row in sorted(self._export["notification"], key=_is_paging_service):
            with self._plan.convert_item("channels", get_label(row, "name")) as item:
                notification = KumaNotification.model_validate(row)
                provider_type = str(notification.config.get("type"))
                if provider_type not in CHANNEL_BUILDERS:
                    raise UnsupportedError(f"the provider {provider_type} has no automatic conversion")
                provider = ProviderSettings(notification.config, {})
                settings = CHANNEL_BUILDERS[provider_type](provider)
                self._plan.add_table(item, notification.name, settings, links[str(notification.id)])
                item.note_unconverted(
                    key for key in provider.list_unread_keys() if key not in _NOTIFICATION_METADATA
                )

    def _build_window(self, window: KumaMaintenance) -> Settings:
        is_server_zone = window.timezone in ("", "SAME_AS_SERVER")
        zone = self._settings.get("serverTimezone") if is_server_zone else window.timezone
        if window.strategy == "single":
            return {"start": window.start_date, "end": window.end_date, "timezone": zone}
        is_daily = window.strategy == "recurring-interval" and window.interval_day == 1
        if not is_daily and not (window.strategy == "recurring-weekday" and window.weekdays):
            raise UnsupportedError(
                f"the strategy {window.strategy} has no equivalent; windows are daily or weekly"
            )
        if window.end_date:
            raise UnsupportedError(f"it ends on {window.end_date}, but a recurring window has no end date")
        try:
            start, end = (
                datetime.combine(date.min, parse_time_of_day(time))
                for time in (window.start_time, window.end_time)
            )
        except ValueError as error:
            raise UnsupportedError(str(error)) from None
        days = [] if is_daily else [_WEEKDAYS[day] for day in window.weekdays]
        return build_recurring_window(window.start_time, ((end - start) % DAY).total_seconds(), days, zone)


def _is_paging_service(notification: Settings) -> bool:
    return any(f'"{name}"' in str(notification.get("config")) for name in ("PagerDuty", "Opsgenie", "twilio"))
