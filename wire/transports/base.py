"""What every transport offers. A transport moves bytes between offsets of two pools, and knows no model."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

from wire.kv.memory import Memory
from wire.kv.plan import Copies, Ranges
from wire.messages import Endpoint, TenancyId


class LinkError(Exception):
    """The link is of no more use."""


class LinkNameUsed(LinkError):
    """The receiver may have seen the link come up. Its `down` would be taken for that of a new link of the name."""


class TransportUnavailable(Exception):
    """This host cannot offer a transport, or not for this pool. The text says what would mend that."""


@dataclass(frozen=True)
class TransportOptions:
    setting: str = "auto"  # or a transport's name
    pool_bytes: int = 0
    libucp: str | None = None
    nic: str | None = None
    on_device: bool = False  # whether the pool will be
    cluster_host: str = "127.0.0.1"  # the address that the node binds for KV


@dataclass(frozen=True)
class Binding:
    """Where a receiver listens, and what it tells writers to dial."""

    host: str = "127.0.0.1"
    first_port: int = 0  # 0: any free ones
    advertised: str | None = None

    def port(self, offset: int) -> int:
        return self.first_port and self.first_port + offset

    def address(self, port: int) -> str:
        return f"{self.advertised or self.host}:{port}"


@dataclass(frozen=True)
class LinkEvents:
    """Both are called on a transport's thread, once for each link. After `down` the link writes no byte."""

    up: Callable[[str], None]
    down: Callable[[str], None]


class Link(ABC):
    """A writer's way into one receiver's pool. One thread at a time may use it."""

    @abstractmethod
    def write(self, ticket: TenancyId, copies: Copies) -> None:
        """Returns once the bytes are in the receiver's pool. A write that fails closes the link."""

    @abstractmethod
    def is_open(self) -> bool:
        """False once the receiver has died or fenced the link."""

    @abstractmethod
    def close(self) -> None:
        """Tells the receiver that nothing more will be written."""


class LinkListener(ABC):
    """A receiver's end of all its links. A method that names another listener's link does nothing."""

    endpoint: Endpoint

    @abstractmethod
    def allow(self, link: str, ticket: TenancyId, extent: Ranges) -> None:
        """Lets the link write inside these ranges, where the transport can tell."""

    @abstractmethod
    def revoke(self, ticket: TenancyId) -> None: ...

    @abstractmethod
    def fence(self, link: str) -> None:
        """Starts to end the link. Its `down` event says when that holds."""

    @abstractmethod
    def close(self) -> None: ...


class Transport(ABC):
    """Making one raises Unavailable if this host cannot offer it."""

    name: ClassVar[str]
    port_offset: ClassVar[int] = 0  # from the control port, if it listens on TCP

    def __init__(self, options: TransportOptions) -> None:
        self.options = options

    @abstractmethod
    def listen(self, pool: Memory, binding: Binding, key: str, events: LinkEvents) -> LinkListener:
        """Gives links to writers that prove the key. Raises Unavailable if they could not write to this pool."""

    @abstractmethod
    def connect(self, source: Memory, endpoint: Endpoint, key: str, name: str) -> Link:
        """The new link's name is 32 characters long."""
