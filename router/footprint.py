"""Estimates the memory that JSON will take once it is parsed, and refuses JSON that has too many parts.

A parser holds the GIL until it is done, and `{},` becomes 70 bytes of objects, so the text is measured first.
"""

from collections.abc import Iterable

import numpy as np

from router.errors import invalid

MAX_JSON_PARTS = 250_000
"""Objects, arrays and strings, keys among them. A chat of 10,000 messages with tool calls has about 150,000."""

_PART_BYTES = 256  # with the pydantic model that may be made of it
_ELEMENT_BYTES = 16


def measure_json(text: bytes) -> int:
    """Returns the estimate for a body, in bytes. Text that is not JSON is left for the parser to refuse."""
    syntax = _without_strings(text)
    parts = _count_parts(syntax)
    _check_parts(parts, None)
    return len(text) + _PART_BYTES * parts + _ELEMENT_BYTES * syntax.count(b",")


def check_json_texts(texts: Iterable[str], param: str) -> None:
    """Applies the limit on parts to the JSON that a field holds inside strings."""
    encoded = [text.encode() for text in texts]
    if sum(map(len, encoded)) > MAX_JSON_PARTS:
        _check_parts(sum(_count_parts(_without_strings(text)) for text in encoded), param)


def _without_strings(text: bytes) -> bytes:
    """Leaves of each string only its closing quote."""
    unescaped = text.replace(b"\\\\", b"").replace(b'\\"', b"")
    codes = np.frombuffer(unescaped, np.uint8)
    in_string = np.logical_xor.accumulate(codes == ord('"'))
    return codes[~in_string].tobytes()


def _count_parts(syntax: bytes) -> int:
    return syntax.count(b"{") + syntax.count(b"[") + syntax.count(b'"')


def _check_parts(parts: int, param: str | None) -> None:
    if parts > MAX_JSON_PARTS:
        what = "the body" if param is None else f"the JSON in `{param}`"
        raise invalid(param, f"{what} has {parts:,} objects, arrays and strings; the limit is {MAX_JSON_PARTS:,}")
