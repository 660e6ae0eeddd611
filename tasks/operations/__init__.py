"""The queries and commands behind every user interface. The CLI, chat and web page only parse and format.

| Module | Functions |
|---|---|
| `status` | `get_status` |
| `health` | `find_health_error` |
| `why` | `explain_name`, `resolve_names` |
| `cost` | `get_cost_report` |
| `events` | `iter_event_pages`, `list_events` |
| `incidents` | `acknowledge_incident`, `snooze_incident` |
| `actions` | `list_actions`, `approve_by_name`, `approve_by_token` |
| `incident_reports` | `list_incidents`, `get_incident_report` |
| `checks` | `list_check_summaries`, `get_check_report` |
| `history` | `get_metric_history`, `get_uptime` |
| `changes` | `record_change` |
| `pings` | `record_ping`, `get_ping_url` |
| `notifications` | `queue_plain_message` |
| `briefing` | `get_latest_briefing` |
| `messages` | `list_notifications`, `list_commitments`, `redact_events` |
| `mutes` | `mute_pattern`, `unmute_patterns`, `list_muted_patterns` |

The queries that the LLM tools also use, such as `search_logs`, are in `tasks/queries/`.
A command that takes `db` joins the caller's transaction. An invalid request raises `PulseError`.
"""
