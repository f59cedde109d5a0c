"""All that an image's config says."""

from collections.abc import Mapping
from typing import Any, Self

from pydantic import Field

from sandyard.model.base import Model
from sandyard.model.image import Image, ImageInfo


class ImageHealthcheck(Model):
    """An image's HEALTHCHECK. Its times are in seconds, and one that it does not state is null."""

    test: list[str] = Field(description="`CMD` and a command, `CMD-SHELL` and a script, or `NONE`")
    interval: float | None
    timeout: float | None
    start_period: float | None
    start_interval: float | None
    retries: int | None


class ImageLayer(Model):
    """One layer of an image."""

    digest: str = Field(description="The digest of its blob, which may be compressed")
    diff_id: str = Field(description="The digest of the tar archive in that blob")
    size: int = Field(description="The size of its blob, in bytes")
    unpacked_size: int


def _texts(value: object) -> list[str]:
    """Return a list's entries or a map's keys. Anyone can write a config, so any key may hold any JSON."""
    values = [value] if isinstance(value, str) else value if isinstance(value, list | dict) else []
    return [each for each in values if isinstance(each, str)]


def _healthcheck(stated: object) -> ImageHealthcheck | None:
    if not (isinstance(stated, dict) and (test := _texts(stated.get("Test")))):
        return None
    numbers = {key: value for key, value in stated.items() if type(value) is int and 0 < value < 1 << 63}
    seconds = {key: value / 1e9 for key, value in numbers.items()}
    return ImageHealthcheck(
        test=test,
        interval=seconds.get("Interval"),
        timeout=seconds.get("Timeout"),
        start_period=seconds.get("StartPeriod"),
        start_interval=seconds.get("StartInterval"),
        retries=numbers.get("Retries"),
    )


class ImageDetails(Model):
    """An image with its whole config. Of one that a provider keeps, only the user and the folder are known."""

    name: str
    digest: str
    arch: str
    source: str = Field(description="`pulled`, `imported`, `built` or `committed`")
    size: int
    entrypoint: list[str]
    cmd: list[str]
    healthcheck: ImageHealthcheck | None
    env: dict[str, str]
    user: str = Field(description="The user that commands run as by default")
    workdir: str | None = Field(description="Its WORKDIR, or null if it states none")
    ports: list[str] = Field(description="The ports that it exposes, as in 80/tcp")
    labels: dict[str, str]
    volumes: list[str]
    stop_signal: str | None
    shell: list[str] = Field(description="The shell of a RUN in a build on it; empty for the usual one")
    onbuild: list[str] = Field(description="The instructions that a build on it begins with")
    layers: list[ImageLayer] = Field(description="Its layers, the lowest first")

    @classmethod
    def of(cls, info: ImageInfo, image: Image, config: Mapping[str, Any]) -> Self:
        labels = config["Labels"] if isinstance(config.get("Labels"), dict) else {}
        return cls(
            **info.model_dump(include={"name", "digest", "arch", "source", "size", "env", "user"}),
            entrypoint=_texts(config.get("Entrypoint")),
            cmd=_texts(config.get("Cmd")),
            healthcheck=_healthcheck(config.get("Healthcheck")),
            workdir=image.workdir if image.at_provider or config.get("WorkingDir") else None,
            ports=sorted(_texts(config.get("ExposedPorts")), key=lambda port: (port.find("/"), port)),
            labels={name: value for name, value in labels.items() if isinstance(value, str)},
            volumes=sorted(_texts(config.get("Volumes"))),
            stop_signal=next(iter(_texts(config.get("StopSignal"))), None),
            shell=_texts(config.get("Shell")),
            onbuild=_texts(config.get("OnBuild")),
            layers=[ImageLayer(**dict(layer)) for layer in image.layers],
        )
