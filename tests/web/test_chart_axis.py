import pytest

from prefect_pulse.models.metrics.units import get_unit
from prefect_pulse.web.charts import _format_axis_labels, _get_axis_bounds


@pytest.mark.parametrize("metric", ["depth", "latency_ms", "used_percent", "size_bytes"])
@pytest.mark.parametrize("value", [0, 0.004, 1, 12, 120, -120, 1200, 123_456, 5e9])
def test_constant_series_has_distinct_axis_labels(metric, value):
    unit = get_unit(metric)
    bottom, top = _get_axis_bounds(value, value, unit)
    assert min(0, 2 * value) <= bottom <= value <= top
    assert len(set(_format_axis_labels(bottom, top, unit))) == 3
