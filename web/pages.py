"""The pages. Each reads through `tasks/operations` and renders a template."""

from collections.abc import Generator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from math import ceil
from typing import Any

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from ..models.common.base import PulseError
from ..models.common.times import DAY, HOUR, get_utc_now
from ..models.metrics.history import UPTIME_PERIODS, Uptime, floor_time
from ..store import StoreError
from ..tasks.chat.deployment_control import DeploymentControl
from ..tasks.operations import checks, incident_reports
from ..tasks.operations.actions import get_incident_actions
from ..tasks.operations.briefing import get_latest_briefing
from ..tasks.operations.cost import get_cost_report
from ..tasks.operations.events import get_latest_event
from ..tasks.operations.history import get_metric_history
from ..tasks.operations.status import StatusSnapshot, get_status
from ..tasks.orchestration.environment import Endpoint
from ..tasks.runtime.context import Runtime
from . import charts, overview
from .rendering import render_page

RANGES = {"1h": HOUR, "6h": 6 * HOUR, "24h": DAY, "7d": 7 * DAY, "30d": 30 * DAY, "1y": 365 * DAY}
MAX_OPEN_INCIDENTS, INCIDENTS_PER_PAGE, MAX_ANOMALIES, MAX_RECENT_ALERTS = 10, 50, 15, 5


@dataclass(frozen=True)
class Pages:
    runtime: Runtime
    deployments: DeploymentControl

    def show_overview(self, request: Request, user: str) -> Response:
        status, query = get_status(self.runtime, get_utc_now()), request.query_params.get("q", "")[:200]
        all_checks = checks.list_check_summaries(self.runtime, status)
        matches = overview.search_checks(all_checks, query)
        selected_filter = request.query_params.get("state", "")
        conditions = overview.FILTERS.get(selected_filter, checks.CONDITIONS)
        listed = [check for check in matches if check.condition in conditions]
        page_count = max(ceil(len(listed) / overview.PAGE_SIZE), 1)
        page = min(_parse_number(request, "page") or 1, page_count)
        groups = overview.group_page(listed, page)
        names = [check.name for group in groups.values() for check in group]
        hours = checks.get_last_day(self.runtime, names, status.now)
        worst_first = sorted(status.leads, key=lambda item: (-item.severity.rank, -item.id))
        return self._render_page(
            "overview.html",
            user,
            status,
            headline=overview.build_headline(status, all_checks),
            incidents=incident_reports.summarize_incidents(
                self.runtime, worst_first[:MAX_OPEN_INCIDENTS], status.now
            ),
            alerts=incident_reports.list_recent_alerts(self.runtime, status.now - DAY, MAX_RECENT_ALERTS),
            has_checks=bool(all_checks),
            query=query,
            selected_filter=selected_filter if selected_filter in overview.FILTERS else "",
            counts=overview.count_by_filter(matches),
            groups=groups,
            hours=hours,
            uptimes={
                name: Uptime(*map(sum, zip(*(hour.uptime for hour in hours[name]), strict=True)))
                for name in names
            },
            page=page,
            page_count=page_count,
            config_path=self.runtime.home.config,
        )

    def show_check(self, request: Request, user: str) -> Response:
        name, now = request.path_params["name"].strip(), get_utc_now()
        status = get_status(self.runtime, now, checks=[name])
        with _report_as_not_found():
            report = checks.get_check_report(self.runtime, status, name)
        state = report.summary.state
        has_little_history = report.uptime["7d"].recorded_s < 3600
        default_range = "1h" if has_little_history and state and state.every < HOUR / 4 else "24h"
        selected_range = request.query_params.get("range", "")
        selected_range = selected_range if selected_range in RANGES else default_range
        history = get_metric_history(self.runtime, name, RANGES[selected_range], now)
        primary_metrics = list(state.reading.metrics) if state else []
        return self._render_page(
            "check.html",
            user,
            status,
            report=report,
            # Each period ends with the current hour, of which only a part has passed.
            periods={
                label: period - HOUR + (now - floor_time(now, HOUR))
                for label, period in UPTIME_PERIODS.items()
            },
            ranges=RANGES,
            selected_range=selected_range,
            timeline=charts.build_timeline(history, primary_metrics, status.zone),
            anomalies=history.anomalies[::-1][:MAX_ANOMALIES],
        )

    def show_incident(self, request: Request, user: str) -> Response:
        now = get_utc_now()
        with _report_as_not_found():
            report = incident_reports.get_incident_report(self.runtime, request.path_params["id"], now)
        incident = report.summary.incident
        status = get_status(self.runtime, now, checks=[incident.check])
        check = checks.get_check_report(self.runtime, status, incident.check)
        margin = max(report.summary.get_duration(now), timedelta(minutes=30))
        end = min(now, (incident.closed_at or now) + margin)
        # After the clock is set back, `opened_at` can be later than `end`.
        period = end - min(incident.opened_at, end) + margin
        history = get_metric_history(self.runtime, incident.check, period, now, until=end)
        metrics = list(check.summary.state.reading.metrics) if check.summary.state else []
        timeline = charts.build_timeline(history, metrics, status.zone)
        actions = get_incident_actions(self.runtime, incident.id)
        return self._render_page(
            "incident.html", user, status, report=report, check=check, timeline=timeline, actions=actions
        )

    def show_incidents(self, request: Request, user: str) -> Response:
        status, before_id = (
            get_status(self.runtime, get_utc_now(), checks=()),
            _parse_number(request, "before"),
        )
        check = request.query_params.get("check") or None
        listed = incident_reports.list_incidents(
            self.runtime, status.now, INCIDENTS_PER_PAGE + 1, check=check, before_id=before_id
        )
        next_id = listed[INCIDENTS_PER_PAGE - 1].incident.id if listed[INCIDENTS_PER_PAGE:] else None
        return self._render_page(
            "incidents.html",
            user,
            status,
            incidents=listed[:INCIDENTS_PER_PAGE],
            next_id=next_id,
            check=check,
        )

    def show_briefing(self, _request: Request, user: str) -> Response:
        status = get_status(self.runtime, get_utc_now(), checks=())
        return self._render_page("briefing.html", user, status, briefings=get_latest_briefing(self.runtime))

    def show_system(self, _request: Request, user: str) -> Response:
        runtime = self.runtime
        status = get_status(runtime, get_utc_now(), checks=())
        return self._render_page(
            "system.html",
            user,
            status,
            cost=get_cost_report(runtime, status.now),
            prefect_event=get_latest_event(runtime, ["prefect.up", "prefect.down", "prefect.restarted"]),
            deployments=self.deployments.list_names(),
            prefect_url=Endpoint.from_environment(runtime.home, runtime.config).ui_url,
        )

    def _render_page(self, template: str, user: str, status: StatusSnapshot, **context: Any) -> Response:
        return render_page(template, self.runtime.config, user=user, status=status, **context)


@contextmanager
def _report_as_not_found() -> Generator[None]:
    try:
        yield
    except StoreError:
        raise
    except PulseError as error:
        raise HTTPException(404, str(error)) from None


def _parse_number(request: Request, name: str) -> int | None:
    text = request.query_params.get(name, "")
    return int(text) if text.isascii() and text.isdecimal() and len(text) < 19 else None
