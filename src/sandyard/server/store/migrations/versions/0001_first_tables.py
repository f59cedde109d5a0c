"""The first tables."""

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None

_TEXT = sa.String().with_variant(sa.String(collation="C"), "postgresql")


def upgrade() -> None:
    op.create_table(
        "approvals",
        sa.Column("serial", sa.BigInteger().with_variant(sa.Integer(), "sqlite"), nullable=False),
        sa.Column("id", _TEXT, nullable=False),
        sa.Column("tenant", _TEXT, nullable=False),
        sa.Column("owner", _TEXT, nullable=False),
        sa.Column("request_id", _TEXT, nullable=False),
        sa.Column("kind", _TEXT, nullable=False),
        sa.Column("sandbox_id", _TEXT, nullable=True),
        sa.Column("task_id", _TEXT, nullable=True),
        sa.Column("request", sa.JSON(), nullable=False),
        sa.Column("rules", sa.JSON(), nullable=False),
        sa.Column("reason", _TEXT, nullable=False),
        sa.Column("status", _TEXT, nullable=False),
        sa.Column("created_at", sa.Double(), nullable=False),
        sa.Column("expires_at", sa.Double(), nullable=False),
        sa.Column("decided_by", _TEXT, nullable=True),
        sa.Column("note", _TEXT, nullable=True),
        sa.PrimaryKeyConstraint("serial"),
        sa.UniqueConstraint("id"),
    )
    op.create_index("approvals_by_expiry", "approvals", ["expires_at"], unique=False)
    op.create_index("approvals_by_status", "approvals", ["tenant", "status"], unique=False)
    op.create_table(
        "datasets",
        sa.Column("id", _TEXT, nullable=False),
        sa.Column("tenant", _TEXT, nullable=False),
        sa.Column("name", _TEXT, nullable=True),
        sa.Column("token", _TEXT, nullable=True),
        sa.Column("place", sa.JSON(), nullable=False),
        sa.Column("last_version", sa.Integer(), nullable=False),
        sa.Column("untidy", sa.Boolean(), nullable=False),
        sa.Column("node", _TEXT, nullable=False),
        sa.Column("created_at", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("id"),
    )
    op.create_index("datasets_by_name", "datasets", ["tenant", "name"], unique=True)
    op.create_table(
        "folders",
        sa.Column("key", _TEXT, nullable=False),
        sa.Column("driver", _TEXT, nullable=False),
        sa.Column("options", _TEXT, nullable=False),
        sa.Column("node", _TEXT, nullable=False),
        sa.Column("used_at", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("key", "driver", "options", "node"),
    )
    op.create_table(
        "images",
        sa.Column("tenant", _TEXT, nullable=False),
        sa.Column("name", _TEXT, nullable=False),
        sa.Column("arch", _TEXT, nullable=False),
        sa.Column("digest", _TEXT, nullable=False),
        sa.Column("source", _TEXT, nullable=False),
        sa.Column("image", sa.JSON(), nullable=False),
        sa.Column("added_at", sa.Double(), nullable=False),
        sa.Column("used_at", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("tenant", "name", "arch"),
    )
    op.create_table(
        "keys",
        sa.Column("id", _TEXT, nullable=False),
        sa.Column("hash", _TEXT, nullable=False),
        sa.Column("tenant", _TEXT, nullable=False),
        sa.Column("owner", _TEXT, nullable=False),
        sa.Column("role", _TEXT, nullable=False),
        sa.Column("permissions", sa.JSON(), nullable=False),
        sa.Column("all_tenants", sa.Boolean(), nullable=False),
        sa.Column("sandbox_id", _TEXT, nullable=True),
        sa.Column("created_by", _TEXT, nullable=False),
        sa.Column("created_at", sa.Double(), nullable=False),
        sa.Column("expires_at", sa.Double(), nullable=True),
        sa.Column("revoked_at", sa.Double(), nullable=True),
        sa.PrimaryKeyConstraint("id"),
        sa.UniqueConstraint("hash"),
    )
    op.create_index("keys_by_sandbox", "keys", ["sandbox_id"], unique=False)
    op.create_index("keys_by_tenant", "keys", ["tenant"], unique=False)
    op.create_table(
        "nodes",
        sa.Column("id", _TEXT, nullable=False),
        sa.Column("name", _TEXT, nullable=False),
        sa.Column("url", _TEXT, nullable=True),
        sa.Column("certificate", _TEXT, nullable=True),
        sa.Column("version", _TEXT, nullable=False),
        sa.Column("holder", _TEXT, nullable=False),
        sa.Column("lease", sa.Double(), nullable=False),
        sa.Column("seen_at", sa.Double(), nullable=False),
        sa.Column("since", sa.Double(), nullable=False),
        sa.Column("present", sa.Boolean(), nullable=False),
        sa.Column("last_commit", _TEXT, nullable=True),
        sa.PrimaryKeyConstraint("id"),
    )
    op.create_table(
        "sandboxes",
        sa.Column("serial", sa.BigInteger().with_variant(sa.Integer(), "sqlite"), nullable=False),
        sa.Column("id", _TEXT, nullable=False),
        sa.Column("tenant", _TEXT, nullable=False),
        sa.Column("owner", _TEXT, nullable=False),
        sa.Column("name", _TEXT, nullable=True),
        sa.Column("live_name", _TEXT, nullable=True),
        sa.Column("task_id", _TEXT, nullable=True),
        sa.Column("request_id", _TEXT, nullable=False),
        sa.Column("asked", sa.JSON(), nullable=False),
        sa.Column("request", sa.JSON(), nullable=False),
        sa.Column("origin", sa.JSON(), nullable=False),
        sa.Column("placement", sa.JSON(), nullable=True),
        sa.Column("backend", _TEXT, nullable=True),
        sa.Column("waiting_for", sa.JSON(), nullable=False),
        sa.Column("creation", _TEXT, nullable=False),
        sa.Column("image_digest", _TEXT, nullable=True),
        sa.Column("state", _TEXT, nullable=False),
        sa.Column("cleanup", _TEXT, nullable=False),
        sa.Column("failure", sa.JSON(), nullable=True),
        sa.Column("instance", sa.JSON(), nullable=True),
        sa.Column("created_at", sa.Double(), nullable=False),
        sa.Column("ready_at", sa.Double(), nullable=True),
        sa.Column("expires_at", sa.Double(), nullable=True),
        sa.Column("goal", sa.JSON(), nullable=True),
        sa.Column("up_since", sa.Double(), nullable=True),
        sa.Column("used", sa.Double(), nullable=False),
        sa.Column("ttl_left", sa.Double(), nullable=True),
        sa.Column("retained_until", sa.Double(), nullable=True),
        sa.Column("expired_by", _TEXT, nullable=True),
        sa.Column("ended_at", sa.Double(), nullable=True),
        sa.Column("grant", sa.JSON(), nullable=False),
        sa.Column("mounts", sa.JSON(), nullable=False),
        sa.Column("charges", sa.JSON(), nullable=False),
        sa.Column("promised_until", sa.Double(), nullable=True),
        sa.Column("bill_at", sa.Double(), nullable=True),
        sa.Column("held_for", _TEXT, nullable=True),
        sa.Column("slots", sa.Integer(), nullable=False),
        sa.Column("cpus", sa.Double(), nullable=True),
        sa.Column("memory", sa.Double(), nullable=True),
        sa.Column("disk", sa.Double(), nullable=True),
        sa.Column("reserved", sa.Double(), nullable=True),
        sa.Column("rate", _TEXT, nullable=True),
        sa.Column("unit", _TEXT, nullable=True),
        sa.Column("forget_at", sa.Double(), nullable=True),
        sa.Column("node", _TEXT, nullable=False),
        sa.Column("pinned", sa.Boolean(), nullable=False),
        sa.Column("holder", _TEXT, nullable=False),
        sa.Column("epoch", sa.BigInteger(), nullable=False),
        sa.PrimaryKeyConstraint("serial"),
        sa.UniqueConstraint("id"),
    )
    op.create_index("sandboxes_by_backend", "sandboxes", ["backend"], unique=False)
    op.create_index("sandboxes_by_bill_at", "sandboxes", ["bill_at"], unique=False)
    op.create_index("sandboxes_by_cleanup", "sandboxes", ["cleanup", "ended_at"], unique=False)
    op.create_index("sandboxes_by_forget_at", "sandboxes", ["forget_at"], unique=False)
    op.create_index("sandboxes_by_held_for", "sandboxes", ["held_for", "serial"], unique=False)
    op.create_index("sandboxes_by_live_name", "sandboxes", ["tenant", "live_name"], unique=True)
    op.create_index("sandboxes_by_name", "sandboxes", ["tenant", "name"], unique=False)
    op.create_index("sandboxes_by_task", "sandboxes", ["tenant", "task_id"], unique=False)
    op.create_index("sandboxes_by_tenant", "sandboxes", ["tenant", "serial"], unique=False)
    op.create_index(
        "sandboxes_held",
        "sandboxes",
        ["held_for", "rate", "unit", "id", "slots", "cpus", "memory", "disk", "reserved"],
        unique=False,
    )
    op.create_table(
        "secrets",
        sa.Column("tenant", _TEXT, nullable=False),
        sa.Column("name", _TEXT, nullable=False),
        sa.Column("retired_at", sa.Double(), nullable=False),
        sa.Column("sealed", sa.LargeBinary(), nullable=False),
        sa.Column("host", _TEXT, nullable=True),
        sa.Column("header", _TEXT, nullable=True),
        sa.Column("set_by", _TEXT, nullable=False),
        sa.Column("set_at", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("tenant", "name", "retired_at"),
    )
    op.create_table(
        "settings",
        sa.Column("key", _TEXT, nullable=False),
        sa.Column("value", _TEXT, nullable=False),
        sa.PrimaryKeyConstraint("key"),
    )
    op.create_table(
        "snapshots",
        sa.Column("id", _TEXT, nullable=False),
        sa.Column("tenant", _TEXT, nullable=False),
        sa.Column("name", _TEXT, nullable=True),
        sa.Column("digest", _TEXT, nullable=False),
        sa.Column("info", sa.JSON(), nullable=False),
        sa.Column("env", sa.JSON(), nullable=False),
        sa.Column("origin", _TEXT, nullable=True),
        sa.Column("for_fork", sa.Boolean(), nullable=False),
        sa.Column("node", _TEXT, nullable=False),
        sa.PrimaryKeyConstraint("id"),
    )
    op.create_index("snapshots_by_name", "snapshots", ["tenant", "name"], unique=True)
    op.create_table(
        "tallies",
        sa.Column("tenant", _TEXT, nullable=False),
        sa.Column("day", sa.BigInteger(), nullable=False),
        sa.Column("unit", _TEXT, nullable=False),
        sa.Column("seconds", sa.Double(), nullable=False),
        sa.Column("amount", _TEXT, nullable=False),
        sa.PrimaryKeyConstraint("tenant", "day", "unit"),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "templates",
        sa.Column("tenant", _TEXT, nullable=False),
        sa.Column("name", _TEXT, nullable=False),
        sa.Column("revision", sa.Integer(), nullable=False),
        sa.Column("status", _TEXT, nullable=False),
        sa.Column("info", sa.JSON(), nullable=False),
        sa.Column("defaults", sa.JSON(), nullable=False),
        sa.Column("origin", _TEXT, nullable=True),
        sa.Column("node", _TEXT, nullable=False),
        sa.PrimaryKeyConstraint("tenant", "name", "revision"),
    )
    op.create_table(
        "volumes",
        sa.Column("id", _TEXT, nullable=False),
        sa.Column("tenant", _TEXT, nullable=False),
        sa.Column("name", _TEXT, nullable=False),
        sa.Column("backend", _TEXT, nullable=False),
        sa.Column("node", _TEXT, nullable=False),
        sa.Column("created_by", _TEXT, nullable=False),
        sa.Column("created_at", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("id"),
    )
    op.create_index("volumes_by_name", "volumes", ["tenant", "name"], unique=True)
    op.create_table(
        "events",
        sa.Column("serial", sa.BigInteger().with_variant(sa.Integer(), "sqlite"), nullable=False),
        sa.Column("sandbox_id", _TEXT, nullable=True),
        sa.Column("tenant", _TEXT, nullable=False),
        sa.Column("owner", _TEXT, nullable=True),
        sa.Column("task_id", _TEXT, nullable=True),
        sa.Column("time", sa.Double(), nullable=False),
        sa.Column("type", _TEXT, nullable=False),
        sa.Column("state", _TEXT, nullable=True),
        sa.Column("cleanup", _TEXT, nullable=True),
        sa.Column("failure_category", _TEXT, nullable=True),
        sa.Column("message", _TEXT, nullable=False),
        sa.Column("request_id", _TEXT, nullable=True),
        sa.Column("policy_decision", _TEXT, nullable=True),
        sa.Column("policy_rule", _TEXT, nullable=True),
        sa.Column("process_id", _TEXT, nullable=True),
        sa.ForeignKeyConstraint(["sandbox_id"], ["sandboxes.id"], ondelete="CASCADE"),
        sa.PrimaryKeyConstraint("serial"),
    )
    op.create_index("events_by_sandbox", "events", ["sandbox_id", "serial"], unique=False)
    op.create_index("events_by_tenant", "events", ["tenant", "serial"], unique=False)
    op.create_table(
        "intervals",
        sa.Column("serial", sa.BigInteger().with_variant(sa.Integer(), "sqlite"), nullable=False),
        sa.Column("sandbox_id", _TEXT, nullable=False),
        sa.Column("tenant", _TEXT, nullable=False),
        sa.Column("backend", _TEXT, nullable=False),
        sa.Column("start", sa.Double(), nullable=False),
        sa.Column("end", sa.Double(), nullable=False),
        sa.Column("billable", sa.Boolean(), nullable=False),
        sa.Column("amount", _TEXT, nullable=True),
        sa.Column("unit", _TEXT, nullable=True),
        sa.Column("settled", sa.Boolean(), nullable=False),
        sa.ForeignKeyConstraint(["sandbox_id"], ["sandboxes.id"], ondelete="CASCADE"),
        sa.PrimaryKeyConstraint("serial"),
    )
    op.create_index("intervals_by_sandbox", "intervals", ["sandbox_id"], unique=False)
    op.create_index("intervals_by_tenant", "intervals", ["tenant", "serial"], unique=False)
    op.create_table(
        "labels",
        sa.Column("sandbox_id", _TEXT, nullable=False),
        sa.Column("key", _TEXT, nullable=False),
        sa.Column("value", _TEXT, nullable=False),
        sa.ForeignKeyConstraint(["sandbox_id"], ["sandboxes.id"], ondelete="CASCADE"),
        sa.PrimaryKeyConstraint("sandbox_id", "key"),
    )
    op.create_index("labels_by_value", "labels", ["key", "value"], unique=False)
    op.create_table(
        "operations",
        sa.Column("tenant", _TEXT, nullable=False),
        sa.Column("request_id", _TEXT, nullable=False),
        sa.Column("kind", _TEXT, nullable=False),
        sa.Column("body_hash", _TEXT, nullable=False),
        sa.Column("node", _TEXT, nullable=False),
        sa.Column("sandbox_id", _TEXT, nullable=True),
        sa.Column("process_id", _TEXT, nullable=True),
        sa.Column("status", _TEXT, nullable=False),
        sa.Column("result", sa.JSON(), nullable=True),
        sa.Column("created_at", sa.Double(), nullable=False),
        sa.ForeignKeyConstraint(["sandbox_id"], ["sandboxes.id"], ondelete="CASCADE"),
        sa.PrimaryKeyConstraint("tenant", "request_id"),
        sqlite_with_rowid=False,
    )
    op.create_index("operations_by_sandbox", "operations", ["sandbox_id", "status"], unique=False)
    op.create_table(
        "output",
        sa.Column("serial", sa.BigInteger().with_variant(sa.Integer(), "sqlite"), nullable=False),
        sa.Column("sandbox_id", _TEXT, nullable=False),
        sa.Column("process_id", _TEXT, nullable=False),
        sa.Column("start", sa.BigInteger(), nullable=False),
        sa.Column("end", sa.BigInteger(), nullable=False),
        sa.Column("data", sa.LargeBinary(), nullable=False),
        sa.ForeignKeyConstraint(["sandbox_id"], ["sandboxes.id"], ondelete="CASCADE"),
        sa.PrimaryKeyConstraint("serial"),
    )
    op.create_index("output_by_process", "output", ["sandbox_id", "process_id", "start"], unique=False)
    op.create_table(
        "passes",
        sa.Column("sandbox_id", _TEXT, nullable=False),
        sa.Column("key_id", _TEXT, nullable=False),
        sa.ForeignKeyConstraint(["sandbox_id"], ["sandboxes.id"], ondelete="CASCADE"),
        sa.PrimaryKeyConstraint("sandbox_id", "key_id"),
    )
    op.create_table(
        "previews",
        sa.Column("sandbox_id", _TEXT, nullable=False),
        sa.Column("port", sa.Integer(), nullable=False),
        sa.Column("id", _TEXT, nullable=False),
        sa.Column("tenant", _TEXT, nullable=False),
        sa.Column("outer_port", sa.Integer(), nullable=False),
        sa.Column("public", sa.Boolean(), nullable=False),
        sa.Column("expires_at", sa.Double(), nullable=False),
        sa.ForeignKeyConstraint(["sandbox_id"], ["sandboxes.id"], ondelete="CASCADE"),
        sa.PrimaryKeyConstraint("sandbox_id", "port"),
    )
    op.create_table(
        "processes",
        sa.Column("serial", sa.BigInteger().with_variant(sa.Integer(), "sqlite"), nullable=False),
        sa.Column("id", _TEXT, nullable=False),
        sa.Column("sandbox_id", _TEXT, nullable=False),
        sa.Column("tenant", _TEXT, nullable=False),
        sa.Column("task_id", _TEXT, nullable=True),
        sa.Column("boot_id", _TEXT, nullable=False),
        sa.Column("request_id", _TEXT, nullable=False),
        sa.Column("command", sa.JSON(), nullable=False),
        sa.Column("user", _TEXT, nullable=False),
        sa.Column("secrets", sa.JSON(), nullable=False),
        sa.Column("terminal", sa.Boolean(), nullable=False),
        sa.Column("timeout", sa.Double(), nullable=True),
        sa.Column("max_output", sa.BigInteger(), nullable=False),
        sa.Column("status", _TEXT, nullable=False),
        sa.Column("start_confirmed", sa.Boolean(), nullable=False),
        sa.Column("result", sa.JSON(), nullable=True),
        sa.Column("created_at", sa.Double(), nullable=False),
        sa.Column("ended_at", sa.Double(), nullable=True),
        sa.Column("pid", sa.Integer(), nullable=True),
        sa.ForeignKeyConstraint(["sandbox_id"], ["sandboxes.id"], ondelete="CASCADE"),
        sa.PrimaryKeyConstraint("serial"),
        sa.UniqueConstraint("id"),
    )
    op.create_index("processes_by_status", "processes", ["sandbox_id", "status"], unique=False)
    op.create_table(
        "uses",
        sa.Column("key", _TEXT, nullable=False),
        sa.Column("sandbox_id", _TEXT, nullable=False),
        sa.Column("writes", _TEXT, nullable=True),
        sa.Column("unsettled", sa.Boolean(), nullable=False),
        sa.ForeignKeyConstraint(["sandbox_id"], ["sandboxes.id"], ondelete="CASCADE"),
        sa.PrimaryKeyConstraint("key", "sandbox_id"),
        sa.UniqueConstraint("writes"),
    )
    op.create_index("uses_by_sandbox", "uses", ["sandbox_id"], unique=False)
    op.create_index("uses_unsettled", "uses", ["unsettled"], unique=False)
    op.create_table(
        "versions",
        sa.Column("dataset_id", _TEXT, nullable=False),
        sa.Column("number", sa.Integer(), nullable=False),
        sa.Column("listing", sa.JSON(), nullable=False),
        sa.Column("info", sa.JSON(), nullable=False),
        sa.ForeignKeyConstraint(["dataset_id"], ["datasets.id"], ondelete="CASCADE"),
        sa.PrimaryKeyConstraint("dataset_id", "number"),
    )
