"""Chooses the files that a COPY, an ADD or a bind mount takes from a view. It blocks, and raises `ValueError`."""

import posixpath
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import takewhile

from sandyard.model import patterns
from sandyard.model.tree import MAX_DEPTH
from sandyard.server.node.builds.steps import Copy
from sandyard.server.node.builds.views import Node, View
from sandyard.server.node.builds.words import Allowance

CONTEXT = "the context, or .dockerignore leaves it out"

_WILDCARD = re.compile(r"[*?[]")


def _pruned(folder: Node, keeps: Callable[[str], bool], start: str = "") -> Node:
    """Return a folder with only the paths that pass `keeps`, and the folders that lead to those."""
    if start.count("/") > MAX_DEPTH:
        raise ValueError(f"folders are nested more than {MAX_DEPTH} deep")
    children = {}
    for name, child in folder.children.items():
        left = _pruned(child, keeps, f"{start}{name}/") if child.children else child  # a hard link is the same node
        if left.children or keeps(start + name):
            children[name] = left
    return replace(folder, children=children)


def _only_along(folder: Node, names: Sequence[str]) -> Node:
    """Return a folder with nothing in it but one path, and all that is below that."""
    if not (names and folder.children):
        return folder
    child = folder.children.get(names[0])
    return replace(folder, children={names[0]: _only_along(child, names[1:])} if child else {})


def _count(node: Node) -> int:
    return sum(1 for _ in node.below())


def _with_parents(view: View, source: str, names: Allowance) -> list[tuple[str, Node]]:
    """Return the folders before the source's `/./`, or else the root, each with only what the rest matches."""
    top, _, rest = source.partition("/./") if "/./" in source else ("/", "", source)
    parts = [part for part in posixpath.normpath("/" + rest).split("/") if part]
    if len(parts) > MAX_DEPTH:
        raise ValueError(f"folders are nested more than {MAX_DEPTH} deep")
    if not parts:
        return view.matching(top, names.spend)
    plain = [*takewhile(lambda part: not _WILDCARD.search(part) and "\\" not in part, parts)]
    rules = patterns.docker_rules("/" + "/".join(parts))
    found = []
    for name, folder in view.matching(top, names.spend):
        near = _only_along(folder, plain)
        names.spend(_count(near))
        left = _pruned(near, lambda path: patterns.is_excluded(rules, path))
        if left.children or len(plain) < len(parts):  # a wildcard may match nothing
            found.append((name, left))
    return found


def without_excluded(found: list[tuple[str, Node]], step: Copy, names: Allowance) -> list[tuple[str, Node]]:
    """Apply `--exclude`. As in BuildKit, its patterns start within each source, so they leave no source itself out."""
    rules = patterns.docker_rules("\n".join(step.excluded))
    names.spend(sum(_count(node) for _, node in found) * (1 + len(rules) // 8))
    if not rules:
        return found

    def keeps(path: str) -> bool:
        return not patterns.is_excluded(rules, path)

    return [(name, _pruned(node, keeps) if node.children else node) for name, node in found]


def chosen(view: View, source: str, step: Copy, names: Allowance) -> list[tuple[str, Node]]:
    """Return what one source of a COPY or an ADD stands for, each with its name."""
    found = _with_parents(view, source, names) if step.keeps_parents else view.matching(source, names.spend)
    if not found and not _WILDCARD.search(source):
        raise ValueError(f"{source[:200]!r} is not in {step.origin or CONTEXT}")
    return without_excluded(found, step, names)


def mounted(view: View, source: str, origin: str | None, names: Allowance) -> Node:
    if not (node := view.find(source)):
        raise ValueError(f"the mount's source {source[:200]!r} is not in {origin or CONTEXT}")
    names.spend(_count(node))
    return node
