"""Measures `pulse import` for 1,000 monitors of each tool, including the start of the process."""

import json
import resource
import sqlite3
import statistics
import subprocess
import sys
import time
import tomllib
import uuid
from contextlib import closing

from benchmark_harness import create_temporary_home

MONITOR_COUNT = 1000
RUN_COUNT = 5


def write_gatus_config(path):
    targets = (
        """url: https://app{index}.example.org/health
    headers: {{Authorization: Bearer token-{index}}}
    conditions: ["[STATUS] == 200", "[BODY].status == UP",
      "len([BODY].nodes) > 2", "[RESPONSE_TIME] < 500"]""",
        """url: https://www{index}.example.org
    conditions: ["[STATUS] < 400", "[CERTIFICATE_EXPIRATION] > 48h"]""",
        """url: tcp://db{index}.example.org:5432
    conditions: ["[CONNECTED] == true"]""",
        """url: icmp://host{index}.example.org
    conditions: ["[CONNECTED] == true"]""",
        """url: 192.0.2.53
    dns: {{query-name: host{index}.example.org, query-type: A}}
    conditions: ["[DNS_RCODE] == NOERROR", "[BODY] == 192.0.2.1"]""",
    )
    endpoints = (
        f"  - name: monitor {index}\n    group: group {index % 20}\n    alerts: [{{type: ntfy}}]\n"
        f"    {targets[index % len(targets)].format(index=index)}\n"
        for index in range(MONITOR_COUNT)
    )
    path.write_text("alerting: {ntfy: {topic: alerts}}\nendpoints:\n" + "".join(endpoints))


def write_kuma_database(path):
    types = ("http", "keyword", "port", "ping", "dns", "push")
    with closing(sqlite3.connect(path, autocommit=True)) as connection:
        connection.execute("PRAGMA synchronous = OFF")
        connection.execute(
            "CREATE TABLE monitor (id, name, type, url, hostname, port, keyword, bearer_token, auth_method,"
            " push_token, expiry_notification)"
        )
        for index in range(MONITOR_COUNT):
            host, token = f"host{index}.example.org", uuid.uuid4().hex
            row = (
                index,
                f"monitor {index}",
                types[index % len(types)],
                f"https://{host}",
                host,
                token,
                token,
            )
            connection.execute(
                "INSERT INTO monitor VALUES (?, ?, ?, ?, ?, 53, 'Welcome', ?, 'bearer', ?, 1)", row
            )


def write_healthchecks_response(path):
    timings = ({"timeout": 86400}, {"schedule": "30 2 * * *", "tz": "Europe/Berlin"})
    checks = [
        {"name": f"job {index}", "slug": f"job-{index}", "grace": 3600, "uuid": str(uuid.uuid4())}
        | timings[index % len(timings)]
        for index in range(MONITOR_COUNT)
    ]
    path.write_text(json.dumps({"checks": checks}))


EXPORT_WRITERS = {
    "gatus": write_gatus_config,
    "kuma": write_kuma_database,
    "healthchecks": write_healthchecks_response,
}


def get_child_cpu_s():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def measure_import(tool, path):
    """Return the wall time and the CPU time in seconds."""
    env_file = path.with_suffix(".env")
    env_file.unlink(missing_ok=True)
    command = [sys.executable, "-m", "prefect_pulse", "import", tool, path, "--env-file", env_file]
    start_time, start_cpu_s = time.perf_counter(), get_child_cpu_s()
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    times = time.perf_counter() - start_time, get_child_cpu_s() - start_cpu_s
    assert "Imported 1,000 of 1,000 monitors" in process.stderr, process.stderr[-2000:]
    assert len(tomllib.loads(process.stdout)["checks"]) >= MONITOR_COUNT
    return times


if __name__ == "__main__":
    with create_temporary_home() as home:
        for tool, write_export in EXPORT_WRITERS.items():
            write_export(home.path / tool)
            runs = [measure_import(tool, home.path / tool) for _ in range(RUN_COUNT)]
            wall_s, cpu_s = map(statistics.median, zip(*runs, strict=True))
            print(f"{tool}: {wall_s:.2f} s, {cpu_s:.2f} s of CPU (median of {RUN_COUNT}; target 2 s)")
