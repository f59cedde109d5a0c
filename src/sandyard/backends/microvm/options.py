"""Defines the config keys of a `microvm` backend."""

from sandyard.backends.contained import BASE_IMAGE
from sandyard.backends.limits import DefaultLimits
from sandyard.model.image import ImageName
from sandyard.model.request import Disk
from sandyard.model.sandbox import Limits
from sandyard.model.units import GIB, Duration


class MicroVmOptions(DefaultLimits):
    accept_emulation: bool = False
    kvm: bool = True
    kvm_timeout: Duration = 10.0
    qemu: str = "qemu-system-x86_64"
    kernel: str | None = None  # a folder that `sandyard microvm kernel` filled
    base_image: ImageName = BASE_IMAGE
    default_disk: Disk = 8 * GIB

    @property
    def defaults(self) -> Limits:
        return super().defaults.model_copy(update={"disk": self.default_disk})
