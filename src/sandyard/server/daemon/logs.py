"""The server's log: one JSON object a line. No command, variable, label, query or body is ever given to it."""

import logging
import re
from datetime import UTC, datetime

from sandyard.model.access import KEY_PREFIX
from sandyard.model.base import to_json
from sandyard.server.store.events import EventAdded, account_of, is_end
from sandyard.server.store.processes import ProcessRecord
from sandyard.server.store.records import SandboxRecord

_events = logging.getLogger("sandyard.events")

_KEY = re.compile(rf"{KEY_PREFIX}[0-9a-f]{{16,}}")  # where a caller has put one in place of a name


class _JsonLines(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
            **getattr(record, "facts", {}),
            "exception": record.exc_info and self.formatException(record.exc_info),
        }
        return _KEY.sub("[hidden]", to_json({name: value for name, value in line.items() if value is not None}))


def set_up() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_JsonLines())
    logging.basicConfig(level=logging.WARNING, handlers=[handler])
    logging.getLogger("sandyard").setLevel(logging.INFO)


def log_event(announcement: object) -> None:
    if isinstance(announcement, EventAdded):
        facts = {name: value for name, value in announcement.row.items() if name != "time"}
        subject = announcement.subject
        if isinstance(subject, SandboxRecord):
            facts |= {"task_id": subject.request.task_id, "owner": facts["owner"] or subject.owner}
            if is_end(announcement.row):
                facts |= account_of(subject)
        elif isinstance(subject, ProcessRecord):
            facts |= {"task_id": subject.task_id, "status": subject.status, "exit_code": subject.info().exit_code}
        _events.info("%s", facts.pop("message") or facts["type"], extra={"facts": facts})
