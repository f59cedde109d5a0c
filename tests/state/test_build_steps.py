"""Here-documents, mounts, secrets, the newer flags, and builds that run at the same time."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from sandyard.testing.target import eventually
from support.builds import added, build, texts
from support.engines import busybox_root
from support.folders import folder
from support.harness import refusal

SECRET = "correct-horse-battery"

_ON_DOCKER = pytest.param("docker", marks=[pytest.mark.engines, pytest.mark.long])
on_each_backend = pytest.mark.parametrize("place", ["local", _ON_DOCKER], indirect=True)


@pytest.fixture
def context(scratch):
    files = {"a.txt": "a", "src/b.py": "b", "src/b.pyc": "", "src/deep/c.py": "c", "src/deep/d.md": "d"}
    return folder(scratch / "context", files)


@on_each_backend
def test_here_documents_arguments_and_limits(place, context):
    text = """FROM busybox:1
ARG TAG=v3.1 TARGETARCH TARGETSTAGE
COPY <<one <<-"two" /docs/
"$TAG" ${TAG#v} \\$TAG
one
\t$TAG
\ttwo
RUN --network=none --mount=type=ssh <<END
echo $https_proxy $HTTPS_PROXY $TARGETSTAGE $SSH_AUTH_SOCK > /seen
df -k /dev/shm | awk 'END { print $2 }' >> /seen
(cat /sys/fs/cgroup/pids.max /sys/fs/cgroup/pids/pids.max; ulimit -u) 2> /dev/null | grep -x 4096 > /processes
END
RUN cat <<A > /a && cat <<-'B' > /b
$TAG
A
\t$TAG
\tB
RUN <<END
#!/bin/awk -f
BEGIN { print "from awk" > "/awk" }
END
"""
    options = {"shm_size": "3M", "allow": "a.invalid"}
    image, _ = build(place, context, text, build_args={"https_proxy": "http://p.invalid"}, **options)
    files = texts(added(place, "app:1"))
    assert files == {
        "processes": "4096\n",
        "docs/one": '"v3.1" 3.1 $TAG\n',
        "docs/two": "$TAG\n",
        "seen": "http://p.invalid http://p.invalid default /run/buildkit/ssh_agent.0\n3072\n",
        "a": "v3.1\n",
        "b": "$TAG\n",
        "awk": "from awk\n",
    }
    assert [*image.env] == ["PATH"]
    assert build(place, context, text, build_args={"https_proxy": "other"}, **options)[0].digest == image.digest


@on_each_backend
def test_a_step_with_no_network_reaches_nothing_that_the_build_may(place, context):
    text = "FROM busybox:1\nRUN --network=none nslookup a.invalid 127.0.0.53"
    assert "a.invalid was denied" in refusal(build, place, context, text, allow="a.invalid").message


@on_each_backend
def test_mounts_show_their_files_and_leave_none(place, context):
    text = """FROM busybox:1 AS tools
RUN mkdir -p /seed /usr/lib /var && echo seeded > /seed/s && touch /usr/lib/hidden && ln -s usr/lib /lib
FROM tools
RUN --mount=target=/ctx,rw --mount=src=a.txt,dst=/etc/group --mount=type=tmpfs,target=/lib \\
    --mount=from=tools,source=/seed,target=/ctx/src/deep --mount=type=tmpfs,target=/new/kept/tmp \\
    --mount=type=cache,target=/gone/c,from=tools,source=/seed --mount=type=cache,target=/var/own,uid=5,mode=700 \\
    cat /ctx/src/b.py /etc/group /gone/c/s > /out && ls /usr/lib /ctx/src/deep >> /out && stat -c %a /var/own >> /out \\
    && touch /lib/x /ctx/x /new/kept/file && echo again >> /gone/c/s && rm /ctx/a.txt \\
    && echo linked > /ctx/first && ln /ctx/first /second && ln /ctx/first /third
RUN --mount=type=cache,id=/gone/c,target=/elsewhere,from=tools,source=/seed,sharing=locked cp /elsewhere/s /cached
"""
    build(place, context, text)
    found = added(place, "app:1", below=2)
    assert texts(found) == {
        "out": "baseeded\n/ctx/src/deep:\ns\n\n/usr/lib:\n700\n",
        "new/kept/file": "",
        "second": "linked\n",
        "third": "second",
        "cached": "seeded\nagain\n",
    }
    assert {"ctx", "gone", "new/kept/tmp", "var/own"} & found.keys() == set()
    assert build(place, context, text)[1].count("  cached\n") == 3
    (context / "src/b.pyc").write_text("changed")
    build(place, context, text)
    assert texts(added(place, "app:1"))["cached"] == "seeded\nagain\nagain\n"
    for volume in place.client.volumes.list():
        place.client.volumes.delete(volume.name)


@on_each_backend
def test_a_cache_outlives_a_failed_step_but_not_no_cache_and_is_empty_where_no_volume_can_be(place, context):
    text = "FROM busybox:1\nRUN --mount=type=cache,target=/c --mount=type=cache,target=/run "
    text += "echo x | tee -a /run/n >> /c/n; cat /c/n /run/n | wc -l; exit 1"
    counts = [refusal(build, place, context, text, no_cache=each).details["output"] for each in (False, False, True)]
    assert counts == ["2\n", "3\n", "2\n"]
    [volume] = place.client.volumes.list()
    assert volume.name.startswith("build-cache-c-")
    place.client.volumes.delete(volume.name)


@on_each_backend
def test_a_secret_is_in_its_step_and_nowhere_else(place, context, scratch):
    (scratch / "token").write_text(SECRET)
    text = """FROM busybox:1
RUN --mount=type=secret,id=token,required --mount=type=secret,id=absent --mount=type=secret,id=other,env=OTHER \\
    --mount=type=cache,target=/m2 --mount=type=secret,id=token,target=/m2/settings,mode=444 \\
    --mount=type=secret,id=token,target=/etc/passwd.d/token \\
    cat /run/secrets/token /m2/settings; echo; echo $OTHER; ls /run/secrets > /out; echo ${#OTHER} >> /out; \\
    cat /run/secrets/token /m2/settings | wc -c >> /out; stat -Lc %a /run/secrets/token /m2/settings >> /out
RUN --mount=type=cache,target=/m2 ls /m2 >> /out; ! test -e /run/secrets/token -o "$OTHER"
"""
    (context / "Dockerfile").write_text(text)
    flags = "--secret", f"id=token,src={scratch / 'token'}", "--secret", "id=other,env=VALUE"
    done = place.cli("image", "build", context, "-t", "app:1", *flags, env={"VALUE": SECRET[::-1]})
    assert (done.returncode, f"\n{'*' * 42}\n{'*' * 21}\n" in done.stderr) == (0, True), done.stderr
    found = added(place, "app:1")
    assert (texts(found), "run" in found) == ({"out": "token\n21\n42\n400\n444\n"}, False)
    for path in (each for each in place.home.rglob("*") if each.is_file() and not each.is_symlink()):
        assert SECRET.encode() not in (data := path.read_bytes()), path
        assert SECRET[::-1].encode() not in data, path
    assert build(place, context, text, secrets={"token": "new", "other": b"new"})[1].count("  cached") == 2
    assert "--secret id=token" in refusal(build, place, context, text).message
    assert "cannot be read" in refusal(build, place, context, text, secrets={"token": Path("/nowhere")}).message
    assert "64 KiB" in refusal(build, place, context, text, secrets={"token": bytes(65537)}).message
    refused = place.cli("image", "build", context, "-t", "app:1", "--secret", f"token={SECRET}")
    assert ("id=ID,src=FILE" in refused.stderr, SECRET in refused.stderr) == (True, False)
    for volume in place.client.volumes.list():
        place.client.volumes.delete(volume.name)


def test_a_part_that_is_cut_out_of_a_secret_is_shown_to_its_builder_and_never_stored(own, context):
    own.client.images.import_([busybox_root()], "busybox:1")
    (context / "Dockerfile").write_text("FROM busybox:1\nRUN --mount=type=secret,id=a cut -c9- /run/secrets/a; false")
    log = []
    error = refusal(own.client.images.build, context, "a:1", secrets={"a": f"password{SECRET}"}, on_log=log.append)
    assert (error.subtype, SECRET in "".join(log)) == ("step_failed", True)
    for path in (each for each in own.home.rglob("*") if each.is_file() and not each.is_symlink()):
        assert SECRET.encode() not in path.read_bytes(), path


def test_a_server_that_has_lost_a_builds_secrets_stores_none_of_its_output(own, context):
    own.client.images.import_([busybox_root()], "busybox:1")
    command = "echo begun; sleep 0.3; cat /run/secrets/a; touch /dev/shm/said; sleep 60"
    (context / "Dockerfile").write_text(f"FROM busybox:1\nRUN --mount=type=secret,id=a {command}")

    def crash(text):
        if text.startswith("begun"):
            [step] = own.client.list()
            [guest] = own.launcher_of(step).children()
            own.kill_server()
            eventually(Path(f"/proc/{guest.pid}/root/dev/shm/said").exists)
            boxes.append(step.id)

    boxes = []
    error = refusal(own.client.images.build, context, "a:1", secrets={"a": SECRET}, on_log=crash)
    assert error.subtype == "build_interrupted"
    eventually(lambda: own.client.list() == [])
    [process] = own.json("process", "list", *boxes)[1]["data"]["items"]
    assert own.cli("process", "logs", *boxes, process["process_id"]).stdout == "*" * len(f"begun\n{SECRET}")


@on_each_backend
def test_the_newer_flags_of_copy_and_onbuild_and_inspect(place, context):
    text = """FROM scratch AS base
ONBUILD COPY --link --chmod=u=rwx,go=rX a.txt src/deep /modes/
ONBUILD COPY <<END /deferred
$WHEN
END
ENV WHEN=later
COPY --parents a.txt **/*.py /all/
COPY --parents --exclude=**/*.md src/./deep /pivot/
COPY --exclude=*.pyc --exclude=deep src /less/
FROM base
ONBUILD USER next
ENTRYPOINT ["run"]
CMD now
HEALTHCHECK --interval=1m30s --retries=2 CMD ["check"]
EXPOSE 443 80 53/udp
LABEL a=b
VOLUME /data
"""
    image, _ = build(place, context, text)
    found = added(place, "app:1", below=0)
    copied = "all/a.txt all/src/b.py all/src/deep/c.py deferred less/b.py modes/a.txt modes/c.py modes/d.md"
    assert sorted(texts(found)) == [*copied.split(), "pivot/deep/c.py"]
    assert (found["modes/a.txt"][1].mode, found["deferred"][0]) == (0o744, "later\n")

    details = place.client.images.inspect("app:1")
    assert (details.entrypoint, details.cmd, details.onbuild) == (["run"], ["/bin/sh", "-c", "now"], ["USER next"])
    assert (details.ports, details.labels, details.volumes) == (["53/udp", "80/tcp", "443/tcp"], {"a": "b"}, ["/data"])
    check = details.healthcheck
    assert (check.test, check.interval, check.retries, check.timeout) == (["CMD", "check"], 90, 2, None)
    assert (details.digest, len(details.layers), details.env["WHEN"]) == (image.digest, 5, "later")
    assert 'entrypoint   ["run"]' in place.cli("image", "inspect", "app:1").stdout
    assert place.json("image", "inspect", "app:1")[1]["data"] == json.loads(details.model_dump_json())
    assert place.client.images.inspect("busybox:1").workdir is None
    assert refusal(place.client.images.inspect, "localhost:1/none").subtype == "image_not_found"
    assert build(place, context, "FROM app:1", "next:1")[0].user == "next"
    assert place.client.images.inspect("next:1").onbuild == []


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("COPY missing /", "is not in the context"),
        ("RUN --mount=source=missing,target=/a true", "is not in the context"),
        ("RUN --mount=source=a.txt,target=/etc/hosts true", "needs /etc/hosts itself"),
        ("ENV A=${B:?}", "it must be set"),
        ("COPY --chmod=$B- --from=7 a /", "no stage 7"),
        ("COPY --from=busybox:1 --exclude=" + "*" * 2000 + " a /", "is no pattern"),
        ("ADD https://a.invalid/a /", "build with --allow a.invalid:443"),
    ],
)
@on_each_backend
def test_a_refusal_comes_before_the_first_step(place, context, line, said):
    (context / "Dockerfile").write_text(f"FROM busybox:1\nRUN echo first\n{line}")
    error = refusal(place.client.images.build, context, "no:1", on_log=(log := []).append)
    assert (error.details["line"], said in error.message, log) == (3, True, []), error


def test_too_many_layers_are_refused_before_the_first(shared, context):
    error = refusal(build, shared, context, "FROM scratch\n" + "COPY a.txt /\n" * 121)
    assert (error.details["line"], "more than 120 layers; join" in error.message) == (122, True)


class LeftError(Exception):
    pass


@on_each_backend
def test_builds_at_the_same_time_run_a_step_once_and_outlive_the_one_that_leaves(place, context):
    text = "FROM busybox:1\nRUN echo begun; until test -e /dev/shm/go; do sleep 0.05; echo .; done; test -s /dev/shm/go"
    (context / "Dockerfile").write_text(text)

    def together(count, go, *, first_leaves):
        begun, waiting, leaving, logs = threading.Semaphore(0), set(), threading.Event(), []

        def one(number):
            def on_log(text):
                logs.append(text)
                if text.startswith("begun"):
                    begun.release()
                if "waiting for another build" in text:
                    waiting.add(number)
                if not number and leaving.is_set():
                    raise LeftError

            return place.client.images.build(context, f"same:{number % 2}", on_log=on_log).digest

        with ThreadPoolExecutor(count) as pool:
            first = pool.submit(one, 0)
            assert begun.acquire(timeout=30)
            others = [pool.submit(one, number) for number in range(1, count)]
            eventually(lambda: len(waiting) == count - 1)
            if first_leaves:
                leaving.set()
                assert isinstance(first.exception(30), LeftError)
                assert begun.acquire(timeout=30)
            [step] = place.client.list()
            place.client.connect(step.id).files.write("/dev/shm/go", go)
        return others, sum(text.startswith("begun") for text in logs)

    failed, runs = together(4, "", first_leaves=False)
    assert ({each.exception().message for each in failed}, runs) == (
        {"Dockerfile line 2, RUN: it exited with code 1"},
        1,
    )
    built, runs = together(12, "yes", first_leaves=True)
    assert (len({each.result() for each in built}), runs) == (1, 2)
