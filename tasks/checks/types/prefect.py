"""Checks the user's own Prefect flow runs for failures, crashes and late starts."""

import re
from collections import defaultdict
from contextlib import suppress
from fnmatch import fnmatchcase
from hashlib import sha256
from typing import Annotated, Literal

import httpx
from pydantic import AfterValidator, BeforeValidator, Field, SecretStr

from ....models.checks.flow_runs import FailingSource, FlowRun, RunCursor
from ....models.checks.readings import Reading, Status
from ....models.common.addresses import is_loopback
from ....models.common.base import PulseError, coerce_to_list, normalize_case
from ....models.common.masking import mask_secrets, register_secret
from ....models.common.text import format_count
from ....models.common.times import MINUTE, SECOND, Duration, format_duration
from ....store import events, incidents
from ....store.checks.flow_runs import RUN_CURSORS
from ...orchestration.environment import TAG, is_own_login
from ..base import InspectionTool, NonEmptyStrings, ProbeContext
from ..failures import CheckFailure, build_reading, format_excerpt, format_list, normalize_cause
from ..http_requests import Url, encode_basic_auth
from ..http_source import HttpSourceCheck, SourceError
from ..prefect_api import MAX_RUNS, Filter, PrefectApi, extend_filter
from ..prefect_queries import build_filter, remove_recovered

MAX_STARTUP_TIME = 5 * MINUTE
MAX_DETAILED_SOURCES = 3
LOG_LINE_COUNT, INSPECTED_LOG_LINE_COUNT = 8, 100

_CLOUD_PATH = re.compile(r"/api/accounts/([^/]+)/workspaces/([^/]+)")


def _register_credential(secret: SecretStr) -> SecretStr:
    value = secret.get_secret_value().strip()
    if not (value and value.isprintable()):
        raise ValueError("expected one line of text")
    register_secret(value)
    register_secret(value.partition(":")[2])
    return SecretStr(value)


Credential = Annotated[SecretStr, AfterValidator(_register_credential)]
StateName = Annotated[Literal["failed", "crashed", "late"], BeforeValidator(normalize_case)]


class PrefectCheck(HttpSourceCheck):
    """`url` is the API's URL, as in `PREFECT_API_URL`."""

    inspection_tool = InspectionTool(
        "flow_run_logs", "The log of the latest failed flow run. `part` is its `FLOW/DEPLOYMENT` or `FLOW`."
    )
    needs_store = True

    timeout: Duration = 30 * SECOND
    api_key: Credential | None = None
    """The API key for Prefect Cloud."""
    auth_string: Credential | None = None
    """`user:password` for a self-hosted server."""
    ui_url: Url | None = None
    """The base URL of links to runs. Default: derived from `url`."""
    deployments: NonEmptyStrings = ()
    """Only the runs of these deployments, as `FLOW/DEPLOYMENT` or `DEPLOYMENT`."""
    flows: NonEmptyStrings = ()
    """Only the runs of these flows."""
    tags: NonEmptyStrings = ()
    """Only the runs with one of these tags."""
    ignore: NonEmptyStrings = ()
    """Flows or `FLOW/DEPLOYMENT` to exclude, as names or globs."""
    states: Annotated[tuple[StateName, ...], BeforeValidator(coerce_to_list), Field(min_length=1)] = (
        "failed",
        "crashed",
        "late",
    )
    """The outcomes that fail the check."""
    late_after: Duration = 15 * MINUTE
    """A run is late if it is still scheduled or pending this long after it was due."""
    recover_after: Duration | None = None
    """A failure expires after this time. Default: never for a deployment, and a day for other runs."""

    def run_probe(self, probe: ProbeContext) -> Reading:
        api, cursor = self._create_api(probe), self._load_cursor(probe)
        try:
            criteria, failures = build_filter(api, self.deployments, self.flows, self.tags)
            late_runs = self._list_late_runs(api, criteria)
            cursor, new_runs = self._advance_cursor(api, criteria, cursor)
        except SourceError as error:
            failure = error.failure
            if failure.status is Status.CRITICAL and self._is_own_server_starting(probe):
                failure = CheckFailure(Status.WARN, f"{self.address}: Pulse's server is starting", "starting")
            # The failing sources stay parts of the incident, or they would be notified again afterwards.
            return build_reading([failure, *self._list_failures(cursor)], "", {}, {})
        probe.saved_state["has_responded"] = True
        if api.is_incomplete:
            text = f"more than {MAX_RUNS:,} runs have failed or are late, and only that many were read"
            failures.append(CheckFailure(Status.UNKNOWN, text, "too many runs"))
        failures += self._list_failures(cursor)
        details = [
            line
            for source in _sort_by_recency(cursor)[:MAX_DETAILED_SOURCES]
            for line in (f"{source.label}: {self._build_link(source.run)}", *source.log_lines)
        ]
        for index, (label, runs) in enumerate(late_runs.items()):
            delay = format_duration(probe.now - runs[0].due_at)
            text = f"{label} has {format_count(len(runs), 'late run')}; {runs[0].name} was due {delay} ago"
            failures.append(CheckFailure(Status.ERROR, text, f"{label} late", f"{label} (late)"))
            if index < MAX_DETAILED_SOURCES:
                details.append(f"{label} (late): {self._build_link(runs[0])}")
        metrics = {"failed_runs": float(len(new_runs)), "late_runs": float(sum(map(len, late_runs.values())))}
        data = metrics | {
            "failing": [source.label for source in cursor.failing.values()],
            "late": list(late_runs),
        }
        reading = build_reading(
            failures, f"{self.address}: no runs in the states {', '.join(self.states)}", data, metrics
        )
        return Reading.model_validate(dict(reading) | {"message": "\n".join([reading.message, *details])})

    def inspect_target(self, probe: ProbeContext, part: str) -> str:
        sources = _sort_by_recency(self._load_cursor(probe))
        if not (source := next((item for item in sources if part in ("", item.label)), None)):
            return (
                f"No such failed run. Failing now: {format_list([item.label for item in sources]) or 'none'}."
            )
        try:
            lines = self._create_api(probe).read_log(source.run.id, INSPECTED_LOG_LINE_COUNT)
        except SourceError as error:
            raise PulseError(str(error)) from None
        return "\n".join([_describe_run(source.label, source.run), self._build_link(source.run), *lines])

    def _is_own_server_starting(self, probe: ProbeContext) -> bool:
        """`pulse up` probes before its server is ready. That server is recognized by its generated login."""
        first_failure_time = probe.saved_state.setdefault("first_failure_time", probe.now)
        if probe.dry_run or probe.saved_state.get("has_responded"):
            return False
        url = httpx.URL(self.url)
        login = self.auth_string.get_secret_value() if self.auth_string else f"{url.username}:{url.password}"
        is_recent = probe.now - first_failure_time < MAX_STARTUP_TIME
        return is_recent and is_loopback(url.host) and is_own_login(probe.home, login)

    def _get_api_url(self) -> httpx.URL:
        url = httpx.URL(self.url)
        return url.copy_with(path=url.path.rstrip("/") or "/api")

    def _create_api(self, probe: ProbeContext) -> PrefectApi:
        headers: dict[str, str] = {}
        if self.api_key:
            headers["authorization"] = f"Bearer {self.api_key.get_secret_value()}"
        elif self.auth_string:
            headers["authorization"] = encode_basic_auth(self.auth_string.get_secret_value())
        return PrefectApi(self, probe, self._get_api_url(), headers, self.compute_deadline())

    def _build_link(self, run: FlowRun) -> str:
        url = self._get_api_url().copy_with(userinfo=b"", query=None)
        if cloud := _CLOUD_PATH.fullmatch(url.path):
            url = url.copy_with(
                host=url.host.replace("api.", "app.", 1), path=f"/account/{cloud[1]}/workspace/{cloud[2]}"
            )
        return f"{(self.ui_url or str(url).removesuffix('/api')).rstrip('/')}/runs/flow-run/{run.id}"

    def _load_cursor(self, probe: ProbeContext) -> RunCursor:
        """Return the stored cursor, with the failures marked that the check's incident now includes."""
        server = str(self._get_api_url().copy_with(userinfo=b""))
        settings = (server, self.deployments, self.flows, self.tags, self.ignore, self.states)
        scope = sha256(repr(settings).encode()).hexdigest()[:16]
        with probe.store.read_transaction() as db:
            cursor, incident = RUN_CURSORS.get(db, probe.name), incidents.get_latest(db, probe.name)
        if not cursor or cursor.scope != scope:
            return RunCursor(scope=scope)
        notified = incident.notified_conditions if incident and incident.is_open else {}
        failing = {
            key: source.model_copy(update={"is_reported": True})
            if self.severity is Status.WARN or f"part {mask_secrets(source.label)}" in notified
            else source
            for key, source in cursor.failing.items()
        }
        return cursor.model_copy(update={"failing": failing})

    def _select_labels(self, api: PrefectApi, runs: list[FlowRun]) -> dict[str, str]:
        """Return the labels of the sources of `runs`, except the ignored ones."""
        return {
            key: label
            for key, label in api.get_labels(runs).items()
            if not any(
                fnmatchcase(name, glob) for glob in self.ignore for name in (label, label.partition("/")[0])
            )
        }

    def _list_late_runs(self, api: PrefectApi, criteria: Filter) -> dict[str, list[FlowRun]]:
        """Return the late runs by label, oldest first."""
        if "late" not in self.states:
            return {}
        limit = api.probe.now - self.late_after
        state = {"type": {"any_": ["SCHEDULED", "PENDING"]}}
        criteria = extend_filter(criteria, state=state, expected_start_time={"before_": limit})
        # `due_at` is later than the expected start for a run that waits for a retry.
        runs = [
            run
            for run in api.search_runs(criteria, "EXPECTED_START_TIME_ASC")
            if TAG not in run.tags and run.due_at <= limit
        ]
        labels = self._select_labels(api, runs)
        by_label: dict[str, list[FlowRun]] = defaultdict(list)
        for run in runs:
            if run.source_id in labels:
                by_label[format_excerpt(labels[run.source_id])].append(run)
        return by_label

    def _advance_cursor(
        self, api: PrefectApi, criteria: Filter, old: RunCursor
    ) -> tuple[RunCursor, list[FlowRun]]:
        """Read the new failures and recoveries, and store them. Return the cursor and the new failed runs."""
        probe, state_types = api.probe, [name.upper() for name in self.states if name != "late"]
        runs = (
            api.list_failed_runs(criteria, state_types, old.get_start_time(probe.now)) if state_types else []
        )
        runs = old.select_new_runs((run for run in runs if TAG not in run.tags), probe.now)
        labels = self._select_labels(api, runs)
        cursor = old.with_runs(runs, labels, probe.now)
        failing = remove_recovered(api, criteria, cursor, self.recover_after, old.read_at is None)
        cursor = cursor.model_copy(update={"failing": dict(failing)})
        for source in _sort_by_recency(cursor)[:MAX_DETAILED_SOURCES]:
            # A run sends its last log records after its final state.
            if not source.log_lines or probe.now - source.run.state.timestamp < MINUTE:
                with suppress(SourceError):
                    lines = tuple(api.read_log(source.run.id, LOG_LINE_COUNT))
                    failing[source.run.source_id] = source.model_copy(update={"log_lines": lines})
        cursor = cursor.model_copy(update={"failing": failing})
        new_runs = [run for run in runs if run.source_id in labels and old.read_at]
        if not probe.dry_run:
            with probe.store.write_transaction() as db:
                RUN_CURSORS.put(db, probe.name, cursor)
                for run in new_runs:
                    text, link = _describe_run(labels[run.source_id], run), self._build_link(run)
                    events.add_event(
                        db, "check.run_failed", probe.name, text, probe.now, run_id=run.id, url=link
                    )
        return cursor, new_runs

    def _list_failures(self, cursor: RunCursor) -> list[CheckFailure]:
        failures: list[CheckFailure] = []
        for source in _sort_by_recency(cursor):
            run, label = source.run, source.label
            count = f" ({source.run_count:,} runs so far)" if source.run_count > 1 else ""
            cause = f"{label} {run.state.type.lower()}: {normalize_cause(run.state.message or '')}"
            failures.append(CheckFailure(Status.ERROR, _describe_run(label, run, count), cause, label))
        return failures


def _sort_by_recency(cursor: RunCursor) -> list[FailingSource]:
    return sorted(cursor.failing.values(), key=lambda source: source.run.state.timestamp, reverse=True)


def _describe_run(label: str, run: FlowRun, note: str = "") -> str:
    reason = f": {run.state.message}" if run.state.message else ""
    return f"the run {run.name} of {label} {run.state.type.lower()}{note}{reason}"


CHECK = PrefectCheck
