"""Declares commands as annotated functions, and parses a command line against them.

The syntax is GNU's, without abbreviations. Typer and Click take longer to import than a whole `sandyard exec` may
take. argparse refuses a value that starts with a dash, and loses the arguments after `--` if an option comes between
them and an earlier argument.
"""

import os
from collections.abc import Callable, Iterator
from enum import Enum
from importlib import import_module
from types import NoneType, UnionType
from typing import Any, get_args, get_origin

Function = Callable[..., Any]


class UsageError(Exception):
    """The command line is wrong. Without `advice`, the user is sent to `--help`."""

    def __init__(self, message: str, advice: str | None = None) -> None:
        super().__init__(message)
        self.advice = advice


class UnknownOptionError(UsageError):
    pass


class HelpWanted(Exception):
    """The command line has `-h` or `--help`."""


class Argument:
    """Annotates a parameter that is given by position."""

    def __init__(
        self,
        metavar: str,
        description: str = "",
        *,
        minimum: int | None = None,
        maximum: int | None = None,
        hidden: bool = False,
    ) -> None:
        self.metavar = metavar
        self.description = description
        self.minimum = minimum
        self.maximum = maximum
        self.hidden = hidden
        self.names: tuple[str, ...] = ()
        self.variable: str | None = None


class Option(Argument):
    """Annotates a parameter that is given by name, by default its own. `variable` supplies a missing value."""

    def __init__(self, metavar: str, description: str, *names: str, variable: str | None = None, **more: Any) -> None:
        super().__init__(metavar, description, **more)
        self.names = names
        self.variable = variable


class Flag(Option):
    """Annotates an option that takes no value. `--wait/--no-wait` declares a name for each of true and false."""

    def __init__(self, description: str, *names: str, hidden: bool = False) -> None:
        super().__init__("", description, *names, hidden=hidden)


class Include:
    """Annotates a parameter whose value `function` returns. The command gains that function's parameters."""

    def __init__(self, function: Function) -> None:
        self.function = function


class Parameter:
    """One argument or option of a command."""

    def __init__(self, name: str, hint: Any, spec: Argument, defaults: dict[str, Any]) -> None:
        self.name = name
        self.spec = spec
        self.required = name not in defaults
        self.default = defaults.get(name)
        if get_origin(hint) is UnionType:
            [hint] = (each for each in get_args(hint) if each is not NoneType)
        self.repeats = get_origin(hint) is list
        self.type: Any = get_args(hint)[0] if self.repeats else hint
        self.choices = [member.value for member in self.type] if issubclass(self.type, Enum) else []
        self.names: dict[str, bool] = {}  # each with the value that it gives a flag
        if isinstance(spec, Option):
            for names in spec.names or ["--" + name.replace("_", "-")]:
                self.names |= dict(zip(names.split("/"), (True, False), strict=False))

    @property
    def label(self) -> str:
        return " / ".join(map(repr, self.names or [self.spec.metavar.strip("[]")]))

    def convert(self, text: str) -> Any:
        problem = f"invalid value for {self.label}: {text!r} is"
        try:
            value = self.type(text)
        except ValueError:
            kind = "a whole number" if self.type is int else "a number"
            expected = f"one of {', '.join(map(repr, self.choices))}" if self.choices else kind
            raise UsageError(f"{problem} not {expected}") from None
        if self.spec.minimum is not None and value < self.spec.minimum:
            raise UsageError(f"{problem} less than {self.spec.minimum}")
        if self.spec.maximum is not None and value > self.spec.maximum:
            raise UsageError(f"{problem} more than {self.spec.maximum}")
        return value

    def value(self, given: list[Any]) -> Any:
        """Return the value for the words that were given. If an option does not repeat, the last one counts."""
        if not given and self.spec.variable and os.environ.get(self.spec.variable):
            given = [os.environ[self.spec.variable]]
        if not given:
            if self.required:
                raise UsageError(f"missing {'option' if self.names else 'argument'} {self.label}")
            return self.default
        return [self.convert(text) for text in given] if self.repeats else self.convert(given[-1])


def _annotations(function: Function) -> Iterator[tuple[str, Any, Any]]:
    for name, annotation in function.__annotations__.items():
        if hasattr(annotation, "__metadata__"):
            yield name, annotation.__origin__, annotation.__metadata__[0]


def _parameters(function: Function) -> list[Parameter]:
    """List a function's own parameters, and then those that it includes. `inspect` is too slow to import."""
    names = function.__code__.co_varnames[: function.__code__.co_argcount]
    defaults = dict(zip(reversed(names), reversed(function.__defaults__ or ()), strict=False))
    own, included = [], []
    for name, hint, spec in _annotations(function):
        if isinstance(spec, Include):
            included += _parameters(spec.function)
        else:
            own.append(Parameter(name, hint, spec, defaults))
    return own + included


def call(function: Function, values: dict[str, Any], **more: Any) -> Any:
    """Call a function with its share of the values that `Command.parse` returned."""
    for name, _, spec in _annotations(function):
        more[name] = call(spec.function, values) if isinstance(spec, Include) else values[name]
    return function(**more)


def _did_you_mean(word: str, known: list[str], show: Callable[[str], str]) -> str | None:
    import difflib

    close = difflib.get_close_matches(word, known)
    return f"did you mean {' or '.join(map(show, close))}?" if close else None


class Command:
    """A command, or a group of commands.

    `setup` declares further options, and is called before `function`. A group's `function` is called before its
    subcommand, whose name it gets as `subcommand`. A subcommand can be given as "module:name", to import it on demand.
    """

    def __init__(
        self, summary: str, function: Function | None = None, *examples: str, setup: Function | None = None
    ) -> None:
        self.summary = summary
        self.function = function
        self.examples = examples
        self.setup = setup
        self.subcommands: dict[str, Command | str] = {}

    def parameters(self) -> list[Parameter]:
        return [each for function in (self.function, self.setup) if function for each in _parameters(function)]

    def subcommand(self, name: str) -> "Command":
        if name not in self.subcommands:
            raise UsageError(f"no such command {name!r}", _did_you_mean(name, [*self.subcommands], repr))
        found = self.subcommands[name]
        if isinstance(found, Command):
            return found
        module, _, attribute = found.partition(":")
        command: Command = getattr(import_module(module), attribute)
        return command

    def parse(self, words: list[str]) -> tuple[dict[str, Any], list[str]]:
        """Return each parameter's value and, for a group, the words from the subcommand's name on."""
        parameters = self.parameters()
        options = {name: each for each in parameters for name in each.names}
        given: dict[str, list[Any]] = {each.name: [] for each in parameters}
        positional: list[str] = []
        unread = words[::-1]
        while unread and not (positional and self.subcommands):
            word = unread.pop()
            if word == "--":
                break
            if word == "-" or not word.startswith("-"):
                positional.append(word)
            else:
                option, value = _read_option(word, unread, options)
                given[option.name].append(value)
        positional += reversed(unread)
        for each in parameters:
            if not each.names:
                count = len(positional) if each.repeats else 1
                given[each.name] = positional[:count]
                del positional[:count]
        if positional and not self.subcommands:
            raise UsageError(f"got unexpected extra arguments ({' '.join(positional)})")
        return {each.name: each.value(given[each.name]) for each in parameters}, positional


def _read_option(word: str, unread: list[str], options: dict[str, Parameter]) -> tuple[Parameter, str | bool]:
    """Return the option that `word` starts with, and its value. `unread` is a stack of the words that follow."""
    is_long = word.startswith("--")
    name = word.partition("=")[0] if is_long else word[:2]
    rest = word.removeprefix(name)
    if name in ("-h", "--help"):
        raise HelpWanted
    if name not in options:
        visible = [each for each in options if each.startswith("--") and not options[each].spec.hidden]
        raise UnknownOptionError(f"no such option: {name}", _did_you_mean(name, visible, str) if is_long else None)
    option = options[name]
    if isinstance(option.spec, Flag):
        if rest and is_long:
            raise UsageError(f"option {name!r} does not take a value")
        if rest.startswith("-"):
            raise UnknownOptionError(f"no such option: {word}")
        if rest:  # as in -id
            unread.append(f"-{rest}")
        return option, option.names[name]
    if rest:
        return option, rest[1:] if is_long else rest
    if not unread:
        raise UsageError(f"option {name!r} requires an argument")
    return option, unread.pop()
