"""Messages to bytes and back."""

from typing import Annotated, TypeVar

import msgpack
from pydantic import Field, TypeAdapter, ValidationError

from wire.kv.layout import Frozen
from wire.messages import PROTOCOL_VERSION, ControlMessage

MAX_FRAME_BYTES = 16 * 2**20

MessageT = TypeVar("MessageT")

MESSAGES: TypeAdapter[ControlMessage] = TypeAdapter(Annotated[ControlMessage, Field(discriminator="type")])


class BadFrame(Exception):
    pass


def encode(message: Frozen) -> bytes:
    return msgpack.packb({"version": PROTOCOL_VERSION, **message.model_dump()})


def decode(frame: bytes) -> ControlMessage:
    return decode_as(MESSAGES, frame)


def decode_as(kinds: TypeAdapter[MessageT], frame: bytes) -> MessageT:
    if len(frame) > MAX_FRAME_BYTES:
        raise BadFrame(f"a frame has {len(frame):,} bytes; the limit is {MAX_FRAME_BYTES:,}")
    try:
        fields = msgpack.unpackb(frame)
    except (ValueError, msgpack.UnpackException) as error:
        raise BadFrame(f"not msgpack: {type(error).__name__}") from error
    if not isinstance(fields, dict) or not isinstance(version := fields.pop("version", None), int):
        raise BadFrame("not a map with a version")
    if version != PROTOCOL_VERSION and fields.get("type") != "refused":
        raise BadFrame(f"protocol version {version} was spoken to a peer that speaks {PROTOCOL_VERSION}")

    try:
        return kinds.validate_python(fields)
    except ValidationError as error:
        first = error.errors(include_input=False)[0]
        raise BadFrame(ascii(f"{'.'.join(map(str, first['loc']))}: {first['msg']}"[:200])) from error
