"""Changes the network of a sandbox that is running. `hooks/network.py` enforces it."""

from dataclasses import replace

from sqlalchemy import Connection

from sandyard.model.network import NetworkSetting
from sandyard.model.sandbox import SandboxInfo
from sandyard.server.control import transitions
from sandyard.server.control.admitting import Admission
from sandyard.server.control.config import Fleet
from sandyard.server.control.idempotency import RequestContext
from sandyard.server.node.hooks.network import NetworkHook
from sandyard.server.node.runners import Runners
from sandyard.server.store.records import SandboxRecord


async def set_network(
    runners: Runners, context: RequestContext, reference: str, setting: NetworkSetting, fleet: Fleet
) -> SandboxInfo:
    admission = Admission(context)

    def record_setting(db: Connection) -> SandboxRecord:
        found = transitions.load(db, seen.id)
        if found.state.final:
            raise found.info().unusable()
        found.require("gateway")
        fleet.network.check_groups(setting.allow)
        grant, decision = admission.change_network(db, found, fleet.tenants[context.tenant], setting)
        context.record(db, found.id)
        return transitions.set_network(db, replace(found, grant=grant), setting, context.request_id, decision)

    seen = await runners.database.run(transitions.resolve, context.tenant, reference)
    if seen.state.starting:
        raise seen.info().unusable()
    runner = runners.of(seen.id)
    async with runner.leased():  # or a reconnection could bring the earlier setting back
        changed = await admission.run(record_setting)
        await runner.hook(NetworkHook).apply(changed)
    return changed.info()


async def enforce(runners: Runners, sandbox_id: str) -> SandboxInfo:
    """Enforce the setting that is on record, for a request that may have been cut short before it did."""
    record = await runners.database.run(transitions.load, sandbox_id)
    if not record.state.final:
        runner = runners.of(sandbox_id)
        async with runner.leased() as leased:
            record = leased.record
            await runner.hook(NetworkHook).apply(record)
    return record.info()
