"""`run`: one command in a sandbox of its own."""

import hashlib
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from typing import Annotated, Any

from sandyard import Sandbox
from sandyard.cli import files
from sandyard.cli.commands import Invocation, InvocationOptions, start_in_foreground
from sandyard.cli.creating import DryRunFlag, RequestFlags, create_sandbox, dry_run
from sandyard.cli.following import finish, follow
from sandyard.cli.options import DiscardFlag, Exclude, RequestId, client, command
from sandyard.cli.output import out
from sandyard.cli.parser import Flag, Option
from sandyard.cli.prompts import ConfirmCost, with_cost_confirmation
from sandyard.client.endpoint import derived_id
from sandyard.client.receiving import check_destination
from sandyard.client.sending import TreeUpload
from sandyard.model.base import to_json
from sandyard.model.errors import ErrorCode, SandyardError, invalid
from sandyard.model.files import PathRequest
from sandyard.model.process import Command, ProcessStatus
from sandyard.model.request import SandboxRequest
from sandyard.model.sandbox import Cleanup, Outcome, State
from sandyard.model.units import MAX_DURATION, parse_duration
from sandyard.model.validation import parse

_TRANSFER_ALLOWANCE = 300  # seconds
_MAX_DOWNLOAD_MARGIN = 60  # seconds before its ttl, at most, at which a command is ended for its downloads


def _split(flag: str, spec: str, *, source_is_local: bool) -> tuple[str, str]:
    """Split SRC[:DEST]. DEST defaults to the last name of SRC."""
    source, colon, destination = spec.rpartition(":")
    if not colon or (source_is_local and os.path.lexists(spec)):
        source, destination = spec, ""
    if not source:
        raise invalid(f"{flag} {spec!r}: write SRC or SRC:DEST")
    return source, destination or files.last_name(source)


def _check_paths(uploads: list[tuple[str, str]], downloads: list[tuple[str, str]], exclude: list[str] | None) -> None:
    with files.as_bad_input():
        for source, destination in uploads:
            TreeUpload(source, exclude, None).measure()
            parse(PathRequest, {"path": destination})
        sources: dict[str, str] = {}
        for source, destination in downloads:
            parse(PathRequest, {"path": source})
            if (other := sources.setdefault(check_destination(destination), source)) != source:
                message = f"{other!r} and {source!r} would both be downloaded to {destination!r}; write SRC:DEST"
                raise invalid(message)


def _request_for_run(request: dict[str, Any], invocation: Invocation, transfers: object) -> dict[str, Any]:
    # The label makes a different run under the same request ID a conflict, before it can touch the sandbox.
    digest = hashlib.sha256(to_json([invocation.command, invocation.options, transfers]).encode()).hexdigest()
    request = request | {"labels": request["labels"] | {"sandyard.run": digest[:12]}}
    if "timeout" in invocation.options and request["ttl"] is None:
        needed = min(parse_duration(invocation.options["timeout"]) + _TRANSFER_ALLOWANCE, MAX_DURATION)
        if needed > SandboxRequest().ttl:  # a billable sandbox is not renewed
            request |= {"ttl": needed, "renew_ttl": True}
    return request


def _can_be_resumed(request: dict[str, Any], stopping: dict[str, Any]) -> bool:
    """Return whether a resume for the downloads is free, allowed, and keeps the sandbox on the same backend."""
    with suppress(SandyardError):
        usual = client().dry_run(**request)
        longer: dict[str, Any] = stopping | {"ttl": usual.ttl + _TRANSFER_ALLOWANCE}
        plan = client().dry_run(**longer)
        return plan.backend == usual.backend and not (plan.billable or plan.needs_approval)
    return False


def _create_for_downloads(request: dict[str, Any], request_id: str, *, yes: bool) -> Sandbox:
    """Create the sandbox so that, where possible, a stated ttl stops it and does not delete it."""
    if request["ttl"] is None or request["renew_ttl"] or request["on_expiry"]:
        return create_sandbox(request, request_id, yes=yes)
    stopping = request | {"on_expiry": "stop", "retain": request["retain"] or _TRANSFER_ALLOWANCE}
    chosen, other = (stopping, request) if _can_be_resumed(request, stopping) else (request, stopping)
    try:
        return create_sandbox(chosen, request_id, yes=yes)
    except SandyardError as error:
        if error.subtype != "request_id_reused":
            raise
    return create_sandbox(other, request_id, yes=yes)  # an earlier try may have chosen otherwise


@contextmanager
def _killed_before_expiry(box: Sandbox, request_id: str) -> Iterator[None]:
    """Kill the command in time for the downloads, if the sandbox's files would be deleted with its ttl."""
    over = threading.Event()

    def watch() -> None:
        margin = 0.0
        with suppress(SandyardError):
            while (info := box.info()).expires_at and info.on_expiry == "delete":
                margin = margin or min((info.expires_at.timestamp() - time.time()) / 10, _MAX_DOWNLOAD_MARGIN)
                if (left := info.expires_at.timestamp() - margin - time.time()) <= 0:
                    out.note("ttl", "the ttl is nearly over, so the command is ended in time for the downloads")
                    box.kill_request(request_id)
                if left <= 0 or over.wait(left):
                    return

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    finally:
        over.set()


def _why_stopped(box: Sandbox) -> str:
    with suppress(SandyardError):
        box.info()
    why = f" since its {box.latest.expired_by} ran out" if box.latest.expired_by else ""
    if box.latest.failure:
        why = f" since {box.latest.failure.message}"
    return f"sandbox {box.id} is stopped{why}, and so is its command"


def _resume_for_downloads(box: Sandbox, request_id: str, *, yes: bool) -> bool:
    """Resume a sandbox that its ttl or a restart of its machine has stopped. Return whether it is ready."""
    with suppress(SandyardError):
        while (info := box.info()).pending == "stop":
            time.sleep(0.1)
        if info.state == State.STOPPED and (info.expired_by or info.failure):
            resuming = partial(box.resume, _TRANSFER_ALLOWANCE, request_id=derived_id(request_id, "resume"))
            return with_cost_confirmation(resuming, yes=yes).usable
    return False


def _download_all(box: Sandbox, downloads: list[tuple[str, str]], data: dict[str, Any]) -> list[SandyardError]:
    failures = []
    for source, destination in downloads:
        try:
            data["downloads"].append(files.download_with_progress(box, source, destination))
        except SandyardError as error:
            failures.append(error)
    return failures


def _end(box: Sandbox, outcome: Outcome, data: dict[str, Any], *, commit: bool, discard: bool, timed_out: bool) -> None:
    with suppress(SandyardError):
        box.delete(outcome=outcome, commit=commit and outcome == "succeeded", discard=discard, timed_out=timed_out)
    ended = box.latest
    data.update({"state": ended.state, "cleanup": ended.cleanup} if ended.state.final else {"cleanup": Cleanup.UNKNOWN})
    data["failure_category"] = ended.failure.category if ended.failure else None
    if commit:
        data["produced_version"] = ended.produced_version
    for mount in (mount for mount in ended.mounts if mount.produced_version):
        out.status(f"published version {mount.produced_version} of {mount.name}")
    if undecided := ended.undecided():
        out.note("undecided", undecided)
    if data["cleanup"] != Cleanup.CONFIRMED:
        out.note("cleanup", f"sandbox {box.id} may still be there; try `sandyard delete {box.id} --yes`")
    out.after_interrupt = f"sandbox {box.id} has ended, and its cleanup is {data['cleanup']}"


@command(
    "sandyard run -- python3 -c 'print(6 * 7)'",
    "sandyard run --upload examples/sales:/workspace --download summary.json -- python3 summarize.py sales.csv",
    "sandyard run --memory 256M --timeout 1m --upload . --exclude .git -c 'make test'",
)
def run(
    request: RequestFlags,
    invocation: InvocationOptions,
    upload: Annotated[list[str] | None, Option("SRC[:DEST]", "Copy a file or folder in first.")] = None,
    download: Annotated[list[str] | None, Option("SRC[:DEST]", "Copy a file or folder out afterwards.")] = None,
    exclude: Exclude = None,
    commit: Annotated[bool, Flag("If the command succeeds, publish its writable datasets as new versions.")] = False,
    discard: DiscardFlag = False,
    yes: ConfirmCost = False,
    plan_only: DryRunFlag = False,
    request_id: RequestId = None,
    rm: Annotated[bool, Flag("Accepted as by Docker; the sandbox is always deleted.", hidden=True)] = False,
) -> int:
    """Run one command in a new sandbox, and delete the sandbox."""
    parse(Command, {"command": invocation.command, **invocation.options})  # before a sandbox is made for it
    uploads = [_split("--upload", spec, source_is_local=True) for spec in upload or []]
    downloads = [_split("--download", spec, source_is_local=False) for spec in download or []]
    _check_paths(uploads, downloads, exclude)
    request = _request_for_run(request, invocation, [uploads, downloads, exclude])
    writes = parse(SandboxRequest, {"datasets": request["datasets"]}).writes_datasets
    if commit + discard != writes:
        raise invalid("give one of --commit and --discard with a writable dataset, and neither without one")
    if plan_only:
        dry_run(request)
        return 0
    request_id = out.request_id(request_id)
    box = (_create_for_downloads if downloads else create_sandbox)(request, request_id, yes=yes)
    out.known["sandbox_id"] = box.id
    data: dict[str, Any] = {"sandbox_id": box.id, "uploads": [], "downloads": []}
    outcome: Outcome | None = "failed"
    timed_out = False
    if spent := box.latest.replayed and box.latest.state.final:
        out.note("replayed", f"run {request_id} is over and was not repeated; its files are gone")
        uploads, downloads = [], []
    try:
        for index, (source, destination) in enumerate(uploads):
            step = derived_id(request_id, f"upload{index}")
            user = invocation.options.get("user")
            data["uploads"].append(files.upload_with_progress(box, source, destination, exclude, user, step))
        step = derived_id(request_id, "exec")
        try:
            with _killed_before_expiry(box, step) if downloads else nullcontext():
                process = start_in_foreground(box.latest.model_dump(mode="json"), invocation, step)
                follow(process)
        except SandyardError as error:
            if error.subtype == "sandbox_stopped" and error.hint and error.hint.action == "resume":
                error.message, error.hint = _why_stopped(box), None  # it is about to be deleted, and not resumed
            if downloads and (error.subtype == "output_lost" or _resume_for_downloads(box, request_id, yes=yes)):
                for failure in _download_all(box, downloads, data):
                    out.note("incomplete", f"not downloaded: {failure.message}")
            raise
        info = process.info()
        timed_out = info.status == ProcessStatus.TIMED_OUT
        if info.output_open:
            out.note("output_open", "what it left running ends with the sandbox; add `wait` to get all of its output")
        failures = _download_all(box, downloads, data)
        outcome = "succeeded" if info.ok and not failures else "failed"
    except KeyboardInterrupt:
        outcome = "cancelled"
        raise
    except SandyardError as error:
        if box.latest.replayed and error.subtype == "request_id_reused":
            outcome = None  # the sandbox is the first run's, which may still be using it
            raise
        raise error.after_acting() from None
    finally:
        if outcome:
            _end(box, outcome, data, commit=commit, discard=discard, timed_out=timed_out and outcome == "failed")
        out.data = (out.data if isinstance(out.data, dict) else {}) | data

    problems = [f"not downloaded: {failure.message}" for failure in failures]
    if spent and info.ok and box.latest.state != State.SUCCEEDED:
        problems.append(f"that run did not deliver its results, and ended as {box.latest.state}; use a new request ID")
    if data["cleanup"] != Cleanup.CONFIRMED:
        problems.append(f"the cleanup of {box.id} is not confirmed")
    if commit and outcome == "succeeded" and not box.latest.produced_version:
        problems.append(box.latest.not_committed().message)
    if problems and info.ok:
        message = "the command succeeded, but: " + "; ".join(problems)
        raise SandyardError(ErrorCode.PARTIAL_FAILURE, "run_incomplete", message, effect="applied")
    if problems:
        out.note("incomplete", "; ".join(problems))
    return finish(process)
