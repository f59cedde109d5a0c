"""Keeps secrets and links that grant access out of a run's records."""

import os
import re
from collections.abc import Mapping

from sandyard.tasks.spec import Task

HIDDEN = "[hidden]"

_SECRET_NAME = re.compile("KEY|TOKEN|SECRET|PASS|PWD|CREDENTIAL|AUTH|COOKIE|PIN", re.I)
_URL_LOGIN = re.compile(r"(?<=://)[^\s/]{1,2000}(?=@)")
_URL_QUERY = re.compile(r"""(\b(?:https?|wss?)://[^\s?#"'<>]{1,2000}[?#])[^\s"'<>]+""")


def _secrets_in(variables: Mapping[str, str]) -> set[str]:
    """A short value is hidden only if its name suggests a secret, or every `1` and `true` would be."""
    return {
        part
        for name, value in variables.items()
        for part in (value, *map(str.strip, value.splitlines()))
        if len(part) >= (4 if _SECRET_NAME.search(name) else 8)
    }


class Redactor:
    def __init__(self, task: Task, api_key: str | None) -> None:
        keys = {"API_KEY": api_key or "", "OTHER_KEY": os.environ.get("SANDYARD_API_KEY", "")}
        values = set().union(*map(_secrets_in, (keys, task.sandbox.env, *(stage.env for stage in task.stages))))
        self._values = sorted(values, key=len, reverse=True)

    def __call__(self, text: str) -> str:
        for value in self._values:
            text = text.replace(value, HIDDEN)
        return _URL_QUERY.sub(rf"\1{HIDDEN}", _URL_LOGIN.sub(HIDDEN, text))

    def brief(self, text: str, most: int = 500) -> str:
        """Hides first, so that no cut leaves half of a secret."""
        text = self(text)
        return text if len(text) <= most else f"{text[: most // 2]} … {text[-most // 2 :]}"
