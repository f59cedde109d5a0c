"""Asks for confirmation at a terminal, and otherwise says how to repeat the command with `--yes`."""

import shlex
import sys
from collections.abc import Callable
from typing import Annotated, Protocol, TypeVar

from sandyard.cli.output import out, plain
from sandyard.cli.parser import Flag
from sandyard.model.errors import ErrorCode, Hint, SandyardError

_T_co = TypeVar("_T_co", covariant=True)

Yes = Annotated[bool, Flag("Do not ask.", "--yes", "-y")]
ConfirmCost = Annotated[bool, Flag("Accept what a billable backend costs.", "--yes", "-y")]
ConfirmKey = Annotated[bool, Flag("Accept that a sandbox with an inherited key can act as you.")]


class _Spending(Protocol[_T_co]):
    def __call__(self, *, confirm: bool) -> _T_co: ...


def _with_flag(flag: str, words: list[str] | None) -> Hint:
    """Return the hint to run these words, or by default this command line, with a flag added."""
    words = words or sys.argv[1:]
    end = words.index("--") if "--" in words else len(words)
    return Hint(action="confirm", command=shlex.join(["sandyard", *words[:end], flag, *words[end:]]))


def _ask(question: str, refusal: str) -> bool:
    """Ask a question, and raise `refusal` at a no. Return False if there is nobody to ask."""
    if not (sys.stdin.isatty() and sys.stderr.isatty()) or out.json:
        return False
    print(f"{plain(question)} [y/N] ", end="", file=sys.stderr, flush=True)
    if sys.stdin.readline().strip().lower() not in ("y", "yes"):
        raise SandyardError(ErrorCode.CONFIRMATION_REQUIRED, "declined", refusal)
    return True


def confirm_deletion(what: str, *, yes: bool, words: list[str] | None = None) -> None:
    if not (yes or _ask(f"Delete {what}?", "nothing was deleted")):
        hint = _with_flag("--yes", words)
        raise SandyardError(ErrorCode.CONFIRMATION_REQUIRED, "destructive", f"deleting {what}, needs --yes", hint=hint)


def _confirm(error: SandyardError, flag: str, words: list[str] | None) -> None:
    """Ask for the confirmation that the server has demanded, or raise its error with the command that gives it."""
    reason = str(error.details.get("reason", error.message))
    if not _ask(f"{reason[:1].upper()}{reason[1:]}. Go on?", "nothing was done"):
        error.hint = _with_flag(flag, words)
        raise error


def with_cost_confirmation(spend: _Spending[_T_co], *, yes: bool, words: list[str] | None = None) -> _T_co:
    """Call `spend` with `confirm=yes`. If the server demands a confirmation, ask, and call it again."""
    try:
        return spend(confirm=yes)
    except SandyardError as error:
        if error.subtype != "billing_resource":
            raise
        _confirm(error, "--yes", words)
    return spend(confirm=True)


def with_both_confirmations(
    create: Callable[..., _T_co], *, yes: bool, key: bool, words: list[str] | None = None
) -> _T_co:
    """Like `with_cost_confirmation`, for what may also give a sandbox a key. `--yes` does not confirm that."""

    def spend(*, confirm: bool) -> _T_co:
        try:
            return create(confirm=confirm, confirm_inherit_auth=key)
        except SandyardError as error:
            if error.subtype != "inherited_key":
                raise
            _confirm(error, "--confirm-inherit-auth", [*words, "--yes"] if words and confirm else words)
        return create(confirm=confirm, confirm_inherit_auth=True)

    return with_cost_confirmation(spend, yes=yes, words=words)
