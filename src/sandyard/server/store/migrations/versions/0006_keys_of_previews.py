"""The key that made each preview, with which it ends."""

import time

import sqlalchemy as sa
from alembic import op

revision = "0006"
down_revision = "0005"

_TEXT = sa.String().with_variant(sa.String(collation="C"), "postgresql")
_DEFAULT_TTL = 3600


def upgrade() -> None:
    op.add_column("previews", sa.Column("key_id", _TEXT, nullable=True))
    # Nothing says which key made an older one, so no revocation can end it. Where there are keys, it ends soon.
    shorten = "UPDATE previews SET expires_at = :soon WHERE expires_at > :soon AND EXISTS (SELECT 1 FROM keys)"
    op.execute(sa.text(shorten).bindparams(soon=time.time() + _DEFAULT_TTL))
