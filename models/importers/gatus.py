"""Converts a Gatus configuration: endpoints, suites, alerting providers and maintenance windows."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any, cast

from pydantic import ValidationError

from ..common.base import PulseError
from ..common.times import MAX_DURATION
from ..incidents.incident import CONFIRMATION_COUNT
from .channels import ProviderSettings
from .gatus_channels import CHANNEL_BUILDERS
from .gatus_checks import EndpointConverter
from .gatus_records import (
    BaseEndpoint,
    ExternalEndpoint,
    GatusAlert,
    GatusEndpoint,
    GatusMaintenance,
    GatusRecord,
    Suite,
)
from .maintenance import build_recurring_window
from .plan import (
    ImportPlan,
    Settings,
    SourceItem,
    format_seconds,
    format_validation_error,
    get_label,
    require_monitor_limit,
)
from .secret_values import Secret, UnsupportedError, protect_url, redact_text

_SERVER_KEYS = {
    "announcements",
    "concurrency",
    "connectivity",
    "debug",
    "disable-monitoring-lock",
    "metrics",
    "remote",
    "security",
    "skip-invalid-config-update",
    "storage",
    "tunneling",
    "ui",
    "web",
}
_DEFAULT_FAILURE_THRESHOLD = 3
_DEFAULT_SUITE_INTERVAL_S = 600


class _Config(GatusRecord):
    endpoints: list[Any] = []
    external_endpoints: list[Any] = []
    suites: list[Any] = []
    alerting: dict[str, dict[str, Any] | None] = {}
    maintenance: dict[str, Any] | None = None


def convert_gatus(document: Settings, environment: Mapping[str, str]) -> ImportPlan:
    """`environment` has the values of variables in settings that cannot be `env` references."""
    try:
        config = _Config.model_validate(document)
    except ValidationError as error:
        raise PulseError(format_validation_error(error)) from None
    if not config.model_fields_set & {*_Config.model_fields, *_SERVER_KEYS}:
        raise PulseError("it has no endpoints; expected a Gatus configuration")
    require_monitor_limit(len(config.endpoints) + len(config.external_endpoints))
    return _ConfigConverter(config, environment).build_plan()


class _ConfigConverter:
    def __init__(self, config: _Config, environment: Mapping[str, str]) -> None:
        self._config, self._environment = config, environment
        self._plan = ImportPlan("Gatus", "GATUS")
        self._subscribers = defaultdict[str, list[tuple[str, SourceItem]]](list)
        """The group and the item of each endpoint that alerts through a provider, by provider."""
        self._unconverted_alert_keys = set[str]()

    def build_plan(self) -> ImportPlan:
        config = self._config
        for record in config.endpoints:
            self._convert_endpoint(record)
        for record in config.external_endpoints:
            self._convert_external_endpoint(record)
        for record in config.suites:
            self._convert_suite(record)
        order = {name: index for index, name in enumerate(CHANNEL_BUILDERS)}
        for name in sorted(config.alerting, key=lambda name: order.get(name, len(order))):
            self._convert_provider(name, config.alerting[name] or {})
        if config.maintenance:
            self._convert_window("maintenance", config.maintenance, None)
        if keys := config.list_extra_keys():
            self._plan.notes.append(f"top-level settings that are not imported: {', '.join(keys)}")
        if self._subscribers:
            self._plan.notes.append(
                "failure-threshold became confirmations, which run 10 s apart instead of at the interval"
            )
        if keys := sorted(self._unconverted_alert_keys):
            self._plan.notes.append(f"settings of alerts that are not imported: {', '.join(keys)}")
        return self._plan

    def _convert_endpoint(self, record: object, suite: Suite | None = None) -> None:
        label = get_label(record, "group", "name")
        with self._plan.convert_item("checks", f"{suite.name}/{label}" if suite else label) as item:
            endpoint = GatusEndpoint.model_validate(record, context=self._environment)
            if suite:
                endpoint.group, endpoint.interval = suite.name, suite.interval or _DEFAULT_SUITE_INTERVAL_S
            converter = EndpointConverter(item, endpoint, self._environment)
            checks = list(converter.build_checks())
            shared_settings = self._convert_alerts(item, endpoint)
            for index, (suffix, settings) in enumerate(checks):
                name = f"{endpoint.group} {endpoint.name} {suffix if index else ''}"
                self._plan.add_table(item, name, settings | shared_settings)
            item.note_unconverted(endpoint.client.list_extra_keys(), "client.")
            item.note_unconverted(endpoint.client.tls.list_extra_keys(), "client.tls.")
            if setting := converter.find_blocking_setting():
                item.disable_tables(f"it depends on {setting}")
            elif suite and endpoint.method.upper() not in ("GET", "HEAD"):
                item.disable_tables("it may change data, and the suite's steps would run in any order")
            elif suite:
                item.notes.append("it runs independently of the suite's other steps")
            self._apply_shared_settings(item, endpoint, suite)
        if not item.tables and isinstance(record, dict):
            self._describe_endpoint(item, cast(Settings, record))

    def _describe_endpoint(self, item: SourceItem, record: Settings) -> None:
        """Record the URL and the conditions of an endpoint that has no table."""
        if isinstance(url := record.get("url"), str) and isinstance(protect_url(url), str):
            item.notes.append(f"its URL is {url.partition('?')[0]}")
        if isinstance(conditions := record.get("conditions"), list):
            texts = (f"`{redact_text(str(text))}`" for text in cast(list[object], conditions))
            item.notes.append(f"its conditions are {', '.join(texts)}")

    def _convert_external_endpoint(self, record: object) -> None:
        with self._plan.convert_item("checks", get_label(record, "group", "name")) as item:
            endpoint = ExternalEndpoint.model_validate(record, context=self._environment)
            interval_s = endpoint.heartbeat.interval or MAX_DURATION.total_seconds()
            settings = {
                "type": "ping",
                "every": format_seconds(interval_s),
                "slug": endpoint.key,
                "token": Secret(endpoint.token),
                **self._convert_alerts(item, endpoint),
            }
            if settings.pop("confirmations") != 1 and endpoint.alerts:
                item.notes.append("the first failed push alerts, regardless of failure-threshold")
            self._plan.add_table(item, f"{endpoint.group} {endpoint.name}", settings)
            self._apply_shared_settings(item, endpoint)

    def _convert_suite(self, record: object) -> None:
        try:
            suite = Suite.model_validate(record, context=self._environment)
        except (ValidationError, UnsupportedError) as error:
            with self._plan.convert_item("checks", get_label(record, "name")):
                raise error from None
            return
        require_monitor_limit(len(self._plan.items) + len(suite.endpoints))
        for endpoint in suite.endpoints:
            self._convert_endpoint(endpoint, suite)
        if keys := suite.list_extra_keys():
            self._plan.notes.append(
                f"settings of the suite {suite.name} that are not imported: {', '.join(keys)}"
            )

    def _apply_shared_settings(
        self, item: SourceItem, endpoint: BaseEndpoint, suite: Suite | None = None
    ) -> None:
        item.note_unconverted(endpoint.list_extra_keys())
        if not endpoint.enabled or (suite and not suite.enabled):
            item.disable_tables("it is disabled")
        for window in endpoint.maintenance_windows:
            self._convert_window(item.tables[0].name, window, [item])

    def _convert_alerts(self, item: SourceItem, endpoint: BaseEndpoint) -> Settings:
        """Subscribe the endpoint to its providers, and return the settings that all its checks share."""
        thresholds = set[int]()
        for alert in endpoint.alerts:
            provider = self._config.alerting.get(alert.type) or {}
            default = GatusAlert.model_validate(
                provider.get("default-alert") or {}, context=self._environment
            )
            if (default.enabled if alert.enabled is None else alert.enabled) is False:
                continue
            if not provider:
                item.notes.append(f"the alert type {alert.type} is not configured under alerting")
            self._subscribers[alert.type].append((endpoint.group, item))
            thresholds.add(alert.failure_threshold or default.failure_threshold or _DEFAULT_FAILURE_THRESHOLD)
            self._unconverted_alert_keys.update(alert.model_extra or (), default.model_extra or ())
            if "provider-override" in alert.list_extra_keys():
                item.note_unconverted([f"provider-override of the {alert.type} alert"])
        if len(thresholds) > 1:
            item.notes.append(f"every channel uses the lowest failure-threshold, {min(thresholds)}")
        return {
            "confirmations": item.convert_confirmations(min(thresholds, default=CONFIRMATION_COUNT)),
            "service": endpoint.group[:100],
        }

    def _convert_provider(self, name: str, values: Settings) -> None:
        """Add a channel for the provider, and one for each group that overrides its settings."""
        base = {key: value for key, value in values.items() if key not in ("default-alert", "overrides")}
        raw_overrides = values.get("overrides")
        overrides = {
            get_label(cast(Settings, override), "group"): cast(Settings, override)
            for override in (cast(list[object], raw_overrides) if isinstance(raw_overrides, list) else [])
            if isinstance(override, dict)
        }
        for group in (None, *overrides):
            label = f"{name} {group}" if group else name
            with self._plan.convert_item("channels", label) as item:
                if name not in CHANNEL_BUILDERS:
                    raise UnsupportedError("this provider has no automatic conversion")
                override = {
                    key: value for key, value in overrides.get(group or "", {}).items() if key != "group"
                }
                provider = ProviderSettings(base | override, self._environment)
                monitors = [
                    monitor
                    for monitor_group, monitor in self._subscribers[name]
                    if (monitor_group if monitor_group in overrides else None) == group
                ]
                self._plan.add_table(item, label, CHANNEL_BUILDERS[name](provider), monitors)
                item.note_unconverted(provider.list_unread_keys())

    def _convert_window(self, name: str, record: object, monitors: list[SourceItem] | None) -> None:
        with self._plan.convert_item("maintenance", name) as item:
            window = GatusMaintenance.model_validate(record, context=self._environment)
            settings = build_recurring_window(
                window.start, window.duration, window.every, window.timezone or "UTC"
            )
            self._plan.add_table(item, name, settings, monitors)
            item.note_unconverted(window.list_extra_keys())
            if not window.enabled:
                item.disable_tables("it is disabled")
