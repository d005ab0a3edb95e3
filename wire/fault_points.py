"""Named places in the code at which a test can pause a process, make it fail, or change its data.

The product calls `fault_point(name, value)`, which costs one dictionary lookup and returns the value. A test that
starts real processes puts a `sitecustomize` module on their path, and that module installs handlers. No setting,
flag or variable installs one.
"""

from collections.abc import Callable
from typing import Any, Literal, TypeVar, get_args

FaultPoint = Literal[
    "step.execute",  # A step is about to run. The value is the Step.
    "rank.message",  # A message from another rank is about to be handled. The value is the message.
    "rank.all_reduce",  # A rank is about to join an all-reduce. The value is its number.
    "link.write",  # A link is about to copy. The value is an iterator over the slices of one side.
    "kv.checksum",  # A decode rank is about to verify a span. The value is (rank, memory, ranges).
]
Value = TypeVar("Value")

_handlers: dict[str, Callable[[Any], Any] | None] = dict.fromkeys(get_args(FaultPoint))


def fault_point(name: FaultPoint, value: Value) -> Value:
    """Passes the value to the point's handler, if it has one. Returns the value, or the handler's replacement."""
    handler = _handlers[name]
    if handler is None:
        return value
    replacement = handler(value)
    return value if replacement is None else replacement


def install_handler(name: FaultPoint, handler: Callable[[Any], Any]) -> None:
    """Makes `handler` run at that point, on whichever thread reaches it. It must be defined in `sitecustomize`."""
    if name not in _handlers:
        raise ValueError(f"there is no fault point {name!r}; the points are {', '.join(_handlers)}")
    if handler.__module__ != "sitecustomize":
        raise ValueError(f"a fault handler must be defined in a test's sitecustomize, not in {handler.__module__}")
    _handlers[name] = handler
