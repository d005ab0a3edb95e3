"""Reads a trace's timestamps, in the spellings that programs and spreadsheets give them."""

import functools
import re
from datetime import datetime, timedelta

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
