"""`run`: one command in a sandbox of its own."""

import hashlib
import os
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated, Any

import typer

from sandyard.cli import files
from sandyard.cli.commands import Invocation, finish, invocation_options, run_to_end
from sandyard.cli.creating import create_sandbox, dry_run
from sandyard.cli.options import (
    ConfirmCost,
    DiscardFlag,
    DryRunFlag,
    Exclude,
    Group,
    RequestId,
    request_options,
    with_options,
)
from sandyard.cli.output import out
from sandyard.model.base import to_json
from sandyard.model.errors import ErrorCode, SandyardError, invalid
from sandyard.model.files import PathRequest
from sandyard.model.request import SandboxRequest
from sandyard.model.sandbox import Cleanup, Outcome, State
from sandyard.model.units import MAX_DURATION, parse_duration
from sandyard.model.validation import parse

if TYPE_CHECKING:
    from sandyard import Sandbox

group = Group("")

_TRANSFER_ALLOWANCE = 300  # seconds


def _split(flag: str, spec: str, *, source_is_local: bool) -> tuple[str, str]:
    """SRC[:DEST]. DEST defaults to SRC's last name."""
    source, colon, destination = spec.rpartition(":")
    if not colon or (source_is_local and os.path.lexists(spec)):
        source, destination = spec, ""
    if not source:
        raise invalid(f"{flag} {spec!r}: write SRC or SRC:DEST")
    return source, destination or files.last_name(source)


def _check_paths(uploads: list[tuple[str, str]], downloads: list[tuple[str, str]], exclude: list[str] | None) -> None:
    from sandyard.client.receiving import check_destination
    from sandyard.client.sending import SendingTree

    with files.as_bad_input():
        for source, destination in uploads:
            SendingTree(source, exclude, None).measure()
            parse(PathRequest, {"path": destination})
        sources: dict[str, str] = {}
        for source, destination in downloads:
            parse(PathRequest, {"path": source})
            if (other := sources.setdefault(check_destination(destination), source)) != source:
                message = f"{other!r} and {source!r} would both be downloaded to {destination!r}; write SRC:DEST"
                raise invalid(message)


def _fitted(request: dict[str, Any], invocation: Invocation, transfers: object) -> dict[str, Any]:
    # The label makes a different run under the same request ID a conflict, before it can touch the sandbox.
    digest = hashlib.sha256(to_json([invocation.command, invocation.options, transfers]).encode()).hexdigest()
    request = request | {"labels": request["labels"] | {"sandyard.run": digest[:12]}}
    if "timeout" in invocation.options and request["ttl"] is None:
        needed = min(parse_duration(invocation.options["timeout"]) + _TRANSFER_ALLOWANCE, MAX_DURATION)
        request["ttl"] = needed if needed > SandboxRequest().ttl else None
    return request


def _download_all(box: "Sandbox", downloads: list[tuple[str, str]], data: dict[str, Any]) -> list[SandyardError]:
    failures = []
    for source, destination in downloads:
        try:
            data["downloads"].append(files.download_with_progress(box, source, destination))
        except SandyardError as error:
            failures.append(error)
    return failures


def _end(box: "Sandbox", outcome: Outcome, data: dict[str, Any], *, commit: bool, discard: bool) -> None:
    with suppress(SandyardError):
        box.delete(outcome=outcome, commit=commit and outcome == "succeeded", discard=discard)
    ended = box.latest
    data.update({"state": ended.state, "cleanup": ended.cleanup} if ended.state.final else {"cleanup": Cleanup.UNKNOWN})
    if commit:
        data["produced_version"] = ended.produced_version
    for mount in (mount for mount in ended.mounts if mount.produced_version):
        out.status(f"published version {mount.produced_version} of {mount.name}")
    if undecided := ended.undecided():
        out.note("undecided", undecided)
    if data["cleanup"] != Cleanup.CONFIRMED:
        out.note("cleanup", f"sandbox {box.id} may still be there; try `sandyard delete {box.id} --yes`")
    out.after_interrupt = f"sandbox {box.id} has ended, and its cleanup is {data['cleanup']}"


@group.action(
    "run",
    "sandyard run -- python3 -c 'print(6 * 7)'",
    "sandyard run --upload examples/sales:/workspace --download summary.json -- python3 summarize.py sales.csv",
    "sandyard run --memory 256M --timeout 1m --upload . --exclude .git -c 'make test'",
)
@with_options(request_options, "request")
@with_options(invocation_options, "invocation")
def run(
    request: dict[str, Any],
    invocation: Invocation,
    upload: Annotated[
        list[str] | None, typer.Option(metavar="SRC[:DEST]", help="Copy a file or folder in first.")
    ] = None,
    download: Annotated[
        list[str] | None, typer.Option(metavar="SRC[:DEST]", help="Copy a file or folder out afterwards.")
    ] = None,
    exclude: Exclude = None,
    commit: Annotated[
        bool, typer.Option("--commit", help="If the command succeeds, publish its writable datasets as new versions.")
    ] = False,
    discard: DiscardFlag = False,
    yes: ConfirmCost = False,
    plan_only: DryRunFlag = False,
    request_id: RequestId = None,
) -> int:
    """Run one command in a new sandbox, and delete the sandbox."""
    from sandyard.client.endpoint import derived_id

    uploads = [_split("--upload", spec, source_is_local=True) for spec in upload or []]
    downloads = [_split("--download", spec, source_is_local=False) for spec in download or []]
    _check_paths(uploads, downloads, exclude)
    request = _fitted(request, invocation, [uploads, downloads, exclude])
    writes = parse(SandboxRequest, {"datasets": request["datasets"]}).writes_datasets
    if commit + discard != writes:
        raise invalid("give one of --commit and --discard with a writable dataset, and neither without one")
    if plan_only:
        dry_run(request)
        return 0
    request_id = out.request_id(request_id)
    box = create_sandbox(request, request_id, yes=yes)
    out.known["sandbox_id"] = box.id
    data: dict[str, Any] = {"sandbox_id": box.id, "uploads": [], "downloads": []}
    outcome: Outcome | None = "failed"
    if spent := box.latest.replayed and box.latest.state.final:
        out.note("replayed", f"run {request_id} is over and was not repeated; its files are gone")
        uploads, downloads = [], []
    try:
        for index, (source, destination) in enumerate(uploads):
            step = derived_id(request_id, f"upload{index}")
            data["uploads"].append(
                files.upload_with_progress(box, source, destination, exclude, invocation.options.get("user"), step)
            )
        info = run_to_end(box, invocation, derived_id(request_id, "exec"))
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
            _end(box, outcome, data, commit=commit, discard=discard)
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
    return finish(info)
