"""The names of Pulse's own Prefect deployments, flows and events."""

PULSE = "pulse"
RESPOND = "respond"
HEARTBEAT = "heartbeat"
BRIEFING = "briefing"
MORNING_BRIEFING = "morning-briefing"
EVENING_SUMMARY = "evening-summary"
SCORING = "scoring"
NAG = "nag"
AUDIT = "audit"
CURATE = "curate"
CLEANUP = "cleanup"
INTAKE = "intake"
UPKEEP = "upkeep"

INCIDENT_FLOW = "pulse-incident"
"""The flow name, and a tag, of the runs that represent open incidents. It has no deployment."""
INCIDENT_EVENT_PREFIX = "pulse.incident."

BUILTIN_DEPLOYMENTS = (
    *(PULSE, RESPOND, HEARTBEAT, BRIEFING, MORNING_BRIEFING, EVENING_SUMMARY, SCORING),
    *(NAG, AUDIT, CURATE, CLEANUP, INTAKE, UPKEEP),
)
