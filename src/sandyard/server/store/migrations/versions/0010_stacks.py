"""Which stack a sandbox is a service of."""

import sqlalchemy as sa
from alembic import op

revision = "0010"
down_revision = "0009"

_TEXT = sa.String().with_variant(sa.String(collation="C"), "postgresql")


def upgrade() -> None:
    op.add_column("sandboxes", sa.Column("stack_id", _TEXT))
    op.add_column("sandboxes", sa.Column("stack_name", _TEXT))
    op.create_index("sandboxes_by_stack", "sandboxes", ["stack_id"])
    op.create_index("sandboxes_by_stack_name", "sandboxes", ["stack_name", "tenant"])
