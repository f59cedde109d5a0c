"""Figures for Prometheus. Counters follow the events since this server started; the rest is read from the store."""

from collections.abc import Iterator
from dataclasses import dataclass

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector
from sqlalchemy import Connection

from sandyard.model.sandbox import State
from sandyard.server.control.accounting.balance import total
from sandyard.server.store import ledger, sandboxes
from sandyard.server.store.database import Database
from sandyard.server.store.events import EventAdded
from sandyard.server.store.processes import ProcessRecord
from sandyard.server.store.records import SandboxRecord

MEDIA_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_SECONDS = 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300, 1800
_WHERE = "tenant", "backend"


@dataclass
class _Families(Collector):
    families: list[Metric]

    def collect(self) -> list[Metric]:
        return self.families


def _stored(db: Connection, tenant: str | None) -> list[Metric]:
    live = GaugeMetricFamily("sandyard_sandboxes", "Live sandboxes", labels=["tenant", "state"])
    left = GaugeMetricFamily("sandyard_leftover_sandboxes", "Ended, with no confirmed cleanup", labels=["tenant"])
    seconds = CounterMetricFamily("sandyard_usage_seconds", "Time that sandboxes were up", labels=["tenant"])
    cost = GaugeMetricFamily("sandyard_cost", "All known cost so far", labels=["tenant", "unit"])
    by_state = sandboxes.count_by_state(db)
    for name in [tenant] if tenant else sorted(ledger.tenants(db) | {row[0] for row in by_state}):
        counts = {State(state): count for whose, state, count in by_state if whose == name}
        used = total(db, name)
        for state in (state for state in State if not state.final and state != State.RUNNING):
            live.add_metric([name, state.value], counts.get(state, 0))
        left.add_metric([name], sum(count for state, count in counts.items() if state.final))
        seconds.add_metric([name], used.seconds)
        for unit, amount in used.amounts.items():
            cost.add_metric([name, unit], float(amount))
    return [live, left, seconds, cost]


class Metrics:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._registry = registry = CollectorRegistry()

        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(name, text, labels, namespace="sandyard", registry=registry)

        def timer(name: str, text: str) -> Histogram:
            return Histogram(name, text, _WHERE, namespace="sandyard", buckets=_SECONDS, registry=registry)

        self._queue = timer("queue_seconds", "From the request until it was given to a backend")
        self._provisioning = timer("provisioning_seconds", "From then until it was ready")
        self._cancellation = timer("cancellation_seconds", "From a cancel or a delete until its confirmed cleanup")
        self._starts = counter("starts", "Starts, by `ready`, a failure's category or `abandoned`", *_WHERE, "outcome")
        self._commands = counter("commands", "Commands, by `succeeded`, `failed` or their status", *_WHERE, "outcome")
        self._command_time = timer("command_seconds", "From a command's request until its end, if that is known")
        self._cleanups = counter("cleanups", "Cleanups that became `confirmed` or `unknown`", *_WHERE, "outcome")
        self._expired = counter("expired", "Sandboxes that a clock ended or stopped", *_WHERE, "clock")
        self._decisions = counter("admissions", "Decisions of admission", "tenant", "decision")
        database.subscribe(self._observe)

    def _observe(self, announcement: object) -> None:
        if not isinstance(announcement, EventAdded):
            return
        row, subject = announcement.row, announcement.subject
        if row["policy_decision"]:
            self._decisions.labels(row["tenant"], row["policy_decision"]).inc()
        if isinstance(subject, ProcessRecord) and not subject.running:
            code = subject.result and subject.result.exit_code
            outcome = subject.status.value if code is None else "failed" if code else "succeeded"
            where = subject.tenant, subject.backend or ""
            self._commands.labels(*where, outcome).inc()
            if subject.result and subject.result.known and subject.ended_at:
                self._command_time.labels(*where).observe(max(subject.ended_at - subject.created_at, 0))
        elif isinstance(subject, SandboxRecord):
            self._observe_sandbox(subject, row["type"], row["time"], row["request_id"])

    def _observe_sandbox(self, record: SandboxRecord, kind: str, now: float, request_id: str | None) -> None:
        placement, state = record.placement, record.state
        where = record.tenant, placement.backend if placement else ""
        if kind == "cleanup":
            self._cleanups.labels(*where, record.cleanup.value).inc()
            if record.cleanup == "confirmed" and state in (State.CANCELLED, State.DELETED):
                self._cancellation.labels(*where).observe(now - (record.ended_at or now))
        elif kind != "state":
            return
        elif state == State.PROVISIONING:
            self._queue.labels(*where).observe(now - record.created_at)
        elif state == State.READY and placement and request_id == record.request_id:
            self._provisioning.labels(*where).observe(now - placement.at)
            self._starts.labels(*where, "ready").inc()
        elif state.final and not record.ready_at:
            self._starts.labels(*where, record.failure.category.value if record.failure else "abandoned").inc()
        elif record.expired_by:
            self._expired.labels(*where, record.expired_by).inc()

    def _counted(self, tenant: str | None) -> Iterator[Metric]:
        for family in self._registry.collect():
            kept = (each for each in family.samples if not each.name.endswith("_created"))
            family.samples = [each for each in kept if tenant in (None, each.labels["tenant"])]
            yield family

    async def render(self, tenant: str | None, swept: int) -> bytes:
        families = [*self._counted(tenant), *await self._database.run(_stored, tenant)]
        if not tenant:
            families.append(CounterMetricFamily("sandyard_swept", "Removed, with no record to account for them", swept))
        return generate_latest(_Families(families))
