"""Checks that a backend runs the image that was asked for, and only one that is allowed.

The images are a file each and are imported for the purpose, so that no registry is asked.
"""

import hashlib
import io
import json
import secrets
from contextlib import suppress

from sandyard.client._sync.client import Client
from sandyard.compare.bench import Bench, FailedError, NotTestedError
from sandyard.compare.payloads import tar_of
from sandyard.model.errors import ErrorCode, FileError, SandyardError
from sandyard.model.sandbox import FailureCategory, State
from sandyard.model.validation import go_arch

_MARK = "sandyard-compare"


def _archive(arch: str, mark: str, user: str) -> io.BytesIO:
    """Build a one-file image in the format of `docker save`."""
    layer = tar_of({_MARK: mark.encode()})
    rootfs = {"type": "layers", "diff_ids": [f"sha256:{hashlib.sha256(layer).hexdigest()}"]}
    config = {"os": "linux", "architecture": go_arch(arch), "config": {"User": user}, "rootfs": rootfs}
    manifest = [{"Config": "config.json", "Layers": ["layer.tar"]}]
    documents = {"config.json": config, "manifest.json": manifest}
    return io.BytesIO(tar_of({"layer.tar": layer} | {name: json.dumps(it).encode() for name, it in documents.items()}))


def _is_image_denial(error: SandyardError) -> bool:
    return error.code == ErrorCode.POLICY_DENIED and str(error.details.get("rule")).endswith(".images")


class ImageChecks:
    def __init__(self, client: Client, run_id: str) -> None:
        self._client, self._run_id = client, run_id
        self._mark = secrets.token_hex(16)
        self._imported: set[str] = set()
        self._tried: set[str] = set()

    def _name(self, bench: Bench, kind: str) -> str:
        if not bench.capabilities.images:
            raise NotTestedError("it cannot run images")
        registry = "forbidden" if kind == "forbidden" else "compare"
        return f"{registry}.invalid/{self._run_id}:{kind}-{bench.capabilities.arch}"

    def _image(self, bench: Bench, kind: str, user: str = "") -> str:
        if (name := self._name(bench, kind)) not in self._imported:
            self._tried.add(name)
            self._client.images.import_(
                _archive(bench.capabilities.arch, self._mark, user), name, arch=bench.capabilities.arch
            )
            self._imported.add(name)
        return name

    def remove(self) -> list[str]:
        """Delete the imported images, and return those that remain."""
        for name in sorted(self._tried):
            with suppress(SandyardError):
                self._client.images.delete(name)
        return [image.name for image in self._client.images.list() if image.name in self._tried] if self._tried else []

    def identity(self, bench: Bench) -> str:
        box = bench.request(image=self._image(bench, "marked"))
        box.wait_ready()
        try:
            found = box.files.read(f"/{_MARK}", max_size=1024)
        except FileError as error:
            raise FailedError(f"its sandbox lacks the one file of the image: {error.message}") from None
        if found != self._mark.encode():
            raise FailedError("its sandbox holds the file of another image")
        return "its sandbox held the random mark that was put in the image"

    def unusable(self, bench: Bench) -> str:
        """Check that an image with a missing USER fails. The control is `identity`, which ran it with a valid one."""
        self._name(bench, "unusable")
        if not any(finding.status == "passed" for finding in bench.findings["image_identity"]):
            raise NotTestedError("no positive control: the same image with a good USER was not seen to run")
        box = bench.request(image=self._image(bench, "unusable", user="no-such-user"))
        with suppress(SandyardError):
            box.wait_ready()
        if box.info().state.up:
            raise FailedError("it started an image whose USER does not exist")
        bench.gone(box, State.FAILED)
        failure = box.latest.failure
        assert failure
        if failure.category != FailureCategory.IMAGE_FAILURE:
            raise FailedError(f"it failed as {failure.category}, not as image_failure: {failure.message}")
        return f"it failed as image_failure, and was cleaned up: {failure.message}"

    def policy(self, bench: Bench) -> str:
        """Check the image policy. An image that is not ours gets only a dry run, since a create could pull it."""
        ours, given = self._name(bench, "forbidden"), bench.settings.forbidden_image
        self._client.dry_run(**bench.options(image=bench.settings.image))  # the control
        try:
            self._client.dry_run(**bench.options(image=given or ours))
        except SandyardError as error:
            if not _is_image_denial(error):
                raise
            denial = f"{error.details['rule']} refused {given or 'an image that it does not list'}"
        else:
            if given:
                raise FailedError(f"the policy admits {given}")
            raise NotTestedError("no policy on images is in force: one with a made-up name is admitted")
        if not given:
            with suppress(SandyardError):  # under such a policy, only an admin can import
                self._image(bench, "forbidden")
        if given or ours not in self._imported:
            return f"{denial} in a dry run, and admitted the run's own"
        try:
            bench.request(image=ours)
        except SandyardError as error:
            if not _is_image_denial(error):
                raise
            return f"{denial}, though it was in the store, and admitted the run's own"
        raise FailedError("a create was admitted with an image that a dry run refused")
