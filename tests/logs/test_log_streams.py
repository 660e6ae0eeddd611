import json
import time
from datetime import UTC

import pytest

from prefect_pulse.models.logs.assembler import LogRules
from prefect_pulse.tasks.logs.files import LogFileReader
from prefect_pulse.tasks.logs.read_state import LogReadState

ENCODINGS = ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"]
# In UTF-16, these characters contain the bytes of a newline across a code unit boundary.
QUIET_LINE = "INFO \u0100\u0a0a\u0100 \U0001f600\r\n"


class RecordingState(LogReadState):
    def __init__(self, now):
        super().__init__(LogRules(), now, UTC, time.monotonic() + 60)
        self.records = []

    def add_record(self, record, position):
        super().add_record(record, position)
        self.records += [record] if record else []


class LogTail:
    def __init__(self, path, now, content):
        self.path, self.now, self.reader, self.cursor = path, now, LogFileReader([path]), None
        self.append_and_read(content)

    def append_and_read(self, data):
        with self.path.open("ab") as file:
            file.write(data)
        state = RecordingState(self.now)
        self.cursor = self.reader.read_records(self.cursor, state)
        assert not state.errors
        return state.records


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_reader_honors_bom_and_keeps_byte_offsets(tmp_path, now, encoding):
    tail = LogTail(tmp_path / "app.log", now, "\ufeffERROR before the first start\r\n".encode(encoding))
    data = f"{QUIET_LINE * 8000}ERROR größe\r\n{QUIET_LINE}".encode(encoding)
    split_index = data.index("größe".encode(encoding)) + 1
    assert not tail.append_and_read(data[:split_index])
    (record,) = tail.append_and_read(data[split_index:])
    (next_record,) = tail.append_and_read(f"{QUIET_LINE}ERROR second\n{QUIET_LINE}".encode(encoding))

    content = tail.path.read_bytes()
    assert [(item.format_quote(), item.offset) for item in (record, next_record)] == [
        (text, content.index(text.encode(encoding))) for text in ("ERROR größe", "ERROR second")
    ]
    assert tail.cursor.positions[0].offset == len(content)
    assert "ERROR größe" in tail.reader.read_context(record.position, tail.cursor)


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_reader_resumes_after_overlong_line(tmp_path, now, encoding):
    tail = LogTail(tmp_path / "app.log", now, b"")
    text = f"\ufeffINFO {'failed ' * 60_000}\nERROR next\n{QUIET_LINE}"
    assert [record.format_quote() for record in tail.append_and_read(text.encode(encoding))] == ["ERROR next"]


@pytest.mark.parametrize(
    ("payload", "level", "expected"),
    [
        ("x" * 1_000_000, "error", ["queue stalled"]),
        (list(range(200_000)), "error", ["queue stalled"]),
        ("failed " * 150_000, "info", []),
        (
            "x" * 5_000_000,
            "error",
            ["JSON record is longer than 4,194,304 bytes and has no level within them"],
        ),
    ],
    ids=["string", "array", "quiet", "over-limit"],
)
def test_level_after_large_json_field_is_read_or_reported(tmp_path, now, payload, level, expected):
    tail = LogTail(tmp_path / "app.log", now, b"")
    line = json.dumps({"payload": payload, "msg": "queue stalled", "level": level})
    records = tail.append_and_read(f"{line}\n{QUIET_LINE}".encode())
    assert [record.head.message for record in records] == expected


def test_replay_reads_utf16(pulse, home):
    (home.path / "app.log").write_text("INFO started\r\nERROR queue stalled\r\n", encoding="utf-16")
    (message,) = map(json.loads, pulse("replay", "app.log", "--json").stdout.splitlines())
    assert (message["lines"], message["alerts"][0]["quote"]) == ([2], "ERROR queue stalled")
