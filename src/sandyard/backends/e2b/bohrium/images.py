"""Has Bohrium commit a sandbox or build a Dockerfile, and gives each image a template to start from."""

from collections.abc import Awaitable, Callable
from contextlib import suppress

from pydantic import Field, JsonValue

from sandyard.backends.contract import ProviderBuilds, failed, refused
from sandyard.backends.e2b.api import read
from sandyard.backends.e2b.bohrium.account import WORK, Account, is_transient
from sandyard.backends.e2b.bohrium.disks import USUAL_DISK, Disks, whole_gib
from sandyard.backends.e2b.bohrium.options import BohriumOptions
from sandyard.backends.e2b.bohrium.sizes import Template, size_of
from sandyard.backends.e2b.bohrium.templates import Templates
from sandyard.backends.envd.client import Envd
from sandyard.backends.hosted.calls import CallError, as_backend_error, only_reading, polls
from sandyard.model.base import Model
from sandyard.model.plane import Instance
from sandyard.model.sandbox import FailureCategory
from sandyard.model.units import format_duration

_MAX_DOCKERFILE = 64 << 10
_SMALLEST_SKU = "c1_m2_cpu"
_SUCCEEDED, _FAILED, _CANCELLED = 2, 3, 4


class _Job(Model):
    id: int
    status: int | None = None
    name: str | None = Field(default=None, alias="imageName")
    url: str | None = Field(default=None, alias="imageUrl")  # it is reserved at the start, and proves nothing
    message: str | None = Field(default=None, alias="errorMsg")
    detail: str | None = Field(default=None, alias="errorDetail")


class _Jobs(Model):
    items: list[_Job] | None = None


class _Log:
    """Passes on what a build's log has gained. Bohrium gives the whole log each time."""

    def __init__(self, account: Account, job: int, write: Callable[[str], None]) -> None:
        self._account = account
        self._path = f"{WORK}/image/{job}/build_log"
        self._write = write
        self._written = ""

    async def follow(self, *, ended: bool) -> None:
        with suppress(CallError):  # a build that has not started has none
            text = await self._account.text(self._path)
            text = text if ended else text[: text.rfind("\n") + 1]  # half a line could hold half of the key
            if (ended or text.startswith(self._written)) and (new := text.removeprefix(self._written)):
                self._write(new)
                self._written = text


def template_of(key: str, handle: dict[str, JsonValue]) -> Template:
    return Template(name=key, image=str(handle["image"]), sku_name=str(handle["sku"]))


class BohriumImages(ProviderBuilds):
    """Bohrium's client has no call that deletes an image, so every check comes before one is made."""

    def __init__(
        self,
        options: BohriumOptions,
        account: Account,
        templates: Templates,
        disks: Disks,
        reach: Callable[[str], Awaitable[Envd]],
        sku_of: Callable[[str], Awaitable[str | None]],
    ) -> None:
        self._options = options
        self._account = account
        self._templates = templates
        self._disks = disks
        self._reach = reach
        self._sku_of = sku_of

    async def _check_quota(self) -> int:
        """Check that there is room for one more template. Return how much extra disk it may have."""
        quota = await self._account.quota()
        if (slots := quota.templates) and slots.full:
            message = (
                f"each image needs a template, and the account has {slots.used} of its {slots.limit}; "
                "delete a snapshot or an image here, or a template at Bohrium"
            )
            raise refused(message, FailureCategory.CAPACITY_UNAVAILABLE)
        return quota.extra_gib

    async def _submit(self, kind: str, key: str, body: dict[str, JsonValue]) -> int:
        """Start a job only once. If its answer is lost, look for it by its name."""
        name = f"{key}:v1"  # with no tag it may get `latest`, which a template cannot have
        body = {**body, "imageName": name, "projectId": self._options.project_id}
        try:
            return read(_Job, await self._account.change("POST", f"{WORK}/image/{kind}", body, repeatable=False)).id
        except CallError as error:
            if not error.in_doubt:
                raise
            async for _ in polls(self._options.list_delay if is_transient(error) else 0):
                with suppress(CallError):
                    for job in read(_Jobs, await self._account.get(f"{WORK}/images", imageName=name)).items or []:
                        if key in (job.name or ""):
                            return job.id
            raise

    async def _image_of(self, job_id: int, log: _Log | None) -> str:
        """Wait for the job to end, and return its image's address."""
        async for _ in polls(self._options.image_timeout):
            try:
                job = read(_Job, await self._account.get(f"{WORK}/image/commit/{job_id}"))
            except CallError as error:
                if not is_transient(error):
                    raise
                continue
            if log:
                await log.follow(ended=job.status in (_SUCCEEDED, _FAILED, _CANCELLED))
            if job.status == _SUCCEEDED and job.url:
                return job.url
            if job.status == _CANCELLED:
                raise failed(f"its job {job_id} was cancelled at Bohrium")
            if job.status == _FAILED:
                reason = self._account.without_key(job.detail or job.message or "it gives no reason")[-2000:]
                raise failed(f"its job {job_id} failed at Bohrium: {reason}", FailureCategory.IMAGE_FAILURE)
        waited = f"this backend's image_timeout of {format_duration(self._options.image_timeout)}"
        raise failed(f"its job {job_id} did not end within {waited}, and goes on at Bohrium")

    async def _publish(self, key: str, job_id: int, image: str, sku: str, extra_gib: int) -> dict[str, JsonValue]:
        if image.rpartition("/")[2].partition(":")[2].lower().endswith("latest"):
            raise failed(f"Bohrium named the image {image[:300]}, and takes no tag that ends in latest for a template")
        handle: dict[str, JsonValue] = {"version": 1, "job": job_id, "image": image, "sku": sku}
        await self._templates.make(template_of(key, handle), extra_gib, self._options.list_delay)
        await self._templates.wait_until_ready(key, self._options.image_timeout)
        return handle

    async def save(self, key: str, sandbox_id: str, instance: Instance) -> dict[str, JsonValue]:
        """Commit the root file system. Its template gets the sandbox's SKU and disk, since its files need that."""
        provider_id = str(instance.handle["sandbox"])
        with as_backend_error(made=False):
            with only_reading():
                allowed = await self._check_quota()
                if not (sku := await self._sku_of(provider_id)):
                    raise refused("nothing was saved, since Bohrium lists no SKU for it, which its template needs")
                await self._disks.check_room_for_commit(sandbox_id, provider_id, await self._reach(provider_id))
            job_id = await self._submit("commit", key, {"sandboxId": provider_id})
        extra_gib = min(max(whole_gib((instance.limits.disk or 0) - USUAL_DISK), 0), allowed)
        with as_backend_error():
            return await self._publish(key, job_id, await self._image_of(job_id, None), sku, extra_gib)

    async def build(self, key: str, dockerfile: str, log: Callable[[str], None]) -> dict[str, JsonValue]:
        """Build the image. Its template gets the SKU of `base`, unless that is not known or has a GPU."""
        if len(dockerfile.encode()) > _MAX_DOCKERFILE:
            raise refused("Bohrium takes a Dockerfile of at most 64 KiB; fetch long scripts in a RUN step")
        with as_backend_error(made=False):
            with only_reading():
                await self._check_quota()
                base = (await self._templates.listed()).get(self._options.template)
            job_id = await self._submit("build", key, {"dockerfile": dockerfile})
        sku = base.sku_name if base and base.sku_name and size_of(base.sku_name) else _SMALLEST_SKU
        with as_backend_error():
            image = await self._image_of(job_id, _Log(self._account, job_id, log))
            log(f"Bohrium has built {image}, and prepares a template for it\n")
            return await self._publish(key, job_id, image, sku, 0)

    async def remove(self, key: str, handle: dict[str, JsonValue] | None) -> None:
        """Remove the template. The image stays in the project's registry."""
        with as_backend_error():
            await self._templates.remove(key)
