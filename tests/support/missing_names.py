"""Prints each system call or constant that Sandyard's source names, and that the Python which runs this lacks.

What these modules offer depends on the C library that Python was built against.
"""

import ast
import importlib
from pathlib import Path

MODULES = {"os", "socket", "signal", "select", "fcntl", "resource", "termios", "errno", "time", "mmap"}

for path in Path(__file__).parents[2].glob("src/**/*.py"):
    nodes = list(ast.walk(ast.parse(path.read_bytes())))
    imported = {name.name for node in nodes if isinstance(node, ast.Import) for name in node.names}
    for node in nodes:
        module = isinstance(node, ast.Attribute) and getattr(node.value, "id", None)
        if module in imported & MODULES and not hasattr(importlib.import_module(module), node.attr):
            print(f"{path}:{node.lineno}: {module}.{node.attr}")
