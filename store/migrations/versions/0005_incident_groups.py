"""Link incidents and alerts to their lead incident, and store a log alert's headline and record count."""

import sqlalchemy as sa
from alembic import op

revision = "0005"
down_revision = "0004"

_TEXT = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")


def upgrade() -> None:
    for table in ("incidents", "alerts"):
        op.add_column(table, sa.Column("lead_id", sa.BigInteger))
        op.create_index(f"ix_{table}_lead_id", table, ["lead_id"])
    op.add_column("alerts", sa.Column("headline", _TEXT, nullable=False, server_default=""))
    op.add_column("alerts", sa.Column("record_count", sa.Integer, nullable=False, server_default="0"))
