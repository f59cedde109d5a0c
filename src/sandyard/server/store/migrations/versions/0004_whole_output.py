"""Whether a process's caller stated its max_output, whether its output is still open, and how much was dropped."""

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"

_UNSTATED = 16 << 20, 256 << 20  # the default, and what the command line and the E2B API put in its place


def upgrade() -> None:
    for name in ("max_output_stated", "output_open"):
        op.add_column("processes", sa.Column(name, sa.Boolean(), nullable=False, server_default=sa.false()))
    op.add_column("processes", sa.Column("output_dropped_to", sa.BigInteger(), nullable=False, server_default="0"))
    processes = sa.table("processes", sa.column("max_output"), sa.column("max_output_stated"))
    op.execute(sa.update(processes).where(processes.c.max_output.not_in(_UNSTATED)).values(max_output_stated=sa.true()))
