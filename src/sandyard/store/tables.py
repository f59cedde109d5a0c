"""The schema as it is today. Every change to it needs a migration. Times are Unix seconds."""

from sqlalchemy import (
    JSON,
    BigInteger,
    Boolean,
    Column,
    Double,
    ForeignKey,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    String,
    Table,
)

metadata = MetaData()

_Serial = BigInteger().with_variant(Integer, "sqlite")

settings = Table(
    "settings",
    metadata,
    Column("key", String, primary_key=True),
    Column("value", String, nullable=False),
)

sandboxes = Table(
    "sandboxes",
    metadata,
    Column("serial", _Serial, primary_key=True),
    Column("id", String, nullable=False, unique=True),
    Column("tenant", String, nullable=False),
    Column("owner", String, nullable=False),
    Column("name", String),
    Column("live_name", String),  # the name until the sandbox ends, so that only live ones must differ
    Column("task_id", String),
    Column("request_id", String, nullable=False),
    Column("asked", JSON, nullable=False),
    Column("request", JSON, nullable=False),  # with its class filled in
    Column("origin", JSON, nullable=False),
    Column("placement", JSON),
    Column("backend", String),  # only while it takes one of that backend's places
    Column("waiting_for", JSON, nullable=False),
    Column("creation", String, nullable=False),
    Column("image_digest", String),
    Column("state", String, nullable=False),
    Column("cleanup", String, nullable=False),
    Column("failure", JSON),
    Column("instance", JSON),
    Column("created_at", Double, nullable=False),
    Column("ready_at", Double),
    Column("expires_at", Double),
    Column("goal", JSON),
    Column("up_since", Double),
    Column("used", Double, nullable=False),
    Column("ttl_left", Double),
    Column("retained_until", Double),
    Column("expired_by", String),
    Column("ended_at", Double),
    Column("grant", JSON, nullable=False),
    Column("mounts", JSON, nullable=False),
    Column("charges", JSON, nullable=False),
    Column("promised_until", Double),
    Column("bill_at", Double),  # when to ask its provider what it cost
    # What it holds of its tenant's quota. All of these follow from the rest, and are here to be added up.
    Column("held_for", String),  # the tenant, until its cleanup is confirmed
    Column("slots", Integer, nullable=False),
    Column("cpus", Double),
    Column("memory", Double),
    Column("disk", Double),
    Column("reserved", Double),  # seconds from `up_since`, or from whenever it will be up
    Column("rate", String),
    Column("unit", String),
    Column("forget_at", Double),  # when its request IDs, processes and output go
    Column("holder", String, nullable=False),  # the server that has its lease
    Column("epoch", BigInteger, nullable=False),
    Index("sandboxes_by_task", "tenant", "task_id"),
    Index("sandboxes_by_forget_at", "forget_at"),
    Index("sandboxes_by_live_name", "tenant", "live_name", unique=True),
    Index("sandboxes_by_name", "tenant", "name"),
    Index("sandboxes_by_tenant", "tenant", "serial"),
    Index("sandboxes_by_held_for", "held_for", "serial"),
    Index("sandboxes_held", "held_for", "rate", "unit", "id", "slots", "cpus", "memory", "disk", "reserved"),
    Index("sandboxes_by_bill_at", "bill_at"),
    Index("sandboxes_by_cleanup", "cleanup", "ended_at"),
    Index("sandboxes_by_backend", "backend"),
)

labels = Table(
    "labels",
    metadata,
    Column("sandbox_id", String, ForeignKey("sandboxes.id", ondelete="CASCADE"), primary_key=True),
    Column("key", String, primary_key=True),
    Column("value", String, nullable=False),
    Index("labels_by_value", "key", "value"),
)

events = Table(
    "events",
    metadata,
    Column("serial", _Serial, primary_key=True),
    Column("sandbox_id", String, ForeignKey("sandboxes.id", ondelete="CASCADE")),
    Column("tenant", String, nullable=False),
    Column("owner", String),  # this and the task only where they are not the sandbox's
    Column("task_id", String),
    Column("time", Double, nullable=False),
    Column("type", String, nullable=False),
    Column("state", String),
    Column("cleanup", String),
    Column("failure_category", String),
    Column("message", String, nullable=False),
    Column("request_id", String),
    Column("policy_decision", String),
    Column("policy_rule", String),
    Column("process_id", String),
    Index("events_by_sandbox", "sandbox_id", "serial"),
    Index("events_by_tenant", "tenant", "serial"),
)

processes = Table(
    "processes",
    metadata,
    Column("serial", _Serial, primary_key=True),
    Column("id", String, nullable=False, unique=True),
    Column("sandbox_id", String, ForeignKey("sandboxes.id", ondelete="CASCADE"), nullable=False),
    Column("tenant", String, nullable=False),
    Column("task_id", String),
    Column("boot_id", String, nullable=False),
    Column("request_id", String, nullable=False),
    Column("command", JSON, nullable=False),
    Column("user", String, nullable=False),
    Column("secrets", JSON, nullable=False),  # their names
    Column("terminal", Boolean, nullable=False),
    Column("timeout", Double),
    Column("max_output", BigInteger, nullable=False),
    Column("status", String, nullable=False),
    Column("start_confirmed", Boolean, nullable=False),
    Column("result", JSON),
    Column("created_at", Double, nullable=False),
    Column("ended_at", Double),
    Index("processes_by_status", "sandbox_id", "status"),
)

output = Table(
    "output",
    metadata,
    Column("serial", _Serial, primary_key=True),
    Column("sandbox_id", String, ForeignKey("sandboxes.id", ondelete="CASCADE"), nullable=False),
    Column("process_id", String, nullable=False),
    Column("start", BigInteger, nullable=False),
    Column("end", BigInteger, nullable=False),
    Column("data", LargeBinary, nullable=False),  # pieces, each a u8 that is 1 for stderr, a u32 size and bytes
    Index("output_by_process", "sandbox_id", "process_id", "start"),
)

operations = Table(
    "operations",
    metadata,
    Column("tenant", String, primary_key=True),
    Column("request_id", String, primary_key=True),
    Column("kind", String, nullable=False),
    Column("body_hash", String, nullable=False),
    Column("sandbox_id", String, ForeignKey("sandboxes.id", ondelete="CASCADE")),
    Column("process_id", String),
    Column("status", String, nullable=False),
    Column("result", JSON),
    Column("created_at", Double, nullable=False),
    Index("operations_by_sandbox", "sandbox_id", "status"),
    sqlite_with_rowid=False,
)

images = Table(
    "images",
    metadata,
    Column("tenant", String, primary_key=True),
    Column("name", String, primary_key=True),
    Column("arch", String, primary_key=True),
    Column("digest", String, nullable=False),
    Column("source", String, nullable=False),
    Column("image", JSON, nullable=False),
    Column("added_at", Double, nullable=False),
    Column("used_at", Double, nullable=False),
)

intervals = Table(
    "intervals",  # each time that a sandbox was up, once that is over
    metadata,
    Column("serial", _Serial, primary_key=True),
    Column("sandbox_id", String, ForeignKey("sandboxes.id", ondelete="CASCADE"), nullable=False),
    Column("tenant", String, nullable=False),
    Column("backend", String, nullable=False),
    Column("start", Double, nullable=False),
    Column("end", Double, nullable=False),
    Column("billable", Boolean, nullable=False),
    Column("amount", String),
    Column("unit", String),
    Column("settled", Boolean, nullable=False),
    Index("intervals_by_sandbox", "sandbox_id"),
    Index("intervals_by_tenant", "tenant", "serial"),
)

tallies = Table(
    "tallies",  # the intervals added up, so that a quota is checked in the same time however many there are
    metadata,
    Column("tenant", String, primary_key=True),
    Column("day", BigInteger, primary_key=True),  # since 1970, in UTC
    Column("unit", String, primary_key=True),  # empty for what has no amount
    Column("seconds", Double, nullable=False),
    Column("amount", String, nullable=False),
    sqlite_with_rowid=False,
)

keys = Table(
    "keys",
    metadata,
    Column("id", String, primary_key=True),
    Column("hash", String, nullable=False, unique=True),
    Column("tenant", String, nullable=False),
    Column("owner", String, nullable=False),
    Column("role", String, nullable=False),
    Column("permissions", JSON, nullable=False),
    Column("all_tenants", Boolean, nullable=False),
    Column("sandbox_id", String),
    Column("created_by", String, nullable=False),
    Column("created_at", Double, nullable=False),
    Column("expires_at", Double),
    Column("revoked_at", Double),
    Index("keys_by_tenant", "tenant"),
    Index("keys_by_sandbox", "sandbox_id"),
)

approvals = Table(
    "approvals",
    metadata,
    Column("serial", _Serial, primary_key=True),
    Column("id", String, nullable=False, unique=True),
    Column("tenant", String, nullable=False),
    Column("owner", String, nullable=False),
    Column("request_id", String, nullable=False),
    Column("kind", String, nullable=False),
    Column("sandbox_id", String),
    Column("task_id", String),
    Column("request", JSON, nullable=False),
    Column("rules", JSON, nullable=False),
    Column("reason", String, nullable=False),
    Column("status", String, nullable=False),
    Column("created_at", Double, nullable=False),
    Column("expires_at", Double, nullable=False),
    Column("decided_by", String),
    Column("note", String),
    Index("approvals_by_status", "tenant", "status"),
    Index("approvals_by_expiry", "expires_at"),
)

secrets = Table(
    "secrets",
    metadata,
    Column("tenant", String, primary_key=True),
    Column("name", String, primary_key=True),
    Column("retired_at", Double, primary_key=True),  # 0 for the current value
    Column("sealed", LargeBinary, nullable=False),  # a nonce of 12 bytes, then AES-GCM over the value
    Column("host", String),
    Column("header", String),
    Column("set_by", String, nullable=False),
    Column("set_at", Double, nullable=False),
)

previews = Table(
    "previews",
    metadata,
    Column("sandbox_id", String, ForeignKey("sandboxes.id", ondelete="CASCADE"), primary_key=True),
    Column("port", Integer, primary_key=True),
    Column("id", String, nullable=False),  # its token is derived from this
    Column("tenant", String, nullable=False),
    Column("outer_port", Integer, nullable=False),
    Column("public", Boolean, nullable=False),
    Column("expires_at", Double, nullable=False),
)

templates = Table(
    "templates",
    metadata,
    Column("tenant", String, primary_key=True),
    Column("name", String, primary_key=True),
    Column("revision", Integer, primary_key=True),
    Column("status", String, nullable=False),
    Column("info", JSON, nullable=False),
    Column("defaults", JSON, nullable=False),
    Column("origin", String),  # the image that it goes back to, for the policy
)

snapshots = Table(
    "snapshots",
    metadata,
    Column("id", String, primary_key=True),
    Column("tenant", String, nullable=False),
    Column("name", String),
    Column("digest", String, nullable=False),
    Column("info", JSON, nullable=False),
    Column("env", JSON, nullable=False),
    Column("origin", String),
    Column("for_fork", Boolean, nullable=False),  # it goes with its last sandbox
    Index("snapshots_by_name", "tenant", "name", unique=True),
)

datasets = Table(
    "datasets",
    metadata,
    Column("id", String, primary_key=True),
    Column("tenant", String, nullable=False),
    Column("name", String),  # none before its first upload is whole, and once it is deleted
    Column("token", String),  # a salt and scrypt's hash, in hex
    Column("place", JSON, nullable=False),
    Column("last_version", Integer, nullable=False),
    Column("untidy", Boolean, nullable=False),  # its store may hold what no version needs
    Column("created_at", Double, nullable=False),
    Index("datasets_by_name", "tenant", "name", unique=True),
)

versions = Table(
    "versions",
    metadata,
    Column("dataset_id", String, ForeignKey("datasets.id", ondelete="CASCADE"), primary_key=True),
    Column("number", Integer, primary_key=True),
    Column("listing", JSON, nullable=False),  # the chunks that hold the list of its files
    Column("info", JSON, nullable=False),
)

volumes = Table(
    "volumes",
    metadata,
    Column("id", String, primary_key=True),
    Column("tenant", String, nullable=False),
    Column("name", String, nullable=False),
    Column("backend", String, nullable=False),
    Column("created_by", String, nullable=False),
    Column("created_at", Double, nullable=False),
    Index("volumes_by_name", "tenant", "name", unique=True),
)

folders = Table(
    "folders",  # written before a backend is asked to make one
    metadata,
    Column("key", String, primary_key=True),
    Column("driver", String, primary_key=True),
    Column("options", String, primary_key=True),  # as JSON
    Column("used_at", Double, nullable=False),
)

uses = Table(
    "uses",  # what each sandbox rests on or mounts
    metadata,
    Column("key", String, primary_key=True),
    Column("sandbox_id", String, ForeignKey("sandboxes.id", ondelete="CASCADE"), primary_key=True),
    Column("writes", String, unique=True),  # the dataset, while it is its one writer
    Column("unsettled", Boolean, nullable=False),
    Index("uses_by_sandbox", "sandbox_id"),
    Index("uses_unsettled", "unsettled"),
)
