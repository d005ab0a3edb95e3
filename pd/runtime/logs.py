"""Log lines, for people or as JSON. They hold no prompts."""

import json
import logging
import re
import traceback
from datetime import UTC, datetime
from typing import Any

from pd.config.settings import ProcessSettings

_SEE_CLIENTS_TEXT = ("router", "aiohttp", "asyncio", "decode_node.grammar.compiler")
"""An exception's message there may quote a request, so only its type and its frames are logged."""


def configure_logging(process: str, settings: ProcessSettings) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter(process, as_json=settings.log_format == "json"))
    logging.basicConfig(handlers=[handler])
    logging.captureWarnings(True)
    for package in ("wire", "pd", "router", "prefill_node", "decode_node"):
        logging.getLogger(package).setLevel(settings.log_level.upper())
    logging.getLogger("huggingface_hub").setLevel(logging.DEBUG if settings.log_level == "debug" else logging.ERROR)


def json_line(process: str, level: str, message: str, **more: Any) -> str:
    time = datetime.now(UTC).isoformat(timespec="milliseconds")
    return json.dumps({"time": time, "level": level, "process": process, "message": message} | more)


class _Formatter(logging.Formatter):
    def __init__(self, process: str, *, as_json: bool) -> None:
        super().__init__()
        self._process = process
        self._as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        message, trace = _message(record), _trace(record)
        if self._as_json:
            more = {"traceback": trace} if trace else {}
            return json_line(self._process, record.levelname.lower(), message, **more)
        return f"{self.formatTime(record, '%H:%M:%S')} {self._process} {record.levelname} {message}\n{trace}".rstrip()


def _message(record: logging.LogRecord) -> str:
    """asyncio goes on to show a callback's arguments, or a task with its exception's message."""
    message = record.getMessage()
    return re.split(r"[(\n]", message)[0] if record.name == "asyncio" else message


def _trace(record: logging.LogRecord) -> str:
    error = record.exc_info[1] if record.exc_info else None
    if error is None:
        return ""
    if not record.name.startswith(_SEE_CLIENTS_TEXT):
        return "".join(traceback.format_exception(error))
    return _without_messages(error)


def _without_messages(error: BaseException) -> str:
    frames = "".join(traceback.format_tb(error.__traceback__))
    members = map(_without_messages, error.exceptions) if isinstance(error, BaseExceptionGroup) else ()
    return "\n".join([f"Traceback (most recent call last):\n{frames}{type(error).__name__}", *members])
