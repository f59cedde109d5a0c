"""An image's users, setuid programs and file capabilities, which depend on how each kind of host maps IDs."""

import io
import struct
import tarfile

import pytest

from sandyard.binaries import host_arch
from sandyard.testing.images import image_of
from support.engines import run

PROGRAM = r"""
#include <stdio.h>
#include <unistd.h>
int main(void) {
    FILE *own = fopen("/tmp/own", "w");
    return !printf("%u %d %d", geteuid(), fopen("/closed", "r") != NULL, own && chown("/tmp/own", 200123, -1) == 0);
}
"""
DAC_OVERRIDE = struct.pack("<5I", 0x02000001, 1 << 1, 0, 0, 0).decode()


@pytest.fixture(scope="module")
def image_for(shared, module_scratch):
    run("cc", "-static", "-xc", "-", "-o", module_scratch / "probe", input=PROGRAM)
    program, layer = (module_scratch / "probe").read_bytes(), io.BytesIO()
    with tarfile.open(fileobj=layer, mode="w") as archive:
        for name, mode in (("plain", 0o755), ("setuid", 0o4755), ("capable", 0o755), ("closed", 0o600)):
            member = tarfile.TarInfo(name)
            member.mode, member.size = mode, len(program)
            member.pax_headers = {"SCHILY.xattr.security.capability": DAC_OVERRIDE} if name == "capable" else {}
            archive.addfile(member, io.BytesIO(program))

    def make(user):
        return shared.client.images.import_(image_of([layer.getvalue()], host_arch(), User=user), f"users:{user}").name

    return make


def seen_by(client, image, **request):
    """For each program, its user and whether it can read root's file."""
    with client.create(image=image, **request) as box:
        return [box.exec([program]).stdout.split()[:2] for program in ("/plain", "/setuid", "/capable")]


@pytest.mark.parametrize("user", ["1001", "1000770000"])
def test_programs_gain_privileges_unless_that_is_turned_off(shared, image_for, needs_users, user):
    image = image_for(user)
    assert seen_by(shared.client, image) == [[user, "0"], ["0", "1"], [user, "1"]]
    assert seen_by(shared.client, image, no_new_privileges=True) == [[user, "0"]] * 3


def test_a_chown_to_a_high_id_succeeds_on_every_host(shared, image_for):
    with shared.client.create(image=image_for("0")) as box:
        assert box.exec(["/plain"]).stdout == "0 1 1"


def test_an_images_only_user_may_have_any_id(shared, image_for):
    assert seen_by(shared.client, image_for("1000770000"))[0][0] == "1000770000"
