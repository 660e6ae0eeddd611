"""Memories: key-value notes from a user or a program. Each change is a signal."""

from datetime import datetime

from ..common.base import Model

MAX_NAME_LENGTH, MAX_VALUE_LENGTH = 250, 65_536


class Memory(Model):
    namespace: str
    key: str
    value: str
    changed_at: datetime
