"""Logs in as `ssh` would, except that a host key is always verified, whatever ~/.ssh/config says."""

import asyncio
import logging
import os
import shlex
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal
from urllib.parse import urlsplit

import asyncssh

from sandyard.backends.ssh.options import SshOptions, public_keys
from sandyard.model.capabilities import Check

_CheckName = Literal["connection", "host key", "login", "platform", "folder"]
_MAX_JUMPS = 8
_USUAL_KEYS = [f"~/.ssh/id_{kind}" for kind in ("rsa", "ecdsa", "ed25519")]

# After the kinds of key that are known, so that one of another kind can be shown as it is refused.
_OTHER_KINDS = "+ssh-ed25519,ecdsa-sha2-nistp256,ecdsa-sha2-nistp384,ecdsa-sha2-nistp521,rsa-sha2-512,rsa-sha2-256"

logging.getLogger("asyncssh").setLevel(logging.WARNING)


class UnreachableError(Exception):
    """There is no link, and `check` says why. Another try can help only if that is named `connection`."""

    def __init__(self, name: _CheckName, detail: str, remedy: str | None = None) -> None:
        super().__init__(detail)
        self.check = Check(name=name, ok=False, detail=detail, remedy=remedy)


@dataclass(frozen=True)
class _Hop:
    """A hop is the host, or a jump host on the way to it. `options` are the backend's."""

    options: SshOptions
    is_jump: bool
    alias: str
    resolved: asyncssh.SSHClientConnectionOptions

    @property
    def key_name(self) -> str:
        """Return the host's name as known_hosts has it."""
        alias, port = self.resolved.host_key_alias, self.resolved.port
        return alias or (self.resolved.host if port == 22 else f"[{self.resolved.host}]:{port}")

    @property
    def pinned(self) -> str | None:
        return None if self.is_jump else self.options.host_key

    @property
    def command(self) -> str:
        """Return the `ssh` command by which a person can try the same."""
        words = ["ssh", *(["-F", self.options.ssh_config] if self.options.ssh_config else [])]
        words += ["-i", self.options.identity_file] if self.options.identity_file else []
        return shlex.join([*words, "-p", str(self.resolved.port), "-l", self.resolved.username, self.alias])

    def setting(self, name: str, usual: Sequence[str]) -> list[str]:
        stated: Any = self.resolved.config.get(name)
        return [os.path.expanduser(path) for path in stated or usual]

    @property
    def known_hosts(self) -> list[str]:
        """List the known_hosts files. The first is the one to add to."""
        if self.options.known_hosts:
            return [os.path.expanduser(self.options.known_hosts)]
        own = self.setting("UserKnownHostsFile", ["~/.ssh/known_hosts"])
        own = [path for path in own if path != os.devnull] or [os.path.expanduser("~/.ssh/known_hosts")]
        return own + self.setting("GlobalKnownHostsFile", ["/etc/ssh/ssh_known_hosts"])


class _Verifier(asyncssh.SSHClient):
    """Tells asyncssh which keys are trusted, and remembers what it takes to explain a refusal."""

    def __init__(self, hop: _Hop) -> None:
        self._hop = hop
        self._known = asyncssh.import_known_hosts("")
        self._offered: asyncssh.SSHKey | None = None
        self.knows_a_key = False
        for path in filter(os.path.isfile, [] if hop.pinned else hop.known_hosts):
            try:
                with open(path, errors="replace") as file:
                    for line in file:
                        with suppress(ValueError):  # OpenSSH passes over a broken line too
                            self._known.load(line)
            except OSError as error:
                raise UnreachableError("host key", f"{path} cannot be used: {error}") from None

    def trusted(self, host: str, address: str, port: int | None) -> Any:
        """Match keys by name alone, as OpenSSH does: a name that leads to another known machine is not that machine."""
        if self._hop.pinned:
            found: Any = public_keys(self._hop.pinned), [], []
        else:
            exact, bare = (self._known.match(name, "", None) for name in (self._hop.key_name, host))
            found = *(exact if exact[0] or exact[1] else bare)[:2], [*exact[2], *bare[2]]
        self.knows_a_key = bool(found[0] or found[1])
        return found

    def validate_host_public_key(self, host: str, addr: str, port: int, key: asyncssh.SSHKey) -> bool:
        self._offered = key
        return False

    def refusal(self, error: asyncssh.Error) -> UnreachableError:
        hop, key = self._hop, self._offered
        name, file = hop.key_name, hop.known_hosts[0]
        source = "the config's host_key" if hop.pinned else file
        forget = None if hop.pinned else shlex.join(["ssh-keygen", "-f", file, "-R", name])
        if not key:
            detail = f"{name} has no host key that {source} trusts ({error.reason}); ask its owner for the right one"
            return UnreachableError("host key", detail, forget)
        line = " ".join(key.export_public_key().decode().split()[:2])
        compare = (
            f"it offers {key.get_fingerprint()}. On that machine's console, run "
            "`for k in /etc/ssh/ssh_host_*_key.pub; do ssh-keygen -lf $k; done`. Only if that shows the same,"
        )
        add = f"echo {shlex.quote(f'{name} {line}')} >> {shlex.quote(file)}"
        first = forget if self.knows_a_key else f"mkdir -p {shlex.quote(os.path.dirname(file))}"
        remedy = None if hop.pinned else f"{first} && {add}"
        pin = f'set host_key = "{line}" in the config'
        mend = pin if hop.pinned else f"run `{remedy}`" + ("" if hop.is_jump else f", or {pin}")
        if self.knows_a_key:
            detail = (
                f"the host key of {name} is not the one in {source}, so the machine was reinstalled or someone is "
                f"in between: {compare} {mend}"
            )
        else:
            detail = f"the host key of {name} is not known: {compare} {mend}"
        return UnreachableError("host key", detail, remedy and f"{remedy}  # once you have compared the fingerprint")


def _config_of(options: SshOptions) -> Any:
    if options.ssh_config is None:
        return ()  # asyncssh then reads the default file
    return [os.path.expanduser(options.ssh_config)] if options.ssh_config else None


def _resolve(options: SshOptions, jump: str | None) -> _Hop:
    host, port, user = options.host, options.port, options.user
    if jump:
        parts = urlsplit(jump if "://" in jump else f"ssh://{jump}")
        host, port, user = parts.hostname or "", parts.port, parts.username
    resolved = asyncssh.SSHClientConnectionOptions(
        config=_config_of(options), host=host, port=port or (), username=user or (), client_keys=None
    )
    return _Hop(options, bool(jump), host, resolved)


def _public_half(path: str) -> list[bytes]:
    for name in (path, f"{path}.pub"):
        with suppress(OSError, ValueError):
            return [asyncssh.read_public_key(name).public_data]
    return []


def _credentials(hop: _Hop) -> tuple[dict[str, Any], str]:
    """Return arguments for asyncssh, and the same in words. A key with a passphrase can only come from the agent."""
    options, config = hop.options, hop.resolved.config
    paths = hop.setting("IdentityFile", _USUAL_KEYS)
    if options.identity_file:
        if not os.path.isfile(stated := os.path.expanduser(options.identity_file)):
            raise UnreachableError("login", f"there is no identity_file {stated}")
        paths = [stated, *(paths if hop.is_jump else [])]
    keys: list[asyncssh.SSHKeyPair] = []
    tried = []
    for path in filter(os.path.isfile, paths):
        try:
            keys += asyncssh.load_keypairs([path], certlist=hop.setting("CertificateFile", []))
            tried.append(path)
        except (OSError, ValueError) as error:
            why = "it has a passphrase, so add it to the agent" if "passphrase" in str(error).lower() else error
            tried.append(f"not {path} ({why})")
    agent = config.get("IdentityAgent", "SSH_AUTH_SOCK") if options.agent is None else options.agent
    agent = os.environ.get("SSH_AUTH_SOCK") if agent == "SSH_AUTH_SOCK" else agent
    path = os.path.expanduser(str(agent)) if agent else ""
    # sshd hangs up after a few keys, so with a stated one, the agent's others are left out.
    only = options.identity_file or config.get("IdentitiesOnly")
    identities = [key.public_data for key in keys] + [data for each in paths for data in _public_half(each)]
    path = "" if only and not identities else path
    tried.append(f"the agent at {path}" if path else "no agent")
    arguments = {
        "client_keys": keys or ([] if path else None),
        "agent_path": path,
        "agent_identities": identities if only else None,
    }
    return arguments, ", ".join(tried)


async def log_in(
    options: SshOptions, opened: list[asyncssh.SSHClientConnection], jumps: Sequence[str] = (), depth: int = 0
) -> asyncssh.SSHClientConnection:
    """Log in to the last of `jumps` by way of the others or, with none, to the host.

    Add each connection to `opened` for the caller to close, whether or not this succeeds."""
    try:
        hop = await asyncio.to_thread(_resolve, options, jumps[-1] if jumps else None)
        verifier, (credentials, tried) = await asyncio.to_thread(lambda: (_Verifier(hop), _credentials(hop)))
    except (OSError, ValueError) as error:
        raise UnreachableError("login", f"the SSH config cannot be used: {error}") from None
    # asyncssh would follow ProxyJump by itself, and there `UserKnownHostsFile none` turns verification off.
    before = jumps[:-1] or (str(hop.resolved.tunnel).split(",") if hop.resolved.tunnel else [])
    if depth > _MAX_JUMPS:
        raise UnreachableError("login", f"ProxyJump leads through more than {_MAX_JUMPS} hosts, or in a circle")
    tunnel = await log_in(options, opened, before, depth + 1) if before else None
    where = f"{hop.resolved.username}@{hop.resolved.host} (port {hop.resolved.port})"
    try:
        connection = await asyncssh.connect(
            hop.alias,
            hop.resolved.port,
            username=hop.resolved.username,
            config=_config_of(options),
            tunnel=tunnel,
            client_factory=lambda: verifier,
            known_hosts=verifier.trusted,
            server_host_key_algs=() if hop.resolved.config.get("HostKeyAlgorithms") else _OTHER_KINDS,
            x509_trusted_certs=None,
            gss_host=None,
            preferred_auth="publickey",
            agent_forwarding=False,
            keepalive_interval=0,  # a link has its own, which also notices a multiplexer that is stuck
            **credentials,
        )
    except asyncssh.PermissionDenied:
        raise UnreachableError("login", f"{where} accepted no key; tried: {tried}", f"{hop.command} -v true") from None
    except asyncssh.HostKeyNotVerifiable as error:
        raise verifier.refusal(error) from None
    except (asyncssh.Error, OSError, ValueError) as error:
        if "too many authentication failures" in str(error).lower():
            detail = f"{where} hung up after too many keys, so set identity_file to the right one; tried: {tried}"
            raise UnreachableError("login", detail, f"{hop.command} -v true") from None
        raise UnreachableError("connection", f"{where} cannot be reached: {error}", f"{hop.command} true") from None
    opened.append(connection)
    return connection
