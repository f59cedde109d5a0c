"""What the tests of the hosted drivers share."""

import os
import subprocess
from contextlib import contextmanager

import pytest

from support.spoiler import Spoiler
from support.suite import SUITE, passed, skipped

# How a call is spoiled: the status that comes back, or None for no answer; and whether the provider got the call.
FAULTS = {
    "dropped": {"answer": None, "delivered": True},
    "502-after": {"answer": 502, "delivered": True},
    "502-before": {"answer": 502, "delivered": False},
    "429": {"answer": 429, "delivered": False},
}
COUNTED = "echo x >> n; cat n; exit 3"


def table(driver, url, more=""):
    return f'[backends.{driver}]\ndriver = "{driver}"\nurl = "{url}"\napi_key_env = "HOSTED_TEST_KEY"\n{more}'


def run_suite(scratch, config, key, backend, *arguments):
    (path := scratch / "config.toml").write_text(config)
    env = os.environ | {"SANDYARD_CONFIG": str(path), "HOSTED_TEST_KEY": key}
    return subprocess.run([*SUITE, "--backend", backend, *arguments], env=env, capture_output=True, text=True)


def conformance(scratch, driver, url, key, *arguments):
    return run_suite(scratch, table(driver, url, 'price = { per_hour = "1", unit = "USD" }'), key, driver, *arguments)


def conforms(done):
    assert all(reason.startswith("the backend does not declare") for reason in skipped(done)), skipped(done)
    return passed(done)


def holding(home, text):
    """The files of a home that have this text in them."""
    return [path for path in home.rglob("*") if path.is_file() and text.encode() in path.read_bytes()]


@contextmanager
def spoiled_home(new_home, folder, port, key, configure):
    """An installation whose calls to its provider pass a spoiler. It must never write the key down."""
    with pytest.MonkeyPatch.context() as patch, Spoiler(port) as spoiler, new_home(folder) as own:
        patch.setenv("HOSTED_TEST_KEY", key)
        own.configure(configure(spoiler.url))
        own.spoiler = spoiler
        yield own
    assert holding(folder, key) == []


def finding(own, name, **env):
    """Whether `doctor` finds it ready, and that check, with a server that was started in this environment."""
    own.client.stop_server()
    data = own.json("doctor", env=env)[1]["data"]
    own.client.stop_server()
    [check] = (check for check in data["checks"] if check["name"] == name)
    return data["ready"], check
