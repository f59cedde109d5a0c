"""Every size is checked before the work that it drives. Each trial runs under a cap on memory and processor time."""

import importlib
import json
import os
import pkgutil
import resource
import subprocess
import traceback
from pathlib import Path

import httpx2
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import BaseModel, ValidationError

import sandyard
from sandyard import SandyardError
from sandyard.client.context import open_context
from sandyard.client.sending import TreeUpload
from sandyard.images import manifests
from sandyard.model.base import Bounded, holds_a_model
from sandyard.model.money import Price
from sandyard.model.request import SandboxRequest
from sandyard.model.sizes import Limit, TooManyValuesError, limit_of, load_json
from sandyard.model.validation import parse
from sandyard.server.api.e2b.requests import Egress
from sandyard.server.api.operation import Operations
from sandyard.server.control.settings import E2bSettings
from sandyard.server.node.builds import dockerfile, views
from sandyard.server.node.builds.settings import Budget, Settings
from sandyard.tasks import plan
from sandyard.testing.images import Member, tar_of
from support.harness import refusal
from support.tasks import task

MEMORY, SECONDS = 200 << 20, 20


def capped(work):
    """Return the message of its refusal, or else its result as text. It runs in a child, which the caps can end."""
    reader, writer = os.pipe()
    if not (child := os.fork()):
        try:
            most = psutil.Process().memory_info().vms + MEMORY
            resource.setrlimit(resource.RLIMIT_AS, (most, most))
            resource.setrlimit(resource.RLIMIT_CPU, (SECONDS, SECONDS))
            said = str(work())
        except (SandyardError, ValueError) as error:
            said = str(error)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os.write(writer, said[:4000].encode())
        os._exit(0)
    os.close(writer)
    with open(reader) as answer:
        said = answer.read()
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 0
    return said


def server_modules():
    skipped = ".inside", ".migrations", "__main__", ".integrations", ".testing", ".cli", ".backends"
    names = (each.name for each in pkgutil.walk_packages(sandyard.__path__, "sandyard."))
    return [importlib.import_module(name) for name in names if not any(part in name for part in skipped)]


def descendants(kind):
    return {each for child in kind.__subclasses__() for each in (child, *descendants(child))}


def models_in(kind):
    if isinstance(kind, type) and issubclass(kind, BaseModel):
        return {kind}.union(*(models_in(field.annotation) for field in kind.model_fields.values()))
    return set().union(*map(models_in, getattr(kind, "__args__", ())))


def test_every_body_of_every_route_is_bounded():
    tables = [value for module in server_modules() for value in vars(module).values() if isinstance(value, Operations)]
    operations = [operation for table in tables for operation in table.rows]
    bodies = {model for operation in operations if operation.inputs.body for model in models_in(operation.inputs.body)}
    nested = {model for outer in descendants(Bounded) for model in models_in(outer)}
    assert len(bodies) > 25
    assert [model for model in bodies | nested if not issubclass(model, Bounded)] == []


def test_every_field_of_every_input_refuses_too_much_with_one_error():
    server_modules()
    long_list, long_map, long_text = [0] * 50_001, dict.fromkeys(map(str, range(50_001))), "a" * ((32 << 20) + 1)

    too_much = long_list, long_map, long_text, [long_text], {"a": long_text}

    def unbounded():
        for model in descendants(Bounded):
            for name, field in model.model_fields.items():
                for value in () if holds_a_model(field) else too_much:
                    try:
                        model.model_validate({field.alias or name: value})
                        yield model, name
                    except ValidationError as error:
                        if error.error_count() > 1 or "the limit is" not in error.errors()[0]["msg"]:
                            yield model, name

    assert capped(lambda: set(unbounded())) == "set()"
    assert limit_of(SandboxRequest.model_fields["allow"]).entries == 256
    assert limit_of(SandboxRequest.model_fields["task_id"]) == Limit()


json_values = st.recursive(st.text('a\\",[{', max_size=4), lambda inner: st.lists(inner, min_size=1, max_size=3))


@given(json_values, st.sampled_from(["utf-8", "utf-16"]))
def test_json_values_are_counted_exactly_whatever_strings_hold(value, encoding):
    def count(part):
        return sum(1 + count(each) for each in part) if isinstance(part, list) else 0

    data, most = json.dumps([value, 0]).encode(encoding), count([value, 0])
    assert load_json(data, most) == [value, 0]
    with pytest.raises(TooManyValuesError):
        load_json(data, most - 1)


def settings_of(text):
    budget = Budget()
    for stage in dockerfile.read(text)[1]:
        settings = Settings({}, {}, {}, budget)
        for step in stage.steps:
            settings.words(step) if step.name == "COPY" else settings.apply(step)
    return len(json.dumps(settings.config))


WIDE = "FROM a\nARG A=" + "x" * 100_000 + "\n"
DOCKERFILES = {
    "ranges": ("FROM a\nEXPOSE" + " 1-65535" * 200, "limit of 200,000 exposed ports"),
    "ranges in stages": ("FROM a\nEXPOSE 1-65535\n" * 100, "limit of 200,000 exposed ports"),
    "doubling": ("FROM a\nARG A=x\n" + "ARG A=$A$A\n" * 60, "longer than 1 MiB"),
    "many labels": (WIDE + "LABEL" + "".join(f" {n}=$A" for n in range(10_000)), "characters from variables"),
    "many variables": (WIDE + "ENV" + "".join(f" A{n}=$A" for n in range(50)), "characters in variables"),
    "unused defaults": (WIDE + "USER ${A:+}" + "${B:+$A$A$A}" * 10_000, "characters from variables"),
    "many words": ("FROM a\nCOPY" + " ." * 100_000, "the limit is 4,096"),
    "many stages": ("FROM a\n" * 1000, "limit of 128 stages"),
    "a wide directive": ("# syntax=a" + " " * 200_000 + "b\nFROM a", "only docker/dockerfile"),
    "stars": (WIDE + "USER ${A##" + "*x" * 100 + "y}", "the limit is 129"),
    "replacing": (WIDE + "USER ${A//x/$A}", "characters from variables"),
    "nesting": ("FROM a\nUSER " + "${A:-" * 40_000, "nested too deeply"),
    "brackets": ("FROM a\nRUN " + "[" * 200_000, "nested too deeply"),
    "many documents": ("FROM a\nRUN" + " <<A" * 60_000, "has no end"),
    "many flags": ("FROM a\nRUN" + " --a" * 60_000, "--a is not supported"),
}


@pytest.mark.parametrize("name", DOCKERFILES)
def test_a_dockerfile(name):
    text, words = DOCKERFILES[name]
    assert words in capped(lambda: settings_of(text))


def test_every_port_can_still_be_exposed():
    assert int(capped(lambda: settings_of("FROM a\nEXPOSE 1-65535 1-65535/udp"))) > 2_000_000


def test_a_copy_through_links_that_lead_back(tmp_path):
    (tmp_path / "layer").write_bytes(tar_of(*(Member(name, link=".") for name in "abcdefgh")))
    (view := views.View()).add_archive(tmp_path / "layer")
    assert "limit of 100,000 paths" in capped(lambda: view.matching("*/" * 30, Budget().names.spend))


@pytest.fixture
def context(tmp_path):
    (deep := tmp_path.joinpath(*["a"] * 60)).mkdir(parents=True)
    for path in (deep / ("a" * 200), tmp_path / ("a" * 200), tmp_path / ("a" * 199 + "b"), tmp_path / "Dockerfile"):
        path.touch()
    return tmp_path


def files_of(tree):
    return sorted(item.path[-2:] for item in tree.survey() if item.type == "file")


@pytest.mark.parametrize("pattern", ["*a" * 12 + "*b", "**/*a" * 30 + "/**/c\n*b", "*?" * 100 + "b"], ids=len)
def test_a_pattern_of_many_stars_is_matched(context, pattern):
    assert capped(lambda: files_of(TreeUpload(context, pattern.split(), None))) == "['aa', 'aa', 'le']"
    (context / ".dockerignore").write_text(pattern.replace("a**", "a/**"))
    assert capped(lambda: files_of(open_context(context, None)[1])) == "['aa', 'aa', 'le', 're']"


@pytest.mark.parametrize("text", ["a\n" * 100_000, "[" * 200_000, "a**" * 50 + "b"], ids=len)
def test_too_many_or_too_long_patterns(context, text):
    (context / ".dockerignore").write_text(text)
    assert "the limit is" in capped(lambda: open_context(context, None))


pattern_parts = st.lists(
    st.sampled_from(["a", "b", "*", "?", "/", "/**/", "[ab]", "[!a]", "\\a"]), min_size=1, max_size=4
)
git_patterns = st.builds(str.__add__, st.sampled_from(["", "", "!", "**/"]), pattern_parts.map("".join))


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    root = tmp_path_factory.mktemp("repository")
    for name in ("a/a/a", "a/a/b", "a/ab", "a/b/ba", "b", "ab/a", "ab/b/a", "ba"):
        (root / "tree" / name).parent.mkdir(parents=True, exist_ok=True)
        (root / "tree" / name).touch()
    subprocess.run(["git", "init", "-q", "--bare", root / "git"], check=True)
    return root


@given(st.lists(git_patterns.filter(lambda each: "//" not in each and "**" not in each.replace("**/", "")), max_size=3))
def test_exclude_leaves_out_what_git_does(repository, patterns):
    command = ["git", f"--git-dir={repository}/git", "--work-tree=.", "ls-files", "-o", *(f"-x{p}" for p in patterns)]
    listed = subprocess.run(command, cwd=repository / "tree", capture_output=True, text=True, check=True).stdout
    sent = TreeUpload(repository / "tree", patterns, None).survey()
    assert sorted(item.path for item in sent if item.type == "file") == sorted(listed.split())


def with_schema(schema):
    return json.dumps(task("true", artifacts=[{"path": "out", "schema": schema}]))


DRAFT_4 = "http://json-schema.org/draft-04/schema#"
TASK_FILES = {
    "long aliases.yaml": (f"a: &a {'x' * 500_000}\nb: [{'*a,' * 90_000}]", "limit of 8,388,608 characters"),
    "many merges.yaml": ("<<: [" + ",".join(f"{{k{n}: 1}}" for n in range(33_000)) + "]", "unknown key"),
    "blanks.toml": (" " * 1_000_000 + "x", "line 1"),
    "inline key.toml": ("x = {" + "a." * 500_000 + "a = 1}", "nested more than 32"),
    "quoted key.toml": ('"$".' * 200_000 + "a = 1", "nested more than 32"),
    "long names.toml": ("#" + f'."{"a" * 300}"' * 3000, "joined by dots"),
    "digits.yaml": (with_schema({"const": 0}).replace(": 0", ": " + "1" * 900_000 + "x"), "accepted"),
    "enum.json": (with_schema({"$schema": DRAFT_4, "enum": [[n] for n in range(40_000)]}), "limit of 1,000 entries"),
    "objects.json": (with_schema({"allOf": [{}] * 90_000}), "limit of 10,000 objects"),
    "anchors.json": (with_schema({"$defs": {"a": {"$anchor": "a"}}, "allOf": [{"$ref": "#a"}] * 2000}), "accepted"),
    "circles.json": (json.dumps(task("true", inputs=["*/" * 40 + "x"])), "limit of 100,000 paths"),
    "deep circles.json": (json.dumps(task("true", inputs=["**/" * 40 + "*.json"])), "accepted"),
    "deep artifact.json": (json.dumps(task("true", artifacts=["**/" * 40 + "x"])), "limit of 3 '**'"),
}


@pytest.mark.parametrize("name", TASK_FILES)
def test_a_task_file(tmp_path, name):
    text, words = TASK_FILES[name]
    (tmp_path / name).write_text(text)
    for link in range(40):
        (tmp_path / str(link)).symlink_to(".")
    assert words in capped(lambda: plan.load(tmp_path / name) and "accepted")


def test_a_task_from_a_program_with_shared_parts():
    part = ["x"]
    for _ in range(20):
        part = [part] * 10
    assert "limit of 100,000 values" in capped(lambda: plan.load(task("true", inputs=part)))


@pytest.mark.parametrize(
    ("model", "document"),
    [
        (manifests.Manifest, {"manifests": [{}] * 2_000_000}),
        (manifests.Manifest, {"manifests": [{}] * 200_000}),
        (manifests.Config, {"config": {"Env": [0] * 400_000}}),
    ],
)
def test_an_images_documents(model, document):
    data = json.dumps(document).encode()
    assert "limit" in capped(lambda: manifests.read(model, data, "document"))


def test_a_price_and_networks_with_holes():
    assert "decimal places" in capped(lambda: str(parse(Price, {"per_hour": "1e-999999999", "unit": "USD"})))
    egress = {"allowOut": [f"{n}.1.1.1" for n in range(256)], "denyOut": [f"{n}.0.0.0/8" for n in range(256)]}
    assert "limit of 256" in capped(lambda: parse(Egress, egress).setting(E2bSettings()))


def test_variables_count_together_with_those_of_their_snapshot(shared):
    with shared.client.create(env={f"A{n}": "" for n in range(4000)}) as wide:
        error = refusal(wide.fork, env={f"B{n}": "" for n in range(4000)})
    assert "8,000 variables; the limit is 4,096" in error.message


def test_a_server_refuses_large_requests_within_a_cap_on_its_memory(served, scratch):
    key, server = served.key().key, psutil.Process(served.process.pid)

    def post(path, body):
        headers = {"Authorization": f"Bearer {key}", "X-API-Key": key, "Content-Type": "application/json"}
        return httpx2.post(served.url + path, content=body, headers=headers, trust_env=False, timeout=60)

    def peak():
        return int(Path(f"/proc/{server.pid}/status").read_text().partition("VmHWM:")[2].split()[0]) << 10

    assert post("/sandboxes", '{"timeout": 0}').status_code == 400  # the E2B API is loaded at its first call
    before = peak()
    server.rlimit(resource.RLIMIT_DATA, (most := server.memory_info().data + 1000 * 2**20, most))
    for path, field in (("/v1/sandboxes", "allow"), ("/sandboxes", "volumeMounts")):
        for entries in ("0," * 800_000, "0," * 99_000, "[]," * 2_500_000):
            answer = post(path, f'{{"{field}": [{entries}0]}}')
            assert (answer.status_code, "limit" in answer.text) == (400, True), answer.text
    (scratch / "context").mkdir()
    (scratch / "context/Dockerfile").write_text("FROM scratch\nEXPOSE" + " 1-65535" * 200)
    assert "exposed ports" in refusal(served.client().images.build, scratch / "context", "ports:1").message
    assert peak() - before < 100 << 20
