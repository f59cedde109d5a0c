"""A driver's capability flags follow from its feature objects, and cannot disagree with them."""

import inspect
from unittest.mock import Mock

import pytest

from sandyard.backends import contract
from sandyard.backends.contract import BackendError, DataPlane, Driver, Feature, Pausing
from sandyard.backends.registry import capabilities_of, check_plane
from sandyard.guest.client import GuestPlane
from sandyard.model.capabilities import Capabilities

FLAGS = {
    "stop": "stopping",
    "pause": "pausing",
    "images": "images",
    "snapshots": "snapshots",
    "resize": "resizing",
    "mounts": "volumes",
    "gateway": "gateway",
}


class Bare(Driver):
    create = find = connect = extend = delete = owned = None

    def __init__(self, **declared):
        self._declared = declared

    async def capabilities(self, *, refresh=False):
        return Capabilities(isolation="container", arch="x86_64", **self._declared)


def with_feature(attribute, **declared):
    driver = Bare(**declared)
    setattr(driver, attribute, Mock(getattr(contract, attribute.title()), available=True))
    return driver


def flags_of(capabilities):
    return [flag for flag in FLAGS if getattr(capabilities, flag)]


def test_a_misspelt_method_fails_when_the_driver_is_built():
    class Misspelt(Pausing):
        async def set_pasued(self, sandbox_id, instance, paused):
            pass

    class Careless(Bare):
        def __init__(self):
            self.pausing = Misspelt()

    with pytest.raises(TypeError, match="set_paused"):
        Careless()


def test_no_method_of_a_feature_has_a_default_that_would_hide_a_misspelling():
    for feature in vars(contract).values():
        if inspect.isclass(feature) and issubclass(feature, Feature):
            assert {name for name, _ in inspect.getmembers(feature, inspect.isfunction)} == feature.__abstractmethods__


@pytest.mark.parametrize(("flag", "attribute"), FLAGS.items())
async def test_a_flag_is_set_while_its_feature_is_available(flag, attribute):
    driver = with_feature(attribute)
    found = await capabilities_of(driver)
    assert (flags_of(found), found.health) == ([flag], "ok")
    getattr(driver, attribute).available = False
    assert flags_of(await capabilities_of(driver)) == []


@pytest.mark.parametrize(("flag", "attribute"), FLAGS.items())
async def test_a_driver_that_sets_a_flag_itself_gets_the_upgrade_step_and_not_the_feature(flag, attribute):
    for driver in (Bare(**{flag: True}), with_feature(attribute, **{flag: True})):
        found = await capabilities_of(driver)
        assert (flags_of(found), found.health) == ([], "degraded")
        assert (
            f"`{attribute}` to an instance of sandyard.backends.contract.{attribute.title()}" in found.checks[0].detail
        )


async def test_a_gateway_that_is_only_claimed_gives_no_network():
    found = await capabilities_of(Bare(gateway=True, networks=["none", "restricted", "open"]))
    assert found.networks == ["none"]


async def test_a_driver_with_something_else_under_the_name_of_a_feature_is_down():
    driver = Bare()
    driver.images = {}
    found = await capabilities_of(driver)
    assert not found.images
    assert "`images` is no feature" in found.problem.detail


@pytest.mark.parametrize("feature", ["ports", "gateway"])
def test_a_data_plane_must_have_the_methods_for_a_network_that_its_driver_offers(feature):
    check_plane(Mock(DataPlane), ["pause"])
    check_plane(GuestPlane.__new__(GuestPlane), [feature])
    with pytest.raises(BackendError, match="lacks `relay` or `dial`"):
        check_plane(Mock(DataPlane), [feature])


def test_a_data_plane_must_resize_the_terminals_that_its_driver_offers():
    check_plane(GuestPlane.__new__(GuestPlane), ["terminals"])
    with pytest.raises(BackendError, match="lacks `resize`"):
        check_plane(Mock(DataPlane), ["terminals"])


@pytest.mark.parametrize(
    "part", [contract.Networked, contract.Terminals, contract.PacesOutput, contract.Measures, contract.Inspects]
)
def test_the_guests_data_plane_has_every_optional_part(part):
    assert issubclass(GuestPlane, part)
