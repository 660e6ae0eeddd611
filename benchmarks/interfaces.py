"""Print the tables of docs/timings.md: the time of each command, page, route, MCP tool, call and probe.

One home is empty, with 4 checks. The other has 1,000 checks and a year of history, and needs 5 GB of disk.
Progress goes to stderr, with the CPU time of the commands and servers.
"""

import argparse
import os
import re
import shutil
import sys
import tempfile
import time
import traceback
from functools import partial
from pathlib import Path

from benchmark_harness import FakeAnthropic, FakeServer, FakeSlack
from history_generator import generate_history
from interface_commands import measure_bulk_commands, measure_commands, measure_postgres_commands
from interface_harness import PulseInstance, Stopwatch
from interface_http import measure_deployments, measure_hub, measure_startup
from interface_python import measure_python_api
from interface_web import measure_mcp, measure_web
from probe_cost import measure_probes

from prefect_pulse.models.common.home import Home
from prefect_pulse.store import Store
from prefect_pulse.tasks.orchestration.environment import build_isolated_settings

SMALL_CHECK_COUNT, LARGE_CHECK_COUNT = 4, 1000


def measure_baseline(instance, stopwatch):
    import_prefect = partial(
        instance.run_process,
        sys.executable,
        "-c",
        "from prefect import flow",
        **build_isolated_settings(instance.home),
    )
    stopwatch.measure_if_selected("Importing Prefect, for comparison", import_prefect)


# Each section has a title and the functions that record its rows.
SECTIONS = {
    "commands": ("Commands", measure_baseline, measure_commands),
    "web": ("Pages and routes", measure_web),
    "mcp": ("MCP tools", measure_mcp),
    "probes": ("CPU time of one probe", measure_probes),
    "up": ("`pulse up`", measure_startup),
    "deployments": ("Flow runs", measure_deployments),
    "python": ("Python API", measure_python_api),
    "hub": ("The hub's REST API", measure_hub),
    "bulk": ("Commands that process the whole history", measure_bulk_commands),
    "postgres": ("PostgreSQL and workers", measure_postgres_commands),
}
DEFAULT_SECTIONS = [name for name in SECTIONS if name not in ("bulk", "postgres")]


def isolate_environment(directory):
    """Replace `HOME` and clear other variables, so that the benchmark touches nothing of the user's.

    `pulse service` writes a unit file, `cleanup` measures caches, and variables may name real servers.
    """
    preserved = {
        name: os.environ[name] for name in ("PATH", "LANG", "TMPDIR", "PYTHONPATH") if name in os.environ
    }
    os.environ.clear()
    os.environ.update(
        preserved, HOME=str(directory), COLUMNS="120", DOCKER_HOST=f"unix://{directory}/docker.sock"
    )


def format_seconds(seconds):
    if seconds >= 0.1:
        return f"{seconds:.{2 if seconds < 1 else 1}f} s"
    return f"{seconds * 1000:.{1 if seconds < 0.01 else 0}f} ms" if seconds >= 0.0001 else "< 0.1 ms"


def copy_history(template_directory, home):
    """Copy the database in `template_directory` to `home`. Generate it first if it does not exist."""
    template = Home(template_directory)
    if not template.database.exists():
        template.create_directory()
        generate_history(home, LARGE_CHECK_COUNT)
        # The rename keeps an interrupted copy from being reused.
        Path(shutil.copy(home.database, template.path / "incomplete.db")).rename(template.database)
    else:
        Store.open_and_migrate(template).close()  # a migration writes a backup, so it should run only once
        shutil.copy(template.database, home.database)
    os.sync()  # otherwise the first commit would wait for the copy to be written


def print_table(title, fresh_rows, large_rows):
    if fresh_rows:
        print(f"## {title}\n\n| | Fresh | {LARGE_CHECK_COUNT:,} checks and a year |\n|---|---|---|")
        for label, seconds in fresh_rows.items():
            large_text = format_seconds(large_rows[label]) if label in large_rows else "not measured"
            print(f"| {label} | {format_seconds(seconds)} | {large_text} |")
        print(flush=True)


def measure_section(name, instances, options):
    """Print the section's table, and return whether it is complete. A failure does not end the run."""
    (title, *functions), start_time, is_complete = SECTIONS[name], time.monotonic(), True
    stopwatches = [Stopwatch(options.runs, options.time_budget, options.match) for _ in instances]
    for instance, stopwatch in zip(instances, stopwatches, strict=True):
        try:
            for measure_rows in functions:
                measure_rows(instance, stopwatch)
        except Exception, SystemExit:
            traceback.print_exc()
            is_complete = False
    print_table(title, *(stopwatch.rows for stopwatch in stopwatches))
    outcome = "took" if is_complete else "FAILED after"
    print(f"Section {name} {outcome} {time.monotonic() - start_time:.0f} s", file=sys.stderr)
    return is_complete


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--large-home",
        type=Path,
        metavar="DIRECTORY",
        help="generate the history here once; each run works on a copy",
    )
    parser.add_argument(
        "--only",
        nargs="+",
        choices=SECTIONS,
        default=DEFAULT_SECTIONS,
        help="default: all but bulk and postgres",
    )
    parser.add_argument("--match", default="", metavar="REGEX", help="only the rows whose label matches")
    parser.add_argument("--runs", type=int, default=3, help="runs per row, for the median")
    parser.add_argument(
        "--time-budget", type=float, default=0.4, help="seconds after which a row is not repeated"
    )
    options = parser.parse_args()
    if options.runs < 1 or options.time_budget <= 0:
        parser.error("--runs and --time-budget must be positive")
    try:
        re.compile(options.match)
    except re.PatternError as error:
        parser.error(f"--match is not a regular expression: {error}")
    return options


def main():
    options = parse_options()
    with (
        tempfile.TemporaryDirectory(prefix="pulse-benchmark-") as directory,
        FakeServer() as web_server,
        FakeAnthropic() as llm,
        FakeSlack(burst=1000) as slack,
    ):
        isolate_environment(directory)
        instances = [
            PulseInstance(Path(directory, str(check_count)), check_count, web_server, llm, slack)
            for check_count in (SMALL_CHECK_COUNT, LARGE_CHECK_COUNT)
        ]
        if options.large_home:
            copy_history(options.large_home, instances[1].home)
        else:
            generate_history(instances[1].home, LARGE_CHECK_COUNT)
        failed_names = [name for name in options.only if not measure_section(name, instances, options)]
    if failed_names:
        raise SystemExit(f"these sections are incomplete: {', '.join(failed_names)}")


if __name__ == "__main__":
    main()
