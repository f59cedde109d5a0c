"""A plan for the launcher, and the steps and numbers that its parts have in common."""

import os
from functools import partial
from pathlib import Path

READ_ONLY, NO_SUID, NO_DEV, NO_EXEC = 1, 2, 4, 8  # a mount's attributes
INERT = NO_SUID | NO_DEV | NO_EXEC

Step = tuple[str | int | Path, ...]


class Plan:
    """A plan is a list of steps. native/launcher/plan.h explains the phases, and the *_steps.c files the verbs."""

    def __init__(self) -> None:
        self._words: list[str] = []
        self.before = partial(self._add, "b")
        self.outside = partial(self._add, "o")
        self.inside = partial(self._add, "i")
        self.redirect = partial(self._add, "d")
        self.after = partial(self._add, "a")

    def _add(self, *words: str | int | Path) -> None:
        self._words += map(str, (len(words), *words))

    def first(self, *steps: Step) -> "Plan":
        for step in steps:
            self._add("f", *step)
        return self

    def mount(self, path: str | Path, kind: str, attributes: int, *options: str) -> None:
        self.inside("filesystem", "new", kind, attributes, *options)
        self.inside("attach", "new", path)

    def encode(self) -> bytes:
        return os.fsencode("\0".join([*self._words, "0", ""]))
