"""The server's log: one line on stderr for each event, as text or as JSON.

What a record is given as `extra` becomes its fields. Messages and fields may hold users' text, so
both formats escape whatever could start a new line or steer a terminal.
"""

import json
import logging
import re
from datetime import UTC, datetime
from typing import Literal

Format = Literal["text", "json"]

_NOT_FIELDS = {*vars(logging.makeLogRecord({})), "message", "asctime"}
_PLAIN = re.compile(r"[\w./:@+-]+", re.ASCII)


def configure(format: Format) -> None:
    """Log our own events, and other libraries' warnings."""
    handler = logging.StreamHandler()
    handler.setFormatter(JsonLines() if format == "json" else TextLines())
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logging.captureWarnings(True)
    logging.getLogger("outboard").setLevel(logging.INFO)


class JsonLines(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line: dict[str, object] = {"time": _time(record), "level": record.levelname.lower()}
        line |= {"message": record.getMessage(), **_fields(record)}
        if record.exc_info:
            line["traceback"] = self.formatException(record.exc_info)
        return json.dumps(line, default=str)


class TextLines(logging.Formatter):
    """Formats events as text. A traceback is indented, so that only an event starts with a time."""

    def format(self, record: logging.LogRecord) -> str:
        fields = (f"{name}={_quoted(str(value))}" for name, value in _fields(record).items())
        lines = [" ".join([_time(record), record.levelname, record.getMessage(), *fields])]
        if record.exc_info:
            lines += self.formatException(record.exc_info).split("\n")
        return "\n    ".join(map(_escaped, lines))


def _time(record: logging.LogRecord) -> str:
    return datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")


def _fields(record: logging.LogRecord) -> dict[str, object]:
    return {name: value for name, value in vars(record).items() if name not in _NOT_FIELDS}


def _quoted(value: str) -> str:
    return value if _PLAIN.fullmatch(value) else json.dumps(value, ensure_ascii=False)


def _escaped(text: str) -> str:
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
