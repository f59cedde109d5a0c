"""The JSON documents of an image, in their OCI and Docker forms, which differ only in media types."""

import hashlib
from collections.abc import Sequence
from typing import Annotated, TypeVar

from pydantic import Field, ValidationError

from sandyard.model.base import Bounded, Model
from sandyard.model.image import DIGEST, ImageError
from sandyard.model.sizes import TooManyValuesError, load_json
from sandyard.model.units import MIB
from sandyard.model.validation import describe_problem, normalize_arch

MAX_DOCUMENT = 8 * MIB
MAX_LAYERS = 256
MEDIA_TYPES = (
    "application/vnd.oci.image.index.v1+json",
    "application/vnd.oci.image.manifest.v1+json",
    "application/vnd.docker.distribution.manifest.list.v2+json",
    "application/vnd.docker.distribution.manifest.v2+json",
)

_MOST_VALUES = 500_000  # a config that exposes every port has 400,000

_M = TypeVar("_M", bound=Model)
Digest = Annotated[str, Field(pattern=f"^{DIGEST}$")]


class Platform(Bounded):
    os: str = "linux"
    architecture: str = ""
    variant: str | None = None

    def runs_on(self, arch: str) -> bool:
        return self.os in ("linux", "") and normalize_arch(self.architecture) == arch

    def __str__(self) -> str:
        return "/".join(filter(None, [self.os, self.architecture, self.variant]))[:60]


class Descriptor(Bounded):
    digest: Digest
    size: int = Field(ge=0)
    media_type: str = Field(default="", alias="mediaType")
    platform: Platform | None = None
    annotations: dict[str, str] | None = None


class Manifest(Bounded):
    """The manifest of one image, with `config` and `layers`, or an index of several, with `manifests`."""

    manifests: list[Descriptor] | None = Field(default=None, fail_fast=True)
    config: Descriptor | None = None
    layers: list[Descriptor] | None = Field(default=None, max_length=MAX_LAYERS, fail_fast=True)


class Settings(Bounded):
    env: list[str] | None = Field(default=None, alias="Env")
    user: str | None = Field(default=None, alias="User", max_length=129, pattern="^[^\\x00]*$")
    workdir: str | None = Field(default=None, alias="WorkingDir", max_length=4000, pattern="^[^\\x00]*$")


class RootFs(Bounded):
    diff_ids: list[Digest] | None = None


class Config(Platform):
    config: Settings | None = None
    rootfs: RootFs


def digest_of(data: bytes) -> str:
    return f"sha256:{hashlib.sha256(data).hexdigest()}"


def check_digest(manifest: bytes, wanted: str | None) -> None:
    if wanted and digest_of(manifest) != wanted:
        raise ImageError("corrupt", f"manifest {wanted} does not match its digest")


def new_config(architecture: str, settings: object, diff_ids: Sequence[object]) -> dict[str, object]:
    rootfs = {"type": "layers", "diff_ids": diff_ids}
    return {"architecture": architecture, "os": "linux", "config": settings, "rootfs": rootfs}


def read(model: type[_M], data: bytes, what: str) -> _M:
    try:
        return model.model_validate(load_json(data, _MOST_VALUES))
    except TooManyValuesError as error:
        raise ImageError("unsupported", f"its {what} {error}") from None
    except ValidationError as error:
        raise ImageError("corrupt", f"its {what} is malformed ({describe_problem(error.errors()[0])})") from None
    except (ValueError, RecursionError):
        raise ImageError("corrupt", f"its {what} is not JSON") from None


def wrong_architecture(offered: list[Platform], arch: str) -> ImageError:
    names = ", ".join(sorted({str(platform) for platform in offered if platform.os != "unknown"})[:12]) or "nothing"
    return ImageError("wrong_architecture", f"it is built for {names}, and {arch} is needed; use a build for that")


def choose(index: list[Descriptor], arch: str) -> Descriptor:
    """Pick the most basic variant that runs on `arch`. An entry with no platform may be a further index."""
    fitting = [entry for entry in index if entry.platform and entry.platform.runs_on(arch)]
    fitting.sort(key=lambda entry: (entry.platform and entry.platform.variant) or "")
    for entry in fitting + [entry for entry in index if not entry.platform]:
        return entry
    raise wrong_architecture([entry.platform for entry in index if entry.platform], arch)
