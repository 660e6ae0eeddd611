"""`/metrics`: state, metrics, incidents and spend in Prometheus's exposition format."""

from collections.abc import Iterator
from dataclasses import dataclass

from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.exposition import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from prometheus_client.registry import Collector
from starlette.responses import Response

from ..models.common.times import get_utc_now
from ..tasks.operations.checks import CheckSummary, list_check_summaries
from ..tasks.operations.status import StatusSnapshot, get_status
from ..tasks.runtime.context import Runtime


def render_metrics(runtime: Runtime) -> Response:
    status = get_status(runtime, get_utc_now())
    collector = _StatusCollector(status, list_check_summaries(runtime, status))
    return Response(generate_latest(collector), media_type=CONTENT_TYPE_PLAIN_0_0_4)


@dataclass(frozen=True)
class _StatusCollector(Collector):
    status: StatusSnapshot
    checks: list[CheckSummary]

    def collect(self) -> Iterator[Metric]:
        yield from self._collect_checks()
        status, brain = self.status, self.status.brain
        opened = _create_gauge(
            "incident_start_timestamp_seconds", "When an open incident began.", "check", "severity"
        )
        acknowledged = _create_gauge(
            "incident_acknowledged", "Whether an open incident is acknowledged.", "check"
        )
        for name, incident in status.incidents.items():
            opened.add_metric([name, incident.severity], incident.opened_at.timestamp())
            acknowledged.add_metric([name], bool(incident.acked_at))
        queued = _create_gauge("notifications_queued", "Notifications in the outbox.", "channel")
        failing = _create_gauge("channel_failing", "Whether the channel's last delivery failed.", "channel")
        for name, channel in status.channels.items():
            queued.add_metric([name], channel.pending)
            failing.add_metric([name], bool(channel.error))
        yield from (opened, acknowledged, queued, failing)
        for name, description, value in (
            ("running", "Whether a process runs the checks.", status.is_running),
            ("incidents_open", "Open incidents.", len(status.incidents)),
            ("llm_month_spend_usd", "LLM spend in the current month.", brain.month.usd),
            ("llm_month_budget_usd", "The monthly LLM budget.", brain.budget_usd),
            ("llm_month_calls", "LLM calls in the current month.", brain.month.calls),
        ):
            yield GaugeMetricFamily(f"pulse_{name}", description, value)

    def _collect_checks(self) -> Iterator[Metric]:
        """A check without current data has a state, but no `up` and no values."""
        states = _create_gauge(
            "check_state", "1 for the check's current state.", "check", "type", "service", "state"
        )
        up = _create_gauge("check_up", "1 if the last probe passed, else 0.", "check")
        probed = _create_gauge(
            "check_last_probe_timestamp_seconds", "When the check was last probed.", "check"
        )
        values = _create_gauge("check_value", "A numeric field of the last reading.", "check", "metric")
        for check in self.checks:
            states.add_metric([check.name, check.type, check.service, check.condition], 1)
            if check.state:
                probed.add_metric([check.name], check.state.checked_at.timestamp())
            if check.state and check.condition != "stale":
                up.add_metric([check.name], not check.state.reading.status.is_failing)
                for metric, value in check.state.reading.numeric_fields.items():
                    values.add_metric([check.name, metric], value)
        yield from (states, up, probed, values)


def _create_gauge(name: str, description: str, *labels: str) -> GaugeMetricFamily:
    return GaugeMetricFamily(f"pulse_{name}", description, labels=labels)
