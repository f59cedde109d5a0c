"""The OpenAPI document is complete enough to read, and to generate a client from."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from sandyard.model.subtypes import meanings
from sandyard.server.api.openapi import document
from sandyard.server.api.v1.table import TABLES
from support.folders import folder
from support.harness import Served
from support.node import node_path, packages_of

JS = Path(__file__).parent / "js"
NOT_JSON = {"application/octet-stream", "application/x-tar", "application/vnd.sandyard.tree", "text/plain"}


@pytest.fixture(scope="module")
def api():
    return document(TABLES)


def operations_of(api):
    return [operation for methods in api["paths"].values() for operation in methods.values()]


def is_sentence(text):
    return bool(re.fullmatch(r"[A-Z`]\S*( \S+)+\.", " ".join(text.split())))


def test_every_operation_has_a_name_of_its_own_and_a_sentence(api):
    operations = operations_of(api)
    assert len({each["operationId"] for each in operations}) == len(operations) > 90
    assert [each["operationId"] for each in operations if not is_sentence(each.get("summary", ""))] == []


def test_every_answer_is_typed(api):
    def resolved(schema):
        return api["components"]["schemas"][schema["$ref"].rpartition("/")[2]]

    for operation in operations_of(api):
        name = operation["operationId"]
        assert [status[0] for status in operation["responses"]] == ["2", "4", "5"], name
        for response in operation["responses"].values():
            [(media_type, content)] = response["content"].items()
            assert is_sentence(response["description"]), name
            if media_type == "application/json":
                assert resolved(content["schema"])["properties"], name
            elif media_type == "application/x-ndjson":
                lines = [*map(resolved, content["schema"]["anyOf"])]
                assert all("type" in line["required"] for line in lines), name
                assert len({line["properties"]["type"]["const"] for line in lines}) == len(lines), name
            else:
                assert (media_type in NOT_JSON, content["schema"]["type"]) == (True, "string"), name


def test_every_schema_subtype_and_capability_is_described(api):
    schemas = api["components"]["schemas"]
    assert [name for name, schema in schemas.items() if not is_sentence(schema.get("description", ""))] == []
    subtypes = schemas["ErrorSubtype"]["oneOf"]
    assert [each["const"] for each in subtypes if is_sentence(each["description"])] == [*meanings()]
    assert [name for name, field in schemas["Capabilities"]["properties"].items() if not field.get("description")] == []


@pytest.mark.engines
@pytest.mark.timeout(600)  # the first run installs Node.js and the packages
def test_a_generated_typescript_client_does_a_whole_job(own, scratch):
    work = Path(shutil.copytree(JS, scratch / "client"))
    (work / "node_modules").symlink_to(packages_of(JS / "package.json") / "node_modules")
    project = folder(scratch / "project", {"numbers": "3 4\n"})
    with Served(own) as server:
        env = server.env(server.client()) | {"PATH": node_path()}

        def run(*command):
            done = subprocess.run(command, cwd=work, env=env, capture_output=True, text=True, check=False)
            assert done.returncode == 0, done.stdout + done.stderr
            return done.stdout

        run("tar", "-czf", "project.tar.gz", "-C", project, ".")
        run("node", "generate.js")
        run("node_modules/.bin/tsc", "--strict", "--target", "es2022", "--module", "nodenext", "client.ts")
        assert json.loads(run("node", "client.js")) == {
            "state": "ready",
            "output": "3 4\n",
            "exit_code": 3,
            "printed": "adding\n",
            "value": "7",
            "status": "ok",
            "is_missing": True,
            "cleanup": "confirmed",
        }
