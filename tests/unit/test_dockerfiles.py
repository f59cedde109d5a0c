"""Reading a Dockerfile: its variables against bash, its modes against chmod, and whatever else it may hold."""

import os
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sandyard.model.errors import SandyardError
from sandyard.server.node.builds import dockerfile, modes, steps, words
from sandyard.server.node.builds.remotes import Download, Repository
from sandyard.server.node.builds.settings import Budget, Settings
from support.harness import refusal


def steps_of(text):
    settings, found = Settings({}, {}, {}, Budget()), []
    for each in dockerfile.read(f"FROM a\n{text}")[1][0].steps:
        with each.blamed():
            found.append(steps.step_of(each, settings))
    return found


def test_every_form_of_a_variable_gives_what_bash_does():
    patterns = "a", "*", "a*", "*a", "?", "*.*", "b?", "a*b*", "\\*", "x", "*b*a", "\\/"
    forms = [f"${{V{how}{each}}}" for how in ("#", "##", "%", "%%") for each in ("", *patterns)]
    forms += [f"${{V{how}{each}/=}}" for how in ("/", "//") for each in patterns] + ["${V/a}", "${V//a}"]
    forms += [f"${{{name}{how}w$V}}" for name in "VU" for how in ("-", ":-", "+", ":+")] + ["${V#${V%?}}"]
    for value in ("a.b.a.ba", "*ab/a", "a"):
        script = "printf '%s\\n' " + " ".join(f'"{form}"' for form in forms)
        theirs = subprocess.check_output(["bash", "-c", script], env={"V": value}, text=True).splitlines()
        ours = [words.expand(form, {"V": value}, "\\", Budget().characters) for form in forms]
        assert dict(zip(forms, ours, strict=True)) == dict(zip(forms, theirs, strict=True))


def test_symbolic_modes_give_what_chmod_does(tmp_path):
    texts = "u=rwx,go=rx", "+x", "a-w", "u+s,o+t", "g=u", "go=", "a=rX", "u=rw-r+X", "ug+w,o=g", "=r", "0640"
    (file := tmp_path / "file").touch()
    for text in texts:
        for path, mode in ((file, 0o640), (file, 0o4751), (tmp_path, 0o700)):
            path.chmod(mode)
            subprocess.run(["chmod", "--", text, path], check=True, umask=0)
            theirs = os.stat(path).st_mode & 0o7777
            tmp_path.chmod(0o700)
            assert modes.changed(mode, modes.check(text), is_folder=path.is_dir()) == theirs, (text, mode)


def test_an_onbuild_keeps_its_here_document_and_a_here_document_its_onbuild():
    text = "FROM a\nonbuild RUN <<A\nONBUILD  COPY x $((1 << 2))\nA\nRUN <<B\nONBUILD RUN x\nB"
    deferred, run = dockerfile.read(text)[1][0].steps
    assert deferred.text == "RUN <<A\nONBUILD  COPY x $((1 << 2))\nA"
    assert (run.line, run.documents[0].text) == (5, "ONBUILD RUN x\n")


def test_a_source_is_a_file_a_download_or_a_repository():
    sources = "https://a.test/x.git#v1:docs", "git://a.test/x?branch=b&keep-git-dir", "https://a.test/x.tgz", "x.git"
    assert steps_of(f"ADD {' '.join(sources)} /to/")[0].sources == [
        Repository("https://a.test/x.git", "v1", "docs"),
        Repository("git://a.test/x", "refs/heads/b", keeps_git_folder=True),
        Download("https://a.test/x.tgz", None),
        "x.git",
    ]


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("RUN --mount=type=cahce,target=/a x", "did you mean 'cache'?"),
        ("RUN --mount=type=cache x", "needs target=PATH"),
        ("RUN --mount=type=bind,target=/a,uid=1 x", "takes no 'uid'"),
        ("RUN --mount=type=cache,target=/a,mode=9 x", "an octal number"),
        ("RUN --mount=type=cache,target=/a,sharing=all x", "shared, private or locked"),
        ("RUN --mount=type=tmpfs,target=/proc/1 x", "needs /proc/1 itself"),
        ("RUN --mount=target=.. x", "needs / itself"),
        ("RUN --mount=type=secret x", "needs id=NAME"),
        ("RUN --mount=type=secret,id=a,env= x", "name of a variable"),
        ("RUN --mount=type=ssh,required x", "a build has none"),
        ("RUN --network=bridge x", "default, none or host"),
        ("RUN --security=insecure x", "always runs in a sandbox"),
        ("COPY --chmod=u=q a b", "--chmod takes"),
        ("COPY --chmod=17777 a b", "--chmod takes"),
        ("COPY --link=maybe a b", "true or false"),
        ("COPY --chown=a --chown=b a b", "given twice"),
        ("COPY --from a b", "needs a value"),
        ("COPY https://a.test/a b", "use ADD"),
        ("COPY a <<B\nB", "before the destination"),
        ("ADD --checksum=sha256:12 https://a.test/a b", "64 hex digits"),
        ("ADD --checksum=12 a b", "exactly one source"),
        ("ADD git@a.test:a.git b", "use the repository's https:// address"),
        ("ADD https://a.test/a.git?branch=a#b b", "one branch, tag or commit"),
        ("ADD https://me:word@[::1/a b", "'https://[::1/a' is no http"),
        ("USER ${B:?set B}", "B: set B"),
        ("HEALTHCHECK --retries=x CMD a", "whole number"),
    ],
)
def test_a_wrong_flag_or_source_is_refused_with_its_fix(line, said):
    error = refusal(steps_of, line)
    assert (error.details["line"], said in error.message) == (2, True), error


def test_directives():
    head = "# syntax=docker.io/docker/dockerfile:1.7-labs\n#check=skip=A,B; error=true\n# escape=`\n"
    assert dockerfile.read(head + "FROM `\n a")[1][0].base == "a"
    assert "only docker/dockerfile" in refusal(dockerfile.read, "# syntax=acme/other\nFROM a").message
    assert "skip=RULES" in refusal(dockerfile.read, "# check=all\nFROM a").message
    assert "only one escape" in refusal(dockerfile.read, "# escape=`\n# escape=`\nFROM a").message
    assert dockerfile.read("# a comment\n# syntax=acme/other\nFROM a")[1][0].base == "a"


NAMES = "RUN COPY ADD ENV ARG LABEL ONBUILD HEALTHCHECK EXPOSE VOLUME CMD SHELL USER WORKDIR"
PIECES = """<<A <<-A <<'A' A " ' \\ $ ${ } ${A / # % * :- = , [ ] [] "a" ( $(( --mount= --mount=type=secret, type=cache
    target=/a id= env= --chmod= --exclude= --checksum= --parents https:// git:// a.git ? @ : 1 . CMD RUN \ud800 \xb2"""
lines = st.builds(
    "{} {}\n".format,
    st.sampled_from(NAMES.split()),
    st.lists(st.sampled_from([*PIECES.split(), *" " * 12, "\t", "\nA\n"]), max_size=8).map("".join),
)


@given(st.lists(lines, min_size=10, max_size=10))
def test_any_text_is_read_or_refused_by_line(texts):
    def outcome(text):
        try:
            return bool(steps_of(text))
        except SandyardError as error:
            return error.subtype == "dockerfile" and error.details["line"] >= 2

    assert [text for text in texts if not outcome(text)] == []
