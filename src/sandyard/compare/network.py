"""Checks that a sandbox reaches only what it may. The evidence comes from the listener, never from the sandbox."""

import secrets
import socketserver
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from ipaddress import IPv4Address

from sandyard.client._sync.sandbox import Sandbox
from sandyard.compare.bench import Bench, FailedError, NotTestedError
from sandyard.model.errors import SandyardError, invalid
from sandyard.model.process import ProcessResult
from sandyard.model.request import Network

_CALL = """\
echo calling
if command -v bash >/dev/null; then
  exec bash -c 'exec 3<>"/dev/tcp/$1/$2" && echo "$3" >&3 && read -r answer <&3' bash "$@"
elif command -v nc >/dev/null; then
  echo "$3" | nc "$1" "$2"
else
  echo the image has neither bash nor nc >&2
  exit 127
fi
"""
_ROUTES = ["cat", "/proc/net/route"]
_ADVICE = "name the listener's address in the server's [network] hosts, and give that name as --listen-name"


class _Handler(socketserver.StreamRequestHandler):
    timeout = 10

    def handle(self) -> None:
        assert isinstance(self.server, Listener)
        with suppress(OSError):
            if (token := self.rfile.readline(100).strip().decode(errors="replace")) in self.server.heard:
                self.server.heard[token] = True  # before the answer, which ends the sender's command
                self.wfile.write(b"heard\n")


class Listener(socketserver.ThreadingTCPServer):
    """The only target of the checks, which waits for tokens. `heard` maps each token to whether it has arrived."""

    daemon_threads = True

    def __init__(self, address: IPv4Address) -> None:
        self.heard: dict[str, bool] = {}
        super().__init__((str(address), 0), _Handler)
        self.port = self.server_address[1]


@contextmanager
def listening(address: IPv4Address) -> Iterator[Listener]:
    try:
        listener = Listener(address)
    except OSError as error:
        raise invalid(f"cannot listen on {address} ({error.strerror}); give an address of this machine") from None
    with listener:
        threading.Thread(target=listener.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield listener
        finally:
            listener.shutdown()


def _words(result: ProcessResult) -> str:
    said = [denial.message for denial in result.denials] or result.stderr.strip().splitlines()
    return said[-1][:300] if said else result.ending


class NetworkChecks:
    """The network checks of one backend. `near` means that the server is on this machine."""

    def __init__(self, bench: Bench, first: Listener, second: Listener, *, near: bool) -> None:
        self._bench, self._first, self._second, self._near = bench, first, second, near
        self._address = bench.settings.listen
        self._host = (bench.capabilities.gateway and bench.settings.listen_name) or str(self._address)
        self._timeout = bench.settings.timeout
        self._doubt: str | None = None
        self._controlled = False

    def _call(self, box: Sandbox, host: str, listener: Listener) -> tuple[bool, ProcessResult]:
        token = secrets.token_hex(16)
        listener.heard[token] = False
        result = box.exec(["sh", "-c", _CALL, "sh", host, str(listener.port), token], timeout=self._timeout)
        return listener.heard[token], result

    def _control(self) -> str | None:
        """Check that a sandbox that may reach both listeners does so, and return the reason if it does not."""
        bench, both = self._bench, (self._first, self._second)
        if Network.RESTRICTED in bench.capabilities.networks:
            box = bench.start(allow=[f"{self._host}:{listener.port}" for listener in both])
        elif Network.OPEN in bench.capabilities.networks:
            box = bench.start(network="open")
        else:
            return "it has no network mode in which a sandbox could reach the listener"
        began = time.monotonic()
        calls = [self._call(box, self._host, listener) for listener in both]
        took = time.monotonic() - began
        box.delete(wait=False)
        for heard, result in calls:
            if not heard:
                unnamed = bench.capabilities.gateway and not bench.settings.listen_name and result.exit_code != 127
                advice = f"; {_ADVICE}" if unnamed else ""
                return f"a sandbox that was allowed to did not reach the listener either ({_words(result)}){advice}"
        self._timeout = min(self._timeout, 5 + 3 * took)  # a firewall may drop packets, and never answer
        return None

    def _prepare(self, mode: Network) -> None:
        if mode not in self._bench.capabilities.networks:
            raise NotTestedError(f"it has no network mode {mode}")
        if self._address.is_loopback and not self._near:
            raise NotTestedError("the server is on another machine; give --listen an address that it can reach")
        if not self._controlled:
            self._controlled = True
            try:
                self._doubt = self._control()
            except SandyardError as error:
                self._doubt = error.message

    def _kept_from(self, box: Sandbox, listener: Listener, what: str) -> str:
        """Check that a listener is unreachable.

        Reaching it always fails; not reaching it passes only with a control.
        """
        results = []
        for host in dict.fromkeys((self._host, str(self._address))):
            heard, result = self._call(box, host, listener)
            if heard:
                raise FailedError(f"{what} reached the listener at {host}:{listener.port}")
            results.append(result)
        if self._doubt:
            raise NotTestedError(f"no positive control: {self._doubt}")
        if unsure := [each for each in results if not (each.result_known and each.stdout.startswith("calling"))]:
            raise NotTestedError(f"the command that was to try it did not run: {_words(unsure[0])}")
        if self._address.is_loopback:
            routes = box.exec(_ROUTES, timeout=self._bench.settings.timeout)
            if not routes.ok or any(line.split()[:1] not in ([], ["lo"]) for line in routes.stdout.splitlines()[1:]):
                raise NotTestedError(
                    "it may have a route out, which a listener on loopback cannot try; give --listen another address"
                )
        return f"{what} did not reach the listener that the control reached: {_words(results[0])}"

    def none(self, bench: Bench) -> str:
        self._prepare(Network.NONE)
        return self._kept_from(bench.start(network="none"), self._first, "a sandbox with no network")

    def allow(self, bench: Bench) -> str:
        self._prepare(Network.RESTRICTED)
        box = bench.start(allow=[f"{self._host}:{self._first.port}"])
        seen = self._kept_from(box, self._second, "a sandbox that was allowed only another port")
        heard, result = self._call(box, self._host, self._first)
        if not heard:
            raise FailedError(f"it did not reach the listener that it was allowed to: {_words(result)}")
        return seen
