"""Typed values that persist across restarts. Each feature declares its keys in its module of `store/`."""

from collections.abc import Collection, Mapping
from functools import cache
from typing import Any

import sqlalchemy as sa
from pydantic import TypeAdapter

from .connection import Db
from .schema import metadata, upsert_rows

key_values = sa.Table(
    "key_values",
    metadata,
    sa.Column("key", sa.String, primary_key=True),
    sa.Column("value", sa.JSON, nullable=False),
)


class StateMap[T]:
    """The values of type `T` under the keys that start with `prefix`, by the rest of the key."""

    def __init__(self, prefix: str, value_type: type[T]) -> None:
        self.prefix, self.value_type = prefix, value_type

    def get(self, db: Db, name: str) -> T | None:
        value = db.scalar(sa.select(key_values.c.value).where(key_values.c.key == self.prefix + name))
        return None if value is None else self._parse_value(value)

    def get_all(self, db: Db) -> dict[str, T]:
        rows = db.execute(
            key_values.select().where(key_values.c.key.startswith(self.prefix, autoescape=True))
        )
        return {key.removeprefix(self.prefix): self._parse_value(value) for key, value in rows}

    def get_many(self, db: Db, names: Collection[str]) -> dict[str, T]:
        rows = db.execute(
            key_values.select().where(key_values.c.key.in_([self.prefix + name for name in names]))
        )
        return {key.removeprefix(self.prefix): self._parse_value(value) for key, value in rows}

    def get_group(self, group: str) -> StateMap[T]:
        """Return the map of the names that start with `group/`."""
        return StateMap(f"{self.prefix}{group}/", self.value_type)

    def put(self, db: Db, name: str, value: T) -> None:
        self.put_many(db, {name: value})

    def put_many(self, db: Db, values: Mapping[str, T]) -> None:
        upsert_rows(
            db, key_values, [{"key": self.prefix + name, "value": value} for name, value in values.items()]
        )

    def delete(self, db: Db, name: str) -> None:
        db.execute(key_values.delete().where(key_values.c.key == self.prefix + name))

    def _parse_value(self, value: object) -> T:
        return _get_adapter(self.value_type).validate_python(value)


class StateKey[T]:
    """One value of type `T` under `key`."""

    def __init__(self, key: str, value_type: type[T]) -> None:
        self.entries = StateMap(key, value_type)

    def get(self, db: Db) -> T | None:
        return self.entries.get(db, "")

    def put(self, db: Db, value: T) -> None:
        self.entries.put(db, "", value)

    def delete(self, db: Db) -> None:
        self.entries.delete(db, "")


@cache
def _get_adapter(value_type: Any) -> TypeAdapter[Any]:
    """Build the adapter on first use, because that is slow and a command reads few keys."""
    return TypeAdapter(value_type)
