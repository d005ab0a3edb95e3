"""Reads a trace's timestamps, in the spellings that programs and spreadsheets give them.

Reads traces in Azure's format, a table, and in Mooncake's, lines of JSON.
"""

import csv
import functools
import json
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any

from pd.errors import StartupError
from pd.files import read_text

_CLOCK = re.compile(
    r"T?(?<![\d:])(?P<hour>\d\d?):(?P<minute>[0-5]\d):(?P<second>[0-5]\d(?:[.,]\d+)?)\s*(?P<half>[AP]M)?"
    r"\s*(?:Z|UTC|GMT)?\s*(?:(?P<sign>[+-])(?P<zone_hours>\d\d):?(?P<zone_minutes>\d\d)?)?"
)
_NOISE = re.compile(r"\b(MON|TUE|WED|THU|FRI|SAT|SUN)[A-Z]*|(?<=\d)(ST|ND|RD|TH)\b|\bAT\b|[-/.,]")
_PLAIN_FORMS = ("%Y %m %d", "%Y%m%d", "%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y", "%d %b %y", "%Y %b %d")
_DAY_FIRST_FORMS = ("%d %m %Y", "%d %m %y")
_MONTH_FIRST_FORMS = ("%m %d %Y", "%m %d %y")


def read_timestamp(text: str, *, day_first: bool) -> datetime | None:
    """In UTC if it names a zone. None unless it has both a date and a time with seconds."""
    text = text.upper()
    clock = _CLOCK.search(text)
    day = clock and _read_date(f"{text[: clock.start()]} {text[clock.end() :]}", day_first)
    if not clock or not day or int(clock["hour"]) > (12 if clock["half"] else 23):
        return None

    hour = int(clock["hour"])
    if clock["half"]:
        hour = hour % 12 + (12 if clock["half"] == "PM" else 0)
    zone = timedelta(hours=int(clock["zone_hours"] or 0), minutes=int(clock["zone_minutes"] or 0))
    time = timedelta(hours=hour, minutes=int(clock["minute"]), seconds=float(clock["second"].replace(",", ".")))
    try:
        return day + time + (zone if clock["sign"] == "-" else -zone)
    except OverflowError:
        return None


@functools.lru_cache(maxsize=64)
def _read_date(text: str, day_first: bool) -> datetime | None:
    words = " ".join(_NOISE.sub(" ", text).split())
    for form in (*_PLAIN_FORMS, *(_DAY_FIRST_FORMS if day_first else _MONTH_FIRST_FORMS)):
        try:
            return datetime.strptime(words, form)
        except ValueError:
            continue
    return None


BLOCK_TOKENS = 512
MAX_TOKENS = 10_000_000
MAX_TITLE_LINES = 100

_AZURE_COLUMNS = ("TIMESTAMP", "ContextTokens", "GeneratedTokens")
_MOONCAKE_FIELDS = ("timestamp", "input_length", "output_length", "hash_ids")
_SEPARATORS = ",;\t| "
_GROUPED = re.compile(r"[1-9]\d{0,2}([,.'\u2019\s]\d{3})+")
_FIRST_OBJECT = re.compile(r'^[\s\[]*\{|"hash_ids"', re.MULTILINE)
_BETWEEN_OBJECTS = re.compile(r"(?:[\s,\[\]\ufeff\x1a]|(?:#|//).*)*")


@dataclass(frozen=True)
class TraceRequest:
    arrival_s: float
    prompt_tokens: int
    output_tokens: int
    block_ids: tuple[int, ...] = ()  # Mooncake's: equal ids stand for equal blocks of BLOCK_TOKENS


class _BadLine(Exception):
    def __init__(self, number: int, cause: str) -> None:
        super().__init__(f"line {number}: {cause}")


def read_trace(path: Path) -> list[TraceRequest]:
    """In order of arrival, with the first at 0."""
    text = read_text(path)
    try:
        requests = sorted(_read_either(text), key=lambda request: request.arrival_s)
    except _BadLine as error:
        raise StartupError(f"{path}, {error}") from error
    if not requests:
        raise StartupError(f"{path} has no requests")
    return [replace(each, arrival_s=round(each.arrival_s - requests[0].arrival_s, 6)) for each in requests]


def _read_either(text: str) -> list[TraceRequest]:
    lines = text.split("\n")
    for index, line in enumerate(lines[:MAX_TITLE_LINES]):
        for separator in _SEPARATORS:
            if not line.startswith("#") and _find_columns(_cells(index + 1, line[:1000], separator)):
                return _read_azure(lines, index, separator)

    if first := _FIRST_OBJECT.search(text):
        start = text.rfind("\n", 0, first.end()) + 1
        return [_mooncake_request(number, fields) for number, fields in _objects(text, start)]
    if not text.strip():
        return []
    number = next(number for number, line in enumerate(lines, 1) if line.strip())
    raise _BadLine(number, f"expected the header {','.join(_AZURE_COLUMNS)}, or Mooncake's lines of JSON")


def _read_azure(lines: list[str], header: int, separator: str) -> list[TraceRequest]:
    names = _cells(header + 1, lines[header], separator)
    columns = _find_columns(names)
    stamps: dict[int, str] = {}
    lengths: list[tuple[int, int]] = []
    for number, line in enumerate(lines[header + 1 :], header + 2):
        cells = _cells(number, line, separator)
        if not any(cells) or line.startswith("#") or cells == names:
            continue
        if len(cells) <= max(columns) or any(cells[len(names) :]):
            raise _BadLine(number, f"it has {len(cells)} fields, and the header has {len(names)}")
        stamps[number], prompt, output = (cells[column] for column in columns)
        lengths.append((_count(number, "ContextTokens", prompt), _count(number, "GeneratedTokens", output)))
    return [TraceRequest(at_s, *pair) for at_s, pair in zip(_arrivals_s(stamps), lengths, strict=True)]


def _cells(number: int, line: str, separator: str) -> list[str]:
    try:
        row = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
    except csv.Error as error:
        raise _BadLine(number, str(error)) from error
    return [cell.strip().strip("'\ufeff\x1a") for cell in row]


def _find_columns(cells: list[str]) -> list[int]:
    """Where Azure's three columns are, or nothing if this is not its header."""
    names = [re.sub(r"[\W_]", "", cell).lower() for cell in cells]
    wanted = [column.lower() for column in _AZURE_COLUMNS]
    return [names.index(name) for name in wanted] if set(wanted) <= set(names) else []


def _arrivals_s(stamps: dict[int, str]) -> list[float]:
    """Whether the day or the month comes first matters only if both fit every line, and the two disagree."""
    readings: list[list[float]] = []
    for day_first in (True, False):
        moments = []
        for text in stamps.values():
            if (moment := read_timestamp(text, day_first=day_first)) is None:
                break
            moments.append(moment)
        readings.append([(moment - moments[0]).total_seconds() for moment in moments])

    shorter, longer = sorted(readings, key=len)
    if len(longer) < len(stamps):
        number = list(stamps)[len(longer)]
        raise _BadLine(number, f"TIMESTAMP is {stamps[number]!r:.60}; write it like 2023-11-16 18:15:46.68")
    if len(shorter) == len(longer) and shorter != longer:
        number = next(number for number, one, other in zip(stamps, shorter, longer, strict=True) if one != other)
        raise _BadLine(number, f"{stamps[number]!r:.60} may have the day or the month first; put the year first")
    return longer


def _objects(text: str, position: int) -> Iterator[tuple[int, Any]]:
    """Each JSON value with its line, be they one to a line, spread out, or in a list."""
    decoder = json.JSONDecoder()
    number, counted = 1, 0
    while (gap := _BETWEEN_OBJECTS.match(text, position)) and gap.end() < len(text):
        number, counted = number + text.count("\n", counted, gap.end()), gap.end()
        try:
            value, position = decoder.raw_decode(text, gap.end())
        except (ValueError, RecursionError) as error:
            raise _BadLine(number, f"it is not valid JSON: {getattr(error, 'msg', 'too large')}") from error
        yield number, value


def _mooncake_request(number: int, fields: Any) -> TraceRequest:
    for name in _MOONCAKE_FIELDS:
        if not isinstance(fields, dict) or name not in fields:
            raise _BadLine(number, f"it has no {name}; a request has {', '.join(_MOONCAKE_FIELDS)}")
    prompt_tokens = _count(number, "input_length", fields["input_length"])
    output_tokens = _count(number, "output_length", fields["output_length"])

    arrival_ms = _number(fields["timestamp"])
    if not math.isfinite(arrival_ms):
        raise _BadLine(number, f"timestamp is {fields['timestamp']!r:.60}, not a number of milliseconds")

    ids, blocks = fields["hash_ids"], math.ceil(prompt_tokens / BLOCK_TOKENS)
    if not isinstance(ids, list) or not all(_number(each).is_integer() for each in ids):
        raise _BadLine(number, "hash_ids is not a list of whole numbers")
    if len(ids) != blocks:
        raise _BadLine(number, f"{prompt_tokens} tokens are {blocks} blocks of {BLOCK_TOKENS}; hash_ids has {len(ids)}")
    block_ids = tuple(each if isinstance(each, int) else int(_number(each)) for each in ids)
    return TraceRequest(arrival_ms / 1000, prompt_tokens, output_tokens, block_ids)


def _count(number: int, name: str, value: Any) -> int:
    text = str(value).strip()
    if re.fullmatch(r"\d{1,3}[.,]000", text):
        raise _BadLine(number, f"{name} is {text}, which may be {text[:-4]} or {text[:-4]}000; write it in digits only")
    text = re.sub(r"[.,]00?$", "", text)
    count = _number(re.sub(r"\D", "", text) if isinstance(value, str) and _GROUPED.fullmatch(text) else text)
    if not count.is_integer() or not 1 <= count <= MAX_TOKENS:
        raise _BadLine(number, f"{name} is {value!r:.60}, not a whole number from 1 to {MAX_TOKENS:,}")
    return int(count)


def _number(value: Any) -> float:
    try:
        return float(str(value))
    except ValueError:
        return math.nan
