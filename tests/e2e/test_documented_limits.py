import re
from pathlib import Path
from pkgutil import resolve_name

from prefect_pulse.models.brain.settings import BrainSettings
from prefect_pulse.models.common.quantities import parse_size

CONSTANTS_BY_LIMIT = {
    "`pulse.toml`": "models.config.settings:MAX_CONFIG_BYTES",
    "`agent-registry.json`": "models.hub.registry_file:MAX_REGISTRY_BYTES",
    "`heartbeat.md`": "tasks.heartbeat.prompt:MAX_PROMPT_BYTES",
    "A check's message": "models.checks.readings:MAX_MESSAGE_LENGTH",
    "The body that an `http` check searches": "tasks.checks.types.http:MAX_BODY_BYTES",
    "The output of a `command` check": "utils.commands:MAX_OUTPUT_BYTES",
    "A line of a log": "models.logs.lines:MAX_LINE_BYTES",
    "Probe results queued for the database": "tasks.monitor.service:MAX_PENDING_RESULTS",
    "A webhook's body": "models.intake.payloads:MAX_BODY_BYTES",
    "Alerts in one webhook": "models.intake.payloads:MAX_ALERTS",
    "A prompt": "tasks.brain.conversation:MAX_PROMPT_LENGTH",
    "A tool's output in a prompt": "tasks.tools.tool:MAX_OUTPUT_LENGTH",
    "A question in the chat": "tasks.chat.ingest:MAX_MESSAGE_LENGTH",
    "A collector's reply or output": "blocks.collectors.http_client:MAX_RESPONSE_BYTES",
    "A signal's features": "models.signals.event:MAX_FEATURES_LENGTH",
    "Open commitments": "tasks.nag.commitments:MAX_OPEN",
    "A message between hubs": "models.hub.envelope:MAX_MESSAGE_BYTES",
    "The nesting of such a message": "models.hub.envelope:MAX_DEPTH",
    "Messages queued for one peer": "hub.outbox:MAX_MESSAGES",
    "Stored events": "tasks.upkeep:MAX_EVENTS",
}


def test_documented_limits_match_constants():
    table = (Path(__file__).parents[2] / "docs/security.md").read_text().partition("## Limits")[2]
    rows = re.findall(r"^\| (.+?) \| \$?([\d,]+(?: \w+B)?)", table, re.MULTILINE)
    limits = {label: resolve_name(f"prefect_pulse.{name}") for label, name in CONSTANTS_BY_LIMIT.items()}
    limits["Monthly LLM spend, by default"] = BrainSettings().monthly_budget_usd
    assert {label: parse_size(amount.replace(",", "")) for label, amount in rows} == limits
