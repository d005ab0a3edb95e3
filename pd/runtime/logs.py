"""Formats log lines, for people or as JSON, and keeps prompts out of them."""

import json
import logging
import re
import traceback
from datetime import UTC, datetime
from typing import Any

from pd.config.settings import ProcessSettings

_LOGGERS_NEAR_CLIENT_TEXT = ("router", "aiohttp", "asyncio", "decode_node.grammar.compiler")
"""In these loggers an exception's message may quote a request, so only its type and its frames are logged."""


def configure_logging(process: str, settings: ProcessSettings) -> None:
    """Sends all logs and warnings to standard error, with `process` as the name in each line."""
    handler = logging.StreamHandler()
    handler.setFormatter(_LogFormatter(process, as_json=settings.log_format == "json"))
    logging.basicConfig(handlers=[handler])
    logging.captureWarnings(True)
    for package in ("wire", "pd", "router", "prefill_node", "decode_node"):
        logging.getLogger(package).setLevel(settings.log_level.upper())
    logging.getLogger("huggingface_hub").setLevel(logging.DEBUG if settings.log_level == "debug" else logging.ERROR)


def json_line(process: str, level: str, message: str, **more: Any) -> str:
    """Returns one line of `--log-format json`, with any further keys."""
    time = datetime.now(UTC).isoformat(timespec="milliseconds")
    return json.dumps({"time": time, "level": level, "process": process, "message": message} | more)


class _LogFormatter(logging.Formatter):
    """Formats a record as text or as JSON, without the parts that could quote a request."""

    def __init__(self, process: str, *, as_json: bool) -> None:
        super().__init__()
        self._process = process
        self._as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        message = _message_of(record)
        trace = _traceback_of(record)
        if self._as_json:
            more = {"traceback": trace} if trace else {}
            return json_line(self._process, record.levelname.lower(), message, **more)
        return f"{self.formatTime(record, '%H:%M:%S')} {self._process} {record.levelname} {message}\n{trace}".rstrip()


def _message_of(record: logging.LogRecord) -> str:
    """Returns a record's message.

    asyncio's is cut short, as it goes on to show a callback's arguments, or a task with its exception's message.
    """
    message = record.getMessage()
    return re.split(r"[(\n]", message)[0] if record.name == "asyncio" else message


def _traceback_of(record: logging.LogRecord) -> str:
    """Returns the traceback of a record's exception, or "" if it has none."""
    error = record.exc_info[1] if record.exc_info else None
    if error is None:
        return ""
    if not record.name.startswith(_LOGGERS_NEAR_CLIENT_TEXT):
        return "".join(traceback.format_exception(error))
    return _traceback_without_messages(error)


def _traceback_without_messages(error: BaseException) -> str:
    frames = "".join(traceback.format_tb(error.__traceback__))
    members = map(_traceback_without_messages, error.exceptions) if isinstance(error, BaseExceptionGroup) else ()
    return "\n".join([f"Traceback (most recent call last):\n{frames}{type(error).__name__}", *members])
