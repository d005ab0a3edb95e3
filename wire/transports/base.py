"""The interface of a transport, which copies bytes between offsets of two pools and knows nothing of models."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

from wire.kv.memory import Memory
from wire.kv.plan import Copies, Ranges
from wire.messages import Endpoint, TenancyId


class LinkError(Exception):
    """A link could not be opened, or has failed and cannot be used again."""


class LinkNameUsed(LinkError):
    """A link failed after the receiver may have seen it come up, so its name must not be tried on another transport.

    The receiver would take the old link's `down` event for the end of the new one.
    """


class TransportUnavailable(Exception):
    """This host cannot offer a transport, or not for this pool. The text says how to mend that."""


@dataclass(frozen=True)
class TransportOptions:
    """The settings and facts from which a node decides which transports it can offer."""

    setting: str = "auto"  # the value of --transport
    pool_bytes: int = 0
    libucp: str | None = None
    nic: str | None = None
    on_device: bool = False  # whether the pool will be on a GPU
    cluster_host: str = "127.0.0.1"  # the address that the node binds for KV


@dataclass(frozen=True)
class Binding:
    """Where a receiver listens, and what it tells writers to dial."""

    host: str = "127.0.0.1"
    first_port: int = 0  # 0: any free ones
    advertised: str | None = None

    def port(self, offset: int) -> int:
        """Returns the port at this offset from the first, or 0 if any free port will do."""
        return self.first_port and self.first_port + offset

    def address(self, port: int) -> str:
        """Returns the address at which writers reach this port."""
        return f"{self.advertised or self.host}:{port}"


@dataclass(frozen=True)
class LinkEvents:
    """The callbacks by which a listener reports, by name, that a link has come up or gone down.

    Each is called on a transport's thread, once for each link that comes up. After `down` the link writes no byte.
    """

    up: Callable[[str], None]
    down: Callable[[str], None]


class Link(ABC):
    """A writer's connection to one receiver's pool. One thread at a time may use it."""

    @abstractmethod
    def write(self, tenancy_id: TenancyId, copies: Copies) -> None:
        """Copies the ranges, and returns once the bytes are in the receiver's pool. A failed write closes the link."""

    @abstractmethod
    def is_open(self) -> bool:
        """Returns False once the receiver has died or has fenced the link."""

    @abstractmethod
    def close(self) -> None:
        """Tells the receiver that nothing more will be written."""


class LinkListener(ABC):
    """A receiver's end of all its links over one transport. A call that names another listener's link does nothing."""

    endpoint: Endpoint

    @abstractmethod
    def allow(self, link: str, tenancy_id: TenancyId, allowed: Ranges) -> None:
        """Lets the link write inside these ranges for the tenancy. Not every transport can enforce the limit."""

    @abstractmethod
    def revoke(self, tenancy_id: TenancyId) -> None:
        """Withdraws what `allow` granted for the tenancy."""

    @abstractmethod
    def fence(self, link: str) -> None:
        """Starts to end the link. Its `down` event says when it can write no more."""

    @abstractmethod
    def close(self) -> None: ...


class Transport(ABC):
    """One way to move KV. Its constructor raises TransportUnavailable if this host cannot offer it."""

    name: ClassVar[str]
    port_offset: ClassVar[int] = 0  # from the control port, if it listens on TCP

    def __init__(self, options: TransportOptions) -> None:
        self.options = options

    @abstractmethod
    def listen(self, pool: Memory, binding: Binding, key: str, events: LinkEvents) -> LinkListener:
        """Starts to accept links from writers that prove the key.

        It raises TransportUnavailable if they could not write to this pool.
        """

    @abstractmethod
    def connect(self, source: Memory, endpoint: Endpoint, key: str, name: str) -> Link:
        """Opens a link that reads from `source`, or raises LinkError. The link's name must be 32 characters long."""
