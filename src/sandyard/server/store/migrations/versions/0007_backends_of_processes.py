"""The backend that each process ran on, by which the metrics count it."""

import sqlalchemy as sa
from alembic import op

revision = "0007"
down_revision = "0006"

_TEXT = sa.String().with_variant(sa.String(collation="C"), "postgresql")


def upgrade() -> None:
    op.add_column("processes", sa.Column("backend", _TEXT, nullable=True))
