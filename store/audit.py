"""The findings of the latest audit."""

from ..models.audit.report import AuditState
from .database.key_value import StateKey

AUDIT_STATE = StateKey("audit/told", AuditState)
