"""The state of the latest briefing, and collection requests to other hosts."""

from datetime import datetime

from ...models.briefing.entries import BriefingState
from ...models.briefing.windows import RemoteCollectionRequest
from ..database.connection import Db
from ..database.key_value import StateKey, StateMap

LATEST_BRIEFING = StateKey("briefing/latest", tuple[datetime, str])
"""The time and Markdown of the latest briefing, without private items unless `private_in_ui` is set."""
BRIEFING_VARIANTS = StateKey("briefing/variants", tuple[str, str])
"""The Markdown of the latest briefing without private items and commitments, and with them."""
BRIEFING_STATE = StateKey("briefing/memory", BriefingState)


def load_briefing_state(db: Db) -> BriefingState:
    return BRIEFING_STATE.get(db) or BriefingState()


REMOTE_REQUESTS = StateMap("errand/", RemoteCollectionRequest)
"""By `HOST/COLLECTOR`."""
