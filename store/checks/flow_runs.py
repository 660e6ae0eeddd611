"""How far each `prefect` check has read its server's flow runs."""

from ...models.checks.flow_runs import RunCursor
from ..database.key_value import StateMap

RUN_CURSORS = StateMap("flow-run-cursor/", RunCursor)
