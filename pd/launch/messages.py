"""What the launcher and a host's agent say to each other, as lines of JSON through ssh."""

from importlib.metadata import version
from typing import Annotated, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field

from pd.config.settings import NodeSettings, RouterSettings, Settings, variable
from wire.channel import LineFormat
from wire.messages import PROTOCOL_VERSION

HEARTBEAT_S = 5.0

Role = Literal["router", "prefill", "decode"]
Purpose = Literal["launch", "restart"]
Kind = TypeVar("Kind", bound=Settings)

SETTINGS: dict[Role, type[RouterSettings | NodeSettings]] = {
    "router": RouterSettings,
    "prefill": NodeSettings,
    "decode": NodeSettings,
}


def own_version() -> str:
    return f"pd {version('pd-serve')} (protocol {PROTOCOL_VERSION})"


class LaunchMessage(BaseModel):
    model_config = ConfigDict(frozen=True, hide_input_in_errors=True)


class PortSpec(LaunchMessage):
    number: int
    key: Literal["port", "control_port", "status_port", "kv_port"]
    bind: str


class MemberSpec(LaunchMessage):
    """One process of a cluster."""

    name: str
    role: Role
    ports: tuple[PortSpec, ...]
    variables: dict[str, str] = Field(repr=False)
    slot: int | None = None  # a node's number among its host's

    def settings(self, kind: type[Kind]) -> Kind:
        given = {name: self.variables.get(variable(name)) for name in kind.model_fields}
        return kind.model_validate({name: text for name, text in given.items() if text})


class DialTarget(LaunchMessage):
    name: str
    address: str
    port: int


class OpenSession(LaunchMessage):
    """Comes first. The answer names the members that are running."""

    order: Literal["open"] = "open"
    cluster: str
    host: str


class CheckHost(LaunchMessage):
    """Takes the host for this purpose, and listens on the ports of the members that are yet to start."""

    order: Literal["check"] = "check"
    purpose: Purpose
    members: tuple[MemberSpec, ...]
    has_other_hosts: bool


class DialTargets(LaunchMessage):
    order: Literal["dial"] = "dial"
    targets: tuple[DialTarget, ...]


class StartMembers(LaunchMessage):
    """They end with this connection, unless they are detached."""

    order: Literal["start"] = "start"
    names: tuple[str, ...]


class ReplaceMember(LaunchMessage):
    """Once begun it is carried through, even if the launcher leaves."""

    order: Literal["replace"] = "replace"
    name: str


class AwaitHealth(LaunchMessage):
    order: Literal["health"] = "health"
    names: tuple[str, ...]
    wait_s: float


class DetachMembers(LaunchMessage):
    order: Literal["detach"] = "detach"


class FollowLogs(LaunchMessage):
    order: Literal["follow"] = "follow"
    past_bytes: int = 0


class StopRouters(LaunchMessage):
    """They finish their requests first."""

    order: Literal["stop routers"] = "stop routers"


class StopMembers(LaunchMessage):
    order: Literal["stop"] = "stop"


AgentCommand = (
    OpenSession
    | CheckHost
    | DialTargets
    | StartMembers
    | ReplaceMember
    | AwaitHealth
    | DetachMembers
    | FollowLogs
    | StopRouters
    | StopMembers
)


class AgentEvent(LaunchMessage):
    """The agent greets with a `done` that has its version, and answers each order with `done` or `failed`."""

    kind: Literal["done", "failed", "log", "pulse", "stopped"]
    text: str = ""
    names: tuple[str, ...] = ()


AGENT_COMMANDS: LineFormat[AgentCommand] = LineFormat(Annotated[AgentCommand, Field(discriminator="order")])
AGENT_EVENTS: LineFormat[AgentEvent] = LineFormat(AgentEvent, prefix=b"pd-agent: ")
"""Events have a prefix, since a login script may print things of its own."""
