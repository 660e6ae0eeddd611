"""Store the level and targets that each log pattern's notifications have covered."""

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    op.add_column("log_patterns", sa.Column("notified_scope", sa.JSON, nullable=False, server_default="{}"))
