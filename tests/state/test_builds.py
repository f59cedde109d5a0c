"""Builds, and the same Dockerfiles under real `docker build`."""

import gzip
import json
import os
import subprocess
import sys
import tarfile

import pytest

from sandyard.client.context import open_context
from sandyard.images.archives import zstd
from sandyard.server.node.builds import dockerfile
from sandyard.testing.images import Member, tar_of
from sandyard.testing.target import eventually
from support.builds import build
from support.engines import busybox_root, run
from support.folders import folder
from support.harness import refusal
from support.images import files_in

DOCKERFILES = {
    "files": r"""
FROM busybox:1
WORKDIR /app
WORKDIR sub/../deep
COPY a.txt .
COPY a.txt renamed
COPY ["with space", "*.txt", "/many/"]
COPY --chown=ada:staff src /owned/by/ada
COPY --chown=7 --chmod=600 src/b.py /seven
ADD pack.tgz plain.gz /added/
RUN mkdir -m 1777 /open && ln -s /open /link && ln a.txt hard && rm /bin/yes && mkdir /gone && touch /gone/old
COPY a.txt /link
COPY link.txt /followed
RUN rm -r /gone && mkdir /gone && touch /gone/new
COPY . /all
USER ada
WORKDIR /hers
RUN id -u > id; pwd >> id
""",
    "words": r"""# a comment
ARG TAG=1
ARG UNUSED=outer
from busybox:${TAG}
ARG TAG
ENV GIVEN=earlier
ARG GIVEN=default
WORKDIR /removed
RUN rmdir /removed
ENV A=1 B="two words" C=three\ words D='$A' \
# within
    E=${A:-unset} F="${MISSING:-fall back}"

ENV G $A and "$B" ${B:+set}${MISSING:+not} \$A
ENV A=2 PATH=/opt/bin:$PATH H=$A
LABEL one=1 "with space"="$GIVEN"
EXPOSE 80 53/UDP 8000-8001
VOLUME ["/data", "/more"]
STOPSIGNAL SIGINT
HEALTHCHECK --interval=5s --retries=2 CMD echo fine
MAINTAINER nobody
RUN echo "$TAG $GIVEN [$UNUSED] $A" \

    > /seen
SHELL ["/bin/sh", "-ec"]
RUN ["sh", "-c", "echo '$A' $A >> /seen"]
CMD echo $A
ENTRYPOINT ["env"]
""",
    "stages": """\ufeffFROM busybox:1 AS base\r
ENV FROM_BASE=1\r
CMD ["inherited"]\r
RUN mkdir -p /out/lib && echo built > /out/lib/a && ln /out/lib/a /out/b && chown 5:6 /out/b && ln -s lib/a /out/c\r
FROM localhost:1/never:1 AS unused\r
FROM base AS more\r
RUN echo more > /out/more\r
FROM scratch AS small\r
COPY --from=more /out /\r
COPY --from=busybox:1 /etc/passwd /etc/\r
FROM base\r
COPY --from=small / /small\r
COPY --from=0 /out/c /followed\r
ENTRYPOINT run it\r
""",
    "mounts": r"""
FROM busybox:1 AS tools
RUN mkdir -p /seed /var/cache /usr/lib && echo seeded > /seed/s && touch /usr/lib/hidden && ln -s usr/lib /lib
ENV https_proxy=own
ONBUILD COPY --chmod=640 a.txt /deferred
ONBUILD ARG GIVEN
FROM tools
ARG TARGETPLATFORM
ARG BUILDARCH
WORKDIR /app
RUN --mount=target=. --mount=type=tmpfs,target=/lib --mount=from=tools,source=/seed/s,target=/file \
    --mount=type=cache,target=/var/cache/c,uid=5,gid=6,mode=700 --mount=type=ssh \
    find . /usr/lib | sort > /out; cat /file >> /out; stat -c '%u %g %a' /var/cache/c >> /out; \
    touch /lib/x /var/cache/c/x; \
    echo $GIVEN $TARGETPLATFORM $BUILDARCH $https_proxy $HTTPS_PROXY $SSH_AUTH_SOCK >> /out
RUN --mount=type=cache,target=/var/cache/c,uid=5,gid=6,mode=700 --mount=type=secret,id=absent,target=/absent \
    --mount=type=secret,id=a,target=/a --mount=target=/rw,rw \
    ls /var/cache/c /absent /a >> /out; stat -Lc '%u %a' /a >> /out; wc -c < /a >> /out; rm /rw/a.txt
ONBUILD RUN later
""",
    "escape": "# escape=`\nFROM scratch\nENV A=c:\\dir `\n  B=`$x\nCOPY src/ /\n",
}


@pytest.fixture
def context(scratch):
    pack = gzip.compress(tar_of(Member("in/pack", b"packed", 0o640)))
    files = {
        "a.txt": "a",
        "with space": "s",
        "src/b.py": "b",
        "src/b.pyc": "",
        "pack.tgz": pack,
        "plain.gz": gzip.compress(b"x"),
    }
    files |= {
        "logs/old": "",
        "logs/keep": "",
        "cache/all": "",
        "src/logs": "",
        "top.md": "",
        "src/a.key": "",
        "src/y1": "",
        "src/deep.md": "",
    }
    files[".dockerignore"] = (
        "# no\r\n**/*.pyc\r\nlogs\r\n!logs/keep\r\n./cache/\r\n*.md\r\nsrc/[x-z]?\r\nDockerfile\r\n"
    )
    made = folder(scratch / "context", files)
    (made / "link.txt").symlink_to("a.txt")
    (made / "src/b.py").chmod(0o751)
    (made / "src/empty").mkdir()
    return made


def as_run(docker, name):
    """An image's files and config, as Docker sees them."""
    container, files = docker.docker("create", name, "x").strip(), {}
    docker.docker("export", "-o", path := docker.state / "exported.tar", container)
    docker.docker("rm", "-v", container)
    with tarfile.open(path) as archive:
        for each in archive:
            data = archive.extractfile(each).read() if each.isreg() else each.linkname
            files[each.name] = each.type, each.mode, each.uid, each.gid, data
    config = json.loads(docker.docker("image", "inspect", name))[0]["Config"]
    return files, {key: value for key, value in config.items() if value and key not in ("Image", "ArgsEscaped")}


@pytest.mark.engines
@pytest.mark.parametrize("name", DOCKERFILES)
def test_the_same_files_and_config_as_docker_build(place, docker, context, scratch, name):
    (context / "Dockerfile").write_text(DOCKERFILES[name], newline="")
    (scratch / "root.tar").write_bytes(busybox_root(users=True))
    docker.docker("import", scratch / "root.tar", "busybox:1")
    try:
        arguments = {"GIVEN": "given", "https_proxy": "http://proxy.invalid"}
        flags = [f"--build-arg={key}={value}" for key, value in arguments.items()]
        build = "build", "--network", "none", *flags, f"--secret=id=a,src={context}/a.txt", "-t", "theirs:1", context
        # Debian's own client, which needs no plug-in for BuildKit.
        run(
            "/usr/bin/docker",
            "-H",
            docker.host,
            *build,
            env=os.environ | {"DOCKER_BUILDKIT": "1", "DOCKER_CONFIG": str(scratch)},
        )
        place.client.images.build(context, "ours:1", build_args=arguments, secrets={"a": context / "a.txt"})
        place.client.images.export("ours:1", scratch / "ours.tar")
        docker.docker("load", "-i", scratch / "ours.tar")
        (files, config), (their_files, their_config) = as_run(docker, "ours:1"), as_run(docker, "theirs:1")
        assert config == their_config
        for left_behind in ("rw", "var/cache/c") if name == "mounts" else ():  # later BuildKits remove these too
            their_files.pop(left_behind, None)
        assert {
            path: (files.get(path), their_files.get(path))
            for path in files | their_files
            if files.get(path) != their_files.get(path)
        } == {}
    finally:
        docker.docker("rmi", "-f", "busybox:1", "ours:1", "theirs:1")
        docker.docker("builder", "prune", "--force")  # its cache mounts
        for volume in place.client.volumes.list():
            place.client.volumes.delete(volume.name)


def test_only_the_steps_after_a_change_run_again(place, context):
    text = "FROM busybox:1\nRUN echo one; cat /proc/sys/kernel/random/uuid > /id\nARG A\nCOPY src /src\nRUN echo two $A"
    first, log = build(place, context, text)
    assert ("\none\n" in log, "cached" in log) == (True, False)
    os.utime(context / "src/b.py", (1, 1))
    (context / "a.txt").write_text("not copied")
    again, log = build(place, context, text)
    assert (again.digest, log.count("cached")) == (first.digest, 3)
    assert build(place, context, text, build_args={"A": "x"})[1].endswith(
        "cached\n[stage 0 5/5] RUN echo two $A\ntwo x\n"
    )
    (context / "src/b.py").write_text("changed")
    assert build(place, context, text)[1].count("cached") == 1
    assert build(place, context, text, allow="a.invalid")[1].count("cached") == 0
    assert build(place, context, text, no_cache=True)[1].count("cached") == 0
    assert place.client.list() == []


def test_a_failed_step_names_its_line_and_is_not_run_twice(place, context):
    text = "FROM busybox:1\nRUN echo why; exit 7"
    for _ in range(2):
        error = refusal(build, place, context, text, "failed:1", request_id="failing")
        assert (error.details["line"], error.details["exit_code"], error.details["output"]) == (2, 7, "why\n")
    assert len(place.client.list(labels={"sandyard.build": "failing"}, include_ended=True)) == 1
    assert "failed:1" not in [image.name for image in place.client.images.list()]


def test_a_log_streams_and_a_reader_who_leaves_ends_the_build(place, context):
    def leave(text):
        if text == "begun\n":
            raise KeyboardInterrupt

    (context / "Dockerfile").write_text("FROM busybox:1\nRUN echo begun; sleep 600")
    with pytest.raises(KeyboardInterrupt):
        place.client.images.build(context, "left:1", on_log=leave, request_id="left")
    eventually(lambda: place.client.list() == [])
    assert refusal(place.client.images.build, context, "left:1", request_id="left").subtype == "build_interrupted"


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("ONBUILD RUNN true", "ONBUILD: RUNN: this is not supported"),
        ("ONBUILD ONBUILD RUN true", "ONBUILD: ONBUILD: ONBUILD cannot follow"),
        ("ONBUILD FROM a", "ONBUILD: ONBUILD takes one instruction"),
        ("RUNN true", "RUNN: this is not supported"),
        ("RUN --device=gpu true", "RUN: --device is not supported"),
        ("COPY --linked a b", "COPY: --linked is not supported; did you mean 'link'?"),
        ("RUN cat <<EOF\nnot an instruction", "RUN: its here-document has no end"),
        ("RUN cat << EOF > /f\nhello\n EOF", "RUN: its here-document has no end"),
        ("WORKDIR", "WORKDIR: it needs an argument"),
        ("FROM a b", "FROM: write FROM IMAGE"),
    ],
)
def test_what_is_not_supported_is_refused_by_name_and_line(line, said):
    assert f"line 4, {said}" in refusal(dockerfile.read, f"FROM a\nRUN b \\\n  c\n{line}").message


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("COPY ../../../etc/hostname /", "is not in the context"),
        ("COPY outside /", "is not in the context"),
        ("COPY logs/old /", ".dockerignore"),
        ("COPY a.txt src /one", "end with /"),
        ("COPY --chown=nobody a.txt /", "/etc/passwd"),
        ("COPY --from=3 a /", "no stage 3"),
        ("ENV A", "NAME=VALUE"),
        ('ENV A="open', "closing"),
        ("ENV A=${B^c}", "are supported"),
        ("EXPOSE http", "no port"),
    ],
)
def test_a_step_that_cannot_be_done_says_why(shared, context, line, said):
    (context / "outside").symlink_to("/etc/hostname")
    error = refusal(build, shared, context, f"FROM scratch\n{line}")
    assert (error.code, error.details["line"], said in error.message) == ("INVALID_ARGUMENT", 2, True), error


def test_a_stage_that_is_not_an_earlier_one_is_never_taken_for_an_image(own, context):
    own.configure('[policy]\nimages = ["none:*"]')  # so that no registry is asked if it is
    for source, said in {
        "own": "stage own cannot use itself",
        "OWN": "for the image, write own:latest",
        "${UNSET:-own}": "cannot use itself",
        "1": "stage 1 cannot use itself",
        "later": "no stage later before this one",
        "-1": "no stage -1",
    }.items():
        text = f"FROM scratch\nFROM scratch AS own\nCOPY --from={source} a /\nFROM own AS later"
        error = refusal(build, own, context, text)
        assert (error.code, error.details["line"], said in error.message) == ("INVALID_ARGUMENT", 3, True), error


def test_a_stage_may_have_the_name_of_its_image_and_add_unpacks_zstd_after_a_skippable_frame(own, context):
    own.client.images.import_([busybox_root()], "busybox:latest")
    (context / "a.zst").write_bytes(b"\x50\x2a\x4d\x18\0\0\0\0" + zstd.compress(tar_of(Member("packed", b"a"))))
    build(own, context, "FROM busybox AS busybox\nADD a.zst /\nFROM scratch\nCOPY --from=00 /packed /")
    assert files_in(own.client, "app:1") == ["packed"]


def test_two_stars_before_a_suffix_reach_every_folder_as_in_later_dockers(context):
    folder(context, {"Dockerfile": "", ".dockerignore": "**.key"})
    sent = [item.path for item in open_context(context, None)[1].survey()]
    assert ("src/b.py" in sent, "src/a.key" in sent) == (True, False)


def test_a_doubled_escape_ends_its_line():
    [stage] = dockerfile.read("FROM a\nRUN echo x\\\\\nRUN echo $((1 << N))")[1]
    assert [step.text for step in stage.steps] == ["echo x\\\\", "echo $((1 << N))"]


def test_a_build_is_under_the_policy_and_the_quota(own, context):
    own.client.images.import_([busybox_root()], "busybox:1")
    own.configure('[policy]\nimages = ["other:*"]')
    assert refusal(build, own, context, "FROM busybox:1").code == "POLICY_DENIED"
    own.configure('[policy]\nnetworks = ["none"]\nmax_ttl = "1m"')
    assert refusal(build, own, context, "FROM busybox:1\nRUN true", network="open").code == "POLICY_DENIED"
    build(own, context, "FROM busybox:1\nRUN true")
    own.configure("[tenants.default]\nmax_templates = 2")
    assert refusal(build, own, context, "FROM scratch", "more:1").code == "QUOTA_EXCEEDED"


def test_a_context_is_read_the_same_in_any_locale_and_however_it_was_saved(tmp_path):
    files = {"caf\xe9.key": "", "de\u0301ja\u0300.key": "", "kept": "", ".dockerignore": ""}
    context = folder(tmp_path / "context", files)
    (context / ".dockerignore").write_bytes("cafe\u0301.key\rd\xe9j\xe0.*\r.*\rDockerfile".encode())
    (context / "Dockerfile").write_bytes(b"# first\rFROM scratch\r")
    script = "from sandyard.client.context import *; a, b = open_context('.', None); print([a], len(b.survey()))"
    plain = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    said = subprocess.check_output([sys.executable, "-c", script], cwd=context, env=plain, text=True)
    assert said == "['# first\\nFROM scratch\\n'] 1\n"
    (context / ".dockerignore").write_bytes("*.key".encode("utf-16-le"))
    assert "save it as UTF-8" in refusal(open_context, context, None).message
