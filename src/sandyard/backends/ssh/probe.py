"""Finds the best way to make sandboxes on the remote machine, by starting one."""

import re

from sandyard.backends.linux import checks
from sandyard.backends.linux.host import Host, Probe
from sandyard.backends.linux.host_trees import PROGRAM_FOLDERS
from sandyard.backends.linux.ids import IdMode
from sandyard.backends.linux.launcher import LaunchError
from sandyard.backends.linux.spec import Facts, Setup
from sandyard.backends.ssh import base_template, launcher, trees
from sandyard.backends.ssh.sandboxes import Sandboxes
from sandyard.backends.ssh.session import Session
from sandyard.backends.ssh.system import RemoteSystem, known_facts
from sandyard.concurrency import in_thread
from sandyard.model.capabilities import Check

_RELEASE, _LOGIND = "/proc/sys/kernel/osrelease", "/etc/systemd/logind.conf"
_ALWAYS_READ = _RELEASE, _LOGIND, "/proc/self/uid_map", "/proc/self/mountinfo", "/proc/self/cgroup"


async def _probe(session: Session, system: RemoteSystem, facts: Facts) -> Host:
    sandboxes = Sandboxes(session)
    await launcher.ask(session.link, ("mkdir", session.folder, 700), ("mkdir", sandboxes.folder, 700))

    async def prepare(mode: IdMode, in_memory: bool) -> Host:
        base = await base_template.prepare(session, system, facts, mode)
        return Host(sandboxes.folder, Setup(mode, in_memory, [], facts=facts), base, session.site.program("guest"))

    return await Probe(system, sandboxes, prepare, sandboxes.start).run()


async def remove_old_templates(session: Session, host: Host) -> None:
    store, in_use = host.base.store, Sandboxes(session).in_use
    await trees.keep_only(session.link, IdMode.SINGLE, host.setup.facts, store.parent, {store.name}, in_use)


def _host_problem(session: Session, system: RemoteSystem) -> Check | None:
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
        checks.STARTED,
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


async def examine(session: Session) -> tuple[Host | None, list[Check]]:
    system, facts = RemoteSystem(session), await known_facts(session, refresh=True)
    reached = Check(name="connection", ok=True, detail=f"logged in as {session.user}, with the host key verified")
    if problem := await in_thread(lambda: _host_problem(session, system)):
        return None, [reached, problem]
    try:
        host = await _probe(session, system, facts)
    except LaunchError as error:
        failure, launchers = error, session.site.program("launcher").with_name("launcher-*")
        return None, [reached, _there(await in_thread(lambda: checks.trial_failed(failure, system, launchers)))]
    except OSError as error:
        return None, [reached, Check(name="namespaces", ok=False, detail=f"a trial sandbox did not start ({error})")]
    return host, [reached, *map(_there, await in_thread(lambda: _working(session, system, host)))]
