"""Which processes are main processes, and so do not keep a sandbox from being idle."""

import sqlalchemy as sa
from alembic import op

revision = "0009"
down_revision = "0008"


def upgrade() -> None:
    op.add_column("processes", sa.Column("main", sa.Boolean(), nullable=False, server_default=sa.false()))
