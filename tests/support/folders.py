"""Local folders, as dictionaries."""

import os


def folder(path, files):
    path.mkdir(parents=True, exist_ok=True)
    for name, contents in files.items():
        (path / name).parent.mkdir(parents=True, exist_ok=True)
        (path / name).write_bytes(contents.encode() if isinstance(contents, str) else contents)
    return path


def contents(path):
    return {str(each.relative_to(path)): each.read_bytes() for each in path.rglob("*") if each.is_file()}


def size(path):
    return sum(os.lstat(os.path.join(parent, name)).st_size for parent, _, names in os.walk(path) for name in names)
