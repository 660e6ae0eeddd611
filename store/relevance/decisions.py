"""The modules' escalation decisions."""

from datetime import datetime

import sqlalchemy as sa

from ...models.relevance.escalation import EscalationDecision
from ..database.connection import Db, publish_on_commit
from ..database.schema import UtcDateTime, build_id_column, load_all, load_one, metadata

TOPIC = "decisions"

decisions = sa.Table(
    "decisions",
    metadata,
    build_id_column(),
    sa.Column("module_id", sa.String, nullable=False),
    sa.Column("question", sa.Text, nullable=False),
    sa.Column("confidence", sa.Float, nullable=False),
    sa.Column("triggering_events", sa.JSON, nullable=False),
    sa.Column("event_count", sa.Integer, nullable=False),
    sa.Column("signal_ids", sa.JSON, nullable=False),
    sa.Column("decided_at", UtcDateTime, nullable=False),
    sa.Index("ix_decisions_module_id_id", "module_id", "id"),
    sqlite_autoincrement=True,
)


def add_decision(db: Db, decision: EscalationDecision) -> EscalationDecision:
    """Insert `decision`, and return it with its ID."""
    row = decision.model_dump(exclude={"id", "should_escalate"})
    publish_on_commit(db, TOPIC)
    return decision.model_copy(update={"id": db.scalar(decisions.insert().returning(decisions.c.id), row)})


def get_decision(db: Db, decision_id: int) -> EscalationDecision | None:
    return load_one(db, EscalationDecision, decisions.select().where(decisions.c.id == decision_id))


def get_latest_decision(db: Db, module: str) -> EscalationDecision | None:
    query = decisions.select().where(decisions.c.module_id == module)
    return load_one(db, EscalationDecision, query.order_by(decisions.c.id.desc()).limit(1))


def list_decisions_after(db: Db, decision_id: int, limit: int) -> list[EscalationDecision]:
    query = decisions.select().where(decisions.c.id > decision_id)
    return load_all(db, EscalationDecision, query.order_by(decisions.c.id).limit(limit))


def get_last_id(db: Db) -> int:
    return db.scalar(sa.select(sa.func.max(decisions.c.id))) or 0


def purge_decisions(db: Db, before: datetime) -> int:
    return db.execute(decisions.delete().where(decisions.c.decided_at < before)).rowcount
