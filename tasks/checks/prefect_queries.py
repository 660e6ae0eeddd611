"""The `prefect` check's multi-request queries: resolving configured names, and finding recovered runs."""

import random
from collections.abc import Sequence
from datetime import timedelta

from ...models.checks.flow_runs import FailingSource, FlowRun, RunCursor
from ...models.checks.readings import Status
from ...models.common.times import DAY
from .failures import CheckFailure, format_list
from .http_source import SourceError
from .prefect_api import Filter, PrefectApi, extend_filter

MAX_RECOVERY_QUERIES = 50


def build_filter(
    api: PrefectApi, deployment_names: Sequence[str], flow_names: Sequence[str], tags: Sequence[str]
) -> tuple[Filter, list[CheckFailure]]:
    """Return the API's filter, and a failure for each configured name that does not exist."""
    criteria: Filter = {"flow_runs": {"tags": {"any_": tags}}} if tags else {}
    missing = [f"deployment or run with the tag {tag!r}" for tag in tags if not api.has_tag(tag)]
    if flow_names:
        criteria["flows"] = {"name": {"any_": flow_names}}
        existing = {flow["name"] for flow in api.list_all("flows", {"flows": criteria["flows"]})}
        missing += [f"flow {name!r}" for name in flow_names if name not in existing]
    if deployment_names:
        names = [name.rpartition("/")[2] for name in deployment_names]
        candidates = api.list_all("deployments", {"deployments": {"name": {"any_": names}}})
        flows = api.find_by_ids("flows", {item["flow_id"] for item in candidates})
        ids: list[str] = []
        for name in deployment_names:
            matches = [
                item["id"]
                for item in candidates
                if name in (item["name"], f"{flows.get(item['flow_id'], {}).get('name')}/{item['name']}")
            ]
            ids += matches
            missing += [] if matches else [f"deployment {name!r}"]
        if not ids:
            raise SourceError(
                Status.UNKNOWN, f"{api.check.address} has no {format_list(missing)}", "no deployment"
            )
        criteria = extend_filter(criteria, deployment_id={"any_": ids})
    return criteria, [
        CheckFailure(Status.UNKNOWN, f"{api.check.address} has no {name}", f"no {name}") for name in missing
    ]


def remove_recovered(
    api: PrefectApi, criteria: Filter, cursor: RunCursor, recover_after: timedelta | None, is_first: bool
) -> dict[str, FailingSource]:
    """Drop the reported failures that have expired, were deleted, or precede a completed run."""
    runs = [source.run for source in cursor.failing.values() if source.is_reported]
    if not is_first and len(runs) > MAX_RECOVERY_QUERIES:
        runs = random.sample(runs, MAX_RECOVERY_QUERIES)
    existing_runs = api.find_by_ids("flow_runs", {run.id for run in runs})
    deployments = api.find_by_ids("deployments", {run.deployment_id for run in runs if run.deployment_id})

    def has_recovered(run: FlowRun) -> bool:
        lifetime = recover_after or (None if run.deployment_id else DAY)
        if lifetime and api.probe.now - run.state.timestamp > lifetime:
            return True
        if run.id not in existing_runs or (run.deployment_id and run.deployment_id not in deployments):
            return True
        if existing_runs[run.id].get("state_type") == "COMPLETED":
            return True
        later = extend_filter(
            criteria, state={"type": {"any_": ["COMPLETED"]}}, end_time={"after_": run.state.timestamp}
        )
        if run.deployment_id:
            later = extend_filter(later, deployment_id={"any_": [run.deployment_id]})
        return bool(api.list_runs(later | {"flows": {"id": {"any_": [run.flow_id]}}}, "END_TIME_DESC", 1))

    recovered = {run.source_id for run in runs if has_recovered(run)}
    return {key: source for key, source in cursor.failing.items() if key not in recovered}
