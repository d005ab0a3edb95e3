"""Turns a cluster file into a plan: each host's processes, with their names, settings and ports.

Gives a cluster's members the secret and the API keys: the only things that the operator's variables may supply.
"""

import itertools
import os
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pd.config.compatibility import find_conflicts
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
from pd.runtime.gpus import GPU_DEFAULTS, gpu_assignment_variables
from pd.runtime.secret import SECRET_VARIABLE, load_secrets

FIRST_STATUS_PORT = 8100
FIRST_KV_PORT = 8200


@dataclass(frozen=True)
class HostPlan:
    login: SshLogin
    address: str
    """What the other hosts dial."""

    members: tuple[MemberSpec, ...]

    @property
    def name(self) -> str:
        return self.login.destination

    def names(self, *roles: Role) -> tuple[str, ...]:
        return tuple(member.name for member in self.members if not roles or member.role in roles)

    def ports(self) -> Iterator[tuple[MemberSpec, PortSpec]]:
        return ((member, port) for member in self.members for port in member.ports)


@dataclass(frozen=True)
class ClusterPlan:
    file: Path
    name: str
    secret_file: Path | None
    hosts: tuple[HostPlan, ...]

    def members(self, *roles: Role) -> Iterator[tuple[HostPlan, MemberSpec]]:
        everyone = ((host, member) for host in self.hosts for member in host.members)
        return ((host, member) for host, member in everyone if not roles or member.role in roles)

    def names(self, *roles: Role) -> list[str]:
        return [member.name for _, member in self.members(*roles)]


@dataclass(frozen=True)
class _HostDraft:
    """A host whose nodes do not know the routers yet."""

    table: TomlTable
    login: SshLogin
    address: str
    roles: list[Role]
    router: RouterSettings
    node: NodeSettings


def load_cluster(file: Path) -> ClusterPlan:
    top, tables = read_tables(file)
    keys = top.validate(ClusterKeys)
    for kind in (RouterSettings, NodeSettings):
        top.validate(kind)

    drafts = [_draft(table) for table in tables]
    _check_hosts(top, drafts)
    routers = ",".join(f"{draft.address}:{draft.router.control_port}" for draft in drafts if "router" in draft.roles)
    counts: Counter[Role] = Counter()
    hosts = tuple(HostPlan(draft.login, draft.address, tuple(_members(draft, routers, counts))) for draft in drafts)
    _check_ports(hosts, tables)

    secret_file = file.parent / keys.secret_file if keys.secret_file else None
    return ClusterPlan(file, keys.name, secret_file, hosts)


def _draft(table: TomlTable) -> _HostDraft:
    keys = table.validate(HostKeys)
    if re.fullmatch(r"[^:]+:\d+", keys.ssh):
        raise table.error("ssh", 'has a port, which ssh takes as an option: ssh_options = ["-p", "PORT"]')
    taken = {name for role in keys.roles for name in SETTINGS[role].model_fields}
    if idle := sorted(table.own.keys() - taken - {"advertise_host", *HostKeys.model_fields}):
        raise table.error(idle[0], "is for none of that host's roles; a key for all goes above the first [[hosts]]")

    defaults = {
        "cluster_host": ANY_ADDRESS,  # until the host's address is known
        "status_port": FIRST_STATUS_PORT,
        "kv_port": FIRST_KV_PORT,
        "host_nodes": max(1, sum(role != "router" for role in keys.roles)),
    }
    router = table.validate(RouterSettings)
    node = table.validate(NodeSettings, defaults)
    for role in keys.roles:
        for given, relation, other in find_conflicts(router) if role == "router" else find_conflicts(node, [role]):
            raise table.error(given.as_key, f"{relation} {other.as_key}")

    login = SshLogin(keys.ssh, tuple(keys.ssh_options), keys.pd, table.file.parent)
    address = node.advertise_host or (login.host_name() if node.cluster_host == ANY_ADDRESS else node.cluster_host)
    if not re.fullmatch(r"[A-Za-z0-9_.-]+", address):
        raise table.error("advertise_host", f"is needed, since {address!r} is no host name or IPv4 address")

    bound = {"cluster_host": table.values.get("cluster_host", address)}
    return _HostDraft(table, login, address, keys.roles, router.model_copy(update=bound), node.model_copy(update=bound))


def _check_hosts(top: TomlTable, drafts: list[_HostDraft]) -> None:
    seen: set[str] = set()
    for draft in drafts:
        if draft.login.destination in seen:
            raise draft.table.error("ssh", "names an earlier host again; give one table all of a host's roles")
        if draft.roles.count("router") > 1:
            raise draft.table.error("roles", "has router twice; a host runs at most one")
        seen.add(draft.login.destination)

    for role in ("router", "decode"):
        if not any(role in draft.roles for draft in drafts):
            raise top.error("roles", f"should have {role!r} on at least one host")
    if not any("prefill" in draft.roles and draft.node.compress_above for draft in drafts):
        for draft in (draft for draft in drafts if draft.node.compress_above):
            raise draft.table.error("compress_above", "is for prefill nodes, and no host has it for one")


def _members(draft: _HostDraft, routers: str, counts: Counter[Role]) -> Iterator[MemberSpec]:
    status_ports = itertools.count(draft.node.status_port)
    kv_ports = itertools.count(draft.node.kv_port, KV_PORTS * draft.node.decode_tp)
    slots = itertools.count()
    seats = gpu_assignment_variables([draft.node.tp(role) for role in draft.roles if role != "router"])
    for role in draft.roles:
        name = f"{role}-{counts[role]}"
        counts[role] += 1

        values = _as_written(draft.router if role == "router" else draft.node, draft.table)
        if role != "router":
            values |= {"node_id": name, "router": routers, "advertise_host": draft.address}
            values |= {"status_port": next(status_ports), "kv_port": next(kv_ports) if role == "decode" else 0}
        variables, slot = as_variables(SETTINGS[role], values), None if role == "router" else next(slots)
        variables |= {} if slot is None else seats[slot]
        yield MemberSpec(name=name, role=role, ports=_ports(role, values), variables=variables, slot=slot)


def _as_written(settings: RouterSettings | NodeSettings, table: TomlTable) -> dict[str, Any]:
    """A `~` in a path means the home on that host. The secret's file is here, and only its content travels."""
    values = settings.model_dump(exclude=GPU_DEFAULTS.keys() - settings.model_fields_set) | {"secret_file": None}
    return values | {name: table.values[name] for name, value in values.items() if isinstance(value, Path)}


def _ports(role: Role, values: dict[str, Any]) -> tuple[PortSpec, ...]:
    http, cluster = values["host"], values["cluster_host"]
    if role == "router":
        control = PortSpec(number=values["control_port"], key="control_port", bind=cluster)
        return PortSpec(number=values["port"], key="port", bind=http), control

    offsets = range(KV_PORTS * values["decode_tp"] if role == "decode" else 0)
    kv = (PortSpec(number=values["kv_port"] + offset, key="kv_port", bind=cluster) for offset in offsets)
    return PortSpec(number=values["status_port"], key="status_port", bind=http), *kv


def _check_ports(hosts: tuple[HostPlan, ...], tables: list[TomlTable]) -> None:
    users: dict[tuple[str, int], str] = {}
    for host, table in zip(hosts, tables, strict=True):
        for member, port in host.ports():
            user = f"{port.key} of {member.name}"
            if not 0 < port.number <= LAST_PORT:
                raise table.error(port.key, f"gives {member.name} port {port.number}; use one from 1 to {LAST_PORT}")
            if (earlier := users.setdefault((host.address, port.number), user)) != user:
                free = _nearest_free(port.number, [other for other in hosts if other.address == host.address])
                clash = f"{user} and {earlier} are both {port.number} on {host.address}"
                raise StartupError(f"{table.file}: {clash}; the nearest free port is {free}")


def _nearest_free(number: int, hosts: list[HostPlan]) -> int:
    used = {port.number for host in hosts for _, port in host.ports()}
    return min(set(range(1, LAST_PORT + 1)) - used, key=lambda free: (abs(free - number), -free))


API_KEY = variable("api_key")


def drop_variables(*kept: str) -> list[str]:
    """So that nothing that this process reads or starts depends on them unawares. Returns those that were set."""
    names = [name for name in sorted(os.environ) if name.upper().startswith(ENV_PREFIX) and name not in kept]
    return [name for name in names if os.environ.pop(name)]


def with_credentials(cluster: ClusterPlan) -> ClusterPlan:
    kept = [variable("cache_dir")]
    kept += [] if cluster.secret_file else [SECRET_VARIABLE]
    kept += [] if cluster.hosts[0].members[0].variables[API_KEY] else [API_KEY]
    if ignored := drop_variables(*kept):
        say(f"ignoring {', '.join(ignored)}: settings come from {cluster.file}")

    added = {SECRET_VARIABLE: _secret(cluster)}
    if keys := load_settings(KeySettings, {}).api_key:
        say(f"the API key is from {API_KEY}")
        added[API_KEY] = ",".join(keys)

    def entrust(member: MemberSpec) -> MemberSpec:
        return member.model_copy(update={"variables": member.variables | added})

    hosts = (replace(host, members=tuple(map(entrust, host.members))) for host in cluster.hosts)
    return replace(cluster, hosts=tuple(hosts))


def _secret(cluster: ClusterPlan) -> str:
    settings = load_settings(ClusterSettings, {"secret_file": cluster.secret_file})
    if cluster.secret_file is not None or os.environ.get(SECRET_VARIABLE):
        say(f"the secret is from {cluster.secret_file or SECRET_VARIABLE}")
    else:
        folder = cache_directory(settings.cache_dir) / "launch" / cluster.name
        settings = ClusterSettings(cache_dir=folder)
        say(f"the secret is kept in {folder / 'secret'}")
    return " ".join(load_secrets(settings, []))
