"""Rename tables, columns, indexes and stored JSON keys to standard terms."""

from fnmatch import fnmatchcase
from typing import Any, cast

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"

_TABLES = {
    "facts": "key_values",
    "lane_states": "channel_queue_states",
    "log_kinds": "log_patterns",
    "notices": "notifications",
    "subjects": "button_targets",
    "wakes": "diagnosis_requests",
}
_COLUMNS = {
    "alerts": {"wants_brain": "needs_diagnosis", "held": "hold_reason", "settled_at": "processed_at"},
    "button_targets": {"kinds": "log_patterns"},
    "channel_queue_states": {
        "closed_until": "throttled_until",
        "replies_closed_until": "replies_throttled_until",
    },
    "check_states": {"track": "confirmation"},
    "inbox": {
        "incoming": "event",
        "post": "post_id",
        "topic": "thread_key",
        "notice_id": "notification_id",
        "reply_under": "reply_thread",
    },
    "incidents": {"told_at": "notified_at", "marks": "notified_conditions", "calm_s": "recovery_delay_s"},
    "labels": {"foreseen": "prediction_correct"},
    "log_patterns": {
        "shape": "template",
        "place": "position",
        "told_at": "notified_at",
        "told_rate": "notified_rate",
        "returns": "recurrence_count",
        "in_minute": "minute_count",
    },
    "notifications": {
        "instead_of": "failover_from",
        "rescued": "failover_handled",
        "refused": "rejected",
        "receipts": "post_ids",
    },
    "posts": {"receipt": "post_id", "notice_id": "notification_id"},
    "session_notes": {"folder": "directory", "marks": "fingerprints"},
    "threads": {"notice_id": "notification_id"},
    "weights": {"through": "last_label_id"},
    "windows": {"remarks": "warnings", "settings": "settings_hash"},
}
"""By new table name."""
_INDEXES = {
    "ix_alerts_settled_at": ("ix_alerts_processed_at", "alerts", ["processed_at"], None),
    "ix_inbox_post": ("ix_inbox_post_id", "inbox", ["post_id"], None),
    "ix_inbox_topic": ("ix_inbox_thread_key", "inbox", ["thread_key"], None),
    "ix_log_kinds_check_last_seen": (
        "ix_log_patterns_check_last_seen",
        "log_patterns",
        ["check", "last_seen"],
        None,
    ),
    "ix_notices_claimed": (
        "ix_notifications_claimed",
        "notifications",
        ["claimed_by"],
        "notifications.claimed_by IS NOT NULL",
    ),
    "ix_notices_pending": (
        "ix_notifications_pending",
        "notifications",
        ["channel", "id"],
        "notifications.state = 'pending'",
    ),
    "ix_notices_wake_id": ("ix_notifications_wake_id", "notifications", ["wake_id"], None),
    "ix_wakes_finished_at": (
        "ix_diagnosis_requests_finished_at",
        "diagnosis_requests",
        ["finished_at"],
        None,
    ),
}
"""The new name, table, columns and WHERE clause of each index. SQLite cannot rename an index."""
_JSON_COLUMNS = {
    ("check_states", "name", "confirmation"): {
        "doubt": "pending_transition",
        "began": "started_at",
        "recent": "recent_results",
    },
    ("inbox", "id", "event"): {"post": "post_id", "addressed": "mentions_bot", "quoted": "is_forwarded"},
    ("inbox", "id", "command"): {"rest": "arguments", "exact": "is_exact", "subject": "target_id"},
    ("notifications", "id", "message"): {"passages": "sections"},
}
"""By table, primary key and column. A dotted key names a nested object; lists are searched item by item."""
_JSON_VALUES = {
    "audit/told": {"at": "notified_at"},
    "brain/outage": {"began_with": "initial_reason", "why": "last_error"},
    "briefing/memory": {"placed": "item_history"},
    "chat/strangers/*": {"at": "written_at"},
    "chat/visit/*": {"place": "destination", "at": "written_at"},
    "cleanup/told": {"troubles": "errors"},
    "digest/memory": {"last_event": "last_event_id"},
    "errand/*": {"verdict": "result"},
    "hub/trail": {"last": "last_serial", "waiting": "first_queued"},
    "log/allowance/*": {
        "points": "tokens",
        "counted_at": "updated_at",
        "held": "suppressed",
        "held.records": "record_count",
        "held.kind": "pattern_id",
        "held.line": "line_number",
    },
    "log/cursor/*": {"positions.mark": "fingerprint"},
    "peers/dealings/*": {"in_a_row": "reply_streak", "last_turn": "last_active_at", "silences": "no_replies"},
    "peers/in-hand": {"heard": "message"},
    "registered-modules": {"hears_signals": "receives_all_signals"},
    "scheduled/*": {"answered": "answer_hash", "plain": "fallback_hash", "plain_on": "fallback_date"},
}
"""By a pattern for `key_values.key`."""
_BATCH_ROWS = 1000


def upgrade() -> None:
    for old_name in _INDEXES:
        op.drop_index(old_name)
    for old_name, new_name in _TABLES.items():
        op.rename_table(old_name, new_name)
    for table, columns in _COLUMNS.items():
        for old_name, new_name in columns.items():
            op.alter_column(table, old_name, new_column_name=new_name)
    for name, table, columns, where in _INDEXES.values():
        condition = sa.text(where) if where else None
        op.create_index(name, table, columns, sqlite_where=condition, postgresql_where=condition)
    for (table, key, column), renames in _JSON_COLUMNS.items():
        _rewrite_json(table, key, column, {"*": renames})
    _rewrite_json("key_values", "key", "value", _JSON_VALUES)


def _rewrite_json(
    table_name: str, key_name: str, column_name: str, renames_by_key: dict[str, dict[str, str]]
) -> None:
    key: sa.ColumnClause[Any] = sa.column(key_name)
    column: sa.ColumnClause[Any] = sa.column(column_name, sa.JSON)
    table, db = sa.table(table_name, key, column), op.get_bind()
    update = table.update().where(key == sa.bindparam("row_key")).values({column: sa.bindparam("new_value")})
    first_batch = sa.select(key, column).order_by(key).limit(_BATCH_ROWS)
    rows = db.execute(first_batch).all()
    while rows:
        changes = [
            {"row_key": row_key, "new_value": _rename_keys(value, renames)}
            for row_key, value in rows
            for pattern, renames in renames_by_key.items()
            if value is not None and fnmatchcase(str(row_key), pattern)
        ]
        if changes:
            db.execute(update, changes)
        rows = db.execute(first_batch.where(key > rows[-1][0])).all()


def _rename_keys(value: Any, renames: dict[str, str], path: str = "") -> Any:
    if isinstance(value, list):
        return [_rename_keys(item, renames, path) for item in cast(list[Any], value)]
    if not isinstance(value, dict):
        return value
    return {
        renames.get(path + key, key): _rename_keys(item, renames, f"{path}{key}.")
        for key, item in cast(dict[str, Any], value).items()
    }
