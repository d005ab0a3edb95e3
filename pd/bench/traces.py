"""Reads request traces in two formats: Azure's, which is a CSV table, and Mooncake's, which is JSON Lines.

People save traces from spreadsheets, so the reader accepts other separators, title lines and local spellings of dates
and numbers. It never guesses: a value that can be read in two ways gets an error that names its line.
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

import dateutil.parser

from pd.errors import StartupError
from pd.files import read_text

BLOCK_TOKENS = 512
"""The number of tokens that each of Mooncake's `hash_ids` stands for."""

MAX_TOKENS = 10_000_000
MAX_TITLE_LINES = 100

_AZURE_COLUMNS = ("TIMESTAMP", "ContextTokens", "GeneratedTokens")
_MOONCAKE_FIELDS = ("timestamp", "input_length", "output_length", "hash_ids")
_SEPARATORS = ",;\t| "
_GROUPED_DIGITS = re.compile(r"[1-9]\d{0,2}([,.'\u2019\s]\d{3})+")  # such as 1,313 or 1 313
_FIRST_OBJECT = re.compile(r'^[\s\[]*\{|"hash_ids"', re.MULTILINE)
_BETWEEN_OBJECTS = re.compile(r"(?:[\s,\[\]\ufeff\x1a]|(?:#|//).*)*")  # a list's punctuation, and comments
_SECONDS = re.compile(r"(?<=\d:\d\d:)[0-5]\d(?:[.,]\d+)?(?!\d)")
_YEAR_LAST = re.compile(r"(?<![\d:+])(\d\d?)[-/. ]+(\d\d?)[-/. ]+(?:\d{4}|\d\d)(?![\d:])")  # such as 01/02/2024
_DATE_NOISE = re.compile(r",|(?:\b|(?<=[AP]M))(?:Z|UTC|GMT)\b|\b(?:MON|TUE|WED|THU|FRI|SAT|SUN)[A-Z]*")
"""Commas, names of UTC and weekdays, which are removed before dateutil sees a timestamp.

It would read `30,2024` as one number and `UTC+2` as two hours behind UTC, and it does not know `Tues`.
"""


@dataclass(frozen=True)
class TraceRequest:
    """One request of a trace. The hash in saved results covers its fields in this order."""

    arrival_s: float
    prompt_tokens: int
    output_tokens: int
    block_ids: tuple[int, ...] = ()  # Mooncake's `hash_ids`: equal ids stand for equal blocks of the prompt


class _BadLine(Exception):
    """A mistake in one line of a trace. `read_trace` adds the file's name."""

    def __init__(self, number: int, cause: str) -> None:
        super().__init__(f"line {number}: {cause}")


def read_trace(path: Path) -> list[TraceRequest]:
    """Returns a trace's requests in order of arrival, with the first at time 0. The content decides the format."""
    text = read_text(path)
    try:
        requests = sorted(_read_any_format(text), key=lambda request: request.arrival_s)
    except _BadLine as error:
        raise StartupError(f"{path}, {error}") from error
    if not requests:
        raise StartupError(f"{path} has no requests")
    return [replace(each, arrival_s=round(each.arrival_s - requests[0].arrival_s, 6)) for each in requests]


def _read_any_format(text: str) -> list[TraceRequest]:
    lines = text.split("\n")
    if header := _find_header(lines):
        return _read_azure(lines, *header)
    if first := _FIRST_OBJECT.search(text):
        start = text.rfind("\n", 0, first.end()) + 1
        return [_mooncake_request(number, fields) for number, fields in _json_values(text, start)]
    if not text.strip():
        return []
    number = next(number for number, line in enumerate(lines, 1) if line.strip())
    raise _BadLine(number, f"expected the header {','.join(_AZURE_COLUMNS)}, or Mooncake's lines of JSON")


def _find_header(lines: list[str]) -> tuple[int, str] | None:
    """Returns the index of Azure's header line, and the separator with which the csv module finds its columns.

    `csv.Sniffer` would prefer a comma or a space wherever the line has one, as in `a | b` or `a;cost, USD`.
    """
    for index, line in enumerate(lines[:MAX_TITLE_LINES]):
        if line.startswith("#"):
            continue
        for separator in _SEPARATORS:
            if _find_columns(_cells(index + 1, line[:1000], separator)):
                return index, separator
    return None


def _read_azure(lines: list[str], header: int, separator: str) -> list[TraceRequest]:
    names = _cells(header + 1, lines[header], separator)
    columns = _find_columns(names)
    timestamps: dict[int, str] = {}  # by line number
    lengths: list[tuple[int, int]] = []
    for number, line in enumerate(lines[header + 1 :], header + 2):
        cells = _cells(number, line, separator)
        if not any(cells) or line.startswith("#") or cells == names:
            continue
        if len(cells) <= max(columns) or any(cells[len(names) :]):
            raise _BadLine(number, f"it has {len(cells)} fields, and the header has {len(names)}")
        timestamp, prompt, output = (cells[column] for column in columns)
        timestamps[number] = timestamp
        lengths.append((_count(number, "ContextTokens", prompt), _count(number, "GeneratedTokens", output)))
    return [TraceRequest(at_s, *pair) for at_s, pair in zip(_arrivals_s(timestamps), lengths, strict=True)]


def _cells(number: int, line: str, separator: str) -> list[str]:
    """Splits one line into cells. Each line is parsed by itself, so a stray quote cannot swallow the next ones."""
    try:
        row = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
    except csv.Error as error:
        raise _BadLine(number, str(error)) from error
    return [cell.strip().strip("'\ufeff\x1a") for cell in row]


def _find_columns(cells: list[str]) -> list[int]:
    """Returns the indices of Azure's three columns, or an empty list if these cells are not its header."""
    names = [re.sub(r"[\W_]", "", cell).lower() for cell in cells]
    wanted = [column.lower() for column in _AZURE_COLUMNS]
    return [names.index(name) for name in wanted] if set(wanted) <= set(names) else []


def _arrivals_s(timestamps: dict[int, str]) -> list[float]:
    """Converts each line's timestamp to seconds after the first one.

    The column is read once with the day first and once with the month first. It is ambiguous only if both readings fit
    every line, and give different arrivals.
    """
    readings: list[list[float]] = []
    for day_first in (True, False):
        times = []
        for text in timestamps.values():
            time = _parse_timestamp(text, day_first)
            if time is None:
                break
            times.append(time)
        readings.append([(time - times[0]).total_seconds() for time in times])

    shorter, longer = sorted(readings, key=len)
    if len(longer) < len(timestamps):
        number = list(timestamps)[len(longer)]
        raise _BadLine(number, f"TIMESTAMP is {timestamps[number]!r:.60}; write it like 2023-11-16 18:15:46.68")
    if len(shorter) == len(longer) and shorter != longer:
        number = next(number for number, one, other in zip(timestamps, shorter, longer, strict=True) if one != other)
        raise _BadLine(number, f"{timestamps[number]!r:.60} may have the day or the month first; put the year first")
    return longer


def _parse_timestamp(text: str, day_first: bool) -> datetime | None:
    """Returns a timestamp's time, in UTC if it has a zone, or None unless it has a whole date and seconds.

    The seconds are taken out first. All lines of one minute then share a cached call of dateutil, which is slow.
    """
    seconds = _SECONDS.search(text)
    if seconds is None:
        return None
    try:
        minute = _parse_minute(f"{text[: seconds.start()]}00 {text[seconds.end() :]}", day_first)
        return minute + timedelta(seconds=float(seconds[0].replace(",", ".")))
    except (ValueError, ArithmeticError):
        return None


@functools.lru_cache(maxsize=64)
def _parse_minute(text: str, day_first: bool) -> datetime:
    """Parses a time with dateutil, and raises ValueError wherever dateutil would guess."""
    text = _DATE_NOISE.sub(" ", text.upper())
    year_last = _YEAR_LAST.search(text)
    dayfirst = day_first and year_last is not None  # After a year, the month always comes first.
    time, with_other_default = (
        dateutil.parser.parse(text, default=default, dayfirst=dayfirst, tzinfos=_zone_offset)
        for default in (datetime(2000, 1, 1), datetime(2004, 3, 20))
    )
    if time != with_other_default:
        raise ValueError("the date is incomplete")
    if year_last and int(year_last[1]) != (time.day if day_first else time.month):
        raise ValueError("the date fits only the other order of day and month")
    return time.replace(tzinfo=None) - (time.utcoffset() or timedelta())


def _zone_offset(name: str | None, offset_s: int | None) -> int | None:
    """Resolves a time zone for dateutil. It rejects a name other than UTC, since CST, for one, means several zones."""
    if name not in (None, "UTC"):
        raise ValueError(f"unknown time zone {name}")
    return offset_s


def _json_values(text: str, position: int) -> Iterator[tuple[int, Any]]:
    """Yields each JSON value from `position` on, with its line number. Values may span lines, or stand in a list."""
    decoder = json.JSONDecoder()
    number = 1
    previous_start = 0
    while True:
        gap = _BETWEEN_OBJECTS.match(text, position)
        assert gap, "the pattern also matches an empty text"
        start = gap.end()
        if start == len(text):
            return
        number += text.count("\n", previous_start, start)
        previous_start = start
        try:
            value, position = decoder.raw_decode(text, start)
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

    ids = fields["hash_ids"]
    blocks = math.ceil(prompt_tokens / BLOCK_TOKENS)
    if not isinstance(ids, list) or not all(_number(each).is_integer() for each in ids):
        raise _BadLine(number, "hash_ids is not a list of whole numbers")
    if len(ids) != blocks:
        raise _BadLine(number, f"{prompt_tokens} tokens are {blocks} blocks of {BLOCK_TOKENS}; hash_ids has {len(ids)}")
    block_ids = tuple(each if isinstance(each, int) else int(_number(each)) for each in ids)
    return TraceRequest(arrival_ms / 1000, prompt_tokens, output_tokens, block_ids)


def _count(number: int, name: str, value: Any) -> int:
    """Parses a count of tokens. It may have thousands separators or end in `.0`, but `2.000` is ambiguous."""
    text = str(value).strip()
    if re.fullmatch(r"\d{1,3}[.,]000", text):
        raise _BadLine(number, f"{name} is {text}, which may be {text[:-4]} or {text[:-4]}000; write it in digits only")
    text = re.sub(r"[.,]00?$", "", text)
    if isinstance(value, str) and _GROUPED_DIGITS.fullmatch(text):
        text = re.sub(r"\D", "", text)
    count = _number(text)
    if not count.is_integer() or not 1 <= count <= MAX_TOKENS:
        raise _BadLine(number, f"{name} is {value!r:.60}, not a whole number from 1 to {MAX_TOKENS:,}")
    return int(count)


def _number(value: Any) -> float:
    """Converts a value to a float, or to NaN if it is not a number."""
    try:
        return float(str(value))
    except ValueError:
        return math.nan
