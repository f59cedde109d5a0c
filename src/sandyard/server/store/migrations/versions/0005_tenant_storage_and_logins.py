"""Tenants' registry logins, and the sizes that count against their storage."""

import sqlalchemy as sa
from alembic import op

revision = "0005"
down_revision = "0004"

_TEXT = sa.String().with_variant(sa.String(collation="C"), "postgresql")


def upgrade() -> None:
    op.create_table(
        "registry_logins",
        sa.Column("tenant", _TEXT, nullable=False),
        sa.Column("registry", _TEXT, nullable=False),
        sa.Column("username", _TEXT, nullable=False),
        sa.Column("sealed", sa.LargeBinary(), nullable=False),
        sa.Column("set_by", _TEXT, nullable=False),
        sa.Column("set_at", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("tenant", "registry"),
    )
    op.add_column("datasets", sa.Column("size", sa.BigInteger(), nullable=True))
    op.add_column("folders", sa.Column("source_id", _TEXT, nullable=True))
    op.add_column("folders", sa.Column("size", sa.BigInteger(), nullable=True))
    op.add_column("folders", sa.Column("measured_at", sa.Double(), nullable=True))
    # The server measures a dataset when it tidies it.
    op.execute(sa.table("datasets", sa.column("untidy", sa.Boolean())).update().values(untidy=True))
