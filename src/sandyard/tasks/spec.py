"""The models of a task file."""

import hashlib
import posixpath
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field, JsonValue, model_validator

from sandyard.documents.values import typed
from sandyard.model.base import Input, to_json, wrong_key
from sandyard.model.network import Allow, imply_restricted
from sandyard.model.process import CommandLine
from sandyard.model.request import Network, SandboxRequest
from sandyard.model.secrets import SecretNames
from sandyard.model.units import GIB, Duration, Size
from sandyard.model.validation import Environment, Label, SandboxPath, User

Format = Literal["json", "jsonl", "csv", "text", "bytes"]
Effects = Literal["none", "external"]

_MOST_DEEP_WILDCARDS = 3  # each multiplies the folders that are listed
_OTHER_NAMES = {"any": "bytes", "binary": "bytes", "ndjson": "jsonl", "txt": "text", "tsv": "csv"}


def _not_blank(text: str) -> str:
    if not text.strip():
        raise ValueError("it is empty")
    return text.strip()


def _has_command(command: str | list[str]) -> str | list[str]:
    if isinstance(command, str):
        _not_blank(command)
    elif command[0].startswith("-") or (len(command) == 1 and " " in command[0] and command[0][0] not in "./"):
        raise ValueError(f"a list is argv, and {command[0][:80]!r} is no program; for the shell, put it all in quotes")
    return command


def _as_list(value: object) -> object:
    return [value] if isinstance(value, str) else value


def _stays_below(path: str) -> str:
    if ".." in path.split("/"):
        raise ValueError(f"{path[:80]!r} has a '..' in it; write the path from the working folder, or from /")
    if path.split("/").count("**") > _MOST_DEEP_WILDCARDS:
        raise ValueError(f"{path[:80]!r} has more than the limit of {_MOST_DEEP_WILDCARDS} '**'; one matches any depth")
    return posixpath.normpath(path)


def _format(name: object) -> object:
    return _OTHER_NAMES.get(name.lower(), name.lower()) if isinstance(name, str) else name


def _schema(value: object) -> object:
    if not isinstance(value, str | dict):
        raise ValueError("give the path of a JSON Schema, or the schema itself")
    return value if isinstance(value, str) else typed(value)


Title = Annotated[Label, AfterValidator(_not_blank)]
Script = Annotated[CommandLine, AfterValidator(_has_command)]
Words = Annotated[list[str], BeforeValidator(_as_list, json_schema_input_type=str | list[str]), Field(max_length=1000)]


class _Part(Input):
    """A key that starts with `x-` is ignored, so that it can hold a YAML anchor."""

    model_config = ConfigDict(json_schema_extra={"patternProperties": {"^x-": {}}})

    @model_validator(mode="before")
    @classmethod
    def _leave_out_empty_and_extension_keys(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        ours = {key: value for key, value in data.items() if not str(key).startswith("x-")}
        return {key: value for key, value in ours.items() if value is not None or key not in cls.model_fields}


class InputSpec(_Part):
    """Local files to upload before the first stage."""

    source: SandboxPath = Field(alias="from", description="A file, a folder or a glob, beside the task file")
    to: SandboxPath | None = Field(
        default=None, description="Where it goes; by default the same path. For a glob, a folder"
    )
    exclude: Words = Field(default=[], description="Patterns to leave out, as in .gitignore")


class StageSpec(_Part):
    """A command that the task runs in its sandbox."""

    name: Title
    run: Script = Field(description="A string goes to the shell; a list is argv")
    timeout: Duration | None = None
    effects: Effects | None = Field(
        default=None, description="`external` is never run twice. By default `none`, or `external` if it has a network"
    )
    optional: bool = Field(default=False, description="If it fails, the task goes on, and is `partial`")
    cwd: SandboxPath | None = None
    env: Environment = {}
    user: User | None = None
    network: Network | None = Field(default=None, description="The stage's network; by default the sandbox's")
    allow: Allow = []
    secrets: SecretNames = Field(default=[], description="Secrets to set as variables, for this stage alone")

    @model_validator(mode="before")
    @classmethod
    def _fill_in_network(cls, data: Any) -> Any:
        return imply_restricted(data, "network")

    @property
    def definition(self) -> str:
        return hashlib.sha256(to_json([self.run, self.cwd, self.env, self.user], sort_keys=True).encode()).hexdigest()


class ArtifactSpec(_Part):
    """Files that the task must deliver, and how to verify them."""

    path: Annotated[SandboxPath, AfterValidator(_stays_below)] = Field(description="A file, a folder or a glob")
    format: Annotated[Format, BeforeValidator(_format)] | None = Field(
        default=None, description="What each file must parse as. By default `bytes`, or with a schema `json`"
    )
    json_schema: Annotated[str | dict[str, JsonValue], BeforeValidator(_schema)] | None = Field(
        default=None, alias="schema", description="A JSON Schema or its path; for jsonl and csv, that of each row"
    )
    check: Script | None = Field(default=None, description="A command that must exit 0 in the sandbox")
    optional: bool = Field(default=False, description="Without it the task is `partial`, not `failed`")
    max_size: Size = 10 * GIB

    @property
    def parses_as(self) -> Format:
        return self.format or ("bytes" if self.json_schema is None else "json")

    @model_validator(mode="after")
    def _check_schema_applies(self) -> Self:
        if self.json_schema is not None and self.format in ("text", "bytes"):
            raise wrong_key("schema", f"a schema needs the format json, jsonl or csv, not {self.format}")
        return self


class ComposeSpec(_Part):
    """A stack to bring up in place of one sandbox."""

    file: SandboxPath = Field(description="A Compose file, beside the task file")
    service: Title = Field(description="The service that gets the inputs, runs the stages and holds the artifacts")


def _with_service(value: object) -> object:
    if isinstance(value, str):
        raise ValueError("name the service that runs the stages too, as in {file: compose.yaml, service: app}")
    return value


def _short(key: str, kind: type[Input]) -> BeforeValidator:
    """Return a validator that accepts a plain string as the value of the one required key."""
    return BeforeValidator(
        lambda value: {key: value} if isinstance(value, str) else value, json_schema_input_type=str | kind
    )


def _without_ttl(request: object) -> object:
    for key in ("ttl", "timeout_seconds", "renew_ttl"):
        if isinstance(request, dict) and key in request:
            raise wrong_key(key, f"a task's sandbox lives for its budget; remove {key}, and set budget")
    return request


def _without_work(request: SandboxRequest) -> SandboxRequest:
    if request.writes_datasets:
        raise wrong_key("datasets", "a task delivers artifacts, and cannot write to a dataset; mount it with read")
    if request.mounts:
        raise wrong_key("mounts", "a task's sandbox gets no folder of the host; list the files under inputs")
    return request


class Task(_Part):
    """A task for `sandyard task run`."""

    editor_schema: str | None = Field(default=None, alias="$schema", exclude=True)
    name: Title
    deliverable: Annotated[str, Field(max_length=4000), AfterValidator(_not_blank)] = Field(
        description="What must come out, in words"
    )
    why: Annotated[str, Field(max_length=4000)] | None = Field(default=None, description="Why it needs a sandbox")
    sandbox: Annotated[SandboxRequest, BeforeValidator(_without_ttl), AfterValidator(_without_work)] = SandboxRequest()
    compose: Annotated[ComposeSpec | None, BeforeValidator(_with_service)] = None
    budget: Duration = Field(default=15 * 60.0, description="The time for everything, from set-up to cleanup")
    reserve: Duration | None = Field(default=None, description="The part of the budget for checks, export and cleanup")
    inputs: Annotated[
        list[Annotated[InputSpec, _short("from", InputSpec)]], BeforeValidator(_as_list), Field(max_length=1000)
    ] = []
    stages: list[StageSpec] = Field(max_length=200, fail_fast=True)
    artifacts: list[Annotated[ArtifactSpec, _short("path", ArtifactSpec)]] = Field(max_length=200, fail_fast=True)
    cleanup: Literal["delete", "stop"] = "delete"

    @property
    def reserved(self) -> float:
        """Return the reserve: by default a tenth of the budget, but at least 5s or a third of it, if that is less."""
        return self.reserve or max(self.budget / 10, min(5, self.budget / 3))


def task_schema() -> dict[str, Any]:
    """Return the JSON Schema of a task file, for editors."""
    schema = Task.model_json_schema()
    for key in ("ttl", "renew_ttl", "mounts"):
        del schema["$defs"]["SandboxRequest"]["properties"][key]
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema}
