"""Runs the anomaly detector on a series from a CSV file."""

from collections.abc import Iterator
from datetime import tzinfo
from pathlib import Path

from w3lib.encoding import read_bom

from ...models.common.base import PulseError
from ...models.metrics.anomaly import Anomaly
from ...models.metrics.csv_numbers import DecimalSeparator
from ...models.metrics.csv_series import Series, parse_series
from ...models.metrics.csv_times import DateOrder
from ...models.metrics.detector import AnomalyDetector
from ...models.metrics.units import get_unit


def read_series(
    path: Path,
    zone: tzinfo,
    *,
    column: str | None = None,
    date_order: DateOrder | None = None,
    decimal: DecimalSeparator | None = None,
) -> Series:
    try:
        content = path.read_bytes()
        encoding, bom = read_bom(content)
        text = content.removeprefix(bom or b"").decode(encoding or "utf-8", errors="replace")
        return parse_series(text, zone, column=column, date_order=date_order, decimal=decimal)
    except OSError as error:
        raise PulseError(f"cannot read {path}: {error.strerror}") from None
    except PulseError as error:
        raise PulseError(f"{path}: {error}") from None


def iter_anomalies(series: Series) -> Iterator[tuple[int, Anomaly]]:
    """Yield each anomaly with the line at which it is raised, oldest first."""
    detector, min_change = AnomalyDetector(), get_unit(series.name).min_change
    for line, time, value in series.samples:
        if anomaly := detector.observe_sample(time, value, min_change):
            yield line, anomaly
