"""Starts the stack of an Inspect sample that declares a Compose file or a `ComposeConfig`."""

import json
import logging
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import anyio.to_thread
from pydantic import BaseModel

from sandyard import AsyncClient, AsyncStack
from sandyard.compose.plan import StackPlan
from sandyard.compose.project import Project, Text
from sandyard.compose.reading import read_project
from sandyard.compose.translating import plan_stack
from sandyard.integrations.building import Builder, image_name
from sandyard.integrations.inspect_config import SandyardConfig
from sandyard.integrations.stacks import build_images, start_stack
from sandyard.model.errors import invalid
from sandyard.model.stack import StackOptions

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Composed:
    """A sample's project, and the name of the service that `sandbox()` gives."""

    project: Project
    plan: StackPlan
    default: str

    @classmethod
    async def read(cls, source: Path | BaseModel, metadata: Mapping[str, object]) -> "Composed":
        return await anyio.to_thread.run_sync(cls._read, source, metadata)

    @classmethod
    def _read(cls, source: Path | BaseModel, metadata: Mapping[str, object]) -> "Composed":
        of_sample = {f"SAMPLE_METADATA_{key.replace(' ', '_').upper()}": str(value) for key, value in metadata.items()}
        if isinstance(source, Path):
            document: Path | Text = source
        else:
            stated = source.model_dump(mode="json", by_alias=True, exclude_none=True)
            document = Text("the ComposeConfig", json.dumps(stated, indent=1, ensure_ascii=False))
        project = read_project([document], name="inspect", variables={**os.environ, **of_sample})
        plan = plan_stack(project, "copy")
        marked = [name for name in plan.services if project.config["services"][name].get("x-default")]
        if not marked and "default" not in plan.services:
            advice = "name one `default`, or give one `x-default: true`"
            raise invalid(f"{project.where('services')}: no service is the default; {advice}", "bad_config")
        return cls(project, plan, marked[-1] if marked else "default")

    async def start(
        self, builder: Builder, client: AsyncClient, task_name: str, settings: SandyardConfig, request: dict[str, Any]
    ) -> AsyncStack:
        """As on Docker, a service has the open network unless its file, or else the config, says otherwise."""
        for key in sorted(request.keys() - StackOptions.__annotations__.keys() - {"confirm"}):
            raise invalid(f"the config's `{key}` does not apply to a stack; state it in the Compose file", "bad_config")
        for name, service in self.plan.services.items():
            if self.project.config["services"][name].get("x-local") and not service.build:
                await client.images.inspect(service.fields["image"])  # which raises, where a start would pull

        def name_for(identity: object) -> str:
            return image_name("inspect", task_name, (identity, settings.build_options))

        async def get_images() -> dict[str, str]:
            options = settings.build_options
            return await build_images(
                builder, client, self.plan, name_for, _log.info, confirm=settings.confirm, **options
            )

        is_cut_off = all(service.fields.get("isolated") for service in self.plan.services.values())
        network = {} if is_cut_off or request.keys() & {"network", "allow"} else {"network": "open"}
        options: dict[str, Any] = request | network | {"on_warning": _log.info}
        return await builder.start(get_images, lambda images: start_stack(client, self.project, images, **options))
