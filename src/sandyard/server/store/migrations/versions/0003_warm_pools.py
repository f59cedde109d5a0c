"""The sandboxes that wait in warm pools."""

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"

_TEXT = sa.String().with_variant(sa.String(collation="C"), "postgresql")


def upgrade() -> None:
    op.create_table(
        "spares",
        sa.Column("id", _TEXT, nullable=False),
        sa.Column("pool", _TEXT, nullable=False),
        sa.Column("node", _TEXT, nullable=False),
        sa.Column("pinned", sa.Boolean(), nullable=False),
        sa.Column("backend", _TEXT, nullable=False),
        sa.Column("driver", _TEXT, nullable=False),
        sa.Column("options", sa.JSON(), nullable=False),
        sa.Column("shape", _TEXT, nullable=True),
        sa.Column("created_at", sa.Double(), nullable=False),
        sa.Column("may_appear_until", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("id"),
    )
    op.create_index("spares_by_shape", "spares", ["node", "shape", "created_at"])
