"""Small tasks for tests."""

import hashlib
import json

from support.folders import contents


def task(*stages, **keys):
    """Each stage is a script or its keys. Unless `artifacts` says otherwise, `out` must come out."""
    stages = [{"name": f"s{n}"} | ({"run": each} if isinstance(each, str) else each) for n, each in enumerate(stages)]
    artifacts = [{"path": "out", "check": "test -s out"}]
    return {"name": "t", "deliverable": "d", "budget": "1m", "stages": stages, "artifacts": artifacts} | keys


def saved(folder, spec):
    (folder / "task.json").write_text(json.dumps(spec))
    return folder / "task.json"


def statuses(report):
    return [step.status for step in report.stages if step.kind == "stage"]


def assert_honest(report, out):
    """artifacts/ holds what the report calls verified, with those hashes, and nothing else."""
    there = {name: hashlib.sha256(data).hexdigest() for name, data in contents(out / "artifacts").items()}
    there = {name: digest for name, digest in there.items() if not (out / "artifacts" / name).is_symlink()}
    assert there == {artifact.path: artifact.sha256 for artifact in report.artifacts if artifact.verified}
    assert json.loads((out / "report.json").read_text()) == report.model_dump(mode="json")
