"""The message by which a router with several workers has a node connect to all of them.

Each worker is a router of its own, on the next control port. The message concerns only a node's connections, so it is
handled where they are made, and the membership protocol never sees it.
"""

from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeInt, TypeAdapter, model_validator

from wire.kv.layout import Frozen
from wire.messages import ControlMessage
from wire.transports.sockets import split_address

MAX_ROUTER_WORKERS = 32


class RouterWorkers(Frozen):
    """The sender is worker `index` of `count`. It names no port, so that a range of ports may be forwarded."""

    type: Literal["router_workers"] = "router_workers"
    index: NonNegativeInt
    count: int = Field(le=MAX_ROUTER_WORKERS)

    @model_validator(mode="after")
    def _check_index(self) -> Self:
        if self.index >= self.count:
            raise ValueError("the index is not below the count")
        return self

    def addresses(self, sender: str) -> list[str]:
        """Returns every worker's control address, given the one at which the sender was reached."""
        host, port = split_address(sender)
        ports = range(port - self.index, port - self.index + self.count)
        return [f"{host}:{each}" for each in ports if 0 < each < 2**16]


TO_NODE: TypeAdapter[ControlMessage | RouterWorkers] = TypeAdapter(
    Annotated[ControlMessage | RouterWorkers, Field(discriminator="type")]
)
