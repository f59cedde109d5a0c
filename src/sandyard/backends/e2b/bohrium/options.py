"""The keys of a `bohrium` backend's table."""

from typing import Self

from pydantic import Field, model_validator

from sandyard.backends.credentials import KeyVariable
from sandyard.backends.e2b.base import ProviderOptions
from sandyard.backends.hosted.calls import Url
from sandyard.model.units import Duration
from sandyard.model.validation import Label

KEY_VARIABLE = "BOHR_ACCESS_KEY"


class BohriumOptions(ProviderOptions):
    api_key_env: KeyVariable = KEY_VARIABLE
    url: Url = "https://open.bohrium.com"
    template: Label = "sdbxagent"
    project_id: int | None = Field(default=None, ge=1)  # with none, the key's own wallet pays
    mount_user_storage: bool = False
    share_subpath: Label | None = None
    image_timeout: Duration = 30 * 60.0
    resize_timeout: Duration = 180.0

    @model_validator(mode="after")
    def _check_share_subpath(self) -> Self:
        if self.share_subpath is None:
            return self
        if not (self.mount_user_storage and self.project_id):
            raise ValueError("share_subpath needs mount_user_storage = true and a project_id")
        # Bohrium would take such a path for another, which may be the whole disk.
        if any(part.strip() in ("", ".", "..") for part in self.share_subpath.split("/")):
            raise ValueError("share_subpath is a folder below the project's disk, such as team/data")
        return self
