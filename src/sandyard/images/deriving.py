"""Makes a new image from another image's layers, one more layer, and a config."""

import json
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from sandyard.images.blobs import Blobs
from sandyard.images.manifests import MAX_DOCUMENT, digest_of, new_config
from sandyard.model.image import Image, ImageError, Layer, variables_of, workdir_of
from sandyard.model.startup import Startup
from sandyard.model.validation import go_arch

MOST_LAYERS = 120  # Docker runs no more
MOST_OVER_BASE = 48  # these cannot be merged


def nothing(arch: str, over: str | None = None) -> Image:
    return Image(digest="", config_digest="", arch=arch, layers=[], env={}, user="0", workdir="", over=over)


def settings_of(image: Image, blobs: Blobs) -> dict[str, Any]:
    """Return the `config` object within the image's config blob."""
    stated = json.loads(blobs.path(image.config_digest).read_bytes()).get("config") if image.config_digest else None
    return {key: value for key, value in (stated or {}).items() if value and key != "Image"}


def startup_of(image: Image, blobs: Blobs) -> Startup:
    try:
        return Startup.read(settings_of(image, blobs))
    except ValueError as error:
        raise ImageError("corrupt", f"its image cannot be started: {error}") from None


async def derive(
    blobs: Blobs, parent: Image, layer: Path | None, settings: Mapping[str, Any], holds: ExitStack
) -> Image:
    """Return `parent` with `layer` on top and new `settings`. The same inputs give the same digest."""
    layers = [*parent.layers]
    if layer:
        if len(layers) >= (most := MOST_OVER_BASE if parent.over else MOST_LAYERS):
            raise ImageError("unsupported", f"it would have more than {most} layers; start from one with fewer")
        digest, size = await blobs.adopt(layer, holds)
        layers.append(Layer(digest=digest, diff_id=digest, size=size, unpacked_size=size))
    config = new_config(go_arch(parent.arch), settings, [each.diff_id for each in layers])
    with blobs.scratch() as path:
        if path.write_bytes(json.dumps(config, sort_keys=True).encode()) > MAX_DOCUMENT:
            raise ImageError("unsupported", "its config would be larger than 8 MiB")
        config_digest, config_size = await blobs.adopt(path, holds)
    return Image(
        digest=digest_of(json.dumps([config_digest, parent.over]).encode()),
        config_digest=config_digest,
        config_size=config_size,
        arch=parent.arch,
        layers=layers,
        env=variables_of(settings.get("Env")),
        user=settings.get("User") or "0",
        workdir=workdir_of(settings.get("WorkingDir")),
        over=parent.over,
    )
