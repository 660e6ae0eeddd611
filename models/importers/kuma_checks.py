"""Converts one Uptime Kuma monitor to checks."""

import json
import re
from base64 import b64encode
from contextlib import suppress
from functools import lru_cache
from typing import cast

from ..common.addresses import format_address, is_ip_address
from ..common.times import DAY
from .check_settings import (
    HTTP_STATUSES,
    build_expiry_settings,
    build_status_settings,
    format_statuses,
    split_address,
)
from .kuma_conditions import (
    describe_conditions,
    translate_dns_conditions,
    translate_json_query,
    translate_keyword,
)
from .kuma_records import KumaExport, Monitor
from .plan import ImportPlan, Settings, SourceItem, format_seconds
from .secret_values import (
    Secret,
    UnsupportedError,
    protect_headers,
    protect_text,
    protect_url,
    quote_url_part,
)

_HTTP_TYPES = ("http", "keyword", "json-query")
_CONTENT_TYPES = {
    "json": "application/json",
    "form": "application/x-www-form-urlencoded",
    "xml": "text/xml; charset=utf-8",
}
_UNCONVERTED_COLUMNS = (
    "cache_bust",
    "ip_family",
    "resend_interval",
    "retry_only_on_status_code_failure",
    "expected_tls_alert",
)
_UNREGISTERED_SUFFIXES = (
    "arpa",
    "corp",
    "home",
    "internal",
    "invalid",
    "lan",
    "local",
    "localdomain",
    "localhost",
    "test",
)
_DEFAULT_NOTIFY_DAYS = 21


class MonitorConverter:
    def __init__(self, plan: ImportPlan, export: KumaExport, settings: Settings) -> None:
        self._plan, self._settings = plan, settings
        self._proxies = {str(row.get("id")): row for row in export["proxy"]}
        self._docker_hosts = {str(row.get("id")): row for row in export["docker_host"]}
        self._domain_items: dict[str, SourceItem] = {}

    def add_checks(self, item: SourceItem, monitor: Monitor, service: str) -> None:
        settings = self._build_check(item, monitor)
        if monitor.type != "push":
            settings["confirmations"] = item.convert_confirmations(monitor.maxretries + 1)
        settings |= {"every": format_seconds(monitor.interval or 1), "service": service}
        name = self._plan.add_table(item, monitor.name, settings).name
        extra_columns = monitor.model_extra or {}
        item.note_unconverted(
            key for key in _UNCONVERTED_COLUMNS if extra_columns.get(key) not in (None, 0, "none")
        )
        if monitor.conditions and monitor.type != "dns":
            item.notes.append(f"the condition `{describe_conditions(monitor.conditions)}` is omitted")
        if monitor.upside_down and monitor.type not in ("port", "ping"):
            item.disable_tables("it is upside down, and only tcp and icmp checks can expect a failure")
            return
        self._add_expiry_checks(item, monitor, name, service)
        if monitor.type in _HTTP_TYPES and monitor.auth_method not in ("", "null", "basic", "bearer"):
            hint = (
                "save the PEM files and set client_cert and client_key"
                if monitor.auth_method == "mtls"
                else "Pulse lacks it"
            )
            item.disable_tables(f"it uses {monitor.auth_method} authentication; {hint}")

    def _build_check(self, item: SourceItem, monitor: Monitor) -> Settings:
        host = monitor.hostname.strip()
        match monitor.type:
            case "http":
                return self._build_http_check(monitor)
            case "keyword":
                return self._build_http_check(monitor) | translate_keyword(monitor)
            case "json-query":
                return self._build_http_check(monitor) | translate_json_query(monitor)
            case "port":
                if monitor.smtp_security in ("secure", "starttls") and monitor.expiry_notification:
                    item.notes.append("its certificate is not checked; add a tls check")
                return {
                    "type": "tcp",
                    "host": host,
                    "port": monitor.port,
                    "closed": monitor.upside_down or None,
                }
            case "ping":
                return _build_icmp_check(monitor)
            case "dns":
                return _build_dns_check(item, monitor)
            case "push":
                # Each retry allows one more retry interval, and Kuma adds 1 s for clock differences.
                grace_s = monitor.maxretries * (monitor.retry_interval or monitor.interval) + 1
                token = Secret(monitor.push_token) if monitor.push_token else None
                return {"type": "ping", "token": token, "grace": format_seconds(grace_s)}
            case "docker":
                return self._build_docker_check(item, monitor)
            case "postgres" | "mysql":
                return _build_sql_check(monitor)
            case "smtp" if monitor.smtp_security in ("secure", "starttls"):
                starttls = "smtp" if monitor.smtp_security == "starttls" else None
                return {
                    "type": "tls",
                    "host": host,
                    "port": monitor.port or 25,
                    "starttls": starttls,
                } | build_expiry_settings(0)
            case "smtp":
                return {"type": "tcp", "host": host, "port": monitor.port or 25, "contains": "220"}
            case "system-service" if monitor.system_service_name:
                return {"type": "systemd", "units": monitor.system_service_name}
            case _:
                raise UnsupportedError(f"Pulse has no check for the type {monitor.type}")

    def _build_http_check(self, monitor: Monitor) -> Settings:
        headers: dict[str, str] = {}
        body = monitor.body if monitor.body.strip() else ""
        if body and monitor.http_body_encoding in _CONTENT_TYPES:
            headers["Content-Type"] = _CONTENT_TYPES[monitor.http_body_encoding]
        if monitor.auth_method == "basic":
            credentials = f"{monitor.basic_auth_user}:{monitor.basic_auth_pass}".encode(errors="replace")
            headers["Authorization"] = f"Basic {b64encode(credentials).decode()}"
        elif monitor.auth_method == "bearer":
            headers["Authorization"] = f"Bearer {monitor.bearer_token}"
        for name, value in (monitor.headers or {}).items():
            headers.pop(name.title(), None)
            headers[name] = value if isinstance(value, str) else json.dumps(value)
        # A timeout above the interval would leave a hung server unnoticed for that long.
        timeout_s = monitor.timeout if 0 < monitor.timeout <= monitor.interval else 0.8 * monitor.interval
        return {
            "type": "http",
            "url": protect_url(monitor.url.strip()),
            "method": None if monitor.method.upper() == "GET" else monitor.method.upper(),
            "headers": protect_headers(headers),
            "body": Secret(body) if body else None,
            **build_status_settings(
                _parse_statuses(*monitor.accepted_statuscodes_json), monitor.maxredirects > 0
            ),
            "verify": False if monitor.ignore_tls else None,
            "proxy": self._get_proxy_url(monitor),
            "timeout": format_seconds(timeout_s),
        }

    def _get_proxy_url(self, monitor: Monitor) -> str | Secret | None:
        proxy = self._proxies.get(str(monitor.proxy_id))
        if not monitor.proxy_id or not proxy or not proxy.get("active"):
            return None
        if (protocol := proxy.get("protocol")) not in ("http", "https"):
            raise UnsupportedError(f"it uses a {protocol} proxy; only HTTP proxies are supported")
        credentials = ":".join(quote_url_part(proxy.get(key) or "") for key in ("username", "password"))
        userinfo = f"{credentials}@" if proxy.get("auth") else ""
        return protect_url(f"{protocol}://{userinfo}{proxy.get('host')}:{proxy.get('port')}")

    def _build_docker_check(self, item: SourceItem, monitor: Monitor) -> Settings:
        if not monitor.docker_container:
            raise UnsupportedError("it names no container")
        address = str(self._docker_hosts.get(str(monitor.docker_host), {}).get("docker_daemon") or "")
        if not address:
            item.notes.append("the export lacks its Docker host, so the local socket is used")
        elif address.startswith("https://"):
            item.notes.append("Docker client certificates are not imported")
        return {"type": "docker", "containers": monitor.docker_container, "host": protect_url(address)}

    def _add_expiry_checks(self, item: SourceItem, monitor: Monitor, name: str, service: str) -> None:
        is_http = monitor.type in _HTTP_TYPES
        host, port = split_address(monitor.url.strip()) if is_http else (monitor.hostname.strip(), None)
        is_https = is_http and monitor.url.strip().lower().startswith("https:")
        if is_https and monitor.expiry_notification and not monitor.ignore_tls:
            if self._get_proxy_url(monitor):
                item.notes.append("the certificate's expiry is not checked, because a tls check has no proxy")
            else:
                settings = {"type": "tls", "host": format_address(host, port), **self._get_expiry("tls")}
                self._plan.add_table(item, f"{name} certificate", settings | {"service": service})
        has_domain = is_http or monitor.type in ("port", "ping", "dns", "smtp")
        if monitor.domain_expiry_notification and has_domain and (domain := _estimate_domain(host)):
            # Registries limit request rates, so the monitors of one domain share a check.
            other_item = self._domain_items.get(domain)
            if not other_item or not other_item.enabled_tables:
                self._domain_items[domain] = item
                settings = {"type": "domain", "domain": host, **self._get_expiry("domain")}
                self._plan.add_table(item, f"{name} domain", settings | {"service": service})

    def _get_expiry(self, setting_prefix: str) -> Settings:
        """Fail from the time of Kuma's first notification."""
        day_count = _DEFAULT_NOTIFY_DAYS
        with suppress(TypeError, ValueError, OverflowError):
            day_count = max(
                map(int, cast(list[int], self._settings.get(f"{setting_prefix}ExpiryNotifyDays")))
            )
        return build_expiry_settings(day_count * DAY.total_seconds())


def _estimate_domain(host: str) -> str | None:
    """Return the likely registered domain of `host`, or None for an address or a private name."""
    labels = host.lower().removesuffix(".").split(".")
    if len(labels) < 2 or labels[-1] in _UNREGISTERED_SUFFIXES or is_ip_address(host):
        return None
    return ".".join(labels[-3 if len(labels[-1]) == 2 and len(labels[-2]) <= 3 else -2 :])


@lru_cache(256)
def _parse_statuses(*ranges: str) -> list[int | str]:
    statuses = set[int]()
    for text in ranges:
        if not (match := re.fullmatch(r"(\d{3})(?:-(\d{3}))?", text.strip())):
            raise UnsupportedError(f"{text[:20]!r} is not a status code or a range")
        statuses.update(range(int(match[1]), int(match[2] or match[1]) + 1))
    return format_statuses(statuses & HTTP_STATUSES)


def _build_icmp_check(monitor: Monitor) -> Settings:
    return {
        "type": "icmp",
        "host": monitor.hostname.strip(),
        "count": monitor.ping_count,
        "max_loss": 100 if monitor.ping_count > 1 else None,  # one reply is enough in Kuma
        "packet_size": None if monitor.packet_size == 56 else monitor.packet_size,
        "unreachable": monitor.upside_down or None,
        "timeout": "30s" if monitor.ping_count > 40 else None,
    }


def _build_dns_check(item: SourceItem, monitor: Monitor) -> Settings:
    server, *other_servers = monitor.dns_resolve_server.replace(" ", "").strip(",").split(",")
    item.note_unconverted(other_servers, "the fallback resolver ")
    settings = {
        "type": "dns",
        "name": monitor.hostname.strip(),
        "record": monitor.dns_resolve_type,
        "resolver": format_address(server, None if monitor.port == 53 else monitor.port),
    }
    try:
        return settings | (
            translate_dns_conditions(monitor.dns_resolve_type, monitor.conditions)
            if monitor.conditions
            else {}
        )
    except UnsupportedError as error:
        item.notes.append(f"the condition `{describe_conditions(monitor.conditions)}` is omitted: {error}")
        return settings


def _build_sql_check(monitor: Monitor) -> Settings:
    url = monitor.database_connection_string.strip()
    if monitor.type == "mysql" and monitor.radius_password:
        userinfo = rf"\1:{quote_url_part(monitor.radius_password)}@"
        url = re.sub(r"^(\w+://[^:@/]*)(?::[^/]*)?@", userinfo, url)
    query = monitor.database_query.strip()
    return {"type": "sql", "url": Secret(url), "query": query and protect_text(query)}
