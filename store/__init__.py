"""All SQL. Each module holds one area's tables and functions, and returns models, never rows."""

from .database.connection import Db, Store, StoreError

__all__ = ["Db", "Store", "StoreError"]
