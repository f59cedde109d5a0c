"""Finds the image that a sandbox starts from, and pulls it if it is not here."""

from sandyard.server.control.catalog.image_search import ImageFinder
from sandyard.server.node.hooks.base import CreateSpec, Hook


class ImageHook(Hook):
    def __init__(self, finder: ImageFinder) -> None:
        self._finder = finder

    async def before_create(self, spec: CreateSpec) -> None:
        assert spec.record.placement
        spec.image = await self._finder.image(spec.search, spec.record.placement, spec.holds)
