"""The config's [e2b] table."""

from typing import Annotated, Any

from pydantic import Field, model_validator

from sandyard.model.base import Input
from sandyard.model.network import Allow, Network, imply_restricted
from sandyard.model.units import Duration
from sandyard.model.validation import Label


class E2bSettings(Input):
    network: Network | None = None
    allow: Allow = []
    environment_class: Label | None = None
    keep_paused: Duration = 86400.0
    domain: Annotated[str, Field(pattern=r"^[A-Za-z0-9.-]{1,200}(:[0-9]{1,5})?$")] | None = None

    @model_validator(mode="before")
    @classmethod
    def _fill_in_network(cls, data: Any) -> Any:
        return imply_restricted(data, "network")
