"""Rewrites a script so that a pipeline fails when any of its parts does, unless that part only met a closed pipe.

`set -o pipefail` cannot do this. Debian's sh lacks it, it fails `yes | head`, and it gives only the last failure, so a
closed pipe can hide a real one. Instead each part reports its exit code on a spare descriptor, and one more process
exits with the verdict. The added text is POSIX shell with no line break, so line numbers and here-documents stay right.
"""

import re
from collections.abc import Iterator

from sandyard.tasks.shell_syntax import Pipeline, ShellSyntaxError, pipelines_in

_KILLED, _SIGPIPE = 137, 141
_PYTHON_COULD_NOT_FLUSH = 120

_STOPS_READING = re.compile(
    r"[({ ]*+(?:\w+=\S* +)*+(?:\S*/)?"
    r"(?:head\b|read\b|[ef]?grep\b.*\s(?:-[A-Za-z]*[qm]|--quiet|--max-count)|sed\b.*[\d/;{ ]q\b|[gm]?awk\b.*\bexit\b)"
)
_NEXT_READS_PIPESTATUS = re.compile(r"[^\n]{0,200}(?:\n[^\n]{0,200})?PIPESTATUS")


def _watch_stderr(number: int, reports: int) -> str:
    """Return shell code that spots a closed pipe in stderr, the only sign from a program that ignores SIGPIPE."""
    return (
        'while IFS= read -r _line && _end=\'\\n\' || { _end=; [ -n "$_line" ]; }; do printf "%s$_end" "$_line" >&2; '
        f"case $_line in *[Bb]roken?[Pp]ipe*|*EPIPE*) echo _closed{number}=closed >&{reports};; esac; done"
    )


def _insertions(script: str, pipeline: Pipeline, reports: int, stdout: int, pipe: int) -> Iterator[tuple[int, str]]:
    """Yield each piece of text with its place. The numbers are file descriptors that the script does not use."""
    parts, last = pipeline.parts, len(pipeline.parts) - 1
    early = [n for n, (start, end) in enumerate(parts) if _STOPS_READING.match(script, start, min(end, start + 300))]
    defaults, verdicts = "", ""
    yield parts[0][0], "{ { "
    for number, (start, end) in enumerate(parts):
        # The inner subshell gets `$?` and `set -e` as they were. The outer one survives it, to report how it ended.
        before = f"( _was=$? _flags=$-; set +e; ( exec {reports}>&- {stdout}>&-; "
        before += "case $_flags in *e*) set -e;; esac; (exit $_was) && :; "
        after = f" ); echo _code{number}=$? >&{reports} )" + (f" >&{stdout}" if number == last else "")
        harmless = "0" if number == last else f"0|{_SIGPIPE}"
        if early and number < early[-1]:
            before = "{ " + before
            after += f" 2>&1 >&{pipe} {pipe}>&- | {_watch_stderr(number, reports)}; }} {pipe}>&1"
            harmless += f"|{_PYTHON_COULD_NOT_FLUSH}|*closed"
        yield start, before
        yield end, after
        defaults += f"_code{number}={_KILLED} _closed{number}= "
        verdicts = f"case $_code{number}$_closed{number} in {harmless}) ;; *) exit $_code{number};; esac; {verdicts}"
    collect = 'while IFS= read -r _line; do eval "$_line"; done'
    yield parts[last][1], f"; }} {reports}>&1 | ( {defaults}; {collect}; {verdicts}); }} {stdout}>&1"


def _is_left_alone(script: str, pipeline: Pipeline) -> bool:
    """Return whether a rewrite would break the pipeline.

    After `!`, one more failure would be a success. The others would lose `$!`, PIPESTATUS or the shell's jobs.
    """
    return (
        pipeline.negated
        or pipeline.in_background
        or script.startswith("jobs ", pipeline.parts[0][0])
        or bool(_NEXT_READS_PIPESTATUS.match(script, pipeline.parts[-1][1]))
    )


def stopping_at_failed_lines(script: str) -> str:
    return f"set -e; {script}" if "\n" in script.strip() else script


def stopping_at_failures(script: str, *, has_processes: bool = True) -> str:
    """Return a script that also stops at a pipeline of which any part fails.

    The shell's own `pipefail` stands in where the script cannot be rewritten; a shell without it then refuses to start.
    That includes an emulated shell, which has no processes and so no closed pipes.
    """
    try:
        pipelines = pipelines_in(script) if "|" in script else []
    except ShellSyntaxError:
        return f"set -e -o pipefail; {script}"
    if not (pipelines := [each for each in pipelines if not _is_left_alone(script, each)]):
        return stopping_at_failed_lines(script)
    spare = [n for n in range(9, 2, -1) if not re.search(rf"\b{n}[<>]|[<>]& *{n}\b", script)]
    if len(spare) < 3 or "lastpipe" in script or not has_processes:
        return f"set -e -o pipefail; {script}"
    insertions = (each for pipeline in pipelines for each in _insertions(script, pipeline, *spare[:3]))
    pieces, done = ["set -e; "], 0
    for place, text in sorted(insertions, key=lambda insertion: insertion[0]):
        pieces += script[done:place], text
        done = place
    return "".join(pieces) + script[done:]
