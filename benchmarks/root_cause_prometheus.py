"""Debian's Prometheus, blackbox exporter and Alertmanager, monitoring the benchmark's stack.

It probes the same URLs and port as Pulse, at the same interval. The rule is `probe_success == 0` for one
interval, evaluated four times an interval. Alertmanager groups by alert name and waits half an interval,
which at 60 s is its default.
"""

import json
import subprocess
import time
from contextlib import contextmanager

from benchmark_harness import FakeServer, Response, find_free_port


@contextmanager
def run_prometheus_stack(stack, interval_s):
    """Yield the list of the monotonic times at which a firing notification arrived."""
    directory, notified_at = stack.directory / "prometheus", []
    directory.mkdir()
    blackbox, alertmanager, prometheus = (f"127.0.0.1:{find_free_port()}" for _ in range(3))

    def receive_webhook(request):
        if request.json()["status"] == "firing":
            notified_at.append(time.monotonic())
        return Response("ok")

    def write_config(name, config):
        (file := directory / f"{name}.yml").write_text(json.dumps(config))  # JSON is valid YAML
        return f"--config.file={file}"

    def build_job(module, targets):
        relabeling = [
            {"source_labels": ["__address__"], "target_label": "__param_target"},
            {"source_labels": ["__param_target"], "target_label": "instance"},
            {"target_label": "__address__", "replacement": blackbox},
        ]
        probe = {"job_name": module, "metrics_path": "/probe", "params": {"module": [module]}}
        return probe | {"static_configs": [{"targets": targets}], "relabel_configs": relabeling}

    with FakeServer(receive_webhook) as receiver:
        tls = {"ca_file": str(stack.directory / "ca.pem")}
        modules = {"http": {"prober": "http", "http": {"tls_config": tls}}, "tcp": {"prober": "tcp"}}
        route = {"receiver": "hook", "group_by": ["alertname"], "group_wait": f"{interval_s * 500}ms"}
        route["group_interval"] = f"{interval_s}s"
        receivers = [{"name": "hook", "webhook_configs": [{"url": receiver.url}]}]
        rule = {"alert": "ProbeFailed", "expr": "probe_success == 0", "for": f"{interval_s}s"}
        write_config("rules", {"groups": [{"name": "probes", "rules": [rule]}]})
        urls = [f"{stack.site_url}/health", f"http://127.0.0.1:{stack.app_port}/health", stack.wiki.url]
        scraping = {
            "global": {"scrape_interval": f"{interval_s}s", "evaluation_interval": f"{interval_s * 250}ms"},
            "rule_files": ["rules.yml"],
            "alerting": {"alertmanagers": [{"static_configs": [{"targets": [alertmanager]}]}]},
            "scrape_configs": [
                build_job("http", urls),
                build_job("tcp", [f"127.0.0.1:{stack.database.port}"]),
            ],
        }
        commands = {
            blackbox: ["prometheus-blackbox-exporter", write_config("blackbox", {"modules": modules})],
            alertmanager: [
                "prometheus-alertmanager",
                write_config("alertmanager", {"route": route, "receivers": receivers}),
                f"--storage.path={directory}/alertmanager",
                "--cluster.listen-address=",
            ],
            prometheus: [
                "prometheus",
                write_config("prometheus", scraping),
                f"--storage.tsdb.path={directory}",
            ],
        }
        with (directory / "output.log").open("w") as log:
            processes = [
                subprocess.Popen([*command, f"--web.listen-address={address}"], stdout=log, stderr=log)
                for address, command in commands.items()
            ]
        try:
            yield notified_at
            assert all(process.poll() is None for process in processes), (
                directory / "output.log"
            ).read_text()
        finally:
            for process in processes:
                process.kill()
                process.wait()
