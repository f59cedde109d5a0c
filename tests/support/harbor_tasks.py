"""Writes Harbor tasks and runs trials of them. Only Harbor's Python can import this."""

import itertools
import os
from contextlib import asynccontextmanager
from pathlib import Path

import pytest
from harbor.agents.base import BaseAgent
from harbor.models.trial.config import TrialConfig
from harbor.trial.trial import Trial

from support.harness import Installation

BASE = "localhost/base:1"
ENVIRONMENT = "sandyard.integrations.harbor:SandyardEnvironment"

_numbers = itertools.count()


@pytest.fixture(autouse=True)
def home():
    """The home whose server ../test_frameworks.py has started. No trial may leave a sandbox in it."""
    made = Installation(Path(os.environ["SANDYARD_HOME"]))
    with made.client:
        yield made
        made.configure("# nothing\n[policy]\n")
        left = made.client.delete_all(everything=True)
    assert left == []


def script(text):
    return f"#!/bin/bash\n{text}\n"


def grading(condition):
    return script(f"if {condition}; then echo 1; else echo 0; fi > /logs/verifier/reward.txt")


def write_task(folder, *, toml="", dockerfile="", solution="true", passes_if="true", files=None):
    """`dockerfile` is what follows its FROM. With None there is no Dockerfile."""
    contents = {
        "instruction.md": "Do it.\n",
        "task.toml": f'version = "1.0"\n{toml}\n',
        "environment/Dockerfile": None if dockerfile is None else f"FROM {BASE}\n{dockerfile}\n",
        "solution/solve.sh": script(solution),
        "tests/test.sh": grading(passes_if),
    }
    (folder / "environment").mkdir(parents=True, exist_ok=True)
    for name, text in (contents | (files or {})).items():
        if text is not None:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(text)
    return folder


class Scripted(BaseAgent):
    """An agent that is a test's function."""

    actions = {}

    def __init__(self, *arguments, action, **options):
        super().__init__(*arguments, **options)
        self.action = self.actions[action]

    @staticmethod
    def name():
        return "scripted"

    def version(self):
        return "1"

    async def setup(self, environment):
        pass

    async def run(self, instruction, environment, context):
        await self.action(environment)


async def new_trial(task, agent=None, environment=None, **options):
    number = next(_numbers)
    Scripted.actions[number] = agent
    acting = {"import_path": f"{__name__}:Scripted", "kwargs": {"action": number}} if agent else {"name": "oracle"}
    config = {
        "task": {"path": task},
        "trials_dir": task.parent / "trials",
        "agent": acting,
        "environment": {"import_path": ENVIRONMENT, "kwargs": options, **(environment or {})},
    }
    return await Trial.create(TrialConfig.model_validate(config))


async def run_trial(task, agent=None, environment=None, **options):
    return await (await new_trial(task, agent, environment, **options)).run()


@asynccontextmanager
async def started(task, **options):
    environment = (await new_trial(task, **options)).agent_environment
    try:
        await environment.start(force_build=False)
        yield environment
    finally:
        await environment.stop(delete=True)


def reward(result):
    assert result.recorded_exceptions() == [], result.recorded_exceptions()[0].exception_traceback
    return result.verifier_result.rewards["reward"]


def error_of(result):
    """The message of a trial that Harbor has neither graded nor counted as valid."""
    assert (result.verifier_result, result.reward_valid) == (None, False)
    error = result.recorded_exceptions()[0]
    assert not error.policy.has_valid_reward, error
    return error.exception_message
