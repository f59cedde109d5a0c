"""Runs a task once for each point at which its runner can die, and prints the folder that each death leaves."""

import itertools
import os
import signal
import sys

from sandyard.client._sync.transport import Transport
from sandyard.tasks import run_task
from sandyard.tasks.folder import RunFolder


def die_at(point):
    count = itertools.count()

    def after(real):
        def call(*arguments, **options):
            result = real(*arguments, **options)
            if next(count) == point:
                os.kill(os.getpid(), signal.SIGKILL)
            return result

        return call

    RunFolder.write, Transport._exchange, os.rename = map(after, (RunFolder.write, Transport._exchange, os.rename))


for point in itertools.count():
    out = f"{sys.argv[2]}/{point}"
    if not (child := os.fork()):
        die_at(point)
        run_task(sys.argv[1], out)
        os._exit(0)
    if os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) != -signal.SIGKILL:
        break
    print(out, flush=True)
    sys.stdin.readline()
