"""Nothing that a release offered is taken away or narrowed; and each guard is shown to notice when it is."""

import copy
import importlib.util
import json
import sys

import pytest

from sandyard.cli.main import ROOT
from sandyard.tasks import task_schema
from support.releases import RELEASES, openapi
from support.surfaces import breaks, of_command_line, of_openapi, of_python, of_schema

each_release = pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)


def recorded(release, name):
    return json.loads((release / name).read_text())


@each_release
def test_the_http_api(release, shared):
    assert breaks(of_openapi(recorded(release, "openapi.json")), of_openapi(openapi(shared))) == []


@each_release
def test_the_command_line(release):
    assert breaks(recorded(release, "cli.json"), of_command_line(ROOT)) == []


@each_release
def test_the_sdk(release):
    assert breaks(recorded(release, "sdk.json"), of_python()) == []


@each_release
def test_the_task_file(release):
    assert breaks(of_schema("task", recorded(release, "task.schema.json")), of_schema("task", task_schema())) == []


def test_the_tables_reach_what_is_not_exported_by_name():
    names = "Files.upload > exclude", "AsyncKeys.create > role", "Client.create > ttl", "Cost.amount", "Step.status"
    assert {*names, "SandyardError.code", "Sandbox.id", "Client.__init__ > url"} <= of_python().keys()
    assert {"sandyard run > --upload", "sandyard files write > argument 2"} <= of_command_line(ROOT).keys()


def assert_verdict(found, expected):
    """None expects no break."""
    assert any(expected in line for line in found) if expected else found == [], found


PROGRAM = """
import enum
from typing import Annotated, Literal, TypedDict, Unpack
import pydantic
from sandyard.cli.options import Group
from sandyard.cli.parser import Argument, Flag, Option

__all__ = ["Box", "Failure"]

class Failure(OSError): ...

class State(enum.StrEnum):
    READY = "ready"

class Info(pydantic.BaseModel):
    state: State
    size: int

class Options(TypedDict, total=False):
    ttl: int | str

class Files:
    def read(self, path: str, user: str | None = None, *, mode: Literal["a", "b"] = "a") -> Info: ...

class Box:
    def __init__(self) -> None:
        self.files = Files()
    def fork(self, names: list[str], **options: Unpack[Options]) -> None: ...
    def __enter__(self): ...

app = Group("")

@app.command("stop")
def stop(): ...

@app.command("run")
def run(
    image: Annotated[str, Argument("IMAGE")],
    tag: Annotated[str, Argument("TAG")] = "latest",
    count: Annotated[int, Option("N", "", "--count", "-n", maximum=9)] = 1,
    env: Annotated[list[str] | None, Option("KEY", "")] = None,
    wait: Annotated[bool, Flag("")] = True,
): ...
"""


@pytest.mark.parametrize(
    ("was", "now", "expected"),
    [
        ('"Box", "Failure"', '"Box"', "program.Failure: is gone"),
        ("(OSError)", "(Exception)", "Failure is a OSError: is gone"),
        ("def read", "def load", "Files.read: is gone"),
        ("def read", "async def read", "its kind is async"),
        ("self.files", "self.disk", "Box.files: is gone"),
        ("__enter__", "_enter", "Box.__enter__: is gone"),
        ("user: str", "who: str", "user: is gone"),
        ("user: str | None = None, *,", "*, user: str | None = None,", "its position is None"),
        ("path: str, user", "path: str, size: int = 0, user", "its position is 2, not 1"),
        ("user: str | None = None", "user: str | None", "user: is now required"),
        ("*, mode", "*, size: int, mode", "size: is new, and required"),
        ('= "a")', '= "b")', "has the default 'b'"),
        ('["a", "b"]', '["a"]', 'no longer takes ="b"'),
        ("ttl: int | str", "ttl: int", "ttl: no longer takes str"),
        ("names: list[str]", "names: list[int]", "no longer takes list/str"),
        ("    size: int\n", "", "Info.size: is gone"),
        ("    size: int\n", "    size: int | None\n", "can now be None"),
        ('"ready"', '"up"', "its value is up"),
        ('"stop")', '"halt")', "sandyard stop: is gone"),
        ('"--count", "-n"', '"--count"', "-n: is gone"),
        ("=9)] = 1", "=9)] = 2", "--count: has the default 2"),
        ("maximum=9", "maximum=5", "has a tighter maximum"),
        ("env: Annotated[list[str]", "env: Annotated[str", "its number is None, not many"),
        ("image: Annotated[str", "image: Annotated[int", "argument 1: no longer takes"),
        (' = "latest"', "", "argument 2: is now required"),
        ("tag:", "zone: Annotated[str, Option('', '')], tag:", "--zone: is new, and required"),
        ('bool, Flag("")] = True', 'str, Option("", "")] = "yes"', "its form is a flag with a value"),
        ("*, mode", "*, size: int = 0, mode", None),
        ('Literal["a", "b"]', "str", None),
        ("names: list[str]", "names: list[str | int] | None = None", None),
        ("    size: int\n", "    size: int\n    name: str\n", None),
        ('"ready"', '"ready"\n    NEW = "new"', None),
        ("class Files:", "class Files:\n    def write(self, path: str) -> None: ...", None),
        ("] = True,", "] = True, zone: Annotated[str, Option('', '')] = '',", None),
        ("maximum=9", "maximum=99", None),
        (
            "def stop(): ...",
            "def stop(): ...\n@app.command('pause')\ndef pause(name: Annotated[str, Argument('')]): ...",
            None,
        ),
    ],
)
def test_a_change_to_a_program(tmp_path, monkeypatch, was, now, expected):
    def surface(name, text):
        (file := tmp_path / name).write_text(text)
        spec = importlib.util.spec_from_file_location("program", file)
        monkeypatch.setitem(sys.modules, "program", module := importlib.util.module_from_spec(spec))
        spec.loader.exec_module(module)
        return of_python(module) | of_command_line(module.app)

    assert PROGRAM.count(was) == 1
    assert_verdict(breaks(surface("old.py", PROGRAM), surface("new.py", PROGRAM.replace(was, now))), expected)


CREATE, LIST = ("paths", "/v1/sandboxes", "post"), ("paths", "/v1/sandboxes", "get")
REQUEST, INFO = (("components", "schemas", name) for name in ("SandboxRequest", "SandboxInfo"))
GONE = object()


@pytest.mark.parametrize(
    ("place", "value", "expected"),
    [
        (CREATE, GONE, "POST /v1/sandboxes: is gone"),
        ((*LIST, "x-permission"), "admin", "its permission is admin"),
        ((*LIST, "parameters", 0), GONE, "GET /v1/sandboxes > query"),
        ((*LIST, "parameters", 0, "required"), True, "is now required"),
        ((*LIST, "responses", "200"), GONE, "200: is gone"),
        ((*REQUEST, "properties", "name"), GONE, "name: is gone"),
        ((*REQUEST, "required"), ["name"], "name: is now required"),
        ((*REQUEST, "properties", "name"), {"type": "string"}, "no longer takes null"),
        ((*REQUEST, "properties", "name", "maxLength"), 3, "has a tighter maxLength"),
        ((*REQUEST, "properties", "retain", "default"), 1, "retain: has the default 1"),
        ((*REQUEST, "properties", "on_expiry", "enum"), ["delete"], 'no longer takes ="stop"'),
        ((*INFO, "properties", "state"), GONE, "state: is gone"),
        ((*INFO, "properties", "state"), {"type": "integer"}, "can now be integer"),
        ((*INFO, "required"), [], "can now be missing"),
        (("paths", "/v1/new"), {"get": {"responses": {}}}, None),
        ((*REQUEST, "properties", "new"), {"properties": {"inner": {}}, "required": ["inner"]}, None),
        ((*REQUEST, "properties", "on_expiry", "enum"), ["delete", "stop", "new"], None),
        ((*INFO, "properties", "new"), {"type": "string"}, None),
        ((*LIST, "description"), "other words", None),
    ],
)
def test_a_change_to_the_http_api(place, value, expected):
    old = recorded(RELEASES[0], "openapi.json")
    old["paths"] = {"/v1/sandboxes": old["paths"]["/v1/sandboxes"]}
    holder = new = copy.deepcopy(old)
    for key in place[:-1]:
        holder = holder[key]
    if value is GONE:
        del holder[place[-1]]
    else:
        holder[place[-1]] = value
    assert_verdict(breaks(of_openapi(old), of_openapi(new)), expected)


@pytest.mark.parametrize(("key", "expected"), [("retain", "its default retain is 1"), ("new", None)])
def test_a_change_to_the_task_files_default_request(key, expected):
    new = copy.deepcopy(old := recorded(RELEASES[0], "task.schema.json"))
    new["properties"]["sandbox"]["default"][key] = 1
    assert_verdict(breaks(of_schema("task", old), of_schema("task", new)), expected)
