"""Starts the stack of a task that was written for Docker Compose."""

import asyncio
from collections.abc import Callable, Mapping
from typing import Unpack

from sandyard import AsyncClient, AsyncStack
from sandyard.client.stack_requests import UpOptions, building, dockerfile_of
from sandyard.compose.plan import StackPlan
from sandyard.compose.project import Project
from sandyard.integrations.building import Build, Builder
from sandyard.integrations.containers import give_head_start
from sandyard.model.catalog import BuildOptions


async def build_images(
    builder: Builder,
    client: AsyncClient,
    plan: StackPlan,
    name_for: Callable[[object], str],
    on_log: Callable[[str], object] | None = None,
    *,
    confirm: bool = False,
    **usual: Unpack[BuildOptions],
) -> dict[str, str]:
    """Return the image of each service that is built, or that names the image of one that is.

    `name_for` gives an image its name, from what sets it apart.
    """
    images, by_stated_name = {}, {}
    for name, service in plan.services.items():
        if stated := service.build:
            options = usual | stated.options
            args, target = options.get("build_args") or {}, options.get("target")
            image_name = name_for((name, stated.context, stated.dockerfile, args, target))
            with dockerfile_of(stated) as file, building(name):
                build = Build(stated.context, file, args, target, on_log)
                images[name] = await builder.image(client, image_name, build, confirm=confirm, **options)
            by_stated_name[stated.name] = images[name]
    named = {name: by_stated_name.get(service.fields["image"]) for name, service in plan.services.items()}
    return {name: image for name, image in named.items() if image} | images


async def start_stack(
    client: AsyncClient, project: Project, built: Mapping[str, str], **options: Unpack[UpOptions]
) -> AsyncStack:
    """Start it with no forwarded port, since trials side by side would all ask for the same ones."""
    options |= {"images": built, "ports": "none", "binds": "either"}
    return await client.stacks.up(project, **options)


async def give_head_starts(stack: AsyncStack) -> None:
    ends = await asyncio.gather(*map(give_head_start, stack.values()), return_exceptions=True)
    for error in filter(None, ends):
        raise error
