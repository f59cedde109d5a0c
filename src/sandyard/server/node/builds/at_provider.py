"""Checks that a build can be left to a provider, which gets the Dockerfile and nothing else."""

from sandyard.model.catalog import BuildRequest
from sandyard.model.image import Reference
from sandyard.model.request import Network
from sandyard.server.control.admission.entitlements import Entitlements
from sandyard.server.control.errors import unsupported
from sandyard.server.node.builds import dockerfile

_SERVED = {"name", "dockerfile", "backend", "network", "no_cache"}


def check(wanted: BuildRequest, entitlements: Entitlements) -> None:
    who = f"the provider of backend {wanted.backend} builds by itself"
    if stated := sorted(wanted.model_dump(exclude_defaults=True).keys() - _SERVED):
        raise unsupported("no_capability", f"{who}, and takes no {stated[0]}; leave that out")
    if wanted.network != Network.OPEN:
        raise unsupported("no_capability", f"{who}, and cannot limit a build's network; build with --network open")
    stage_names = {"scratch"}
    for number, stage in enumerate(dockerfile.read(wanted.dockerfile)[1]):
        if "$" in stage.base:
            raise stage.start.error(f"{who}; name the base image without a variable", unsupported=True)
        images = [stage.base]
        for step in stage.steps:
            if step.name in ("COPY", "ADD") and not step.flag("from"):
                raise step.error(f"{who}, and gets no context; fetch the files in a RUN step", unsupported=True)
            if step.name == "ONBUILD" or step.all_flags("mount"):  # either could name an image that nothing checks
                raise step.error(f"{who}, and takes no ONBUILD or --mount; leave that out", unsupported=True)
            images += step.all_flags("from")
        for image in images:
            if image.lower() not in stage_names:
                entitlements.check_image(Reference.parse(image))
        stage_names |= {str(number), stage.name or ""}
