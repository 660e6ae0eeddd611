"""Measures the CPU time to select one series from a large exporter's text, and to parse all of it."""

import time

from prometheus_client.parser import text_string_to_metric_families

from prefect_pulse.models.checks.prometheus import is_counter, parse_selector, select_series

METRIC_COUNT, SERIES_PER_METRIC = 200, 500


def measure_cpu_ms(function):
    start_time = time.process_time()
    function()
    return (time.process_time() - start_time) * 1000


def main():
    text = "".join(
        f"# TYPE app_{metric}_total counter\n"
        + "".join(
            f'app_{metric}_total{{namespace="production",pod="web-{pod}",container="server"}} {pod}\n'
            for pod in range(SERIES_PER_METRIC)
        )
        for metric in range(METRIC_COUNT)
    )
    body, selector = text.encode(), parse_selector('app_199_total{pod="web-7"}')
    selection_ms = min(
        measure_cpu_ms(lambda: (select_series(body, selector), is_counter(body, selector.name)))
        for _ in range(5)
    )
    parsing_ms = measure_cpu_ms(lambda: list(text_string_to_metric_families(text)))
    print(f"{METRIC_COUNT * SERIES_PER_METRIC:,} series, {len(body) / 1e6:.1f} MB")
    print(f"select one: {selection_ms:.0f} ms of CPU; parse all: {parsing_ms:,.0f} ms")


if __name__ == "__main__":
    main()
