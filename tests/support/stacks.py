"""Compose files of services that run busybox."""

import json
from textwrap import dedent

IDLE = {"image": "busybox:1", "command": "sleep 600", "init": True}


def web(text, **more):
    """A service that answers on port 80 with some text, and is healthy once it does."""
    command = ["sh", "-c", f"mkdir -p /www; echo {text} >/www/index.html; exec httpd -f -h /www"]
    check = {"test": "wget -qO- 127.0.0.1", "interval": "100ms", "retries": 100}
    return {"image": "busybox:1", "command": command, "healthcheck": check, "init": True, **more}


def compose_file(folder, text=None, **document):
    folder.mkdir(exist_ok=True)
    (path := folder / "compose.yaml").write_text(dedent(text) if text else json.dumps(document, indent=1))
    return path


def output_of(box):
    return b"".join(chunk.data for chunk in box.main.stream(follow=False)).decode()


def fetch(box, host):
    return box.exec(["wget", "-qO-", f"http://{host}/"], timeout=2).stdout.strip()
