"""The records, errors and deadline of one probe of a log."""

import time
from dataclasses import dataclass, field
from datetime import datetime, tzinfo

from ...models.logs.assembler import LogRules
from ...models.logs.batch import RecordBatch
from ...models.logs.records import LogRecord
from ...models.logs.repeats import RepeatCounter
from .stream_cache import StreamCache

TRACE_WAIT_S = 0.3
"""How long to wait for the rest of a stack trace at the end of a log."""


@dataclass
class LogReadState:
    rules: LogRules
    now: datetime
    zone: tzinfo
    deadline: float
    """A `time.monotonic()` value."""
    streams: StreamCache = field(default_factory=StreamCache)
    repeats: RepeatCounter = field(default_factory=RepeatCounter)
    batch: RecordBatch = field(default_factory=RecordBatch)
    line_count: int = 0
    behind_bytes: int = 0
    missing: list[str] = field(default_factory=list[str])
    """Messages about missing files. Unlike `errors`, these may be transient during a rotation."""
    errors: list[str] = field(default_factory=list[str])

    def __post_init__(self) -> None:
        self.repeats.start_batch(self.now, self.zone)

    @property
    def is_exhausted(self) -> bool:
        return self.batch.is_full or time.monotonic() >= self.deadline

    def add_record(self, record: LogRecord | None, position: str) -> None:
        if record:
            record.position = position
            self.batch.add_record(record, record.get_time(self.now, self.zone) or self.now)
