"""The text of `--help`, and shell completion."""

import os
import shlex
import shutil
import textwrap
from pathlib import Path

from sandyard.cli.parser import Command, Parameter
from sandyard.model.errors import invalid

_WIDEST_NAME = 30

_ASK = "_SANDYARD_COMPLETE=complete_"
# For each shell: the file in the user's home that it reads, and the line that makes it ask `complete`.
_HOOKS = {
    "bash": (
        ".bashrc",
        f'_sandyard() {{ COMPREPLY=($(COMP_WORDS="${{COMP_WORDS[*]}}" COMP_CWORD=$COMP_CWORD {_ASK}bash "$1")); }}; '
        "complete -o default -F _sandyard sandyard",
    ),
    "zsh": (
        ".zshrc",
        f'_sandyard() {{ eval "$(_TYPER_COMPLETE_ARGS="${{words[1,$CURRENT]}}" {_ASK}zsh sandyard)"; }}; '
        "(( $+functions[compdef] )) || { autoload -Uz compinit; compinit; }; compdef _sandyard sandyard",
    ),
    "fish": (
        ".config/fish/completions/sandyard.fish",
        f'complete -c sandyard -a "(env _TYPER_COMPLETE_ARGS=(commandline -cp) {_ASK}fish sandyard)"',
    ),
    "pwsh": (
        ".config/powershell/Microsoft.PowerShell_profile.ps1",
        "Register-ArgumentCompleter -Native -CommandName sandyard -ScriptBlock { param($word, $line) "
        f"env \"_TYPER_COMPLETE_ARGS=$line$(if (!$word) {{' '}})\" {_ASK}fish sandyard }}",
    ),
}


def _row(parameter: Parameter) -> tuple[str, str]:
    spec = parameter.spec
    names = ", ".join(sorted(parameter.names, key=lambda name: name.startswith("--")))
    value = f"[{'|'.join(parameter.choices)}]" if parameter.choices else spec.metavar
    notes = [spec.description]
    if parameter.default is True:
        notes.append(f"Default: {next(iter(parameter.names))}.")
    elif parameter.default:
        notes.append(f"[default: {parameter.default}]")
    if spec.variable:
        notes.append(f"[variable: {spec.variable}]")
    if parameter.names and parameter.required:
        notes.append("[required]")
    return f"{names} {value}".strip(), " ".join(notes).strip()


def _section(title: str, rows: list[tuple[str, str]], width: int) -> str:
    column = min(max(len(name) for name, _ in rows), _WIDEST_NAME) + 4
    lines = [f"{title}:"]
    for name, text in rows:
        start = f"  {name}  ".ljust(column)
        if len(start) > column:
            lines.append(start.rstrip())
            start = " " * column
        lines += textwrap.wrap(text, width, initial_indent=start, subsequent_indent=" " * column) or [start.rstrip()]
    return "\n".join(lines)


def help_text(command: Command, path: str) -> str:
    width = max(min(shutil.get_terminal_size().columns, 120) - 2, 60)
    visible = [each for each in command.parameters() if not each.spec.hidden]
    arguments = [each for each in visible if not each.names]
    sections = {
        "Arguments": [_row(each) for each in arguments if each.spec.description],
        "Options": [*(_row(each) for each in visible if each.names), ("-h, --help", "Show this message and exit.")],
        "Commands": [
            (name, command.subcommand(name).summary.partition(". ")[0].rstrip(".")) for name in command.subcommands
        ],
    }
    usage = ["COMMAND [ARGS]..."] if command.subcommands else [each.spec.metavar for each in arguments]
    parts = [
        " ".join(["Usage:", path, "[OPTIONS]", *usage]),
        textwrap.fill(command.summary, width, initial_indent="  ", subsequent_indent="  "),
        *(_section(title, rows, width) for title, rows in sections.items() if rows),
    ]
    if command.examples:
        parts.append("\n  ".join(["Examples:", *command.examples]))
    return "\n\n".join(parts)


def completion_hook() -> tuple[Path, str]:
    """Return the file that the user's shell reads, and the line that sets up completion there."""
    shell = os.path.basename(os.environ.get("SHELL", ""))
    if shell not in _HOOKS:
        raise invalid(f"there is no completion for the shell {shell!r}; set SHELL to one of {', '.join(_HOOKS)}")
    file, line = _HOOKS[shell]
    return Path.home() / file, line


def install_completion() -> Path:
    file, line = completion_hook()
    file.parent.mkdir(parents=True, exist_ok=True)
    with file.open("a+", errors="surrogateescape") as opened:
        opened.seek(0)
        if line not in opened.read():
            opened.write(f"\n{line}\n")
    return file


def _candidates(command: Command, words: list[str], typed: str) -> list[str]:
    for word in words:
        if word in command.subcommands:
            command = command.subcommand(word)
    options = {name: each for each in command.parameters() if not each.spec.hidden for name in each.names}
    if "--" in words:
        known = []
    elif words and words[-1] in options and options[words[-1]].type is not bool:
        known = options[words[-1]].choices
    else:
        known = [*options, "--help"] if typed.startswith("-") else [*command.subcommands]
    return [each for each in known if each.startswith(typed)]


def complete(root: Command, request: str) -> int:
    """Answer a shell's request for completions, in the format of the scripts that earlier releases installed."""
    if request == "complete_bash":
        words = [*os.environ["COMP_WORDS"].split(), ""][: int(os.environ["COMP_CWORD"]) + 1]
    else:
        line = os.environ.get("_TYPER_COMPLETE_ARGS", "")
        words = line.split()
        if line.endswith(" ") or os.environ.get("_TYPER_COMPLETE_WORD_TO_COMPLETE") == "":
            words.append("")
    found = _candidates(root, words[1:-1], words[-1]) if words[1:] else []
    if os.environ.get("_TYPER_COMPLETE_FISH_ACTION") == "is-args":
        return 0 if found else 1
    if request == "complete_zsh":
        print(shlex.join(["compadd", "--", *found]) if found else "_files")
    else:
        for each in found:
            print(f"{each}::: " if request == "complete_powershell" else each)
    return 0
