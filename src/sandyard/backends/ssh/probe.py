"""Finds the best way to make sandboxes on the remote machine, by starting one."""

import logging
import re
import secrets
from dataclasses import replace

from sandyard.backends.local import cgroups, checks, ids
from sandyard.backends.local.base_template import PROGRAM_FOLDERS
from sandyard.backends.local.facts import INOTIFY_LIMITS, Facts, facts_of
from sandyard.backends.local.ids import IdMode
from sandyard.backends.local.launched import TRIAL
from sandyard.backends.local.launcher import LaunchError
from sandyard.backends.local.plan import Blueprint, Plan, Setup
from sandyard.backends.local.probe import Host, tried
from sandyard.backends.ssh import base_template, launcher, trees
from sandyard.backends.ssh.sandboxes import Sandboxes
from sandyard.backends.ssh.session import Session
from sandyard.backends.ssh.system import RemoteSystem
from sandyard.concurrency import in_thread
from sandyard.model.capabilities import Check
from sandyard.model.sandbox import Limits

_log = logging.getLogger(__name__)

_RELEASE, _LOGIND = "/proc/sys/kernel/osrelease", "/etc/systemd/logind.conf"
_ALWAYS_READ = _RELEASE, _LOGIND, "/proc/self/uid_map", "/proc/self/mountinfo", "/proc/self/cgroup"


def blueprint_of(session: Session, host: Host, sandbox_id: str, limits: Limits) -> Blueprint:
    blueprint = host.blueprint(sandbox_id, Sandboxes(session).folder, limits)
    return replace(blueprint, guest=session.site.program("guest"))


async def read_facts(session: Session) -> Facts:
    system = RemoteSystem(session)
    await in_thread(lambda: system.expect([*INOTIFY_LIMITS, "/etc/subuid", "/etc/subgid"]))
    return await in_thread(lambda: facts_of(system))


async def _try(session: Session, host: Host) -> Host:
    sandboxes, name = Sandboxes(session), f"{TRIAL}{secrets.token_hex(8)}"
    blueprint = blueprint_of(session, host, name, host.most)
    try:
        return await tried(host, sandboxes, name, sandboxes.start(blueprint, host.footprint(blueprint, None, 0)))
    finally:
        await sandboxes.remove(name, host.setup.facts)  # if the link is lost, its ttl and the sweep do that


async def _without_limits(session: Session, system: RemoteSystem, facts: Facts) -> Host:
    failures = []
    for in_memory in (False, True):
        for mode in await in_thread(lambda: ids.candidates(system)):
            try:
                base = await base_template.prepare(session, system, facts, mode)
                return await _try(session, Host(Setup(mode, in_memory, [], facts=facts), base, Limits()))
            except (LaunchError, OSError) as error:
                _log.info("a trial sandbox (%s IDs, in memory: %s) failed: %s", mode, in_memory, error)
                failures.append(error)
    raise failures[-1]


async def _probe(session: Session, system: RemoteSystem, facts: Facts) -> Host:
    plan, sandboxes = Plan(), Sandboxes(session)
    plan.first("mkdir", session.folder, 700)
    plan.first("mkdir", sandboxes.folder, 700)
    await launcher.run(session.link, plan)
    host = await _without_limits(session, system, facts)
    if hierarchies := await in_thread(lambda: cgroups.discover(system)):
        most = await in_thread(lambda: cgroups.most(hierarchies, system))
        try:
            host = await _try(session, Host(replace(host.setup, cgroups=hierarchies), host.base, most))
        except LaunchError as error:
            _log.info("a trial sandbox with cgroups failed: %s", error)
    return replace(host, most=host.most.model_copy(update={"disk": system.memory() // 2}))


async def remove_old_templates(session: Session, host: Host) -> None:
    store, in_use = host.base.store, Sandboxes(session).in_use
    await trees.keep_only(session.link, IdMode.SINGLE, host.setup.facts, store.parent, {store.name}, in_use)


def _unfit(session: Session, system: RemoteSystem) -> Check | None:
    system.expect(_ALWAYS_READ)
    release = system.text_of(_RELEASE).strip()[:100]
    if tuple(map(int, re.findall(r"\d+", release)[:2])) < (5, 12):
        detail = f"sandboxes need Linux 5.12 or later with /proc mounted, and it has {release or 'no /proc'}"
        return Check(name="platform", ok=False, detail=detail)
    if any(map(session.site.folder.is_relative_to, PROGRAM_FOLDERS)):
        detail = f"{session.site.folder} lies among its programs, which every sandbox sees; set `folder` to another"
        return Check(name="folder", ok=False, detail=detail)
    return None


def _there(check: Check) -> Check:
    return check.model_copy(update={"mended_by": "the owner of the remote machine, on it"}) if check.remedy else check


def _working(session: Session, system: RemoteSystem, host: Host) -> list[Check]:
    setup = host.setup
    storage = f"sandboxes' files are kept in {session.folder}"
    if setup.in_memory:
        storage = "sandboxes' files are kept in memory; set `folder` to one on ext4, XFS or Btrfs"
    as_root = "let Sandyard log in as root" if setup.facts.uid else "mount the cgroup file system writable"
    found = [
        Check(name="namespaces", ok=True, detail="a trial sandbox started, with seccomp and an overlay root"),
        checks.limits(setup, lambda _: f"# {as_root}"),
        checks.users(setup.ids),
        Check(name="storage", ok=not setup.in_memory, required=False, detail=storage),
        checks.network(host.no_network),
    ]
    if setup.facts.uid and re.search(r"^\s*KillUserProcesses\s*=\s*(yes|true|on|1)", system.text_of(_LOGIND), re.M):
        detail = "systemd may end an account's processes with its session, and so sandboxes with the connection"
        remedy = f"echo KillExcludeUsers=root $USER | sudo tee -a {_LOGIND} && sudo systemctl restart systemd-logind"
        found.append(Check(name="sessions", ok=False, required=False, detail=detail, remedy=remedy))
    return found


async def examine(session: Session, facts: Facts) -> tuple[Host | None, list[Check]]:
    system = RemoteSystem(session)
    reached = Check(name="connection", ok=True, detail=f"logged in as {session.user}, with the host key verified")
    if problem := await in_thread(lambda: _unfit(session, system)):
        return None, [reached, problem]
    try:
        host = await _probe(session, system, facts)
    except LaunchError as error:
        failure, launchers = error, session.site.program("launcher").with_name("launcher-*")
        return None, [reached, _there(await in_thread(lambda: checks.trial_failed(failure, system, launchers)))]
    except OSError as error:
        return None, [reached, Check(name="namespaces", ok=False, detail=f"a trial sandbox did not start ({error})")]
    return host, [reached, *map(_there, await in_thread(lambda: _working(session, system, host)))]
