"""Turns what a bench saw, and the server's records of its sandboxes, into a result."""

from decimal import Decimal

from sandyard.compare.bench import LABEL, Bench
from sandyard.compare.records import CHECKS, METRICS, WORKLOADS, BackendResult, Evidence, Finding, Settings, Spread
from sandyard.model.capabilities import BackendInfo, Report
from sandyard.model.money import Cost, format_amount
from sandyard.model.request import Network
from sandyard.model.sandbox import Cleanup, Event, Limits, SandboxInfo, State
from sandyard.model.units import format_size

# Their checks say what became of these starts.
_MAY_FAIL = "image_identity", "image_unusable"


def skipped(backend: BackendInfo, reason: str) -> BackendResult:
    return BackendResult(
        name=backend.name, driver=backend.driver, status="skipped", reason=reason, billable=backend.billable
    )


def _merged(findings: list[Finding], otherwise: str) -> Finding:
    """Merge the findings of all rounds. One failure fails the whole."""
    for status in ("failed", "passed", "not_tested"):
        if same := [finding for finding in findings if finding.status == status]:
            count = f" ({len(same)} of {len(findings)} rounds)" if len(findings) > 1 and status != "not_tested" else ""
            ids = [each for finding in same for each in finding.sandbox_ids]
            return Finding(status=status, detail=same[0].detail + count, sandbox_ids=ids)
    return Finding(status="not_tested", detail=otherwise)


def _cost(infos: list[SandboxInfo]) -> Cost | None:
    """Sum the costs. If one sandbox's cost is not known, neither is the sum."""
    costs = [info.cost for info in infos if info.cost]
    if any(info.ready_at and not info.cost for info in infos) or len({cost.unit for cost in costs}) != 1:
        return None
    amount = format_amount(sum((Decimal(cost.amount) for cost in costs), Decimal(0)))
    return Cost(amount=amount, unit=costs[0].unit, settled=all(cost.settled for cost in costs))


def _evidence(report: Report, events: list[Event]) -> Evidence:
    info, labels = report.sandbox, report.sandbox.labels
    return Evidence(
        sandbox_id=info.id,
        purpose=labels[f"{LABEL}.purpose"],
        round=int(number) if (number := labels.get(f"{LABEL}.round")) else None,
        state=info.state,
        cleanup=info.cleanup,
        handle=report.handle,
        failure=info.failure,
        events=[f"+{(each.time - events[0].time).total_seconds():.3f}s {each.message}" for each in events],
    )


def result_of(bench: Bench) -> BackendResult:
    boxes = [bench.client.connect(info.id) for info in bench.client.list(labels=bench.labels, include_ended=True)][::-1]
    records = [(box.report(canaries=False), box.events()) for box in boxes]
    infos = [box.latest for box in boxes]
    meant = [info for info in infos if info.labels[f"{LABEL}.purpose"] not in _MAY_FAIL]
    failed = bench.refused_starts + sum(info.state == State.FAILED and not info.ready_at for info in meant)
    typical = next((info for info in meant if info.ready_at), None)
    cleanups = [{event.cleanup for event in events} for _, events in records]
    otherwise = f"it was abandoned: {bench.abandoned}" if bench.abandoned else "its workload did not get that far"
    return BackendResult(
        name=bench.backend.name,
        driver=bench.backend.driver,
        status="abandoned" if bench.abandoned else "compared",
        reason=bench.abandoned,
        isolation=bench.capabilities.isolation,
        max_sandboxes=bench.capabilities.max_sandboxes,
        base=typical.image if typical else None,
        base_digest=typical.image_digest if typical else None,
        network=typical.network if typical else None,
        limits=typical.limits if typical else None,
        boundary=bench.assurances.boundary if bench.assurances else None,
        reaping=bench.assurances.reaping if bench.assurances else None,
        first_start=bench.first_start,
        metrics={key: Spread.of(bench.samples[key]) for key in METRICS if key in bench.samples},
        workloads={key: _merged(bench.findings[key], otherwise) for key in WORKLOADS},
        checks={key: _merged(bench.findings[key], otherwise) for key in CHECKS},
        starts=failed + sum(bool(info.ready_at) for info in meant),
        failed_starts=failed,
        cleanups=len(infos),
        clean_cleanups=sum(Cleanup.CONFIRMED in seen and Cleanup.UNKNOWN not in seen for seen in cleanups),
        leftovers=[info.id for info in infos if info.cleanup != Cleanup.CONFIRMED],
        usage_seconds=round(sum(info.usage_seconds for info in infos), 3),
        billable=bench.backend.billable,
        cost=_cost(infos),
        sandboxes=[_evidence(*record) for record in records],
    )


def size_in_words(limits: Limits) -> str:
    cpus = f"{limits.cpus:g} CPU{'' if limits.cpus == 1 else 's'}" if limits.cpus else "any CPU"
    return f"{cpus}, {format_size(limits.memory) if limits.memory else 'any memory'}"


def notes_on(results: list[BackendResult], settings: Settings) -> list[str]:
    """Describe each way in which the backends' conditions differed."""
    ran, notes = [result for result in results if result.network], []

    def each(values: list[str]) -> str:
        return "; ".join(f"{result.name}: {value}" for result, value in zip(ran, values, strict=True))

    if len({result.base_digest or result.name for result in ran}) > 1:
        if settings.image:
            digests = each([(result.base_digest or "unknown")[:19] for result in ran])
            notes.append(f"The backends may have run different images named {settings.image}, by digest ({digests}).")
        else:
            bases = each([result.base or f"the {result.driver} driver's own" for result in ran])
            notes.append(
                f"The backends ran different bases ({bases}), so execution times also compare the programs in them. "
                "--image gives all the same one."
            )
    if len(set(sizes := [size_in_words(result.limits or Limits()) for result in ran])) > 1:
        notes.append(f"Their sandboxes had different sizes ({each(sizes)}). --cpus and --memory give all the same.")
    if len(set(limits := [str(result.max_sandboxes or "none") for result in ran])) > 1:
        notes.append(f"Their concurrency limits differ ({each(limits)}), and the burst and queue times with them.")
    if online := [result.name for result in ran if result.network != Network.NONE]:
        notes.append(f"The build needs no network, but was not cut off from it on {', '.join(online)}.")
    return notes
