import math
import zlib
from datetime import datetime
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError

from prefect_pulse.models.signals.debounce import DEBOUNCE_S, MAX_DEBOUNCE_S, Debouncer, FileEvent
from prefect_pulse.models.signals.event import SignalEvent
from prefect_pulse.models.signals.file_changes import FileVersion, diff_files
from prefect_pulse.models.signals.watch_roots import WatchRoot

PATHS = st.sampled_from("abcd")


def build_signal(**fields):
    return SignalEvent(**{"source": "network", "location": "x", "delta_type": "created"} | fields)


def test_from_file_sets_features_and_feature_vector():
    signal = SignalEvent.from_file("/home/user/Downloads/hw3_Final.PDF", "created", 99_999, 1.0)
    assert signal.features == {
        "path": "/home/user/Downloads/hw3_Final.PDF",
        "extension": ".pdf",
        "size_bytes": 99_999,
        "directory_depth": 3,
        "filename_tokens": ["hw3", "final"],
    }
    extension = zlib.crc32(b".pdf") % 1000 / 1000
    assert signal.to_feature_vector() == [1, 0.25, 0.25, 0, 0, 0, 0, 0, 0.5, 0.15, extension, 0, 0, 0, 0, 0]


def test_from_tick_encodes_local_hour_and_weekday():
    tuesday = datetime(2027, 1, 5, 4, 0, tzinfo=ZoneInfo("Asia/Tokyo"))
    assert SignalEvent.from_tick(tuesday, 720).to_feature_vector()[1:8] == pytest.approx(
        [1, 0.75, 0.866, 0.5, 0.782, 0.623, 0.5], abs=0.001
    )


def test_signal_masks_secrets_and_truncates_text():
    signal = build_signal(
        location="https://x/?token=abcdef12", features={"password": "p", "text": "y" * 9000}
    )
    assert (signal.location, signal.features["password"], len(signal.text)) == (
        "https://x/?token=***",
        "***",
        2000,
    )


def test_signal_moves_top_level_text_to_features():
    assert build_signal(text="failed, token=abcdef12", features={"exit": 1}).features == {
        "exit": 1,
        "text": "failed, token=***",
    }
    assert build_signal(text="outer", features={"text": "inner"}).text == "inner"


@pytest.mark.parametrize(
    "fields",
    [
        {"source": "mail"},
        {"location": ""},
        {"magnitude": 1.5},
        {"magnitude": math.nan},
        {"timestamp": 1.8e12},
        {"features": {"list": ["word"] * 10_000}},
    ],
)
def test_signal_validation_names_invalid_field(fields):
    with pytest.raises(ValidationError, match=next(iter(fields))):
        build_signal(**fields)


@given(
    st.dictionaries(
        st.sampled_from(["hour_sin", "size_bytes", "directory_depth", "extension"]),
        st.none() | st.integers() | st.floats() | st.text(),
    )
)
def test_feature_vector_has_16_values_in_range(features):
    vector = build_signal(features=features).to_feature_vector()
    assert len(vector) == 16
    assert all(-1 <= value <= 1 for value in vector)


@pytest.mark.parametrize(
    "name", [".env.sample", ".gitignore", "logo.swf", "db.bak", "counterpart", "#1.pdf", "tickets/4913/a.pdf"]
)
def test_watch_root_does_not_ignore_names_resembling_temporary_files(name):
    assert WatchRoot("/files").contains_path(f"/files/{name}")


@given(
    st.lists(
        st.tuples(PATHS, st.sampled_from(FileEvent), st.sampled_from([0, 0.1, 0.7, 3, 100])), max_size=40
    )
)
def test_debouncer_pops_each_file_only_after_its_quiet_period(steps):
    debouncer, now, pending = Debouncer(capacity=3), 0.0, {}

    def pop_due_files():
        for path in debouncer.pop_due(now, 9, removed=False) | debouncer.pop_due(now, 9, removed=True):
            first, last, event = pending.pop(path)
            assert now >= last + DEBOUNCE_S[event] or now >= first + MAX_DEBOUNCE_S

    for path, event, pause in steps:
        has_capacity = path in pending or len(pending) < 3
        assert (debouncer.record_event(path, event, now) is not None) == has_capacity
        if has_capacity:
            pending[path] = (pending.get(path, [now])[0], now, event)
        now += pause
        pop_due_files()
    now += max(DEBOUNCE_S.values())
    pop_due_files()
    assert (pending, debouncer.get_next_due_time()) == ({}, math.inf)


@pytest.mark.parametrize(("start", "expected_count"), [(FileEvent.OPENED, 0), (FileEvent.WRITTEN, 11)])
def test_debouncer_waits_for_long_download_but_not_for_growing_log(start, expected_count):
    debouncer, popped_count = Debouncer(), 0
    debouncer.record_event("a", start, 0)
    for second in range(3600):
        debouncer.record_event("a", FileEvent.WRITTEN, second)
        popped_count += len(debouncer.pop_due(second, 1, removed=False))
    assert popped_count == expected_count


DISKS = st.dictionaries(PATHS, st.builds(FileVersion, st.integers(0, 1), st.just(0), st.integers(0, 2)))


@given(DISKS, DISKS)
def test_diff_files_transforms_known_into_current_with_each_path_once(known, disk):
    missing = {version: path for path, version in known.items() if path not in disk}
    record, changed_paths = dict(known), []
    for change in diff_files(known, {path: disk.get(path) for path in "abcd"}, missing):
        record[change.path] = change.after
        changed_paths.append(change.path)
        if change.moved_from:
            assert record.pop(change.moved_from) == change.after
            changed_paths.append(change.moved_from)
    assert {path: version for path, version in record.items() if version} == disk
    assert len(changed_paths) == len(set(changed_paths))


def test_timestamp_requires_time_zone_and_rejects_milliseconds():
    def parse_timestamp(timestamp):
        return SignalEvent(source="log", location="app", delta_type="created", timestamp=timestamp).timestamp

    assert parse_timestamp("2027-01-15T09:00:00+01:00") == parse_timestamp("1800000000") == 1_800_000_000
    expected_errors = {
        "2027-01-15 08:00": "no time zone",
        "2027-01-15": "no time zone",
        "01/02/2027 08:00": "expected Unix seconds or a time like",
        1_800_000_000_000: "milliseconds",
        "1800000000000": "milliseconds",
    }
    for invalid_value, expected_error in expected_errors.items():
        with pytest.raises(ValueError, match=expected_error):
            parse_timestamp(invalid_value)
