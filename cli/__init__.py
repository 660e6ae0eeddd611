"""The `pulse` command. Each subcommand parses its arguments, calls one function and prints the result."""

import atexit
import gc
import os
import sys
lazy from importlib.metadata import version

from cyclopts import App, Group

lazy from ..models.common.base import PulseError
lazy from ..models.common.home import Home
lazy from ..tasks.orchestration.environment import prepare_environment

# A command's module is imported only when it runs, so its summary for `pulse --help` is defined here.
_COMMANDS = {
    "Run": {
        "up": ("up:up", "Start monitoring, with the status page and the Prefect server."),
        "web": ("web:web", "Serve only the status page, for use with workers."),
        "mcp": ("mcp:mcp", "Serve Pulse's data to an MCP client on stdio."),
        "deploy": ("deploy:deploy", "Run Pulse on the workers of a Prefect work pool."),
        "hub": ("hub:hub", "Run only the hub, which exchanges messages between agents."),
        "check": ("check:check", "Probe each check once; exit 0, 1 or 2."),
        "doctor": ("doctor:doctor", "Test the configuration, the LLM and the channels."),
        "run": ("run:run", "Run a flow now, and deliver the notifications that it queued."),
        "replay": (
            "replay:replay",
            "Show the notifications that a log would cause, or a metric's anomalies.",
        ),
        "relevance": ("relevance:app", "Evaluate the relevance model on recorded signals."),
        "login": ("login:login", "Sign a collector in to Microsoft 365, Google or ClickUp."),
        "db": ("db:app", "Back up the database, or move it to PostgreSQL."),
        "env": ("env:env", "Print environment variables for prefect and curl."),
    },
    "Inspect": {
        "status": ("status:status", "Show checks, open incidents, channels and LLM spend, or one check."),
        "incidents": ("incidents:list_incidents", "List past and open incidents, or show one."),
        "events": ("events:events", "List or follow the event log."),
        "why": ("why:why", "Explain why a notification was sent or suppressed."),
        "ask": ("ask:ask", "Ask the LLM a question, as in chat."),
        "signals": ("feedback:signals", "List the latest signals with their scores."),
        "cost": ("cost:cost", "Show LLM spend against the budget."),
        "health": ("health:health", "Exit with 0 if Pulse is running its checks."),
    },
    "Manage incidents": {
        "ack": ("incidents:ack", "Acknowledge an incident, which stops its reminders."),
        "snooze": ("incidents:snooze", "Silence an incident or a check for a duration."),
        "action": ("action:action", "Approve and run an action for an open incident, or list the actions."),
        "mute": ("incidents:mute", "Suppress notifications for a log pattern."),
        "unmute": ("incidents:unmute", "Unmute a log pattern."),
        "feedback": ("feedback:feedback", "Label a module's signals as useful or noise."),
        "pause": ("pause:pause", "Pause a deployment."),
        "resume": ("pause:resume", "Resume a paused deployment."),
        "nag": ("nag:app", "Manage commitments and their reminders."),
        "breaker": ("breaker:app", "Reset a collector's circuit breaker."),
        "memory": ("memory:app", "Manage notes whose changes are signals."),
        "ping": ("ping:ping", "Report that a cron job has run."),
        "notify": ("notify:notify", "Send a plain message, with no incident and no LLM call."),
        "change": ("change:change", "Record a deploy or another change."),
    },
    "Agent hub": {
        "peers": ("peers:peers", "List peers and their connection state."),
        "send": ("peers:send", "Send a message to a peer or a group."),
        "broadcast": ("peers:broadcast", "Send a notification to every peer."),
        "conversations": ("conversations:app", "List, read, park and export conversations."),
    },
    "Install": {
        "service": ("service:service", "Write a systemd or launchd unit."),
        "import": (
            "import_monitors:import_monitors",
            "Convert the monitors of Gatus, Uptime Kuma or Healthchecks to TOML.",
        ),
        "completion": ("completion:completion", "Print a shell's completion script."),
        "schema": ("schema:schema", "Print the JSON Schema of pulse.toml."),
    },
}


def _get_version() -> str:
    return version("prefect-pulse")


app = App(
    name="pulse",
    help="Monitoring and alerting with free checks, and LLM diagnoses within a budget.",
    version=_get_version,
    help_format="plaintext",  # importing a Markdown parser would double the time of `--help`
)
for _group_index, (_title, _commands) in enumerate(_COMMANDS.items()):
    _group = Group(_title, sort_key=_group_index)
    for _index, (_name, (_target, _summary)) in enumerate(_commands.items()):
        app.command(f"{__name__}.{_target}", name=_name, help=_summary, group=_group, sort_key=_index)


def main() -> None:
    """Run a command, which returns its exit code or None for 0. A `PulseError` exits with 2."""
    # Most of a short command's time goes into imports, which create no garbage to collect.
    gc.set_threshold(20_000)
    atexit.register(gc.freeze)
    # httpx imports its optional CLI, with click and pygments, unless that import raises `ImportError`.
    sys.modules.setdefault("httpx._main", None)  # pyright: ignore[reportArgumentType]
    if sys.__stdout__:  # under an ASCII locale, a non-ASCII character would raise an error
        sys.__stdout__.reconfigure(encoding="utf-8", errors="replace")
    if sys.argv[1:2] and sys.argv[1] in app and not sys.argv[1].startswith("-"):
        prepare_environment(Home.from_environment())
    try:
        app()
    except BrokenPipeError:
        # As in `pulse events | head`. Python would raise again when it flushes stdout at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except Exception as error:
        if not isinstance(error, PulseError):
            raise
        print(error, file=sys.stderr)
        sys.exit(2)
