"""Encodes messages as msgpack frames, and decodes and validates frames."""

from typing import Annotated, TypeVar

import msgpack
from pydantic import Field, TypeAdapter, ValidationError

from wire.kv.layout import Frozen
from wire.messages import PROTOCOL_VERSION, ControlMessage

MAX_FRAME_BYTES = 16 * 2**20

MessageT = TypeVar("MessageT")

MESSAGES: TypeAdapter[ControlMessage] = TypeAdapter(Annotated[ControlMessage, Field(discriminator="type")])


class BadFrame(Exception):
    """A frame is too long, malformed, of another protocol version, or no valid message."""

    pass


def encode(message: Frozen) -> bytes:
    """Returns the message's frame, which also carries the protocol version."""
    return msgpack.packb({"version": PROTOCOL_VERSION, **message.model_dump()})


def decode(frame: bytes) -> ControlMessage:
    """Returns the control message in a frame, or raises BadFrame."""
    return decode_as(MESSAGES, frame)


def decode_as(adapter: TypeAdapter[MessageT], frame: bytes) -> MessageT:
    """Returns the message in a frame as one of the adapter's types, or raises BadFrame.

    A refusal is read whatever its version, so that a peer of another version can learn why it was refused.
    """
    if len(frame) > MAX_FRAME_BYTES:
        raise BadFrame(f"a frame has {len(frame):,} bytes; the limit is {MAX_FRAME_BYTES:,}")
    try:
        fields = msgpack.unpackb(frame)
    except (ValueError, msgpack.UnpackException) as error:
        raise BadFrame(f"not msgpack: {type(error).__name__}") from error
    version = fields.pop("version", None) if isinstance(fields, dict) else None
    if not isinstance(version, int):
        raise BadFrame("not a map with a version")
    if version != PROTOCOL_VERSION and fields.get("type") != "refused":
        raise BadFrame(f"protocol version {version} was spoken to a peer that speaks {PROTOCOL_VERSION}")

    try:
        return adapter.validate_python(fields)
    except ValidationError as error:
        first = error.errors(include_input=False)[0]
        location = ".".join(map(str, first["loc"]))
        raise BadFrame(ascii(f"{location}: {first['msg']}"[:200])) from error
