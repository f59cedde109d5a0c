"""Runs a task: from a declared deliverable to verified artifacts and a report. docs/tasks.md has the rules."""

from sandyard.tasks.api import check_task, read_report, resume_task, run_task
from sandyard.tasks.checking import TaskCheck
from sandyard.tasks.journal import Watcher
from sandyard.tasks.records import Artifact, Step, TaskReport
from sandyard.tasks.spec import task_schema

__all__ = [
    "Artifact",
    "Step",
    "TaskCheck",
    "TaskReport",
    "Watcher",
    "check_task",
    "read_report",
    "resume_task",
    "run_task",
    "task_schema",
]
