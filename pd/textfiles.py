"""Reads the text files that people edit: settings, and a model's JSON and templates."""

import json
from pathlib import Path
from typing import Any

from pd.errors import StartupError

MAX_TEXT_BYTES = 256 * 2**20


def read_text(path: Path) -> str:
    """UTF-8 or UTF-16, with or without a byte-order mark, and with any line ends."""
    try:
        if path.stat().st_size > MAX_TEXT_BYTES:
            raise StartupError(f"{path} is larger than {MAX_TEXT_BYTES >> 20} MiB")
        data = path.read_bytes()
        encoding = "utf-16" if data.startswith((b"\xff\xfe", b"\xfe\xff")) else "utf-8-sig"
        return data.decode(encoding).replace("\r\n", "\n").replace("\r", "\n")
    except OSError as error:
        raise StartupError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise StartupError(f"{path} is not UTF-8, at byte {error.start}; save it as UTF-8") from error


def read_json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise StartupError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(value, dict):
        raise StartupError(f"{path} should hold a JSON object")
    return value
