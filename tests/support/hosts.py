"""Hosts made of namespaces, each with a real sshd, on a network that touches nothing outside it.

The calling thread moves into the operator's namespace, which has the bridge. Threads and processes that it starts
are there too. The hosts share this machine's file system and hostname.
"""

import contextlib
import ctypes
import json
import os
import shutil
import subprocess
from pathlib import Path

import psutil

from tests.support.processes import wait_until

NEEDED = ("ip", "nft", "nsenter", "ss", "ssh", "ssh-keygen", "sshd", "unshare")
NETWORK = "10.77.0"
_CLONE_NEWNET = 0x40000000
_libc = ctypes.CDLL(None, use_errno=True)

# The shell is the first process of the host, so everything there dies when its input closes.
_BOOT = 'mount -t tmpfs none /run && mkdir /run/sshd && { "$0" -D -e -f "$1" & echo up; cat; true; }'


def skip_reason():
    if os.geteuid() != 0:
        return "needs root"
    if missing := [program for program in NEEDED if shutil.which(program) is None]:
        return f"needs {', '.join(missing)}"
    trial = subprocess.run(["unshare", "--net", "--pid", "--fork", "--mount-proc", "true"], capture_output=True)
    return "needs the right to make namespaces" if trial.returncode else None


def _run(*command, text=None):
    return subprocess.run(list(map(str, command)), input=text, text=True, stdout=subprocess.PIPE, check=True).stdout


class Host:
    """One host: a network and a process namespace, with an sshd in it."""

    def __init__(self, name, number, sshd_config):
        self.name = name
        self.address = f"{NETWORK}.{number}"
        command = ["unshare", "--net", "--pid", "--fork", "--kill-child", "--mount-proc", "bash", "-c", _BOOT]
        self._boot = subprocess.Popen(
            [*command, shutil.which("sshd"), sshd_config], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )

    def plug_in(self):
        assert self._boot.stdout.readline() == b"up\n"
        _run("ip", "link", "add", self.name, "type", "veth", "peer", "name", "eth0", "netns", self._boot.pid)
        _run("ip", "link", "set", self.name, "master", "switch", "up")
        self.run(
            "ip", "-batch", "-", text=f"link set lo up\naddress add {self.address}/24 dev eth0\nlink set eth0 up\n"
        )
        wait_until(lambda: 22 in self.listening())

    def switch_off(self):
        self._boot.communicate(timeout=30)

    def command(self, *command):
        return ["nsenter", f"--net=/proc/{self._boot.pid}/ns/net", *command]

    def run(self, *command, text=None):
        return _run(*self.command(*command), text=text)

    def listening(self, address=None):
        """Returns the ports that are bound to this address, or to any."""
        rows = self.run("ss", "--no-header", "--numeric", "--listening", "--tcp", "--ipv4").splitlines()
        bound = (row.split()[3].partition(":") for row in rows)
        return {int(port) for host, _, port in bound if address in (None, host)}

    def processes(self):
        """Returns the processes that run on the host, but for its own system."""
        found = []
        for process in psutil.Process(self._boot.pid).children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                is_system = process.name().startswith(("sshd", "cat")) or _BOOT in process.cmdline()
                if not is_system and process.status() != psutil.STATUS_ZOMBIE:
                    found.append(process)
        return found

    def bytes_sent(self):
        [link] = json.loads(self.run("ip", "-json", "-stats", "link", "show", "eth0"))
        return link["stats64"]["tx"]["bytes"]

    @contextlib.contextmanager
    def dropping(self, rule=""):
        """Drops the packets on its link that match, in both directions. With no rule the link is cut."""
        chains = (
            f'chain {hook} {{ type filter hook {hook} priority 0; {side} "eth0" {rule} drop; }}'
            for hook, side in (("input", "iifname"), ("output", "oifname"))
        )
        self.run("nft", "-f", "-", text="\n".join(["table inet cut {", *chains, "}\n"]))
        try:
            yield
        finally:
            self.run("nft", "delete", "table", "inet", "cut")


@contextlib.contextmanager
def _own_network():
    with Path("/proc/thread-self/ns/net").open("rb") as original:
        assert _libc.unshare(_CLONE_NEWNET) == 0, os.strerror(ctypes.get_errno())
        try:
            steps = ["link set lo up", "link add switch type bridge", f"address add {NETWORK}.254/24 dev switch"]
            _run("ip", "-batch", "-", text="\n".join([*steps, "link set switch up\n"]))
            yield
        finally:
            assert _libc.setns(original.fileno(), _CLONE_NEWNET) == 0


def _configure(directory, names, variables):
    for key in ("host_key", "user_key"):
        _run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", directory / key)
    (directory / "known_hosts").write_text(f"{NETWORK}.* {(directory / 'host_key.pub').read_text()}")
    (directory / "home").mkdir()

    environment = " ".join(f"{name}={value}" for name, value in ({"HOME": directory / "home"} | variables).items())
    server = [f"HostKey {directory}/host_key", f"AuthorizedKeysFile {directory}/user_key.pub", f"SetEnv {environment}"]
    server += ["StrictModes no", "PermitUserRC no", "PidFile none", "AddressFamily inet", "LogLevel ERROR"]
    (directory / "sshd_config").write_text("\n".join(server) + "\n")

    client = [f"IdentityFile {directory}/user_key", "IdentityAgent none", f"UserKnownHostsFile {directory}/known_hosts"]
    client += [f"Host {name}\n  HostName {NETWORK}.{number}" for number, name in enumerate(names, 1)]
    (directory / "ssh_config").write_text("\n".join(client) + "\n")


@contextlib.contextmanager
def network(directory, names, variables):
    """Yields the hosts. `ssh -F directory/ssh_config NAME` logs in, with these variables and `directory/home`."""
    _configure(directory, names, variables)
    with _own_network(), contextlib.ExitStack() as stack:
        hosts = []
        for number, name in enumerate(names, 1):
            hosts.append(Host(name, number, directory / "sshd_config"))
            stack.callback(hosts[-1].switch_off)
            hosts[-1].plug_in()
        yield hosts
