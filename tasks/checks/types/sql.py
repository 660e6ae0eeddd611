"""Runs a read-only query on SQLite, PostgreSQL or MySQL, and checks conditions on its result."""

import json
import time
from typing import Annotated, Any

from pydantic import AfterValidator, Field, SecretStr

from ....models.checks.conditions import Conditions, Document
from ....models.checks.readings import Reading, Status
from ....models.checks.sql_results import QueryResult, parse_query
from ....models.common.addresses import format_address
from ....models.common.base import PulseError
from ....models.common.masking import mask_data
from ....models.common.text import format_count
from ....models.common.times import format_duration
from ....models.relations import LOCAL_HOST, Resource
from ....store.checks.sql_query import DEFAULT_PORTS, DatabaseUnavailableError, parse_url, run_query
from ..assertions import LatencyCheck, check_conditions, prefix_failures
from ..base import InspectionTool, ProbeContext
from ..failures import CheckFailure, build_reading, build_unknown, format_excerpt, normalize_cause
from ..filesystem import read_with_timeout

MAX_SHOWN_ROWS = 20
MAX_SHOWN_COLUMNS = 20


def _validate_url(url: SecretStr) -> SecretStr:
    parse_url(url.get_secret_value())
    return url


class SqlCheck(LatencyCheck):
    inspection_tool = InspectionTool(
        "sql_rows", "Run the check's own query again, and return its first rows. Leave `part` empty."
    )

    url: Annotated[SecretStr, AfterValidator(_validate_url)]
    """`postgresql://USER:PASSWORD@HOST/DATABASE`, `mysql://…` or `sqlite:///PATH`."""
    query: Annotated[str, AfterValidator(parse_query)] = "SELECT 1"
    """One statement. It runs in a read-only session."""
    conditions: Conditions = ()
    """Conditions on the result, such as `"value < 100"` or `"row_count == 0"`."""
    max_rows: Annotated[int, Field(ge=1, le=10_000)] = 1000
    """The row limit. Conditions on a longer result are `unknown`."""

    def list_resources(self) -> list[Resource]:
        url = parse_url(self.url.get_secret_value())
        port = url.port or DEFAULT_PORTS.get(url.get_backend_name())
        return [Resource.from_address(url.host or LOCAL_HOST, port)] if port else []

    def run_probe(self, probe: ProbeContext) -> Reading:
        target = self._format_target()
        return read_with_timeout(probe, self.timeout, target, lambda: self._query_database(probe, target))

    def inspect_target(self, probe: ProbeContext, part: str) -> str:
        try:
            result = self._run_query(probe)
        except (TimeoutError, DatabaseUnavailableError) as error:
            raise PulseError(f"{self._format_target()}: {str(error) or 'the query timed out'}") from None
        return "\n".join([format_excerpt(self.query, 1000), _format_row_count(result), *_format_rows(result)])

    def _format_target(self) -> str:
        url = parse_url(self.url.get_secret_value())
        if not (default_port := DEFAULT_PORTS.get(url.get_backend_name())):
            return url.database or ""
        address = format_address(url.host or LOCAL_HOST, url.port or default_port)
        return f"{address}/{url.database or ''}".removesuffix("/")

    def _run_query(self, probe: ProbeContext) -> QueryResult:
        # The database's timeout is the shorter one, so that it cancels the statement.
        url, timeout_s = parse_url(self.url.get_secret_value()), 0.9 * self.timeout.total_seconds()
        return run_query(url, self.query, timeout_s, self.max_rows, probe.home.resolve_path)

    def _query_database(self, probe: ProbeContext, target: str) -> Reading:
        start_time = time.perf_counter()
        try:
            result = self._run_query(probe)
        except TimeoutError:
            text = f"{target}: the query did not finish within {format_duration(self.timeout)}"
            return CheckFailure(Status.CRITICAL, text, "timeout").to_reading()
        except DatabaseUnavailableError as error:
            text = f"{target}: {format_excerpt(str(error), 300)}"
            return CheckFailure(Status.CRITICAL, text, normalize_cause(str(error))).to_reading()
        except PulseError as error:
            return build_unknown(f"{target}: {format_excerpt(str(error), 300)}", normalize_cause(str(error)))
        latency_ms = round((time.perf_counter() - start_time) * 1000, 1)
        metrics = {"latency_ms": latency_ms, "row_count": float(len(result.rows))}
        if "query" in self.model_fields_set:
            metrics = (values := result.build_metrics()) | metrics | values
        first_row = _shorten_row(result, 0) if result.rows else {}
        data = {"row": first_row, "value": next(iter(first_row.values()), None)} | metrics
        summary = _format_rows(result)[0] if len(result.rows) == 1 else _format_row_count(result)
        failures = prefix_failures(target, [*self._list_failures(result), *self.check_latency(latency_ms)])
        reading = build_reading(
            failures,
            f"{target}: {format_excerpt(summary)} in {latency_ms:.0f} ms",
            data,
            metrics,
        )
        if reading.status.is_failing and (len(result.rows) > 1 or len(first_row) > 1):
            return reading.model_copy(
                update={"message": "\n".join([reading.message, *_format_rows(result)[:5]])}
            )
        return reading

    def _list_failures(self, result: QueryResult) -> list[CheckFailure]:
        if result.is_truncated and self.conditions:
            text = f"the result has more than {self.max_rows:,} rows; use count(*), or raise `max_rows`"
            return [CheckFailure(Status.UNKNOWN, text, "too many rows")]
        document = Document(result.build_document(), is_sql_result=True)
        return check_conditions(self.conditions, document).failures


def _shorten_row(result: QueryResult, index: int) -> dict[str, Any]:
    """Return a row with its secrets masked, and each cell as a number or a short string."""
    cells = mask_data(dict(zip(result.columns[:MAX_SHOWN_COLUMNS], result.rows[index], strict=False)))
    for column, cell in cells.items():
        if cell is not None and not isinstance(cell, int | float):
            cells[column] = format_excerpt(cell if isinstance(cell, str) else json.dumps(cell), 100)
    return cells


def _format_rows(result: QueryResult) -> list[str]:
    rows = (_shorten_row(result, index) for index in range(min(len(result.rows), MAX_SHOWN_ROWS)))
    return [
        format_excerpt(
            ", ".join(f"{key} = {json.dumps(cell, ensure_ascii=False)}" for key, cell in row.items()), 400
        )
        for row in rows
    ]


def _format_row_count(result: QueryResult) -> str:
    return ("more than " if result.is_truncated else "") + format_count(len(result.rows), "row")


CHECK = SqlCheck
