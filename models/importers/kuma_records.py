"""The rows of Uptime Kuma's database, and their equivalents in a JSON backup."""

import json
import re
from functools import cache
from typing import Annotated, Any, cast

from pydantic import BeforeValidator, Field

from ..common.base import PulseError
from .plan import Settings, SourceRecord, require_monitor_limit

KumaExport = dict[str, list[Settings]]
"""The rows of each table in `TABLE_NAMES`."""

TABLE_NAMES = (
    "monitor",
    "notification",
    "monitor_notification",
    "maintenance",
    "monitor_maintenance",
    "docker_host",
    "proxy",
    "setting",
    "status_page",
    "monitor_tag",
)


def parse_json_column(value: object) -> object:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except ValueError, RecursionError:
        raise ValueError("invalid JSON") from None


_Seconds = Annotated[float, Field(ge=0, le=1e9)]
_JSON = BeforeValidator(parse_json_column)


class Monitor(SourceRecord):
    id: int = 0
    name: str = ""
    type: str
    active: bool = True
    parent: int | None = None
    interval: _Seconds = 60
    retry_interval: _Seconds = 0
    timeout: _Seconds = 0
    maxretries: Annotated[int, Field(ge=0, le=1_000_000)] = 0
    upside_down: bool = False
    url: str = ""
    method: str = "GET"
    headers: Annotated[dict[str, Any] | None, _JSON] = None
    body: str = ""
    http_body_encoding: str = "json"
    accepted_statuscodes_json: Annotated[list[str], _JSON] = ["200-299"]
    maxredirects: int = 10
    ignore_tls: bool = False
    expiry_notification: bool = False
    domain_expiry_notification: bool = False
    auth_method: str = ""
    basic_auth_user: str = ""
    basic_auth_pass: str = ""
    bearer_token: str = ""
    proxy_id: int | None = None
    keyword: str = ""
    invert_keyword: bool = False
    json_path: str = ""
    json_path_operator: str = "=="
    expected_value: str = ""
    hostname: str = ""
    port: int | None = None
    ping_count: int = 1
    packet_size: int = 56
    dns_resolve_type: str = "A"
    dns_resolve_server: str = "1.1.1.1"
    conditions: Annotated[list[dict[str, Any]] | None, _JSON] = None
    docker_container: str = ""
    docker_host: int | None = None
    push_token: str = ""
    database_connection_string: str = ""
    database_query: str = ""
    radius_password: str = ""
    """Also the password of a MySQL monitor."""
    smtp_security: str = ""
    system_service_name: str = ""


class KumaMaintenance(SourceRecord):
    id: int = 0
    title: str = ""
    active: bool = True
    strategy: str = "single"
    start_date: str = ""
    end_date: str = ""
    start_time: str = ""
    end_time: str = ""
    weekdays: Annotated[list[Annotated[int, Field(ge=0, le=7)]], _JSON] = []
    interval_day: int = 1
    timezone: str = ""


class KumaNotification(SourceRecord):
    id: int = 0
    name: str = ""
    config: Annotated[dict[str, Any], _JSON]


def remove_empty_columns(row: Settings) -> Settings:
    return {key: value for key, value in row.items() if value not in (None, "")}


def parse_backup(document: object) -> KumaExport:
    """Convert a JSON backup, whose keys are in camel case, to the rows of the database."""
    backup = cast(Settings, document) if isinstance(document, dict) else Settings()
    export: KumaExport = {name: [] for name in TABLE_NAMES}
    for record in _list_objects(backup.get("monitorList"), "monitorList"):
        row = {_to_column_name(key): value for key, value in record.items()}
        row.setdefault("accepted_statuscodes_json", row.get("accepted_statuscodes"))
        if "auth_method" not in row and row.get("basic_auth_user"):  # before version 1.17
            row["auth_method"] = "basic"
        export["monitor"].append(row)
        export["monitor_tag"] += [{"monitor_id": row.get("id")}] if row.get("tags") else []
        if isinstance(links := record.get("notificationIDList"), dict):
            export["monitor_notification"] += (
                {"monitor_id": row.get("id"), "notification_id": key}
                for key, is_linked in cast(Settings, links).items()
                if is_linked
            )
    require_monitor_limit(len(export["monitor"]))
    export["notification"] = _list_objects(backup.get("notificationList", []), "notificationList")
    export["proxy"] = _list_objects(backup.get("proxyList", []), "proxyList")
    return export


def _list_objects(value: object, key: str) -> list[Settings]:
    if not isinstance(value, list) or not all(isinstance(item, dict) for item in cast(list[object], value)):
        raise PulseError(f"expected a backup in which {key} is an array of objects")
    return cast(list[Settings], value)


@cache
def _to_column_name(key: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", key).lower()
