"""Prints the launcher's output. Much of it comes from files and other hosts, so none of it may steer a terminal."""

import contextlib


def printable(text: str) -> str:
    """Returns the text with its control characters escaped, but for tabs."""
    return "".join(each if each.isprintable() or each == "\t" else repr(each)[1:-1] for each in text)


def say(text: str = "") -> None:
    with contextlib.suppress(BrokenPipeError):  # The cluster outlives whatever read its logs.
        print(printable(text), flush=True)
