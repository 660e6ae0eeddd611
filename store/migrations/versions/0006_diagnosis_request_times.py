"""Index diagnosis requests by creation time, by which an incident's diagnoses are found."""

from alembic import op

revision = "0006"
down_revision = "0005"


def upgrade() -> None:
    op.create_index("ix_diagnosis_requests_created_at", "diagnosis_requests", ["created_at"])
