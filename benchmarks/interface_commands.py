"""Timings of the `pulse` commands."""

import shutil
from contextlib import ExitStack
from functools import partial
from math import sin

from benchmark_harness import find_free_port, wait_until
from history_generator import COLLECTOR, LOG, LOG_PATTERN, MODULE, NOW, PEER, SIGNAL
from import_monitors import EXPORT_WRITERS
from interface_harness import ACTION, JOB, start_hub, stop_hub

from prefect_pulse import HubClient
from prefect_pulse.deployments.server.supervisor import ServerSupervisor
from prefect_pulse.models.common.home import Home
from prefect_pulse.models.common.times import MINUTE
from prefect_pulse.tasks.orchestration.environment import Endpoint
from prefect_pulse.utils.pid_lock import acquire_home_lock
from support.database_templates import ensure_prefect_database

REPEATABLE_COMMANDS = (
    "--help",
    "status",
    "status --all",
    "status --json",
    "status c1",
    "incidents",
    "incidents --check c1",
    "incidents 1",
    "events",
    "events --type alert",
    "events --since 1h",
    "why c0",
    f"why {MODULE}",
    "why brain",
    "signals",
    "cost",
    "env",
    "ack c0",
    "snooze c1",
    f"ping {JOB}",
    f"ping {JOB} --url",
    "change Deployed",
    "notify Hello",
    "ask Why?",
    "action",
    f"feedback {SIGNAL.location} useful",
    f"breaker reset {COLLECTOR}",
    "memory set home door open",
    "memory get home door",
    "memory list",
    "nag add Call --due 2d",
    "nag list",
    "nag snooze Call --for 1h",
    "peers",
    f"send {PEER} notification Hello",
    "broadcast Hello",
    "conversations",
    "conversations show talk",
    "conversations park talk",
    "conversations resume talk",
    "conversations complete talk",
    "check",
    "doctor",
    "replay app.log",
    "replay --metric week.csv",
    *(f"import {tool} {tool}.export" for tool in EXPORT_WRITERS),
    "relevance evaluate signals.jsonl",
    "service --force",
    "schema",
    "completion bash",
)
# The second command of each pair undoes the first.
COMMAND_PAIRS = (("pause nag", "resume nag"), (f"mute {LOG} {LOG_PATTERN.id}", f"unmute {LOG}"))
# Each key needs the effect of its value, which therefore runs even if it is not selected.
PREREQUISITES = {
    "memory get home door": "memory set home door open",
    "nag snooze Call --for 1h": "nag add Call --due 2d",
    "conversations resume talk": "conversations park talk",
    "conversations import talks": "conversations export talks",
}
WEEK_SAMPLE_COUNT = 7 * 24 * 60


def _measure_command(instance, stopwatch, line, suffix="", **options):
    if stopwatch.is_selected(label := f"`pulse {line}`{suffix}"):
        if line in PREREQUISITES and not stopwatch.is_selected(f"`pulse {PREREQUISITES[line]}`"):
            instance.run_pulse(PREREQUISITES[line])
        stopwatch.measure_call(label, partial(instance.run_pulse, line), **options)


def measure_commands(instance, stopwatch):
    measure_command = partial(_measure_command, instance, stopwatch)
    instance.add_targets()
    _write_input_files(instance.home.path)
    with ExitStack() as stack:
        stack.callback(acquire_home_lock(instance.home).release_lock)  # otherwise it exits with 1
        measure_command("health")
    stopwatch.measure_if_selected(
        "`pulse hub`, until ready", partial(start_hub, instance.home), after=stop_hub
    )
    with instance.run_hubs():
        hub = HubClient.locate(instance.home)
        wait_until(lambda: hub.peers()[PEER].connected)
        hub.send(PEER, "notification", "Hello", conversation_id="talk")
        for line in REPEATABLE_COMMANDS:
            measure_command(line)
    for pair in COMMAND_PAIRS:
        stopwatch.measure_alternating({f"`pulse {line}`": partial(instance.run_pulse, line) for line in pair})
    measure_command("nag done Call", before=partial(instance.run_pulse, "nag add Call --due 2d"))
    measure_command(
        "memory delete home door", before=partial(instance.run_pulse, "memory set home door open")
    )
    measure_command(f"action {ACTION}", ", until the recovery", before=instance.refresh_states, runs=1)
    measure_command("run nag", ", without `pulse up`", before=instance.install_prefect_database)


def measure_bulk_commands(instance, stopwatch):
    """Time the commands that process the whole history."""

    def build_remover(name):
        return lambda *_: shutil.rmtree(instance.home.path / name, ignore_errors=True)

    measure_command = partial(_measure_command, instance, stopwatch)
    instance.add_targets()
    measure_command("events --json")
    measure_command("conversations export talks", before=build_remover("talks"))
    measure_command("conversations import talks")
    measure_command("db backup", after=build_remover("backups"))


def measure_postgres_commands(instance, stopwatch):
    from support.postgres_server import PostgresServer

    server_home = Home(instance.home.path.with_name("server"))
    ensure_prefect_database(server_home)
    endpoint = Endpoint.from_local_port(server_home, find_free_port())
    with PostgresServer() as postgres, ExitStack() as stack:
        url = postgres.create_database()
        stopwatch.measure_call("`pulse db copy URL`", partial(instance.run_pulse, f"db copy {url}"), runs=1)
        server = ServerSupervisor(server_home, endpoint)
        server.start()
        stack.callback(server.stop)
        wait_until(server.is_healthy, 180)
        run_pulse = partial(instance.run_pulse, PULSE_DATABASE_URL=url, **endpoint.environment)
        lines = ("deploy --pool pulse", "deploy --withdraw")
        stopwatch.measure_alternating({f"`pulse {line}`": partial(run_pulse, line) for line in lines})


def _write_input_files(directory):
    (directory / "signals.jsonl").write_text(f"{SIGNAL.model_dump_json()}\n" * 100)
    rows = (f"{NOW + index * MINUTE:%F %R},{50 + sin(index):.2f}\n" for index in range(WEEK_SAMPLE_COUNT))
    (directory / "week.csv").write_text("time,value\n" + "".join(rows))
    for tool, write_export in EXPORT_WRITERS.items():
        write_export(directory / f"{tool}.export")
