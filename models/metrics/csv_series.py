"""Finds one time series in a CSV export: its delimiter, header, time column and value column."""

import csv
import io
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime, tzinfo
from itertools import islice, pairwise
from typing import NamedTuple

from ..common.base import PulseError
from .csv_numbers import DecimalSeparator, is_missing_value, is_number, parse_numbers
from .csv_times import DateOrder, has_date, is_numeric_time, is_time_of_day, parse_times

_DELIMITERS = "\t;|,"
_SAMPLE_ROW_COUNT = 200
_MAX_LISTED_NAMES = 20
_SEPARATOR_HINT = re.compile(r'"?sep=(.)', re.IGNORECASE)
_TIME_HEADER = re.compile(r"time|date|epoch|^ts$|last_changed", re.IGNORECASE)
_VALUE_HEADER = re.compile(r"_?value|state", re.IGNORECASE)
_INDEX_HEADER = re.compile(r"|#|id|index|row|no\.?|table|unnamed: 0", re.IGNORECASE)
_SERIES_HEADER = re.compile(r"entity_id|statistic_id|metric|series|__name__|_field|instance", re.IGNORECASE)


class SeriesSample(NamedTuple):
    line: int
    """The 1-based line of the file on which the row starts."""
    time: datetime
    value: float


@dataclass(frozen=True)
class Series:
    name: str
    samples: list[SeriesSample]
    """Oldest first."""
    skipped_row_count: int
    """The rows below the header that have no time or no value."""


class _Row(NamedTuple):
    line: int
    cells: list[str]

    def get_cell(self, index: int) -> str:
        return self.cells[index] if index < len(self.cells) else ""


def parse_series(
    text: str,
    zone: tzinfo,
    *,
    column: str | None = None,
    date_order: DateOrder | None = None,
    decimal: DecimalSeparator | None = None,
) -> Series:
    """Parse the series named `column`, or the only one. Invalid or ambiguous input raises `PulseError`."""
    delimiter = _detect_delimiter(text)
    try:
        all_rows = list(_iter_rows(text, delimiter))
    except csv.Error as error:
        raise PulseError(f"it is not valid CSV ({error}); check for an unclosed quote") from None
    time_index = _find_time_column(all_rows)
    header, rows = _split_header(all_rows, time_index)
    timed_rows = _select_timed_rows(rows, header, time_index)
    sample = _sample_rows(timed_rows)
    indexes = [index for index in range(max(len(row.cells) for row in sample)) if index != time_index]
    clock_index = next((index for index in indexes if _is_column_of(is_time_of_day, sample, index)), None)

    def get_time_text(row: _Row) -> str:
        clock = "" if clock_index is None else row.get_cell(clock_index)
        return f"{row.cells[time_index]} {clock}".strip()

    numeric_indexes = [index for index in indexes if _is_column_of(is_number, sample, index)]
    label_indexes = [index for index in indexes if index not in (clock_index, *numeric_indexes)]
    groups = _group_rows(timed_rows, header, label_indexes, get_time_text)
    name, value_index, selected_rows = _select_series(groups, header, numeric_indexes, column)
    valued_rows = [row for row in selected_rows if not is_missing_value(row.get_cell(value_index))]
    values = parse_numbers(
        {row.line: row.cells[value_index] for row in valued_rows},
        decimal,
        is_comma_delimited=delimiter == ",",
    )
    times = parse_times({row.line: get_time_text(row) for row in selected_rows}, zone, date_order)
    samples = _sort_samples([SeriesSample(line, times[line], value) for line, value in values.items()])
    return Series(name, samples, len(rows) - len(timed_rows) + len(selected_rows) - len(samples))


def _iter_rows(text: str, delimiter: str) -> Iterator[_Row]:
    """Yield the rows that are not blank."""
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    line = 1
    for cells in reader:
        if any(stripped := [cell.strip() for cell in cells]):
            if reader.line_num > line and has_date(cells[-1].strip().rpartition("\n")[2]):
                raise PulseError(f"line {line}: a quote is not closed")
            yield _Row(line, stripped)
        line = reader.line_num + 1


def _detect_delimiter(text: str) -> str:
    if match := _SEPARATOR_HINT.match(text):
        return match[1]

    def count_data_rows(delimiter: str) -> int:
        row_count = 0
        with suppress(csv.Error, PulseError):
            for row in islice(_iter_rows(text, delimiter), _SAMPLE_ROW_COUNT):
                row_count += len(row.cells) > 1 and any(map(_is_time, row.cells))
        return row_count

    # A time or a value may contain a later delimiter, so an earlier one wins unless it fits few rows.
    counts = {delimiter: count_data_rows(delimiter) for delimiter in _DELIMITERS}
    best_count = max(counts.values())
    return next(
        (key for key, count in counts.items() if 2 * count > best_count), " " if count_data_rows(" ") else ","
    )


def _is_time(text: str) -> bool:
    return has_date(text) or is_numeric_time(text)


def _sample_rows(rows: Sequence[_Row]) -> Sequence[_Row]:
    # An odd step avoids sampling only one of two alternating series.
    return rows[:: len(rows) // _SAMPLE_ROW_COUNT | 1]


def _is_column_of(predicate: Callable[[str], bool], rows: Sequence[_Row], index: int) -> bool:
    """Return whether at least half of the column's values satisfy `predicate`."""
    cells = [cell for row in rows if not is_missing_value(cell := row.get_cell(index))]
    return 2 * sum(map(predicate, cells)) >= len(cells) > 0


def _find_time_column(rows: Sequence[_Row]) -> int:
    """Prefer a column of dates to one of numbers, then one with a header such as `time`, then the first."""
    sample = _sample_rows([row for row in rows if any(map(_is_time, row.cells))])
    candidates = [
        index
        for index in range(max((len(row.cells) for row in sample), default=0))
        if _is_column_of(_is_time, sample, index)
    ]
    if not candidates:
        raise PulseError("no column has times; expected rows such as 2024-02-01 13:30:00,42.5")

    def rank_column(index: int) -> tuple[bool, bool, bool]:
        cells = [row.get_cell(index) for row in sample]
        is_named = any(_TIME_HEADER.search(row.get_cell(index)) for row in rows[:20])
        # InfluxDB repeats the query's start and stop in every row.
        return len(set(cells)) > 2, _is_column_of(has_date, sample, index), is_named

    def has_time_of_day(index: int) -> bool:
        return _is_column_of(is_time_of_day, sample, index + 1)

    return next(filter(has_time_of_day, candidates), max(candidates, key=rank_column))


def _split_header(rows: list[_Row], time_index: int) -> tuple[_Row | None, list[_Row]]:
    """Return the header, if any, and the rows below it. Title rows are dropped."""

    def has_sample(row: _Row) -> bool:
        others = (cell for index, cell in enumerate(row.cells) if index != time_index)
        return _is_time(row.get_cell(time_index)) and any(map(is_number, others))

    data_index = next((index for index, row in enumerate(rows) if has_sample(row)), None)
    if data_index is None:
        raise PulseError("no row has a time and a number; expected rows such as 2024-02-01 13:30:00,42.5")
    for index in reversed(range(data_index)):
        row = rows[index]
        if not _is_time(row.get_cell(time_index)) and any(row.cells[1:]):
            return row, rows[index + 1 :]
    return None, rows[data_index:]


def _select_timed_rows(rows: list[_Row], header: _Row | None, time_index: int) -> list[_Row]:
    """Drop repeated headers, comments, totals and rows without a time."""
    timed_rows: list[_Row] = []
    for row in rows:
        text = row.get_cell(time_index)
        if row.cells[0].startswith("#") or not re.search(r"\d", text):
            continue
        if sum(map(bool, row.cells)) == 1 and not (text[0].isdigit() and _is_time(text)):
            continue
        if header and any(row.cells[len(header.cells) :]):
            raise PulseError(
                f"line {row.line} has {len(row.cells)} fields, but the header has {len(header.cells)};"
                " quote each value that contains the delimiter"
            )
        timed_rows.append(row)
    if not timed_rows:
        raise PulseError("every row with a time is a comment")
    return timed_rows


def _group_rows(
    rows: list[_Row], header: _Row | None, label_indexes: Sequence[int], get_time_text: Callable[[_Row], str]
) -> dict[str, list[_Row]]:
    """Split a file with one row for each time and series, such as Home Assistant's, by its labels."""
    indexes = [
        index for index in label_indexes if header and _SERIES_HEADER.fullmatch(header.get_cell(index))
    ]
    if len(set(map(get_time_text, rows))) < 0.75 * len(rows):
        indexes = [index for index in label_indexes if not has_date(rows[0].get_cell(index))]
    indexes = [index for index in indexes if len({row.get_cell(index) for row in rows}) > 1] or indexes[:1]
    groups: dict[str, list[_Row]] = {}
    for row in rows:
        groups.setdefault(" ".join(row.get_cell(index) for index in indexes), []).append(row)
    return groups


def _select_series(
    groups: dict[str, list[_Row]], header: _Row | None, numeric_indexes: Sequence[int], column: str | None
) -> tuple[str, int, list[_Row]]:
    """Return the name, the value column's index and the rows of the series that `column` selects."""
    names = {index: header.get_cell(index) if header else str(index + 1) for index in numeric_indexes}
    indexes = [index for index, name in names.items() if _VALUE_HEADER.fullmatch(name)]
    indexes = indexes or [index for index, name in names.items() if not _INDEX_HEADER.fullmatch(name)]
    indexes = indexes or list(names)
    candidates = {
        (label, index): " ".join(filter(None, [label, "" if label and [index] == indexes else name]))
        for label in groups
        for index, name in names.items()
    }
    if column is None:
        matches = [(label, index) for label, index in candidates if index in indexes]
    else:
        matches = [key for key, name in candidates.items() if name.casefold() == column.strip().casefold()]
        matches = matches or [key for key in candidates if column in (names[key[1]], str(key[1] + 1))]
    if len(matches) == 1:
        label, index = matches[0]
        name = candidates[label, index] if header else label
        return name or "value", index, groups[label]
    if not candidates:
        raise PulseError("no column has numbers; expected rows such as 2024-02-01 13:30:00,42.5")
    listed = ", ".join(repr(candidates[key]) for key in (matches or list(candidates))[:_MAX_LISTED_NAMES])
    problem = f"it has {len(matches)} series" if matches else f"it has no series {column!r}"
    raise PulseError(f"{problem}; pass --column with a column's number or one of {listed}")


def _sort_samples(samples: list[SeriesSample]) -> list[SeriesSample]:
    steps = [after.time > before.time for before, after in pairwise(samples) if after.time != before.time]
    if 2 * sum(steps) < len(steps):
        samples.reverse()
    for index in range(1, len(samples)):
        # Local times repeat for an hour when daylight saving time ends.
        sample, previous_s = samples[index], samples[index - 1].time.timestamp()
        if sample.time.timestamp() < previous_s <= (repeated := sample.time.replace(fold=1)).timestamp():
            samples[index] = sample._replace(time=repeated)
    return sorted(samples, key=lambda sample: sample.time.timestamp())
