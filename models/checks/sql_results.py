"""Validates the query of a `sql` check, and converts its result to JSON values and metrics."""

import math
import re
from datetime import date, time, timedelta
from decimal import Decimal
from itertools import islice
from typing import Any, NamedTuple

from ..common.masking import mask_data
from .readings import MAX_MAGNITUDE

MAX_QUERY_LENGTH = 100_000
MAX_METRICS = 50
MAX_LABEL_LENGTH = 60

# MySQL executes a comment that starts with `/*!` or `/*M!`, so such a comment is not skipped.
_FIRST_KEYWORD = re.compile(r"(?:[\s(]|(?:--|#)[^\n]*|/\*(?!M?!).*?\*/)*+(\w*)", re.DOTALL)
_READ_KEYWORDS = ("SELECT", "WITH", "VALUES", "TABLE", "SHOW", "PRAGMA")
_FILE_OUTPUT = re.compile(r"(?<![a-z_])(?:out|dump)file\b", re.IGNORECASE)


def parse_query(raw_query: str) -> str:
    """Reject what a read-only session still permits, such as `SET GLOBAL` and `SELECT INTO OUTFILE`."""
    query = raw_query.removeprefix("\ufeff").strip()
    if len(query) > MAX_QUERY_LENGTH or "\0" in query:
        raise ValueError(f"a query has at most {MAX_QUERY_LENGTH:,} characters, and no NUL")
    match = _FIRST_KEYWORD.match(query)
    if not match or match[1].upper() not in _READ_KEYWORDS:
        raise ValueError(f"the check is read-only; a query starts with one of {', '.join(_READ_KEYWORDS)}")
    if _FILE_OUTPUT.search(query):
        raise ValueError("the check is read-only; OUTFILE and DUMPFILE are not allowed")
    return query


def convert_cell(cell: Any) -> Any:
    """Return a driver's value as a JSON value. An interval is in seconds, and NaN or infinity is null."""
    match cell:
        case None | bool() | int() | str() | dict():
            return cell  # pyright: ignore[reportUnknownVariableType]
        case float() | Decimal():
            if not math.isfinite(cell):
                return None
            return int(cell) if isinstance(cell, Decimal) and cell == int(cell) else float(cell)
        case timedelta():
            return cell.total_seconds()
        case date() | time():
            return cell.isoformat()
        case bytes():
            return cell.decode(errors="replace")
        case list() | tuple():
            return [convert_cell(item) for item in cell]  # pyright: ignore[reportUnknownVariableType]
        case _:
            return str(cell)


class QueryResult(NamedTuple):
    columns: list[str]
    rows: list[list[Any]]
    is_truncated: bool

    def build_document(self) -> dict[str, Any]:
        """Return what conditions see. A column of the first row overrides `value`, `rows` and `row_count`."""
        rows = [dict(zip(self.columns, row, strict=True)) for row in self.rows]
        document: dict[str, Any] = {"rows": rows, "row_count": len(rows)}
        return document | {"value": self.rows[0][0]} | rows[0] if rows and self.columns else document

    def build_metrics(self) -> dict[str, float]:
        """Return the numeric cells. With several columns, a first column of text labels each row."""
        if not (self.rows and self.columns):
            return {}
        labels = [row[0] for row in self.rows]
        is_text = all(isinstance(label, str) for label in labels)
        if is_text and len(set(labels)) == len(labels):
            rows = sorted(
                (f" {_format_label(self.columns[0], label)}", index)
                for index, label in enumerate(labels[:MAX_METRICS])
            )
        else:
            rows = [("", 0)] if len(self.rows) == 1 else []
        names = [_get_metric_name(column, index) for index, column in enumerate(self.columns)]
        metrics = (
            (name + label, float(cell))
            for label, index in rows
            for name, cell in zip(names, self.rows[index], strict=True)
            if type(cell) in (int, float) and abs(cell) < MAX_MAGNITUDE
        )
        return dict(islice(metrics, MAX_METRICS))


def _format_label(column: str, text: str) -> str:
    """Mask `text` as a value of `column`, because nothing else masks the name of a metric."""
    [masked] = mask_data({column: text[:10_000]}).values()
    return " ".join(masked.split())[:MAX_LABEL_LENGTH]


def _get_metric_name(column: str, index: int) -> str:
    """Return a name for `column`, which is an expression such as `count(*)` if it has no alias."""
    if column.isidentifier():
        return column
    return f"column_{index + 1}" if index else "value"
