"""Checks a URL's status, body text, JSON values and latency."""

import json
import time
from collections.abc import Iterator
from functools import cached_property
from typing import Annotated, Any, Literal, Self

import httpx
from pydantic import BeforeValidator, Field, SecretStr, model_validator

from ....models.checks.conditions import Condition, Conditions, Document, build_table_conditions
from ....models.checks.html_text import extract_page_text
from ....models.checks.http_assertions import Statuses, format_statuses, matches_status
from ....models.checks.readings import Reading, Status
from ....models.common.base import normalize_case
from ....models.common.masking import MASK, mask_secrets
from ....models.common.quantities import Pattern, format_size
from ....models.relations import Resource
from ....utils.http import HttpResponse, fetch_url
from ..assertions import LatencyCheck, check_conditions, prefix_failures
from ..base import NonEmptyStrings, ProbeContext
from ..failures import CheckFailure, build_reading, format_excerpt
from ..http_requests import REQUEST_ERRORS, HttpEndpoint, build_headers, get_url_resource
from ..network import build_connection_failure
from ..tls_contexts import ClientCertificateCheck

MAX_BODY_BYTES = 5_000_000
MAX_UNSEARCHED_BODY_BYTES = 65_536

Method = Literal["get", "head", "post", "put", "patch", "delete", "options"]


class HttpCheck(HttpEndpoint, ClientCertificateCheck, LatencyCheck):
    method: Annotated[Method, BeforeValidator(normalize_case)] = "get"
    """The HTTP method."""
    body: SecretStr | None = None
    """The request body."""
    status: Statuses = ("200-399",)
    """The expected status, such as `200`, `"2xx"` or `"200-299"`. `"!503"` excludes one."""
    contains: NonEmptyStrings = ()
    """Strings that the response body must contain."""
    lacks: NonEmptyStrings = ()
    """Strings that the response body must not contain."""
    matches: Pattern | None = None
    """A regular expression that must match in the response body."""
    json_values: dict[str, Any] = Field({}, alias="json")
    """The values expected at paths such as `db.status` or `nodes[0].up`."""
    conditions: Conditions = ()
    """Conditions on the body, such as `queue.depth < 100` or `len(nodes) >= 3`."""
    follow_redirects: bool | None = None
    """Default: true, unless `status` expects a redirect."""

    @model_validator(mode="after")
    def _validate_assertions(self) -> Self:
        if self.method == "head" and self._searches_body:
            raise ValueError("the response to HEAD has no body to search; use GET")
        return self

    def list_resources(self) -> list[Resource]:
        return [get_url_resource(self._request[0])]

    def run_probe(self, probe: ProbeContext) -> Reading:
        client = self.create_client(probe.home, self.resolve_client_certificate(probe.home))
        url, headers, safe_url = self._request
        expects_redirect = any(status.startswith("3") for status in self.status)
        start_time = time.perf_counter()
        try:
            response = fetch_url(
                client,
                url,
                self.timeout.total_seconds(),
                MAX_BODY_BYTES if self._searches_body else MAX_UNSEARCHED_BODY_BYTES,
                method=self.method,
                headers=headers,
                body=self.body.get_secret_value() if self.body else None,
                follow_redirects=not expects_redirect
                if self.follow_redirects is None
                else self.follow_redirects,
                read_streams=self._searches_body,
            )
        except REQUEST_ERRORS as error:
            return build_connection_failure(safe_url, error, self.timeout).to_reading(url=safe_url)
        latency_ms = round((time.perf_counter() - start_time) * 1000, 1)

        data: dict[str, Any] = {"url": safe_url, "status_code": response.status, "latency_ms": latency_ms}
        metrics = {"latency_ms": latency_ms}
        failures = [*self._check_response(response, data, metrics), *self.check_latency(latency_ms)]
        ok_message = f"{safe_url}: status {response.status} in {latency_ms:.0f} ms"
        reading = build_reading(prefix_failures(safe_url, failures), ok_message, data, metrics)
        if reading.status.is_failing and (preview := format_excerpt(extract_page_text(response.text), 300)):
            return reading.model_copy(update={"message": f"{reading.message}\nThe body starts: {preview}"})
        return reading

    @cached_property
    def _request(self) -> tuple[httpx.URL, dict[str, str], str]:
        """The URL without credentials, the headers including them, and the URL to show in messages."""
        url = httpx.URL(self.url)
        headers = build_headers(url, self.headers)
        if url.userinfo:
            url = url.copy_with(userinfo=b"")
        is_secret = mask_secrets(self.url).startswith(MASK)  # the whole URL came from the environment
        safe_url = url.netloc.decode() if is_secret else str(url.copy_with(query=None, fragment=None))
        return url, headers, format_excerpt(safe_url)

    @property
    def _searches_body(self) -> bool:
        return bool(self.contains or self.lacks or self.matches or self._all_conditions)

    @cached_property
    def _all_conditions(self) -> list[Condition]:
        return [*build_table_conditions(self.json_values), *self.conditions]

    def _check_response(
        self, response: HttpResponse, data: dict[str, Any], metrics: dict[str, float]
    ) -> Iterator[CheckFailure]:
        if not matches_status(self.status, response.status):
            cause = f"status {response.status}"
            yield CheckFailure(Status.CRITICAL, f"{cause}, expected {format_statuses(self.status)}", cause)
        elif self._searches_body:
            yield from self._check_body(response, data, metrics)

    def _check_body(
        self, response: HttpResponse, data: dict[str, Any], metrics: dict[str, float]
    ) -> Iterator[CheckFailure]:
        """Search the body. If it was not read completely, the absence of a string is `unknown`."""
        text, read_problem = response.text, _describe_read_problem(response)
        problems = [f"the body contains {part!r}" for part in self.lacks if part in text]
        absences = [f"the body lacks {part!r}" for part in self.contains if part not in text]
        if self.matches and not self.matches.search(text):
            absences.append(f"the body does not match {self.matches.pattern!r}")
        is_inconclusive = bool(absences) or len(problems) < len(self.lacks)
        if read_problem and self.conditions:  # a part of a body may parse as another value
            is_inconclusive = True
        elif self._all_conditions:
            try:
                document = Document(json.loads(text), text.strip())
            except ValueError, RecursionError:
                is_inconclusive = True
                if not read_problem:
                    yield from self._check_plain_text(text.strip(), metrics)
            else:
                report = check_conditions(self._all_conditions, document)
                data["json"] = report.values
                metrics |= report.metrics | metrics
                yield from report.failures
        if not read_problem:
            problems = absences + problems
        elif is_inconclusive:
            yield CheckFailure(Status.UNKNOWN, f"the search is inconclusive: {read_problem}", read_problem)
        yield from (CheckFailure(Status.CRITICAL, problem, problem) for problem in problems)

    def _check_plain_text(self, text: str, metrics: dict[str, float]) -> Iterator[CheckFailure]:
        conditions = [condition for condition in self._all_conditions if not condition.requires_json]
        if len(conditions) < len(self._all_conditions):
            yield CheckFailure(Status.CRITICAL, "the body is not JSON", "not JSON")
        report = check_conditions(conditions, Document(text, text))
        metrics |= report.metrics | metrics
        yield from report.failures


def _describe_read_problem(response: HttpResponse) -> str:
    if encoding := response.unsupported_encoding:
        return f"the body has the unsupported encoding {format_excerpt(encoding, 40)!r}"
    return f"the body exceeds {format_size(MAX_BODY_BYTES)}" if response.is_truncated else ""


CHECK = HttpCheck
