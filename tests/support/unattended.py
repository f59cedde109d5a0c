"""What must hold of a sandbox while no server looks after it, on every backend that can have it."""

import signal
import time
from contextlib import suppress

import psutil

from sandyard.testing.target import eventually
from support.harness import is_gone, refusal


def assert_results_survive_the_ttl(own, ttl=4, *, with_output=True, **request):
    """The commands end, and then the ttl passes, with no server alive."""
    own.cli("secret", "set", "TOKEN", "--from-env", "VALUE", env={"VALUE": "a-value-to-hide"}, check=True)
    box = own.client.create(ttl=ttl, **request)
    late = f"sleep {ttl / 2}; seq 200000; echo $TOKEN >&2; exit 3"
    finishing, running = box.spawn(late, secrets="TOKEN"), box.spawn(f"sleep {ttl / 2}; echo so far; sleep 600")
    own.kill_server()
    eventually(lambda: time.time() > box.latest.expires_at.timestamp() + 1)
    eventually(lambda: box.info().state == "expired")

    result, unfinished = finishing.wait(), refusal(running.wait).result
    assert (result.exit_code, result.output_lost, unfinished.status) == (3, not with_output, "lost")
    if with_output:
        assert result.stdout.split() == [str(number) for number in range(1, 200001)]
        assert (result.stderr, unfinished.stdout) == ("*" * 15 + "\n", "so far\n")


def signal_launchers(folder, number=signal.SIGKILL):
    """Ends each launcher whose folder has `folder` in its path, and its sandbox, as a restart of the machine would."""
    doomed = []
    for process in psutil.process_iter(["name"]):
        with suppress(psutil.Error):
            if process.info["name"].startswith("sandyard-launch") and str(folder) in process.cwd():
                doomed += [process, *process.children()]
    for process in doomed:
        with suppress(psutil.Error):
            process.send_signal(number)
    eventually(lambda: all(map(is_gone, doomed)))


def assert_files_survive_a_restart(own, restart, *, loses_cache=False, **request):
    box = own.client.create(**request)
    box.files.write("work", "kept")
    if loses_cache:
        box.exec("sync", check=True)
    process = box.spawn("sleep 600")
    own.kill_server()
    restart(box)

    eventually(lambda: box.info().state == "stopped")
    error = refusal(box.exec, "true")
    assert (error.subtype, "machine" in error.message or "ended" in error.message) == ("sandbox_stopped", True)
    assert (box.latest.failure.message in error.message, process.info().status) == (True, "lost")
    assert (box.resume().failure, box.files.read("work")) == (None, b"kept")
    assert box.delete().cleanup == "confirmed"
