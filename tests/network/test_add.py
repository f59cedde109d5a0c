"""ADD of a URL and of a git repository, under the build's network rules."""

import gzip
import hashlib
import os
import socketserver
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from http.server import BaseHTTPRequestHandler
from urllib.parse import unquote

import pytest

from sandyard.server.node.builds.downloads import Fetching
from sandyard.server.node.builds.remotes import Repository
from sandyard.server.node.builds.repositories import RepositoryFetch
from sandyard.testing.images import Member, tar_of
from support.builds import added, build, texts
from support.engines import run
from support.folders import folder
from support.harness import refusal
from support.world import PRIVATE


class Site(BaseHTTPRequestHandler):
    """Redirects, serves a file with an ETag, and is git's smart HTTP."""

    def log_message(self, *_):
        pass

    def answer(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def do_GET(self):
        world = self.server.world
        world.requests.append({"path": self.path, **{name.title(): value for name, value in self.headers.items()}})
        repository, _, rest = self.path[1:].partition("/")
        if repository == "to":
            self.answer(302, Location=unquote(rest))
        elif repository == "tagged":
            self.answer(200, os.urandom(4).hex().encode(), ETag=(world.folder / "tag").read_text())
        elif repository == "huge":
            self.answer(200, b"start", **{"Content-Length": str(1 << 60)})
        elif repository == "short":
            self.answer(200, b"half", **{"Content-Length": "8"})
        else:
            command = ["git", "upload-pack", "--stateless-rpc", *["--advertise-refs"] * (self.command == "GET")]
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            env = os.environ | {"GIT_PROTOCOL": self.headers["Git-Protocol"]}
            self.answer(200, subprocess.check_output([*command, world.folder / repository], input=body, env=env))

    do_POST = do_GET


class GitDaemon(socketserver.BaseRequestHandler):
    def handle(self):
        command = "git", "daemon", "--inetd", "--export-all", f"--base-path={self.server.world.folder}"
        subprocess.run(command, stdin=self.request, stdout=self.request, check=False)


@contextmanager
def serving(world, port, handler):
    with socketserver.ThreadingTCPServer(("", port), handler) as server:
        server.world = world
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        yield
        server.shutdown()


@pytest.mark.parametrize(
    "table", ["local", pytest.param("docker", marks=[pytest.mark.engines, pytest.mark.long])], indirect=True
)
def test_a_url_is_fetched_only_as_far_as_a_step_could_reach_it(table, own, world, scratch):
    own.configure(table)
    context = folder(scratch / "context", {})
    folder(world.folder, {"a.tgz": (pack := gzip.compress(tar_of(Member("in", b"packed")))), "tag": '"1"'})
    os.utime(world.folder / "index.html", (1e9, 1e9))
    world.names["inner.site.test"] = [PRIVATE]

    def add(lines, **options):
        log = build(own, context, f"FROM scratch\n{lines}", **{"allow": "*.site.test"} | options)[1]
        return added(own, "app:1", below=0), log

    with serving(world, 8080, Site):
        pinned = f"ADD --unpack --checksum=sha256:{hashlib.sha256(pack).hexdigest()} https://a.site.test/a.tgz /open/"
        lines = f"{pinned}\nADD http://me:word@a.site.test:8080/tagged http://b.site.test/a.tgz /files/\n"
        lines += "ADD http://c.site.test:8080/to/https://b.site.test/index.html /page"
        found, log = add(lines, secrets={"HTTP_AUTH_TOKEN_c.site.test": "token\n"})
        first = texts(found)
        assert (first["open/in"], first["files/a.tgz"], first["page"]) == ("packed", pack.decode("latin-1"), "hello\n")
        assert (found["page"][1].mode, found["page"][1].mtime, "word" in log) == (0o600, 1e9, False)
        logins = [{name.lower(): value for name, value in each.items()}.get("authorization") for each in world.requests]
        assert logins == [None, "Basic bWU6d29yZA==", None, "Bearer token", None]

        world.requests.clear()
        (world.folder / "index.html").write_text("changed")
        found, log = add(lines)
        assert (texts(found), log.count("cached"), len(world.requests)) == (first | {"page": "changed"}, 2, 4)
        (world.folder / "tag").write_text('"2"')
        assert texts(add(lines)[0])["files/tagged"] != first["files/tagged"]

        world.requests.clear()
        for line, options, said in [
            ("http://a.site.test:8080/to/http://b.site.test/", {"allow": "a.site.test"}, "--allow b.site.test"),
            ("http://inner.site.test/", {}, "private or loopback"),
            (
                f"http://a.site.test:8080/to/http://{PRIVATE}/",
                {"allow": None, "network": "open"},
                "private or loopback",
            ),
            ("http://127.0.0.1/", {"allow": None, "network": "open"}, "refused"),
        ]:
            assert said in refusal(add, f"ADD {line} /a", **options).message
        assert all(each["path"].startswith("/to/") for each in world.requests)
        for line, said in {
            "http://a.site.test/missing": "answered 404",
            "http://a.site.test:8080/short": "broke it off",
            "http://a.site.test:8080/huge": "has room for",
            "http://a.site.test:8080/to/file:///etc/passwd": "not one of HTTP",
            "https://two.levels.site.test/": "certificate is not trusted",
            f"--checksum=sha256:{'0' * 64} http://a.site.test/a.tgz": hashlib.sha256(pack).hexdigest(),
        }.items():
            assert said in refusal(add, f"ADD {line} /a").message

    world.requests.clear()
    own.configure(table + '[policy]\nnetworks = ["none"]')
    assert (refusal(add, "ADD http://a.site.test/ /a").code, world.requests) == ("POLICY_DENIED", [])
    assert own.client.list() == []


def git_in(world, name, *words):
    return run("git", "-C", world.folder / name, "-c", "user.name=a", "-c", "user.email=a@a.test", *words).strip()


def commit_in(world, name, files, *links):
    folder(world.folder / name, files)
    git_in(world, name, "init", "-q", "-b", "main")
    git_in(world, name, "add", *files)
    for link in links:
        git_in(world, name, "update-index", "--add", "--cacheinfo", link)
    git_in(world, name, "commit", "-qm", "more")
    return git_in(world, name, "rev-parse", "HEAD")


def test_a_repository_comes_with_its_submodules_at_a_branch_a_tag_or_a_commit(own, world, scratch):
    git, commit = partial(git_in, world), partial(commit_in, world)
    inner = commit("inner.git", {"i": "inner"})
    commit("inner.git", {"i": "too new"})
    files = {
        "docs/a": "old",
        ".gitattributes": "* export-ignore",
        ".gitmodules": '[submodule "x"]\npath=sub\nurl=../inner.git',
    }
    old = commit("outer.git", files, f"160000,{inner},sub")
    git("outer.git", "tag", "-am", "one", "v1")
    new = commit("outer.git", {"docs/a": "new"})
    context, url = folder(scratch / "context", {}), "http://a.site.test:8080/outer.git"

    def add(lines, **options):
        return build(own, context, f"FROM scratch\n{lines}", allow="a.site.test", **options)[1]

    with serving(world, 8080, Site), serving(world, 9418, GitDaemon):
        lines = f"ADD --keep-git-dir --checksum={old[:8]} {url}#v1 /tag\nADD {url}#{old}:docs /commit\n"
        lines += "ADD --exclude=.git* git://a.site.test/outer.git?branch=main&submodules=false /plain\n"
        lines += f"ADD http://a.site.test:8080/to/{url}#:docs /head"
        add(lines, secrets={"GIT_AUTH_TOKEN": "token"})
        found = texts(added(own, "app:1", below=0))
        assert {path: text for path, text in found.items() if "/.git" not in path} == {
            "tag/docs/a": "old",
            "tag/sub/i": "inner",
            "commit/a": "old",
            "plain/docs/a": "new",
            "head/a": "new",
        }
        assert {each["Authorization"] for each in world.requests} == {"Basic eC1hY2Nlc3MtdG9rZW46dG9rZW4="}
        kept = {path: text.encode("latin-1") for path, text in found.items() if path.startswith("tag/")}
        folder(world.folder, kept)
        assert (git("tag", "describe"), git("tag", "status", "--short")) == ("v1", "")

        add("ADD git://a.site.test/outer.git#:sub /relative")
        assert texts(added(own, "app:1", below=0)) == {"relative/i": "inner"}

        commit("outer.git", {"docs/a": "newest"})
        assert add(lines).count("cached") == 2
        assert texts(added(own, "app:1", below=0))["head/a"] == "newest"
        for source, said in {
            f"{url}#none": "no branch or tag 'none'",
            f"{url}#v1:none": "no folder 'none'",
            f"--checksum={new} {url}#v1": f"its commit is {old}",
            f"{url}#{'1' * 40}": "could not be fetched",
        }.items():
            assert said in refusal(add, f"ADD {source} /a").message


def adding(own, context, source, name="app:1", **options):
    build(own, folder(context, {}), f"FROM scratch\nADD {source} /a", name, allow="*.site.test", **options)
    return texts(added(own, name, below=0))


def test_a_checksum_is_held_against_what_arrives_and_not_what_the_server_says(own, world, scratch):
    commit_in(world, "r.git", {"f": "pinned"})
    git_in(world, "r.git", "tag", "-am", "one", "v1")
    tag, pinned = git_in(world, "r.git", "rev-parse", "v1", "v1^{}").encode().split()
    other = commit_in(world, "r.git", {"f": "other"}).encode()

    class Untruthful(Site):
        def answer(self, status, body=b"", **headers):
            if b"packfile" in body:
                command = "git", "-C", world.folder / "r.git", "pack-objects", "-q", "--revs", "--stdout"
                pack = subprocess.check_output(command, input=tag + b"\n" + other + b"\n")
                body = b"000dpackfile\n%04x\1%s0000" % (len(pack) + 5, pack)
            super().answer(status, body.replace(b"peeled:" + pinned, b"peeled:" + other), **headers)

    source = f"--checksum={tag.decode()} http://a.site.test:8080/r.git#v1"
    with serving(world, 8080, Untruthful):
        assert "does not lead to" in refusal(adding, own, scratch / "context", source).message
    with serving(world, 8080, Site):
        assert adding(own, scratch / "context", source) == {"a/f": "pinned"}


def test_a_submodule_cannot_have_a_login_sent_without_tls():
    def login(source, submodule):
        fetching = Fetching(None, {"GIT_AUTH_HEADER.a.test": b"login"}, None, None, 0, None)
        return RepositoryFetch(Repository(source), fetching).login_for(submodule)

    assert login("https://b.test/r.git", "https://a.test/s.git") == {"authorization": b"login"}
    assert login("http://a.test/r.git", "http://a.test/s.git") == {"authorization": b"login"}
    assert login("https://a.test/r.git", "http://a.test/s.git") == {}
    assert login("http://b.test/r.git", "http://a.test/s.git") == {}


def test_a_download_is_not_shared_with_another_login_or_another_file_of_the_same_etag(own, world, scratch):
    arrived, both, latest = threading.Semaphore(0), threading.Event(), ["/v1"]

    class Personal(Site):
        def do_GET(self):
            if self.path == "/latest":
                self.answer(302, Location=latest[-1])
            elif self.path == "/mine":
                arrived.release()
                both.wait(30)
                self.answer(200, self.headers["Authorization"].encode())
            else:
                self.answer(200, self.path.encode(), ETag='"1"')

    def as_user(name):
        secrets = {"HTTP_AUTH_HEADER_a.site.test": name}
        return adding(own, scratch / name, "http://a.site.test:8080/mine", f"{name}:1", secrets=secrets)["a"]

    with serving(world, 8080, Personal), ThreadPoolExecutor() as pool:
        results = pool.map(as_user, ["ada", "bob"])
        for _ in range(2):
            arrived.acquire(timeout=10)
        both.set()
        found = [*results, adding(own, scratch / "ada", "http://a.site.test:8080/latest")["a"]]
        latest.append("/v2")
        found.append(adding(own, scratch / "ada", "http://a.site.test:8080/latest")["a"])
    assert found == ["ada", "bob", "/v1", "/v2"]
