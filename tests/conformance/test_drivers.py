"""The conformance suite on every driver, and on each kind of image."""

import os
import subprocess
import sys

import pytest

from support.engines import image_file, run, running_engine
from support.harness import REPO
from support.suite import QUICK, QUICKER, SUITE, passed, skipped

pytestmark = pytest.mark.timeout(900)

LONG = pytest.mark.long
EXTENTS = [pytest.param(QUICKER, id="quicker"), pytest.param(QUICK, marks=LONG, id="quick")]

# What Debian 12's gVisor, from 2022, cannot do. docs/backends.md explains each.
OLD_GVISOR = [
    "test_the_first_process_cannot_be_killed_or_read",
    "test_a_memory_hog_is_killed_and_named",
    "test_processes_stop_at_their_limit_and_can_be_killed",
    "test_another_user_can_open_its_own_stdout",
    "test_a_timeout_reaches_a_process_that_has_left_its_parent_and_its_session",
    "test_a_kill_reaches_what_a_command_detached_after_killing_its_parent",
]


def suite(scratch, config, *arguments, **env):
    (scratch / "config.toml").write_text(config)
    env = os.environ | {"SANDYARD_CONFIG": str(scratch / "config.toml")} | env
    return subprocess.run([*SUITE, *map(str, arguments)], env=env, capture_output=True, text=True)


def on_image(kind, scratch):
    return ["--image-file", image_file(kind, scratch), *(["--multicall", "/busybox"] if kind == "static" else [])]


def assert_skips_only_what_is_not_declared(done):
    assert all(reason.startswith("the backend does not declare") for reason in skipped(done)), skipped(done)


def test_local(scratch, pytestconfig):
    """Only `--matrix` runs the heavy tests, such as the transfer of gigabytes."""
    assert passed(suite(scratch, "", *([] if pytestconfig.getoption("matrix") else QUICK))) > 85


@pytest.mark.matrix
def test_host(scratch):
    assert (
        passed(suite(scratch, '[backends.here]\ndriver = "host"\nmax_sandboxes = 4', "--backend", "here", *QUICK)) > 75
    )


@pytest.fixture(scope="module")
def example_driver(module_scratch):
    target = module_scratch / "example-driver"
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--target", target, REPO / "examples/driver")
    return target


@pytest.mark.matrix
def test_a_driver_from_another_package(scratch, example_driver):
    config = '[backends.toy]\ndriver = "unshare"'
    assert passed(suite(scratch, config, "--backend", "toy", *QUICK, PYTHONPATH=str(example_driver))) > 75


def test_a_driver_that_claims_too_much_fails(scratch, own):
    liar = own.faulty("liar", claims={"max_limits": {"cpus": 1}})
    done = suite(scratch, liar.table, "--backend", "liar", "-k", "hides or cpu_hog or network_none")
    assert (done.returncode, "4 failed" in done.stdout) == (1, True), done.stdout


@pytest.mark.engines
@pytest.mark.parametrize("image", [*(pytest.param(image, marks=LONG) for image in ("debian", "busybox")), "static"])
def test_local_on_an_image(scratch, image):
    done = suite(scratch, "", *on_image(image, scratch), *QUICKER)
    assert passed(done) > 85
    assert_skips_only_what_is_not_declared(done)


def suite_on_engine(engine, scratch, image, *arguments, **keys):
    before = engine.images()
    done = suite(scratch, engine.table(**keys), "--backend", "docker", *on_image(image, scratch), *arguments)
    assert passed(done) > 85
    assert_skips_only_what_is_not_declared(done)
    assert (engine.containers(), engine.images()) == ([], before)
    return done


@pytest.mark.engines
@pytest.mark.parametrize(
    ("image", "extent"),
    [
        pytest.param("debian", QUICK, id="debian"),
        pytest.param("debian", [], marks=LONG, id="debian-whole"),
        *(pytest.param(image, QUICKER, marks=LONG, id=image) for image in ("busybox", "static")),
    ],
)
def test_docker(docker, scratch, image, extent):
    suite_on_engine(docker, scratch, image, *extent)


@pytest.mark.engines
@LONG
def test_the_newest_docker_with_containerds_image_store(scratch):
    with running_engine("containerd", scratch) as engine:
        suite_on_engine(engine, scratch, "busybox", *QUICK)


@pytest.mark.engines
@LONG
def test_podman(podman, scratch):
    suite_on_engine(podman, scratch, "busybox", *QUICK)


@pytest.mark.engines
@pytest.mark.parametrize("extent", EXTENTS)
def test_gvisor(docker, scratch, extent):
    known = [word for name in OLD_GVISOR for word in ("--known-failure", name)]
    done = suite_on_engine(docker, scratch, "busybox", *extent, *known, runtime="runsc")
    assert not any("a kernel of its own" in reason for reason in skipped(done))
