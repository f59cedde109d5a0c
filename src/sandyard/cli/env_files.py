"""Reads the files of `--env-file`, as Docker does: a value is all that follows the first `=`, quotes included."""

import os
import re

from sandyard.model.errors import invalid
from sandyard.model.text import decode
from sandyard.model.units import MIB


def read_env_file(path: str) -> dict[str, str]:
    try:
        with open(path, "rb") as file:
            if len(data := file.read(MIB + 1)) > MIB:
                raise invalid(f"--env-file {path}: it is larger than the limit of 1 MiB")
        text = decode(data)
    except OSError as error:
        raise invalid(f"--env-file {path}: {error.strerror}") from None
    except UnicodeError:
        raise invalid(f"--env-file {path}: it is not UTF-8 text; save it as that") from None
    found = {}
    for number, line in enumerate(re.split(r"\r\n|\r|\n", text), 1):
        name, equals, value = line.lstrip().partition("=")
        if name.startswith("#") or not (name or equals):
            continue
        name = name if equals else name.rstrip()
        if not re.fullmatch(r"[^\s\0]+", name):  # the line is not quoted, since it may hold a password
            advice = "write KEY=VALUE on one line, with no `export` and no space in the key"
            raise invalid(f"--env-file {path}, line {number}: {advice}")
        if equals or name in os.environ:
            found[name] = value if equals else os.environ[name]
    return found
