"""Keeps secrets and links that grant access out of a run's records."""

import json
import os
import re
from collections.abc import Iterable, Mapping

from sandyard.tasks.spec import Task

HIDDEN = "[hidden]"

_SECRET_NAME = re.compile("KEY|TOKEN|SECRET|PASS|PWD|CREDENTIAL|AUTH|COOKIE|PIN", re.I)
_URL_LOGIN = re.compile(r"(?<=://)[^\s/]{1,2000}(?=@)")
_URL_QUERY = re.compile(r"""(\b(?:https?|wss?)://[^\s?#"'<>]{1,2000}[?#])[^\s"'<>]+""")


def _secrets_in(variables: Mapping[str, str], paths: str) -> set[str]:
    """Return the values to hide.

    A short value counts only if its name suggests a secret, or every `1` and `true` would be hidden. The same goes
    for a value that is part of the task's own `paths`.
    """
    return {
        spelling
        for name, value in variables.items()
        for part in (value, *map(str.strip, value.splitlines()))
        if (len(part) >= 4 if _SECRET_NAME.search(name) else len(part) >= 8 and part not in paths)
        for spelling in (part, repr(part)[1:-1], repr(f'{part}"')[1:-2], json.dumps(part)[1:-1])
    }


class Redactor:
    def __init__(self, task: Task, api_key: str | None, of_services: Iterable[Mapping[str, str]] = ()) -> None:
        keys = {"API_KEY": api_key or "", "OTHER_KEY": os.environ.get("SANDYARD_API_KEY", "")}
        paths = "\0".join([*(each.path for each in task.artifacts), *(each.to or each.source for each in task.inputs)])
        sets = keys, task.sandbox.env, *(stage.env for stage in task.stages), *of_services
        values = {value for variables in sets for value in _secrets_in(variables, paths)}
        self._values = sorted(values, key=len, reverse=True)

    def __call__(self, text: str) -> str:
        for value in self._values:
            text = text.replace(value, HIDDEN)
        return _URL_QUERY.sub(rf"\1{HIDDEN}", _URL_LOGIN.sub(HIDDEN, text))

    def brief(self, text: str, most: int = 500) -> str:
        """Redact and then shorten the text, in that order so that no cut leaves half of a secret."""
        text = self(text)
        return text if len(text) <= most else f"{text[: most // 2]} … {text[-most // 2 :]}"
