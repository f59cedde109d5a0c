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
    false,
)

metadata = MetaData()

_Serial = BigInteger().with_variant(Integer, "sqlite")
_Text = String().with_variant(String(collation="C"), "postgresql")  # compared byte by byte, as in SQLite

settings = Table(
    "settings",
    metadata,
    Column("key", _Text, primary_key=True),
    Column("value", _Text, nullable=False),
)

nodes = Table(
    "nodes",  # only in a shared database
    metadata,
    Column("id", _Text, primary_key=True),
    Column("name", _Text, nullable=False),
    Column("url", _Text),
    Column("certificate", _Text),
    Column("version", _Text, nullable=False),
    Column("holder", _Text, nullable=False),
    Column("lease", Double, nullable=False),
    Column("seen_at", Double, nullable=False),
    Column("since", Double, nullable=False),  # it has been seen without a break
    Column("present", Boolean, nullable=False),
    Column("last_commit", _Text),
)

sandboxes = Table(
    "sandboxes",
    metadata,
    Column("serial", _Serial, primary_key=True),
    Column("id", _Text, nullable=False, unique=True),
    Column("tenant", _Text, nullable=False),
    Column("owner", _Text, nullable=False),
    Column("name", _Text),
    Column("live_name", _Text),  # the name until the sandbox ends, so that only live ones must differ
    Column("task_id", _Text),
    Column("request_id", _Text, nullable=False),
    Column("asked", JSON, nullable=False),
    Column("request", JSON, nullable=False),  # with its class filled in
    Column("origin", JSON, nullable=False),
    Column("placement", JSON),
    Column("backend", _Text),  # only while it takes one of that backend's slots
    Column("waiting_for", JSON, nullable=False),
    Column("creation", _Text, nullable=False),
    Column("image_digest", _Text),
    Column("state", _Text, nullable=False),
    Column("cleanup", _Text, nullable=False),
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
    Column("expired_by", _Text),
    Column("ended_at", Double),
    Column("grant", JSON, nullable=False),
    Column("mounts", JSON, nullable=False),
    Column("charges", JSON, nullable=False),
    Column("promised_until", Double),
    Column("bill_at", Double),  # when to ask its provider what it cost
    # What it holds of its tenant's quota. All of these follow from the rest, and are here to be added up.
    Column("held_for", _Text),  # the tenant, until its cleanup is confirmed
    Column("slots", Integer, nullable=False),
    Column("cpus", Double),
    Column("memory", Double),
    Column("disk", Double),
    Column("reserved", Double),  # seconds from `up_since`, or from whenever it will be up
    Column("rate", _Text),
    Column("unit", _Text),
    Column("forget_at", Double),  # when its request IDs, processes and output go
    Column("node", _Text, nullable=False),
    Column("pinned", Boolean, nullable=False),  # no other node can take it over
    Column("holder", _Text, nullable=False),  # that node's server which has its lease
    Column("epoch", BigInteger, nullable=False),
    Column("stack_id", _Text),
    Column("stack_name", _Text),
    Index("sandboxes_by_stack", "stack_id"),
    Index("sandboxes_by_stack_name", "stack_name", "tenant"),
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
    Column("sandbox_id", _Text, ForeignKey("sandboxes.id", ondelete="CASCADE"), primary_key=True),
    Column("key", _Text, primary_key=True),
    Column("value", _Text, nullable=False),
    Index("labels_by_value", "key", "value"),
)

events = Table(
    "events",
    metadata,
    Column("serial", _Serial, primary_key=True),
    Column("sandbox_id", _Text, ForeignKey("sandboxes.id", ondelete="CASCADE")),
    Column("tenant", _Text, nullable=False),
    Column("owner", _Text),  # this and the task only where they are not the sandbox's
    Column("task_id", _Text),
    Column("time", Double, nullable=False),
    Column("type", _Text, nullable=False),
    Column("state", _Text),
    Column("cleanup", _Text),
    Column("failure_category", _Text),
    Column("message", _Text, nullable=False),
    Column("request_id", _Text),
    Column("policy_decision", _Text),
    Column("policy_rule", _Text),
    Column("process_id", _Text),
    Index("events_by_sandbox", "sandbox_id", "serial"),
    Index("events_by_tenant", "tenant", "serial"),
)

processes = Table(
    "processes",
    metadata,
    Column("serial", _Serial, primary_key=True),
    Column("id", _Text, nullable=False, unique=True),
    Column("sandbox_id", _Text, ForeignKey("sandboxes.id", ondelete="CASCADE"), nullable=False),
    Column("tenant", _Text, nullable=False),
    Column("task_id", _Text),
    Column("boot_id", _Text, nullable=False),
    Column("request_id", _Text, nullable=False),
    Column("command", JSON, nullable=False),
    Column("user", _Text, nullable=False),
    Column("secrets", JSON, nullable=False),  # their names
    Column("terminal", Boolean, nullable=False),
    Column("timeout", Double),
    Column("max_output", BigInteger, nullable=False),
    Column("status", _Text, nullable=False),
    Column("start_confirmed", Boolean, nullable=False),
    Column("result", JSON),
    Column("created_at", Double, nullable=False),
    Column("ended_at", Double),
    Column("pid", Integer),
    Column("max_output_stated", Boolean, nullable=False, server_default=false()),
    Column("output_open", Boolean, nullable=False, server_default=false()),  # since it ended
    Column("output_dropped_to", BigInteger, nullable=False, server_default="0"),
    Column("backend", _Text),  # its sandbox's, for the metrics
    Column("main", Boolean, nullable=False, server_default=false()),
    Index("processes_by_status", "sandbox_id", "status"),
)

output = Table(
    "output",
    metadata,
    Column("serial", _Serial, primary_key=True),
    Column("sandbox_id", _Text, ForeignKey("sandboxes.id", ondelete="CASCADE"), nullable=False),
    Column("process_id", _Text, nullable=False),
    Column("start", BigInteger, nullable=False),
    Column("end", BigInteger, nullable=False),
    Column("data", LargeBinary, nullable=False),  # pieces, each a u8 that is 1 for stderr, a u32 size and bytes
    Index("output_by_process", "sandbox_id", "process_id", "start"),
)

operations = Table(
    "operations",
    metadata,
    Column("tenant", _Text, primary_key=True),
    Column("request_id", _Text, primary_key=True),
    Column("kind", _Text, nullable=False),
    Column("body_hash", _Text, nullable=False),
    Column("node", _Text, nullable=False),  # the one that recorded it
    Column("sandbox_id", _Text, ForeignKey("sandboxes.id", ondelete="CASCADE")),
    Column("process_id", _Text),
    Column("status", _Text, nullable=False),
    Column("result", JSON),
    Column("created_at", Double, nullable=False),
    Index("operations_by_sandbox", "sandbox_id", "status"),
    sqlite_with_rowid=False,
)

images = Table(
    "images",
    metadata,
    Column("tenant", _Text, primary_key=True),
    Column("name", _Text, primary_key=True),
    Column("arch", _Text, primary_key=True),
    Column("digest", _Text, nullable=False),
    Column("source", _Text, nullable=False),
    Column("image", JSON, nullable=False),
    Column("added_at", Double, nullable=False),
    Column("used_at", Double, nullable=False),
)

intervals = Table(
    "intervals",  # each time that a sandbox was up, once that is over
    metadata,
    Column("serial", _Serial, primary_key=True),
    Column("sandbox_id", _Text, ForeignKey("sandboxes.id", ondelete="CASCADE"), nullable=False),
    Column("tenant", _Text, nullable=False),
    Column("backend", _Text, nullable=False),
    Column("start", Double, nullable=False),
    Column("end", Double, nullable=False),
    Column("billable", Boolean, nullable=False),
    Column("amount", _Text),
    Column("unit", _Text),
    Column("settled", Boolean, nullable=False),
    Index("intervals_by_sandbox", "sandbox_id"),
    Index("intervals_by_tenant", "tenant", "serial"),
)

tallies = Table(
    "tallies",  # the intervals added up, so that a quota is checked in the same time however many there are
    metadata,
    Column("tenant", _Text, primary_key=True),
    Column("day", BigInteger, primary_key=True),  # since 1970, in UTC
    Column("unit", _Text, primary_key=True),  # empty for what has no amount
    Column("seconds", Double, nullable=False),
    Column("amount", _Text, nullable=False),
    sqlite_with_rowid=False,
)

keys = Table(
    "keys",
    metadata,
    Column("id", _Text, primary_key=True),
    Column("hash", _Text, nullable=False, unique=True),
    Column("tenant", _Text, nullable=False),
    Column("owner", _Text, nullable=False),
    Column("role", _Text, nullable=False),
    Column("permissions", JSON, nullable=False),
    Column("all_tenants", Boolean, nullable=False),
    Column("sandbox_id", _Text),
    Column("created_by", _Text, nullable=False),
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
    Column("id", _Text, nullable=False, unique=True),
    Column("tenant", _Text, nullable=False),
    Column("owner", _Text, nullable=False),
    Column("request_id", _Text, nullable=False),
    Column("kind", _Text, nullable=False),
    Column("sandbox_id", _Text),
    Column("task_id", _Text),
    Column("request", JSON, nullable=False),
    Column("rules", JSON, nullable=False),
    Column("reason", _Text, nullable=False),
    Column("status", _Text, nullable=False),
    Column("created_at", Double, nullable=False),
    Column("expires_at", Double, nullable=False),
    Column("decided_by", _Text),
    Column("note", _Text),
    Index("approvals_by_status", "tenant", "status"),
    Index("approvals_by_expiry", "expires_at"),
)

secrets = Table(
    "secrets",
    metadata,
    Column("tenant", _Text, primary_key=True),
    Column("name", _Text, primary_key=True),
    Column("retired_at", Double, primary_key=True),  # 0 for the current value
    Column("sealed", LargeBinary, nullable=False),  # a nonce of 12 bytes, then AES-GCM over the value
    Column("host", _Text),
    Column("header", _Text),
    Column("set_by", _Text, nullable=False),
    Column("set_at", Double, nullable=False),
)

registry_logins = Table(
    "registry_logins",
    metadata,
    Column("tenant", _Text, primary_key=True),
    Column("registry", _Text, primary_key=True),
    Column("username", _Text, nullable=False),
    Column("sealed", LargeBinary, nullable=False),  # the password, sealed as a secret's value is
    Column("set_by", _Text, nullable=False),
    Column("set_at", Double, nullable=False),
)

previews = Table(
    "previews",
    metadata,
    Column("sandbox_id", _Text, ForeignKey("sandboxes.id", ondelete="CASCADE"), primary_key=True),
    Column("port", Integer, primary_key=True),
    Column("id", _Text, nullable=False),  # its token is derived from this
    Column("tenant", _Text, nullable=False),
    Column("outer_port", Integer, nullable=False),
    Column("public", Boolean, nullable=False),
    Column("expires_at", Double, nullable=False),
    Column("key_id", _Text),  # it ends with this key
)

# Which keys have been handed a sandbox's E2B token. A signed URL names neither, so each pair is tried.
passes = Table(
    "passes",
    metadata,
    Column("sandbox_id", _Text, ForeignKey("sandboxes.id", ondelete="CASCADE"), primary_key=True),
    Column("key_id", _Text, primary_key=True),
)

sessions = Table(
    "sessions",  # the console's; their tokens are derived from the ID
    metadata,
    Column("id", _Text, primary_key=True),
    Column("key_id", _Text),  # none for the home's own user
    Column("tenant", _Text, nullable=False),
    Column("is_ticket", Boolean, nullable=False),
    Column("expires_at", Double, nullable=False),
)

templates = Table(
    "templates",
    metadata,
    Column("tenant", _Text, primary_key=True),
    Column("name", _Text, primary_key=True),
    Column("revision", Integer, primary_key=True),
    Column("status", _Text, nullable=False),
    Column("info", JSON, nullable=False),
    Column("defaults", JSON, nullable=False),
    Column("origin", _Text),  # the image that it goes back to, for the policy
    Column("node", _Text, nullable=False),  # the one that prepares it
)

snapshots = Table(
    "snapshots",
    metadata,
    Column("id", _Text, primary_key=True),
    Column("tenant", _Text, nullable=False),
    Column("name", _Text),
    Column("digest", _Text, nullable=False),
    Column("info", JSON, nullable=False),
    Column("env", JSON, nullable=False),
    Column("origin", _Text),
    Column("for_fork", Boolean, nullable=False),  # it goes with its last sandbox
    Column("node", _Text, nullable=False),  # the one that made it
    Index("snapshots_by_name", "tenant", "name", unique=True),
)

datasets = Table(
    "datasets",
    metadata,
    Column("id", _Text, primary_key=True),
    Column("tenant", _Text, nullable=False),
    Column("name", _Text),  # none before its first upload is whole, and once it is deleted
    Column("token", _Text),  # a salt and scrypt's hash, in hex
    Column("place", JSON, nullable=False),
    Column("last_version", Integer, nullable=False),
    Column("untidy", Boolean, nullable=False),  # its store may hold what no version needs
    Column("node", _Text, nullable=False),  # the only one that reads and writes it
    Column("created_at", Double, nullable=False),
    Column("size", BigInteger),  # of its chunks
    Index("datasets_by_name", "tenant", "name", unique=True),
)

versions = Table(
    "versions",
    metadata,
    Column("dataset_id", _Text, ForeignKey("datasets.id", ondelete="CASCADE"), primary_key=True),
    Column("number", Integer, primary_key=True),
    Column("listing", JSON, nullable=False),  # the chunks that hold the list of its files
    Column("info", JSON, nullable=False),
)

volumes = Table(
    "volumes",
    metadata,
    Column("id", _Text, primary_key=True),
    Column("tenant", _Text, nullable=False),
    Column("name", _Text, nullable=False),
    Column("backend", _Text, nullable=False),
    Column("node", _Text, nullable=False),
    Column("created_by", _Text, nullable=False),
    Column("created_at", Double, nullable=False),
    Index("volumes_by_name", "tenant", "name", unique=True),
)

folders = Table(
    "folders",  # written before a backend is asked to make one
    metadata,
    Column("key", _Text, primary_key=True),
    Column("driver", _Text, primary_key=True),
    Column("options", _Text, primary_key=True),  # as JSON
    Column("node", _Text, primary_key=True),
    Column("used_at", Double, nullable=False),
    Column("source_id", _Text),  # the volume or the dataset that it counts for
    Column("size", BigInteger),
    Column("measured_at", Double),  # none while its size is only an estimate
)

uses = Table(
    "uses",  # what each sandbox rests on or mounts
    metadata,
    Column("key", _Text, primary_key=True),
    Column("sandbox_id", _Text, ForeignKey("sandboxes.id", ondelete="CASCADE"), primary_key=True),
    Column("writes", _Text, unique=True),  # the dataset, while it is its one writer
    Column("unsettled", Boolean, nullable=False),
    Index("uses_by_sandbox", "sandbox_id"),
    Index("uses_unsettled", "unsettled"),
)

provider_images = Table(
    "provider_images",  # a row is added before its provider is called, and goes once the provider has removed it
    metadata,
    Column("key", _Text, primary_key=True),
    Column("node", _Text, nullable=False),
    Column("driver", _Text, nullable=False),
    Column("options", JSON, nullable=False),
    Column("handle", JSON, nullable=False),  # empty until the provider has answered
    Column("created_at", Double, nullable=False),
)

pooled_sandboxes = Table(
    "spares",  # the sandboxes of warm pools, which have no other record until they are claimed
    metadata,
    Column("id", _Text, primary_key=True),
    Column("pool", _Text, nullable=False),
    Column("node", _Text, nullable=False),
    Column("pinned", Boolean, nullable=False),
    Column("backend", _Text, nullable=False),
    Column("driver", _Text, nullable=False),
    Column("options", JSON, nullable=False),
    Column("shape", _Text),  # the key of the requests that may claim it, while any may
    Column("created_at", Double, nullable=False),
    Column("may_appear_until", Double, nullable=False),  # while its backend has not answered
    Index("spares_by_shape", "node", "shape", "created_at"),
)
