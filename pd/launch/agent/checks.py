"""Checks a host before anything starts on it, and a member's health afterwards. A failed check raises StartupError."""

import contextlib
import errno
import http.client
import socket
import ssl
from concurrent.futures import ThreadPoolExecutor
from http import HTTPStatus
from importlib.util import find_spec
from pathlib import Path

import psutil

from pd.checkpoint.files import ModelFiles
from pd.config.settings import ANY_ADDRESS, NodeSettings, ProcessSettings, variable
from pd.errors import StartupError
from pd.files import cache_directory
from pd.launch.cluster_file import API_KEY_VARIABLE
from pd.launch.messages import DialTarget, MemberSpec, PortSpec
from pd.models.base import ModelConfig
from pd.models.registry import parse_config
from pd.runtime.gpus import resolve_device
from pd.runtime.resources import available_bytes, usable_cores
from pd.runtime.secret import SECRET_VARIABLE
from pd.worker.memory_plan import RankCounts, format_bytes, plan_nodes, transport_options
from wire.transports.base import TransportUnavailable
from wire.transports.registry import usable_transports
from wire.transports.sockets import is_loopback
from wire.transports.ucx.devices import rdma_ports

DIAL_WAIT_S = 5.0
DIALS_AT_ONCE = 64


def check_host(members: tuple[MemberSpec, ...], *, is_idle: bool) -> str:
    """Checks that the host has the model, the device, the memory and a transport for its members. Returns a summary.

    Of the model it checks the config, and the tokenizer if the host has a router. It does not look for the weights.
    """
    settings = members[0].settings(ProcessSettings)
    if settings.model.startswith(".") and not Path(settings.model).is_dir():
        raise StartupError(
            f"the model {settings.model} is not a directory; on this host that path starts at {Path.cwd()}"
        )

    files = ModelFiles(settings.model, cache_directory(settings.cache_dir), settings.revision)
    config = parse_config(files.config())
    if any(member.role == "router" for member in members):
        files.tokenizer()

    nodes = [(member.role, member.settings(NodeSettings)) for member in members if member.role != "router"]
    if not nodes:
        return "has the model"
    rank_counts = [RankCounts.on_one_host(own.tp(role)) for role, own in nodes]
    _, first_node = nodes[0]
    return _check_nodes(resolve_device(first_node), rank_counts, config, is_idle=is_idle)


def _check_nodes(settings: NodeSettings, rank_counts: list[RankCounts], config: ModelConfig, *, is_idle: bool) -> str:
    """Checks that the host's nodes fit into its memory and have a transport. Returns a summary."""
    device = _check_device(settings)
    cores = usable_cores()
    free = available_bytes()
    memory = free if is_idle else psutil.virtual_memory().total  # Running nodes are about to give theirs back.
    others = [max(rank_counts)] * (settings.host_nodes - len(rank_counts))
    plan = max(plan_nodes(settings, config, rank_counts + others, cores, memory), key=lambda plan: plan.pool_bytes)
    try:
        transports = usable_transports(transport_options(settings, plan))
    except TransportUnavailable as error:
        raise StartupError(str(error)) from error

    names = ", ".join(transport.name for transport in transports)
    rdma = ", ".join(rdma_ports()) or "none"
    return f"device {device}; cores {cores}; free memory {format_bytes(free)}; RDMA {rdma}; transports {names}"


def _check_device(settings: NodeSettings) -> str:
    packages = ("torch", "numba", "triton") if settings.device == "cuda" else ("torch", "numba")
    for package in packages:
        if find_spec(package) is None:
            raise StartupError(f"a node needs {package}, which is not installed beside this pd")
    return settings.device


def check_credentials(supervisor: psutil.Process, successor: MemberSpec) -> None:
    """Checks that a running member's successor shares a secret with it, and does not drop its API key.

    A restart from another shell or machine must not lock a node out, or open the API to all.
    """
    name = successor.name
    new_secrets = set(successor.variables[SECRET_VARIABLE].split())
    with contextlib.suppress(psutil.Error):
        for child in supervisor.children():
            before = child.environ()
            if SECRET_VARIABLE in before and new_secrets.isdisjoint(before[SECRET_VARIABLE].split()):
                raise StartupError(f"{name} runs with another secret; give it with secret_file or {SECRET_VARIABLE}")
            if before.get(API_KEY_VARIABLE) and not successor.variables[API_KEY_VARIABLE]:
                raise StartupError(f"{name} runs with an API key; give one with api_key or {API_KEY_VARIABLE}")


def check_addresses(members: tuple[MemberSpec, ...], *, has_other_hosts: bool) -> None:
    """Raises StartupError unless this host can bind its control and KV ports where others can reach them."""
    ports = (port for member in members for port in member.ports)
    for name in {port.bind for port in ports if port.key in ("control_port", "kv_port")}:
        use_address = "set advertise_host to the host's IP address in its table"
        try:
            address = socket.gethostbyname(name)
        except (OSError, UnicodeError) as error:
            raise StartupError(f"cannot look up {name} on this host: {error}; {use_address}") from error
        if has_other_hosts and is_loopback(address) and not is_loopback(name):
            raise StartupError(f"{name} means {address} on this host, which other hosts cannot reach; {use_address}")

        try:
            with socket.socket() as probe:
                probe.bind((address, 0))
        except OSError as error:
            raise StartupError(
                f"{name} is not an address of this host; if NAT forwards it here, set advertise_host to it and "
                "cluster_host to the host's own address, both in the host's table"
            ) from error


def listen(member: MemberSpec, port: PortSpec) -> socket.socket:
    """Binds one of a member's ports, which shows that it is free and lets other hosts test that they can reach it."""
    family = socket.AF_INET6 if ":" in port.bind else socket.AF_INET
    try:
        return socket.create_server((port.bind, port.number), family=family, backlog=1024)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise StartupError(f"port {port.number} ({port.key} of {member.name}) is already in use") from error
        key = "host" if port.key in ("port", "status_port") else "cluster_host"
        cause = str(error.strerror).partition(" (while")[0]
        if error.errno == errno.EADDRNOTAVAIL:
            cause = f"this host has no such address; use {ANY_ADDRESS}, or set {key} in each host's own table"
        raise StartupError(f"{member.name} cannot listen on {key} {port.bind}, port {port.number}: {cause}") from error


def dial_all(targets: tuple[DialTarget, ...]) -> None:
    """Checks that this host can open a TCP connection to each target."""
    with ThreadPoolExecutor(DIALS_AT_ONCE) as pool:
        list(pool.map(_dial, targets))


def _dial(target: DialTarget) -> None:
    try:
        with socket.socket() as connection:
            connection.settimeout(DIAL_WAIT_S)
            connection.connect((target.address, target.port))
    except (OSError, UnicodeError) as error:
        where = f"{target.address}:{target.port} ({target.name})"
        raise StartupError(f"cannot reach {where}: {error}; check the firewall, and advertise_host") from error


def is_healthy(member: MemberSpec) -> bool:
    """True if the member answers /health with 200."""
    port = member.ports[0]
    address = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(port.bind, port.bind)
    connection = http.client.HTTPConnection(address, port.number, timeout=DIAL_WAIT_S)
    if member.variables.get(variable("ssl_certfile")):
        # The certificate is for the name that clients use, and this asks its own host nothing private.
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname = False
        context.verify_mode = ssl.CERT_NONE
        connection = http.client.HTTPSConnection(address, port.number, timeout=DIAL_WAIT_S, context=context)

    with contextlib.suppress(OSError, http.client.HTTPException), contextlib.closing(connection):
        connection.request("GET", "/health")
        return connection.getresponse().status == HTTPStatus.OK
    return False
