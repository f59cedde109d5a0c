"""The keys of a `docker` backend."""

from pydantic import Field, field_validator

from sandyard.backends.limits import DefaultLimits
from sandyard.model.image import ImageName
from sandyard.model.validation import Label

BASE_IMAGE = "python:3.12.11-slim-bookworm@sha256:519591d6871b7bc437060736b9f7456b8731f1499a57e22e6c285135ae657bf7"


class DockerOptions(DefaultLimits):
    host: str | None = None
    context: Label | None = None
    tls_folder: str | None = None
    tls_verify: bool = True
    runtime: Label | None = None
    gpus: int | None = Field(default=None, ge=0)
    base_image: ImageName = BASE_IMAGE
    found_by: str = "the config"  # filled in with `host`, for messages

    @field_validator("host")
    @classmethod
    def _accept_a_path(cls, host: str | None) -> str | None:
        return f"unix://{host}" if host and host.startswith("/") else host
