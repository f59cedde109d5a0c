"""Measures one task on one side."""

import json
import os
import shutil
import statistics
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from .catalog import Task, without_work
from .commands import Finished, HarnessError, run_logged
from .results import BaseStore, Result
from .sides import Side

_MIN_FREE = 10 << 30


@dataclass(frozen=True)
class Trial:
    reward: float | None = None
    error: str = ""
    seconds: float | None = None
    seconds_to_end: float | None = None


def _failure(finished: Finished) -> str:
    return "passed the time limit" if finished.exit_code is None else f"exited with {finished.exit_code}"


def _seconds(start: str, end: str) -> float:
    return (datetime.fromisoformat(end) - datetime.fromisoformat(start)).total_seconds()


def _missing_limits(task_folder: Path) -> list[str]:
    """Harbor converts a Compose file into one that needs limits, and states none. Compose cannot read it without."""
    compose = task_folder / "environment/docker-compose.yaml"
    needs_limits = compose.exists() and "${CPUS}" in compose.read_text()
    return ["--override-cpus", str(os.cpu_count()), "--override-memory-mb", "4096"] if needs_limits else []


def _trial(side: Side, task_folder: Path, logs: Path, name: str, limit: float) -> Trial:
    """The times are Harbor's own, which leave out the start of its Python."""
    trials = side.home / "trials"
    command = ["harbor", "trial", "start", "--path", task_folder, "--agent", "oracle", *side.harbor_options]
    command += ["--trials-dir", trials, "--trial-name", name, *_missing_limits(task_folder)]
    finished = run_logged(side.inside(*command), side.env, logs / f"{name}.log", limit)
    if (trials / name).exists():
        shutil.move(trials / name, logs / name)
    if finished.exit_code is None:
        return Trial(error="the trial passed the time limit")
    if not (path := logs / name / "result.json").exists():
        raise HarnessError(f"Harbor {_failure(finished)} and ran no trial. See {logs / name}.log")
    record = json.loads(path.read_text())
    exception, verified = record["exception_info"], (record["verifier"] or {}).get("finished_at")
    rewards = (record["verifier_result"] or {}).get("rewards")
    return Trial(
        rewards.get("reward", statistics.mean(rewards.values())) if rewards else None,
        f"{exception['exception_type']}: {exception['exception_message'][:200]}" if exception else "",
        _seconds(record["started_at"], record["finished_at"]),
        verified and _seconds(verified, record["finished_at"]),
    )


def measure(side: Side, task: Task, base: BaseStore, logs: Path, limit: float, *, timed: bool) -> Result:
    """The store holds only the stand-ins before and after, so the first build is cold whatever ran earlier."""
    if shutil.disk_usage(side.folder).free < _MIN_FREE:
        raise HarnessError(f"{side.folder} has less than {_MIN_FREE >> 30} GiB free. Make room, and run this again.")
    logs.mkdir(parents=True)
    task = side.adapted(task)
    result = Result(task_digest=task.digest, version=side.version, base=base, timed=timed)
    if task.is_composed:  # its trial builds its images, so no time of it is comparable with the others'
        trial = _trial(side, task.folder, logs, "trial", limit)
        result.built, result.reward, result.error = True, trial.reward, trial.error
        side.clear()
        return result
    build = side.build_command(task.folder / "environment")
    cold = run_logged(build, side.env, logs / "cold-build.log", limit)
    if cold.exit_code == 0:
        result.built = True
        trial = _trial(side, task.folder, logs, "trial", limit)
        result.reward, result.error = trial.reward, trial.error
        if timed:
            result.cold_build, result.trial = cold.seconds, trial.seconds
            cached = run_logged(build, side.env, logs / "cached-build.log", limit)
            result.cached_build = cached.seconds if cached.exit_code == 0 else None
            empty = _trial(side, without_work(task, side.folder / "empty"), logs, "empty-trial", limit)
            if empty.reward == 1 and not empty.error:
                result.overhead, result.overhead_of_end = empty.seconds, empty.seconds_to_end
        result.store_growth = side.store_size() - base.size  # the last task's files may outlast `clear`
    else:
        result.error = f"the build {_failure(cold)}"
    side.clear()
    return result
