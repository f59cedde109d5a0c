"""Asks a person, where there is one; and otherwise says how to repeat the command."""

import shlex
import sys
from collections.abc import Callable
from typing import TypeVar

from sandyard.cli.output import out, plain
from sandyard.model.errors import ErrorCode, Hint, SandyardError

_T = TypeVar("_T")


def again(*flags: str) -> str:
    """This command line with more flags."""
    words = sys.argv[1:]
    end = words.index("--") if "--" in words else len(words)
    return shlex.join(["sandyard", *words[:end], *flags, *words[end:]])


def agrees(question: str, refusal: str) -> bool:
    """False if nobody is there to ask. Raises with `refusal` at a no."""
    if not (sys.stdin.isatty() and sys.stderr.isatty()) or out.json:
        return False
    print(f"{plain(question)} [y/N] ", end="", file=sys.stderr, flush=True)
    if sys.stdin.readline().strip().lower() not in ("y", "yes"):
        raise SandyardError(ErrorCode.CONFIRMATION_REQUIRED, "declined", refusal)
    return True


def confirm_deletion(what: str, command: str) -> None:
    if not agrees(f"Delete {what}?", "nothing was deleted"):
        hint = Hint(action="confirm", command=f"{command} --yes")
        raise SandyardError(ErrorCode.CONFIRMATION_REQUIRED, "destructive", f"deleting {what}, needs --yes", hint=hint)


def confirming(spend: Callable[[bool], _T], *, yes: bool, command: str | None = None) -> _T:
    """`spend` is told whether its cost is confirmed."""
    try:
        return spend(yes)
    except SandyardError as error:
        if error.subtype != "billing_resource":
            raise
        if not agrees(f"{error.message.partition('; confirm')[0]}. Go on?".replace("b", "B", 1), "nothing was created"):
            error.hint = Hint(action="confirm", command=command or again("--yes"))
            raise
    return spend(True)
