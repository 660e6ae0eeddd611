"""Read-only requests to the REST API of the user's Prefect server or Cloud workspace.

Prefect's own client is not used: it takes its URL and credentials from settings that name Pulse's server.
"""

import json
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from datetime import datetime
from itertools import batched
from typing import Any, cast
from uuid import uuid4

import httpx
from pydantic import ValidationError

from ...models.checks.flow_runs import FlowRun
from ...models.checks.readings import Status
from ...models.common.times import DAY
from ...utils.http import HttpResponse
from .base import ProbeContext
from .failures import tail_log
from .http_source import HttpSourceCheck, SourceError

PAGE_SIZE = 200
"""The largest `limit` that Prefect accepts by default."""
MAX_RUNS = 2000
MAX_START_DELAY = 7 * DAY

type Filter = dict[str, Any]


@dataclass
class PrefectApi:
    """The requests of one probe. Each method raises `SourceError`."""

    check: HttpSourceCheck
    probe: ProbeContext
    base_url: httpx.URL
    headers: dict[str, str]
    deadline: float
    is_incomplete: bool = False
    """Whether a search stopped at `MAX_RUNS`."""
    _labels: dict[str, str] = field(default_factory=dict[str, str])

    def list_objects(self, resource: str, body: Filter) -> list[dict[str, Any]]:
        response = self._send_request(f"{resource}/filter", body)
        if response.status == 403 and b"CSRF" in response.body:
            self._renew_csrf_token()
            response = self._send_request(f"{resource}/filter", body)
        objects = self._parse_json(response)
        if not isinstance(objects, list) or not all(
            isinstance(item, dict) for item in cast(list[object], objects)
        ):
            raise self._build_format_error()
        return cast(list[dict[str, Any]], objects)

    def list_all(self, resource: str, criteria: Filter) -> list[dict[str, Any]]:
        objects: list[dict[str, Any]] = []
        for offset in range(0, MAX_RUNS, PAGE_SIZE):
            objects += self.list_objects(resource, criteria | {"limit": PAGE_SIZE, "offset": offset})
            if len(objects) < offset + PAGE_SIZE:
                break
        return objects

    def list_runs(
        self, criteria: Filter, sort: str, limit: int = PAGE_SIZE, offset: int = 0
    ) -> list[FlowRun]:
        objects = self.list_objects("flow_runs", criteria | {"sort": sort, "limit": limit, "offset": offset})
        try:
            return [FlowRun.model_validate(item) for item in objects]
        except ValidationError:
            raise self._build_format_error() from None

    def search_runs(
        self, criteria: Filter, sort: str, is_relevant: Callable[[FlowRun], bool] = bool
    ) -> list[FlowRun]:
        """Read pages of runs until one is not full, or has no relevant run."""
        runs: list[FlowRun] = []
        for offset in range(0, MAX_RUNS, PAGE_SIZE):
            runs += (page := self.list_runs(criteria, sort, offset=offset))
            if len(page) < PAGE_SIZE or not any(map(is_relevant, page)):
                return runs
        self.is_incomplete = True
        return runs

    def list_failed_runs(
        self, criteria: Filter, state_types: list[str], start_time: datetime
    ) -> list[FlowRun]:
        """Return at least the runs that entered one of `state_types` since `start_time`."""
        state = {"type": {"any_": state_types}}
        ended = extend_filter(criteria, state=state, end_time={"after_": start_time})
        # A run that crashes before it starts has no end time, and the API has no filter on a state's time.
        unstarted = extend_filter(
            criteria,
            state=state,
            end_time={"is_null_": True},
            expected_start_time={"after_": start_time - MAX_START_DELAY},
        )
        return [
            *self.search_runs(ended, "END_TIME_DESC"),
            *self.search_runs(
                unstarted, "EXPECTED_START_TIME_DESC", lambda run: run.state.timestamp >= start_time
            ),
        ]

    def find_by_ids(self, resource: str, ids: Collection[str]) -> dict[str, dict[str, Any]]:
        return {
            item["id"]: item
            for batch in batched(sorted(ids), PAGE_SIZE, strict=False)
            for item in self.list_objects(resource, {resource: {"id": {"any_": batch}}, "limit": PAGE_SIZE})
        }

    def has_tag(self, tag: str) -> bool:
        """Return whether a deployment or a run has `tag`. A found tag is cached, since runs are purged."""
        found_tags: set[str] = self.probe.saved_state.setdefault("tags", set())
        if tag not in found_tags and any(
            self.list_objects(resource, {resource: {"tags": {"all_": [tag]}}, "limit": 1})
            for resource in ("deployments", "flow_runs")
        ):
            found_tags.add(tag)
        return tag in found_tags

    def get_labels(self, runs: Collection[FlowRun]) -> dict[str, str]:
        """Return `FLOW/DEPLOYMENT` or `FLOW` by `source_id`."""
        unknown = [run for run in runs if run.source_id not in self._labels]
        flows = self.find_by_ids("flows", {run.flow_id for run in unknown})
        deployments = self.find_by_ids(
            "deployments", {run.deployment_id for run in unknown if run.deployment_id}
        )
        for run in unknown:
            objects = (flows.get(run.flow_id), deployments.get(run.source_id))
            self._labels[run.source_id] = "/".join(item["name"] for item in objects if item) or run.flow_id
        return {run.source_id: self._labels[run.source_id] for run in runs}

    def read_log(self, run_id: str, line_count: int) -> list[str]:
        body = {"logs": {"flow_run_id": {"any_": [run_id]}}, "sort": "TIMESTAMP_DESC", "limit": line_count}
        records = reversed(self.list_objects("logs", body))
        return tail_log("\n".join(str(record.get("message"))[-50_000:] for record in records), line_count)

    def _send_request(self, path: str, body: Filter | None, **parameters: str) -> HttpResponse:
        url = self.base_url.copy_with(path=f"{self.base_url.path}/{path}").copy_merge_params(parameters)
        headers = {"content-type": "application/json"} | self.headers | self.probe.saved_state.get("csrf", {})
        content = None if body is None else json.dumps(body, default=datetime.isoformat)
        return self.check.send_request(self.probe, url, self.deadline, headers, content)

    def _parse_json(self, response: HttpResponse) -> Any:
        self.check.require_success(response)
        try:
            return json.loads(response.body)
        except ValueError, RecursionError:
            raise self._build_format_error() from None

    def _renew_csrf_token(self) -> None:
        client = str(uuid4())
        token = self._parse_json(self._send_request("csrf-token", None, client=client))["token"]
        self.probe.saved_state["csrf"] = {"prefect-csrf-token": token, "prefect-csrf-client": client}

    def _build_format_error(self) -> SourceError:
        text = f"{self.check.address}: the response is not from Prefect's API; check `url`"
        return SourceError(Status.UNKNOWN, text, "not Prefect's API")


def extend_filter(criteria: Filter, **run_criteria: object) -> Filter:
    return criteria | {"flow_runs": criteria.get("flow_runs", {}) | run_criteria}
