"""Turns a cluster file into a plan: each host's members, with their names, settings, ports and credentials.

The secret and the API keys are the only things that the operator's environment may add to the file.
"""

import itertools
import os
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pd.config.compatibility import find_conflicts, gpu_defaults
from pd.config.loading import as_variables, load_settings
from pd.config.settings import (
    ANY_ADDRESS,
    ENV_PREFIX,
    KV_PORTS,
    LAST_PORT,
    ClusterSettings,
    KeySettings,
    NodeSettings,
    RouterSettings,
    variable,
)
from pd.errors import StartupError
from pd.files import cache_directory
from pd.launch.console import say
from pd.launch.messages import SETTINGS, MemberSpec, PortSpec, Role
from pd.launch.schema import ClusterKeys, HostKeys, TomlTable, read_tables
from pd.launch.ssh import SshLogin
from pd.runtime.gpus import gpu_assignment_variables
from pd.runtime.secret import SECRET_VARIABLE, load_secrets

FIRST_STATUS_PORT = 8100
FIRST_KV_PORT = 8200
API_KEY_VARIABLE = variable("api_key")


@dataclass(frozen=True)
class HostPlan:
    """One host, and the members that run on it."""

    login: SshLogin
    address: str
    """The name or the address that the other hosts dial."""

    members: tuple[MemberSpec, ...]

    @property
    def name(self) -> str:
        return self.login.destination

    def names(self, *roles: Role) -> tuple[str, ...]:
        """Returns the names of the host's members that have these roles, or of all."""
        return tuple(member.name for member in self.members if not roles or member.role in roles)

    def ports(self) -> Iterator[tuple[MemberSpec, PortSpec]]:
        return ((member, port) for member in self.members for port in member.ports)


@dataclass(frozen=True)
class ClusterPlan:
    """All that a cluster file says, resolved and checked."""

    file: Path
    name: str
    secret_file: Path | None
    hosts: tuple[HostPlan, ...]

    def members(self, *roles: Role) -> Iterator[tuple[HostPlan, MemberSpec]]:
        """Yields the members that have these roles, or all, each with its host."""
        everyone = ((host, member) for host in self.hosts for member in host.members)
        return ((host, member) for host, member in everyone if not roles or member.role in roles)

    def names(self, *roles: Role) -> list[str]:
        return [member.name for _, member in self.members(*roles)]


@dataclass(frozen=True)
class _HostDraft:
    """A host's checked settings, before the routers' addresses are known and its members can be planned."""

    table: TomlTable
    login: SshLogin
    address: str
    roles: list[Role]
    router: RouterSettings
    node: NodeSettings


def load_cluster(file: Path) -> ClusterPlan:
    """Reads and checks a cluster file. It connects to no host, and the plan has no credentials yet."""
    top, tables = read_tables(file)
    keys = top.validate(ClusterKeys)
    for kind in (RouterSettings, NodeSettings):
        top.validate(kind)

    drafts = [_draft_host(table) for table in tables]
    _check_hosts(top, drafts)
    routers = ",".join(f"{draft.address}:{draft.router.control_port}" for draft in drafts if "router" in draft.roles)
    counts: Counter[Role] = Counter()
    hosts = tuple(
        HostPlan(draft.login, draft.address, tuple(_plan_members(draft, routers, counts))) for draft in drafts
    )
    _check_ports(hosts, tables)

    secret_file = file.parent / keys.secret_file if keys.secret_file else None
    return ClusterPlan(file, keys.name, secret_file, hosts)


def _draft_host(table: TomlTable) -> _HostDraft:
    """Checks one host's table, and finds the address that other hosts dial."""
    keys = table.validate(HostKeys)
    if re.fullmatch(r"[^:]+:\d+", keys.ssh):
        raise table.error("ssh", 'has a port, which ssh takes as an option: ssh_options = ["-p", "PORT"]')
    used = {name for role in keys.roles for name in SETTINGS[role].model_fields}
    if unused := sorted(table.own.keys() - used - {"advertise_host", *HostKeys.model_fields}):
        raise table.error(unused[0], "is for none of that host's roles; a key for all goes above the first [[hosts]]")

    defaults = {
        "cluster_host": ANY_ADDRESS,  # until the host's address is known
        "status_port": FIRST_STATUS_PORT,
        "kv_port": FIRST_KV_PORT,
        "host_nodes": max(1, sum(role != "router" for role in keys.roles)),
    }
    router = table.validate(RouterSettings)
    node = table.validate(NodeSettings, defaults)
    for role in keys.roles:
        conflicts = find_conflicts(router) if role == "router" else find_conflicts(node, [role])
        for given, relation, other in conflicts:
            raise table.error(given.as_key, f"{relation} {other.as_key}")

    login = SshLogin(keys.ssh, tuple(keys.ssh_options), keys.pd, table.file.parent)
    address = node.advertise_host or (login.host_name() if node.cluster_host == ANY_ADDRESS else node.cluster_host)
    if not re.fullmatch(r"[A-Za-z0-9_.-]+", address):
        raise table.error("advertise_host", f"is needed, since {address!r} is no host name or IPv4 address")

    bound = {"cluster_host": table.values.get("cluster_host", address)}
    return _HostDraft(table, login, address, keys.roles, router.model_copy(update=bound), node.model_copy(update=bound))


def _check_hosts(top: TomlTable, drafts: list[_HostDraft]) -> None:
    """Checks what concerns the hosts together: repeats, missing roles, and compression without a prefill node."""
    seen: set[str] = set()
    for draft in drafts:
        if draft.login.destination in seen:
            raise draft.table.error("ssh", "names an earlier host again; give one table all of a host's roles")
        if draft.roles.count("router") > 1:
            raise draft.table.error("roles", "has router twice; a host runs at most one, which may have router_workers")
        seen.add(draft.login.destination)

    for role in ("router", "decode"):
        if not any(role in draft.roles for draft in drafts):
            raise top.error("roles", f"should have {role!r} on at least one host")
    if not any("prefill" in draft.roles and draft.node.compress_above for draft in drafts):
        for draft in drafts:
            if draft.node.compress_above:
                raise draft.table.error("compress_above", "is for prefill nodes, and no host has it for one")


def _plan_members(draft: _HostDraft, routers: str, counts: Counter[Role]) -> Iterator[MemberSpec]:
    """Yields a host's members. `counts` numbers each role's members across hosts, and is updated."""
    status_ports = itertools.count(draft.node.status_port)
    kv_ports = itertools.count(draft.node.kv_port, KV_PORTS * draft.node.decode_tp)
    slots = itertools.count()
    gpu_variables = gpu_assignment_variables([draft.node.tp(role) for role in draft.roles if role != "router"])
    for role in draft.roles:
        name = f"{role}-{counts[role]}"
        counts[role] += 1

        if role == "router":
            slot = None
            values = _as_written(draft.router, draft.table)
            variables = as_variables(RouterSettings, values)
        else:
            slot = next(slots)
            values = _as_written(draft.node, draft.table)
            values |= {"node_id": name, "router": routers, "advertise_host": draft.address}
            values |= {"status_port": next(status_ports), "kv_port": next(kv_ports) if role == "decode" else 0}
            variables = as_variables(NodeSettings, values) | gpu_variables[slot]
        yield MemberSpec(name=name, role=role, ports=_plan_ports(role, values), variables=variables, slot=slot)


def _as_written(settings: RouterSettings | NodeSettings, table: TomlTable) -> dict[str, Any]:
    """Returns the settings' values for another host to resolve.

    Paths stay as they were written, since a `~` means the home on that host. A default that depends on the device is
    left unset. The secret's file is on this machine, and only its content travels.
    """
    values = settings.model_dump(exclude=gpu_defaults().keys() - settings.model_fields_set) | {"secret_file": None}
    return values | {name: table.values[name] for name, value in values.items() if isinstance(value, Path)}


def _plan_ports(role: Role, values: dict[str, Any]) -> tuple[PortSpec, ...]:
    """Returns the ports that a member listens on, with its HTTP port first."""
    http_host = values["host"]
    cluster_host = values["cluster_host"]
    if role == "router":
        numbers = range(values["control_port"], values["control_port"] + values["router_workers"])
        control = (PortSpec(number=number, key="control_port", bind=cluster_host) for number in numbers)
        return PortSpec(number=values["port"], key="port", bind=http_host), *control

    offsets = range(KV_PORTS * values["decode_tp"] if role == "decode" else 0)
    kv = (PortSpec(number=values["kv_port"] + offset, key="kv_port", bind=cluster_host) for offset in offsets)
    return PortSpec(number=values["status_port"], key="status_port", bind=http_host), *kv


def _check_ports(hosts: tuple[HostPlan, ...], tables: list[TomlTable]) -> None:
    """Checks that each port is in range, and has one user on its address."""
    users: dict[tuple[str, int], str] = {}
    for host, table in zip(hosts, tables, strict=True):
        for member, port in host.ports():
            user = f"{port.key} of {member.name}"
            if not 0 < port.number <= LAST_PORT:
                raise table.error(port.key, f"gives {member.name} port {port.number}; use one from 1 to {LAST_PORT}")
            earlier = users.setdefault((host.address, port.number), user)
            if earlier != user:
                free = _nearest_free(port.number, [other for other in hosts if other.address == host.address])
                clash = f"{user} and {earlier} are both {port.number} on {host.address}"
                raise StartupError(f"{table.file}: {clash}; the nearest free port is {free}")


def _nearest_free(number: int, hosts: list[HostPlan]) -> int:
    """Returns the port closest to `number` that none of these hosts' members uses, preferring the higher one."""
    used = {port.number for host in hosts for _, port in host.ports()}
    return min(set(range(1, LAST_PORT + 1)) - used, key=lambda free: (abs(free - number), -free))


def drop_variables(*kept: str) -> list[str]:
    """Removes pd's variables from the environment, but for `kept`, and returns the names of those that were set.

    Nothing that this process reads or starts can then depend on them unawares.
    """
    names = [name for name in sorted(os.environ) if name.upper().startswith(ENV_PREFIX) and name not in kept]
    return [name for name in names if os.environ.pop(name)]


def with_credentials(cluster: ClusterPlan) -> ClusterPlan:
    """Returns the plan with the secret, and any API keys from the environment, in each member's variables."""
    kept = [variable("cache_dir")]
    if not cluster.secret_file:
        kept.append(SECRET_VARIABLE)
    if not cluster.hosts[0].members[0].variables[API_KEY_VARIABLE]:  # The file sets it for all members or for none.
        kept.append(API_KEY_VARIABLE)
    if ignored := drop_variables(*kept):
        say(f"ignoring {', '.join(ignored)}: settings come from {cluster.file}")

    added = {SECRET_VARIABLE: _find_secret(cluster)}
    if keys := load_settings(KeySettings, {}).api_key:
        say(f"the API key is from {API_KEY_VARIABLE}")
        added[API_KEY_VARIABLE] = ",".join(keys)

    def add_credentials(member: MemberSpec) -> MemberSpec:
        return member.model_copy(update={"variables": member.variables | added})

    hosts = (replace(host, members=tuple(map(add_credentials, host.members))) for host in cluster.hosts)
    return replace(cluster, hosts=tuple(hosts))


def _find_secret(cluster: ClusterPlan) -> str:
    """Returns the secret from the file or the environment, or else one that is generated and kept for this cluster."""
    settings = load_settings(ClusterSettings, {"secret_file": cluster.secret_file})
    if cluster.secret_file is not None or os.environ.get(SECRET_VARIABLE):
        say(f"the secret is from {cluster.secret_file or SECRET_VARIABLE}")
    else:
        directory = cache_directory(settings.cache_dir) / "launch" / cluster.name
        settings = ClusterSettings(cache_dir=directory)
        say(f"the secret is kept in {directory / 'secret'}")
    return " ".join(load_secrets(settings, []))
