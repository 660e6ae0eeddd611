"""The key-value state of scoring."""

from ...models.relevance.module import RegisteredModules
from ..database.key_value import StateKey

REGISTERED_MODULES = StateKey("registered-modules", RegisteredModules)
SCORING_ERROR = StateKey("scoring/trouble", str)
