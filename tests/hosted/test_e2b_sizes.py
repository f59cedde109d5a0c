"""The choice of a template and a size at E2B."""

import pytest
from pydantic import ValidationError

from sandyard.backends.contract import BackendError
from sandyard.backends.e2b.driver import E2bOptions
from sandyard.backends.e2b.sizes import Size, choose
from sandyard.model.request import SandboxRequest
from sandyard.model.sandbox import Limits
from sandyard.model.units import GIB, MIB

SIZES = [Size("base", 2, 512 * MIB, 4, 2 * GIB), Size("huge", 8, 16 * GIB), Size("large", 8, 8 * GIB)]


@pytest.mark.parametrize(
    ("asked", "default", "chosen"),
    [
        ({"cpus": 1}, {}, ("base", 1, 512 * MIB)),
        ({"memory": "640M"}, {}, ("base", 2, 640 * MIB)),
        ({"cpus": 3}, {"memory": GIB}, ("base", 3, GIB)),
        ({"cpus": 8}, {}, ("large", 8, 8 * GIB)),
        ({"cpus": 8}, {"cpus": 2, "memory": 16 * GIB}, ("huge", 8, 16 * GIB)),
        ({"cpus": 0.5, "memory": "600M", "limits": "best_effort"}, {}, ("base", 1, 640 * MIB)),
        ({"memory": "3G", "limits": "best_effort"}, {}, ("large", 8, 8 * GIB)),
        ({"memory": "64G", "limits": "best_effort"}, {}, ("huge", 8, 16 * GIB)),
    ],
)
def test_a_request_gets_the_smallest_size_that_has_what_it_states(asked, default, chosen):
    assert choose(SIZES, SandboxRequest(**asked), Limits(**default)) == Size(*chosen)


@pytest.mark.parametrize(
    "asked", [{"cpus": 0.5}, {"cpus": 6}, {"memory": "128M"}, {"memory": "600M"}, {"cpus": 8, "memory": "1G"}]
)
def test_a_size_that_no_template_has_is_refused_with_those_that_there_are(asked):
    with pytest.raises(BackendError, match="base has cpus 1 to 4 with memory 512 MiB to 2 GiB in steps of") as raised:
        choose(SIZES, SandboxRequest(**asked), Limits())
    assert raised.value.effect == "none"


def test_a_size_in_the_config_is_stated_whole_or_not_at_all():
    with pytest.raises(ValidationError, match="both cpus and memory"):
        E2bOptions(sizes=[{"template": "large", "cpus": 8}])
