"""Records which operations a model calls, and with which shapes and dtypes."""

import copy
import inspect
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple

from torch import Tensor

from pd.backends.base import Backend, Batch, ExpertWeights, LinearWeight


class TracedCall(NamedTuple):
    """One call of a backend's operation. The self-test reads its tensors' shapes and dtypes, never their values."""

    operation: str
    arguments: dict[str, Any]

    def __str__(self) -> str:
        shapes = [f"{name} {shape}" for name, value in self.arguments.items() if (shape := _shape(value))]
        return f"{self.operation}({', '.join(shapes)})"


def trace_calls(ops: Backend, operations: Iterable[str], forward: Callable[[], object]) -> list[TracedCall]:
    """Runs `forward`, and returns its calls of these operations. Calls that differ only in their values count once."""
    calls: dict[Hashable, TracedCall] = {}

    def recording(name: str) -> Callable[..., Any]:
        operation = getattr(ops, name)
        interface = inspect.signature(getattr(Backend, name))

        def record(*positional: Any, **named: Any) -> Any:
            bound = interface.bind(ops, *positional, **named)
            bound.apply_defaults()
            arguments = {key: value for key, value in bound.arguments.items() if value is not ops}
            calls.setdefault((name, _signature(tuple(arguments.values()))), TracedCall(name, arguments))
            return operation(*positional, **named)

        return record

    # The layers hold the backend itself, so its methods are shadowed on the instance for this one forward pass.
    recorders = {name: recording(name) for name in operations}
    vars(ops).update(recorders)
    try:
        forward()
    finally:
        for name in recorders:
            delattr(ops, name)
    return list(calls.values())


def with_traced_dtypes(ops: Backend, call: TracedCall) -> Backend:
    """Returns a copy of the backend that gives the call's operation its float arguments in the call's own dtypes."""
    operation = getattr(ops, call.operation)
    interface = inspect.signature(getattr(Backend, call.operation))

    def convert(*positional: Any, **named: Any) -> Any:
        bound = interface.bind(ops, *positional, **named)
        for name, like in call.arguments.items():
            if name in bound.arguments:
                bound.arguments[name] = _converted(bound.arguments[name], like)
        return operation(*bound.args[1:], **bound.kwargs)

    converting = copy.copy(ops)
    vars(converting)[call.operation] = convert
    return converting


def _converted(value: Any, like: Any) -> Any:
    """Converts a tensor, or each tensor of a pair. One that has the right dtype is not copied."""
    if isinstance(value, Tensor) and isinstance(like, Tensor) and value.is_floating_point():
        return value.to(like.dtype)
    if type(value) is tuple:
        return tuple(_converted(*pair) for pair in zip(value, like, strict=True))
    return value


def _signature(value: Any) -> Hashable:
    """Reduces an argument to what selects a kernel: a tensor to its shape and dtype, and a scalar to its value."""
    match value:
        case Tensor():
            return value.shape, value.dtype
        case LinearWeight():
            size = len(value.data), value.out_features, value.in_features
            return size, value.data.dtype, value.block_size, value.fp32_output
        case Batch():
            return value.parents is None
        case tuple():
            return tuple(_signature(item) for item in value)
    return repr(value)


def _shape(value: Any) -> str:
    """Describes an argument for a message. A tensor's first dimension counts tokens or pages, and is left out."""
    match value:
        case Tensor() if value.dim() > 1:
            return "x".join(str(side) for side in value.shape[1:])
        case LinearWeight():
            return f"{value.out_features}x{value.in_features} {str(value.data.dtype).removeprefix('torch.')}"
        case ExpertWeights():
            return _shape(value.up)
    return ""
