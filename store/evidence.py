"""The evidence that each diagnosis request's notification showed."""

from ..models.evidence.candidates import RankedEvidence
from .database.key_value import StateMap

EVIDENCE = StateMap("evidence/", RankedEvidence)
"""By the id of the diagnosis request. An entry is deleted when its request finishes."""
