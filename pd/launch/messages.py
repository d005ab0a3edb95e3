"""Defines the launcher's commands and an agent's events, which travel through ssh as lines of JSON.

Keep their keys and tags as they are. Only a start or a restart demands the same version of pd on both sides, so
`--stop` and `--logs` work on hosts that have another.
"""

from importlib.metadata import version
from typing import Annotated, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field

from pd.config.settings import NodeSettings, RouterSettings, Settings, variable
from wire.channel import LineFormat
from wire.messages import PROTOCOL_VERSION

HEARTBEAT_S = 5.0

Role = Literal["router", "prefill", "decode"]
Purpose = Literal["launch", "restart"]
SettingsT = TypeVar("SettingsT", bound=Settings)

SETTINGS: dict[Role, type[RouterSettings | NodeSettings]] = {
    "router": RouterSettings,
    "prefill": NodeSettings,
    "decode": NodeSettings,
}


def own_version() -> str:
    """Returns the version that the launcher and its agents compare."""
    return f"pd {version('pd-serve')} (protocol {PROTOCOL_VERSION})"


class LaunchMessage(BaseModel):
    """The base of all messages. A validation error shows none of the input, which may hold the secret."""

    model_config = ConfigDict(frozen=True, hide_input_in_errors=True)


class PortSpec(LaunchMessage):
    """A TCP port that a member listens on, with the setting that chose it and the address that it is bound to."""

    number: int
    key: Literal["port", "control_port", "status_port", "kv_port"]
    bind: str


class MemberSpec(LaunchMessage):
    """One router or node of a cluster. Its variables hold all its settings, and the secret."""

    name: str
    role: Role
    ports: tuple[PortSpec, ...]
    variables: dict[str, str] = Field(repr=False)
    slot: int | None = None  # a node's index among its host's nodes, and so in their busy flags

    def settings(self, settings_type: type[SettingsT]) -> SettingsT:
        """Parses the member's variables as settings of this class."""
        given = {name: self.variables.get(variable(name)) for name in settings_type.model_fields}
        return settings_type.model_validate({name: text for name, text in given.items() if text})


class DialTarget(LaunchMessage):
    """A port that a host must be able to reach."""

    name: str
    address: str
    port: int


class OpenSession(LaunchMessage):
    """Names the cluster, as the first command. The reply names the members that are running on the host."""

    order: Literal["open"] = "open"
    cluster: str
    host: str


class CheckHost(LaunchMessage):
    """Locks the host for this purpose, checks it, and listens on the ports of the members that are yet to start."""

    order: Literal["check"] = "check"
    purpose: Purpose
    members: tuple[MemberSpec, ...]
    has_other_hosts: bool


class DialTargets(LaunchMessage):
    """Checks that the host can reach other hosts' ports."""

    order: Literal["dial"] = "dial"
    targets: tuple[DialTarget, ...]


class StartMembers(LaunchMessage):
    """Starts members, and waits until they are ready. They end with this connection, unless they are detached."""

    order: Literal["start"] = "start"
    names: tuple[str, ...]


class ReplaceMember(LaunchMessage):
    """Drains a member and starts it again. Once begun it is carried through, even if the launcher leaves."""

    order: Literal["replace"] = "replace"
    name: str


class AwaitHealth(LaunchMessage):
    """Waits until these members answer /health with 200."""

    order: Literal["health"] = "health"
    names: tuple[str, ...]
    wait_s: float


class DetachMembers(LaunchMessage):
    """Lets the members that were started outlive this connection."""

    order: Literal["detach"] = "detach"


class FollowLogs(LaunchMessage):
    """Has the agent forward its members' log lines from now on, beginning `past_bytes` before each log's end."""

    order: Literal["follow"] = "follow"
    past_bytes: int = 0


class StopRouters(LaunchMessage):
    """Stops the host's routers, once they have finished their requests."""

    order: Literal["stop routers"] = "stop routers"


class StopMembers(LaunchMessage):
    """Stops all of the host's members at once."""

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
    """A message from an agent.

    The agent greets with a `done` that has its version, and replies to each command with `done` or `failed`. In between
    it sends `log` lines, and a `pulse` as its heartbeat. `stopped` says that another launcher has ended it.
    """

    kind: Literal["done", "failed", "log", "pulse", "stopped"]
    text: str = ""
    names: tuple[str, ...] = ()


AGENT_COMMANDS: LineFormat[AgentCommand] = LineFormat(Annotated[AgentCommand, Field(discriminator="order")])
AGENT_EVENTS: LineFormat[AgentEvent] = LineFormat(AgentEvent, prefix=b"pd-agent: ")
"""Events have a prefix, since a login script may print things of its own."""
