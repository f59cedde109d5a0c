"""Runs Python cells in one namespace, and shows values and figures as a notebook would."""

from __future__ import annotations

import ast
import base64
import builtins
import contextlib
import importlib.machinery
import io
import json
import linecache
import os
import re
import shlex
import signal
import site
import sys
import threading
import traceback
import types
from typing import Any, Iterator

PLOTS = "sandyard_plots"
IS_COROUTINE = 0x80
METHODS = {
    "text/html": "_repr_html_",
    "text/markdown": "_repr_markdown_",
    "text/latex": "_repr_latex_",
    "image/svg+xml": "_repr_svg_",
    "image/png": "_repr_png_",
    "image/jpeg": "_repr_jpeg_",
    "application/pdf": "_repr_pdf_",
    "application/json": "_repr_json_",
    "application/javascript": "_repr_javascript_",
}
MAX_ROWS = 10_000  # of a table that is also given as data
MAX_DEPTH = 100  # of a value that is also given as JSON

state = types.SimpleNamespace(running=False, loop=None, events=None, lock=threading.RLock())


def emit(**event: object) -> None:
    line = json.dumps(event, default=str).encode() + b"\n"
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()
    with state.lock:
        running, state.running = state.running, False  # an interrupt must not leave half a line
        state.events.write(line)
        state.events.flush()
        state.running = running


def is_a(value: object, module: str, name: str) -> bool:
    """Return whether a value is an instance of a module's class, without importing that module."""
    return module in sys.modules and isinstance(value, getattr(sys.modules[module], name, ()))


def png_of(figure: Any) -> bytes:
    picture = io.BytesIO()
    figure.savefig(picture, format="png", bbox_inches="tight")
    if pyplot := sys.modules.get("matplotlib.pyplot"):
        pyplot.close(figure)
    return picture.getvalue()


def as_json(value: object) -> object:
    """Convert a value to plain JSON, with null for NaN. Raise for what JSON, or its readers, cannot hold."""
    plain = json.loads(json.dumps(value, default=str), parse_constant=lambda _: None)
    level = [plain]
    for _ in range(MAX_DEPTH):
        holders = [each for each in level if isinstance(each, (dict, list))]
        level = [item for each in holders for item in (each.values() if isinstance(each, dict) else each)]
    if level:
        raise RecursionError
    return plain


def formats_of(value: Any) -> dict[str, object]:
    found: dict[str, Any] = {}
    if not isinstance(value, type):
        with contextlib.suppress(Exception):
            bundle = value._repr_mimebundle_(include=None, exclude=None)
            for media_type, data in dict(bundle[0] if isinstance(bundle, tuple) else bundle).items():
                found[media_type] = data if isinstance(data, bytes) else as_json(data)
        for media_type, method in METHODS.items():
            with contextlib.suppress(Exception):
                data = getattr(value, method)()
                if isinstance(data, tuple):
                    data = data[0]
                if isinstance(data, (str, bytes, dict, list)):
                    found.setdefault(media_type, data if isinstance(data, bytes) else as_json(data))
    found.setdefault("text/plain", repr(value))
    if is_a(value, "matplotlib.figure", "Figure"):
        found["image/png"] = png_of(value)
    with contextlib.suppress(Exception):
        if isinstance(value, (dict, list)):
            found.setdefault("application/json", as_json(value))
        elif is_a(value, "pandas", "DataFrame") and len(value) <= MAX_ROWS:
            found["application/x-columns+json"] = as_json(value.to_dict(orient="list"))
    return {key: base64.b64encode(data).decode() if isinstance(data, bytes) else data for key, data in found.items()}


def display(*values: object) -> None:
    for value in values:
        emit(type="display", main=False, formats=formats_of(value))


def show_figures(*_: object, **__: object) -> None:
    if "matplotlib.pyplot" in sys.modules:
        pyplot = sys.modules["matplotlib.pyplot"]
        display(*[pyplot.figure(number) for number in pyplot.get_fignums()])


class PlotsFinder:
    """Supplies matplotlib's backend, and makes it the default once matplotlib is imported."""

    def find_spec(self, name: str, *_: object) -> importlib.machinery.ModuleSpec | None:
        if name == "matplotlib.pyplot" and not os.environ.get("MPLBACKEND"):
            sys.modules["matplotlib"].use(f"module://{PLOTS}")
        return importlib.machinery.ModuleSpec(name, self) if name == PLOTS else None  # type: ignore[arg-type]

    def create_module(self, _: object) -> None:
        return None

    def exec_module(self, module: types.ModuleType) -> None:
        canvas = importlib.import_module("matplotlib.backends.backend_agg").FigureCanvasAgg
        vars(module).update(FigureCanvas=canvas, show=show_figures)


def refresh_import_paths() -> None:
    """Make packages importable that a command has installed, perhaps as the first in the user's own folder."""
    importlib.invalidate_caches()
    if site.ENABLE_USER_SITE and os.path.isdir(own := site.getusersitepackages()) and own not in sys.path:
        site.addsitedir(own)


def run_shell(command: str) -> None:
    import subprocess

    sys.stdout.flush()
    subprocess.call(command, shell=True, executable="/bin/bash" if os.path.exists("/bin/bash") else None)
    refresh_import_paths()


def run_magic(name: str, rest: str) -> None:
    if name == "pip":
        run_shell(f"{shlex.quote(sys.executable)} -m pip {rest}")
    elif name == "cd":
        os.chdir(os.path.expanduser(" ".join(shlex.split(rest)) or "~"))
    elif name == "env" and "=" in rest:
        os.environ[rest.partition("=")[0].strip()] = rest.partition("=")[2].strip()
    elif name != "matplotlib":
        raise SyntaxError(f"%{name} is not supported; only !COMMAND, %pip, %cd, %env NAME=VALUE and %matplotlib are")


def parse(code: str, name: str) -> ast.Module:
    """Parse a cell. A line counts as a notebook's ! or % command only where Python reports a syntax error."""
    lines = code.split("\n")
    while True:
        try:
            return ast.parse("\n".join(lines), name)
        except SyntaxError as error:
            number = min(error.lineno or 1, len(lines)) - 1
            if not (found := re.fullmatch(r"(\s*)(?:!(.*)|%(\S+)\s*(.*))", lines[number].rstrip())):
                raise
            call = f"__shell__({found[2]!r})" if found[2] is not None else f"__magic__({found[3]!r}, {found[4]!r})"
            lines[number] = found[1] + call


def evaluate(tree: ast.Module | ast.Expression, name: str, namespace: dict[str, Any]) -> object:
    mode = "eval" if isinstance(tree, ast.Expression) else "exec"
    code = compile(tree, name, mode, ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)
    if not code.co_flags & IS_COROUTINE:
        return eval(code, namespace)
    import asyncio

    state.loop = state.loop or asyncio.new_event_loop()
    task = state.loop.create_task(eval(code, namespace))
    try:
        return state.loop.run_until_complete(task)
    finally:
        task.cancel()


def ends_in_semicolon(code: str, last: ast.stmt) -> bool:
    lines = code.encode(errors="surrogatepass").splitlines()  # as the parser counts them
    return lines[(last.end_lineno or 1) - 1][last.end_col_offset :].lstrip().startswith(b";")


def run_cell(code: str, name: str, namespace: dict[str, Any]) -> None:
    linecache.cache[name] = len(code), None, code.splitlines(keepends=True), name
    refresh_import_paths()
    tree = parse(code, name)
    last = tree.body[-1] if tree.body and not ends_in_semicolon(code, tree.body[-1]) else None
    if isinstance(last, ast.Expr):
        tree.body.pop()
    evaluate(tree, name, namespace)
    if isinstance(last, ast.Expr) and (value := evaluate(ast.Expression(last.value), name, namespace)) is not None:
        namespace["_"] = value
        emit(type="display", main=True, formats=formats_of(value))
    show_figures()


def report(error: BaseException) -> None:
    """Send an exception, with a traceback that begins at the cell."""
    frames = error.__traceback__
    while frames and not frames.tb_frame.f_code.co_filename.startswith("<cell"):
        frames = frames.tb_next
    lines = traceback.format_exception(type(error), error, frames)
    value = "(it cannot be shown)"
    with contextlib.suppress(Exception):
        value = str(error)
    text = "".join(line for line in lines if not line.startswith('  File "", '))
    emit(type="error", name=type(error).__name__, value=value, traceback=text)


@contextlib.contextmanager
def variables(env: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in env}
    os.environ.update(env)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


def interrupt(*_: object) -> None:
    if state.running:
        state.running = False
        raise KeyboardInterrupt


def serve(cells: Iterator[bytes]) -> None:
    pid = os.getpid()
    main = types.ModuleType("__main__")
    state.own_module = sys.modules["__main__"]  # keeps this program's own module alive
    sys.modules["__main__"] = main
    for cell in map(json.loads, cells):
        signal.signal(signal.SIGINT, interrupt)
        with variables(cell["env"]):
            try:
                try:
                    state.running = True
                    run_cell(cell["code"], f"<cell {cell['count']}>", vars(main))
                finally:
                    state.running = False
            except BaseException as error:
                if os.getpid() == pid:
                    report(error)
        if os.getpid() != pid:  # the cell has forked
            os._exit(0)
        emit(type="done")


def main() -> None:
    del os.environ["SANDYARD_KERNEL"]
    cells, events = (int(os.environ.pop(f"SANDYARD_{name}")) for name in ("CELLS", "EVENTS"))
    for fd in (cells, events):
        os.set_inheritable(fd, False)
    for stream in (sys.stdout, sys.stderr):
        assert isinstance(stream, io.TextIOWrapper)
        stream.reconfigure(encoding="utf-8", errors="backslashreplace", line_buffering=True, write_through=False)
    vars(builtins).update(display=display, __shell__=run_shell, __magic__=run_magic)
    sys.meta_path.insert(0, PlotsFinder())
    sys.path.insert(0, "")
    with open(events, "wb") as state.events, open(cells, "rb") as lines:
        serve(lines)


if __name__ == "__main__":
    main()
