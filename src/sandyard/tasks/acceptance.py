"""Verifies a task's artifacts, and exports the verified ones apart from the rest."""

import hashlib
import os
import posixpath
import re
import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from sandyard.client._sync.sandbox import Sandbox
from sandyard.client.sending import local_errors
from sandyard.model.errors import SandyardError
from sandyard.model.files import ManifestEntry
from sandyard.tasks import commands, fetching, formats, inputs
from sandyard.tasks.folder import UNVERIFIED, VERIFIED
from sandyard.tasks.journal import LEAST_FOR_A_STEP, Journal, raise_if_fatal, with_retries
from sandyard.tasks.records import Artifact, CheckRecord, Fetched, Step
from sandyard.tasks.spec import ArtifactSpec

_CHANGED = "it changed in the sandbox while it was being checked"
_NOTICE = "Nothing in this folder has passed its acceptance check. See ../report.md.\n"


class Acceptance:
    def __init__(self, journal: Journal, specs: list[ArtifactSpec]) -> None:
        self._journal = journal
        self._manifest = journal.manifest
        self._specs = specs
        self._checks = dict(zip((n for n, spec in enumerate(specs) if spec.check), self._manifest.checks, strict=True))
        self._unchanged: dict[int, dict[str, str]] = {}  # by fetched root, the hashes there after its check

    def _roots(self, number: int | None = None) -> list[tuple[int, Fetched]]:
        """Return what was fetched for one declared artifact, or for all, with its index in the staging folder."""
        return [(i, root) for i, root in enumerate(self._manifest.fetched or []) if number in (None, root.artifact)]

    def _files(self, index: int, root: Fetched) -> Iterator[tuple[str, Path, ManifestEntry]]:
        """Yield each entry with its path in the export and its path in the staging folder."""
        here = fetching.staged(self._journal.folder.staging, index)
        for item in root.items:
            if root.is_folder:
                yield posixpath.normpath(posixpath.join(root.path, item.path)), here / item.path, item
            else:
                yield root.path, here, item

    def _note_altered_inputs(self, box: Sandbox, check: Step) -> None:
        """Record a remark if a stage rewrote an input that a check uses, since the check then proves less."""
        words = {posixpath.normpath(word) for word in re.findall(r"""[^\s"';|&<>()=]+""", check.command or "")}
        made = {path for index, root in self._roots() for path, *_ in self._files(index, root)}
        for path in sorted(words):
            is_input = any(path == record.path for record in self._manifest.inputs)
            if (is_input or path not in made) and (sent := inputs.sent_hash(self._manifest.inputs, path)):
                with suppress(OSError):
                    if with_retries(box.files.checksums, path) != {"": sent}:
                        self._journal.remark(f"the input {path}, which a check uses, was changed by a stage")

    def _run_check(self, box: Sandbox, number: int, step: Step) -> None:
        journal = self._journal
        if step.status == "pending":
            found = {root.artifact for _, root in self._roots() if root.items}
            if number not in found:
                journal.end(step, "skipped", "there was nothing to check")
                return
            self._note_altered_inputs(box, step)
            left = journal.time_left - min(self._manifest.reserve / 4, 5)
            if left < LEAST_FOR_A_STEP:
                journal.end(step, "skipped", "no time was left for it", out_of_time=True)
                return
            # One that hangs must not take the time of those after it.
            more = any(other > number and other in found for other in self._checks)
            commands.allow(step, left / 2 if more else left)
            journal.begin(step, journal.new_request_id())
        commands.run(journal, box, step, self._specs[number].check or "")

    def examine(self, box: Sandbox) -> None:
        """Fetch the artifacts and run their checks, which is all that needs the sandbox."""
        manifest = self._manifest
        if manifest.fetched is None:
            fetched: list[Fetched] = []
            try:
                fetching.fetch(box, self._specs, self._journal.folder.staging, fetched)
            except SandyardError as error:
                manifest.fetched = fetched if "state" in error.details else None
                raise
            manifest.fetched = fetched
            self._journal.save()
        for number, step in self._checks.items():
            if not step.over:
                self._run_check(box, number, step)
            for index, root in self._roots(number) if step.done else ():
                try:
                    self._unchanged[index] = with_retries(box.files.checksums, root.remote)
                except SandyardError as error:
                    raise_if_fatal(error)
                    self._unchanged[index] = {}

    def _check_problem(self, index: int, root: Fetched, item: ManifestEntry) -> str | None:
        if not (check := self._checks.get(root.artifact)):
            return None
        if not check.done:
            verb = "did not run" if check.status in ("skipped", "pending") else "did not pass"
            return f"its check {verb}: {check.message or 'the sandbox had ended'}"
        if index not in self._unchanged:
            return "the sandbox ended before its hash could be taken again after the check"
        return None if self._unchanged[index].get(item.path if root.is_folder else "") == item.sha256 else _CHANGED

    def _judge(self, number: int) -> Iterator[Artifact]:
        spec, check, staging = self._specs[number], self._checks.get(number), self._journal.folder.staging

        def artifact(path: str, *problems: str | None, size: int | None = None, sha256: str | None = None) -> Artifact:
            return Artifact(
                path=path,
                declared=spec.path,
                optional=spec.optional,
                format=spec.parses_as,
                has_schema=spec.json_schema is not None,
                checks=[CheckRecord.model_validate(check, from_attributes=True)] if check else [],
                size=size,
                sha256=sha256,
                problems=[self._journal.redact.brief(problem) for problem in problems if problem],
            )

        if not (roots := self._roots(number)):
            yield artifact(spec.path, "it was not fetched from the sandbox")
        files = []
        for index, root in roots:
            if root.problem:
                yield artifact(root.path, root.problem)
                continue
            with local_errors(staging):
                fetching.make_readable(fetching.staged(staging, index))
            files += [
                (path, here, item, self._check_problem(index, root, item))
                for path, here, item in self._files(index, root)
                if item.type == "file"
            ]
        with local_errors(staging):
            time_limit = max(self._journal.time_left - self._manifest.reserve / 2, self._manifest.reserve, 5)
            unfit = formats.problems(spec.parses_as, spec.json_schema, [here for _, here, *_ in files], time_limit)
        for (path, _, item, failed), problem in zip(files, unfit, strict=True):
            yield artifact(path, problem, failed, size=item.size, sha256=item.sha256)
        if files and all(inputs.sent_hash(self._manifest.inputs, path) == item.sha256 for path, _, item, _ in files):
            self._journal.remark(f"{spec.path} is an input, and no stage changed it")

    def judge(self) -> None:
        """Decide which artifacts pass. A file that several declarations cover must satisfy them all."""
        judged: dict[tuple[str, bool], Artifact] = {}
        for number in range(len(self._specs)):
            for artifact in self._judge(number):
                first = judged.setdefault((artifact.path, artifact.sha256 is None), artifact)
                if first is not artifact:
                    first.problems += artifact.problems
                    if first.sha256 != artifact.sha256:
                        first.problems.append(_CHANGED)
                    first.checks = first.checks + artifact.checks
                    first.optional &= artifact.optional
                    first.has_schema |= artifact.has_schema
                    first.format = artifact.format if first.format == "bytes" else first.format
        self._manifest.artifacts = list(judged.values())

    def _place(self, artifact: Artifact, here: Path, new: Path) -> None:
        with here.open("rb") as file:
            if hashlib.file_digest(file, "sha256").hexdigest() != artifact.sha256:
                artifact.problems.append("its hash here differs from that in the sandbox")
        saved_as = f"{UNVERIFIED if artifact.problems else VERIFIED}/{artifact.path}"
        (new / saved_as).parent.mkdir(parents=True, exist_ok=True)
        try:
            os.link(here, new / saved_as)
        except (FileExistsError, NotADirectoryError):
            raise
        except OSError:
            shutil.copy2(here, new / saved_as)
        artifact.saved_as, artifact.verified = saved_as, not artifact.problems

    def _place_others(self, others: list[tuple[str, ManifestEntry]], new: Path) -> None:
        """Create folders, then links. Only links that lead downwards are kept, so no chain can leave the export."""
        left_out = [f"{root.path}/{path}" for _, root in self._roots() for path in root.skipped]
        for path, item in sorted(others, key=lambda other: other[1].type == "symlink"):
            if item.target and (item.target.startswith("/") or ".." in item.target.split("/")):
                left_out.append(path.partition("/")[2])
                continue
            with suppress(FileExistsError, NotADirectoryError):
                (new / path).parent.mkdir(parents=True, exist_ok=True)
                if item.target:
                    (new / path).symlink_to(item.target)
                else:
                    (new / path).mkdir()
        if left_out:
            names = self._journal.redact(", ".join(sorted(left_out)[:10])) + (", …" if len(left_out) > 10 else "")
            remark = f"pipes, sockets and links that can lead upwards were left out of the artifacts: {names}"
            self._journal.remark(remark)

    def export(self) -> None:
        """Put the artifacts in the run's folder. The staged files stay, so an interrupted export can be repeated."""
        folder = self._journal.folder
        new = folder.staging / "export"
        fetching.remove_tree(new)
        (new / VERIFIED).mkdir(parents=True)
        waiting = {artifact.path: artifact for artifact in self._manifest.artifacts if artifact.sha256}
        placed, others = dict(waiting), []
        for index, root in self._roots():
            entries = list(self._files(index, root))
            for path, here, item in entries:
                if item.type == "file" and (artifact := waiting.pop(path, None)):
                    artifact.verified, artifact.saved_as = False, None
                    try:
                        self._place(artifact, here, new)
                    except OSError as error:
                        artifact.problems.append(f"it could not be saved: {error.strerror}")
            passed = [placed[path].verified for path, _, item in entries if item.type == "file"]
            side = VERIFIED if passed and all(passed) else UNVERIFIED
            others += [(f"{side}/{path}", item) for path, _, item in entries if item.type != "file"]
        self._place_others(others, new)
        with suppress(FileNotFoundError, FileExistsError), (new / UNVERIFIED / "UNVERIFIED.txt").open("x") as notice:
            notice.write(_NOTICE)
        for name in (VERIFIED, UNVERIFIED):
            fetching.remove_tree(folder.path / name)
            if (new / name).exists():
                (new / name).rename(folder.path / name)
        for artifact in self._manifest.artifacts:
            artifact.path, artifact.declared = map(self._journal.redact, (artifact.path, artifact.declared))
            artifact.saved_as = artifact.saved_as and self._journal.redact(artifact.saved_as)
