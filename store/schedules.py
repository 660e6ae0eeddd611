"""The state of digests and scheduled tasks."""

from ..models.schedules.digest import DigestState
from ..models.schedules.scheduled_tasks import TaskRunState
from .database.key_value import StateKey, StateMap

DIGEST_STATE = StateKey("digest/memory", DigestState)
TASK_STATES = StateMap("scheduled/", TaskRunState)
