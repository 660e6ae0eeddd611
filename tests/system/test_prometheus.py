"""Debian's Prometheus scrapes `/metrics` with the configuration in docs/web.md."""

import json
import re
import subprocess
from contextlib import suppress
from pathlib import Path

import httpx
import pytest

from prefect_pulse.models.checks.readings import Reading
from support.polling import find_free_port, wait_until
from support.simulation import build_http_checks
from support.web_site import serve_site

MANUAL = Path(__file__).parents[2] / "docs/web.md"
SPECIAL_NAME = 'Zoë\'s "blog" \\ {1}'


@pytest.fixture
def site(configure):
    with serve_site(configure, build_http_checks("shop", json.dumps(SPECIAL_NAME))) as site:
        failure = Reading(status="error", message="slow", metrics={"latency_ms": 840.5})
        site.probe_until_confirmed(**{"shop": failure, SPECIAL_NAME: "ok"})
        yield site


def test_promtool_accepts_metrics_and_manual_lists_them(site, home):
    token = (home.path / "metrics-token").read_text().strip()
    text = site.anonymous_client.get("/metrics", headers={"Authorization": f"Bearer {token}"}).text
    result = subprocess.run(["promtool", "check", "metrics"], input=text, capture_output=True, text=True)
    assert (result.returncode, result.stdout + result.stderr) == (0, "")
    exported = set(re.findall(r"^# TYPE (\w+)", text, re.M))
    assert exported == set(re.findall(r"`(pulse_\w+)`", MANUAL.read_text()))


def test_prometheus_scrapes_with_bearer_token(site, home, tmp_path):
    [config] = re.findall(r"^```yaml\n(.*?)^```", MANUAL.read_text(), re.M | re.S)
    config = config.replace("127.0.0.1:4280", site.url.removeprefix("http://"))
    config = config.replace("/etc/prometheus/pulse-token", str(home.path / "metrics-token"))
    (tmp_path / "prometheus.yml").write_text(f"global:\n  scrape_interval: 2s\n{config}")
    address = f"127.0.0.1:{find_free_port()}"

    def query_values(expression):
        """Return the values of `expression` by their label `check`."""
        with suppress(httpx.HTTPError):
            response = httpx.get(f"http://{address}/api/v1/query", params={"query": expression}, verify=False)
            series = response.raise_for_status().json()["data"]["result"]
            return {item["metric"].get("check"): float(item["value"][1]) for item in series}
        return {}

    options = ["--config.file=prometheus.yml", "--storage.tsdb.path=data", f"--web.listen-address={address}"]
    with subprocess.Popen(["prometheus", *options], cwd=tmp_path) as prometheus:
        try:
            assert wait_until(lambda: query_values("pulse_check_up"), 90) == {"shop": 0, SPECIAL_NAME: 1}
            assert query_values('pulse_check_value{metric="latency_ms"}') == {"shop": 840.5}
            assert query_values('pulse_check_state{state="error"}') == {"shop": 1}
            assert query_values("pulse_incident_acknowledged") == {"shop": 0}
            assert query_values("pulse_llm_month_budget_usd") == {None: 5}
        finally:
            prometheus.terminate()
