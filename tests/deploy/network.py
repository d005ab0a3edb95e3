"""Hosts made of namespaces, on a bridge that reaches nothing else. All that runs on a host ends with it."""

import contextlib
import ctypes
import os
import subprocess
from pathlib import Path

import psutil

from tests.deploy.files import SEARCH_PATH
from tests.support.processes import PD, Process

PROGRAMS = ("ip", "unshare", "nsenter", "mount", "tini")
CLONE_NEWNET = 0x40000000

ALIVE_WHILE_INPUT_IS_OPEN = ("tini", "--", "sh", "-c", "echo started; exec cat")


class Host:
    def __init__(self, name, address, variables):
        self.name, self.address, self._variables = name, address, variables
        unshare = ["unshare", "--net", "--uts", "--mount", "--pid", "--fork", "--mount-proc"]
        self._holder = subprocess.Popen(
            [*unshare, *ALIVE_WHILE_INPUT_IS_OPEN], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        assert self._holder.stdout.readline() == b"started\n"
        [init] = psutil.Process(self._holder.pid).children()
        self.pid = init.pid
        self._started = contextlib.ExitStack()

    def close(self):
        with self._started:  # Killed first, an nsenter would leave its child for the machine's init to reap.
            self._holder.communicate(timeout=60)

    def run(self, *command, check=True, **variables):
        result = subprocess.run(
            self._enter(command), env=self._variables | variables, capture_output=True, text=True, timeout=60
        )
        assert result.returncode == 0 or not check, result.stderr
        return result.stdout

    def start(self, *command, **variables):
        return self._started.enter_context(Process(self._enter(command), env=self._variables | variables))

    def commands(self):
        """The command line of everything that runs here."""
        found = {}
        for process in psutil.process_iter(["cmdline"]):
            with contextlib.suppress(OSError):
                if Path(f"/proc/{process.pid}/ns/pid").samefile(f"/proc/{self.pid}/ns/pid"):
                    found[process.pid] = process.info["cmdline"]
        return found

    def _enter(self, command):
        return ["nsenter", f"--target={self.pid}", "--net", "--uts", "--mount", "--pid", *map(str, command)]


class Network(contextlib.ExitStack):
    """Inside its context the calling thread is on the bridge too."""

    def __init__(self, directory, **variables):
        super().__init__()
        self._variables = {"PATH": os.pathsep.join([str(Path(PD).parent), SEARCH_PATH])} | variables
        self._hosts = []
        self._names = directory / "hosts"
        self._lookup = directory / "nsswitch.conf"
        self._lookup.write_text("passwd: files\ngroup: files\nhosts: files\n")
        self.publish({})

    def __enter__(self):
        self._switch = self._make_host("switch")
        self._switch.run("ip", "link", "add", "eth0", "type", "bridge")
        self._bring_up(self._switch)

        self.callback(_join, self.enter_context(Path("/proc/thread-self/ns/net").open()))
        with Path(f"/proc/{self._switch.pid}/ns/net").open() as namespace:
            _join(namespace)
        return self

    def add_host(self, name):
        host = self._make_host(name)
        port = f"port{len(self._hosts)}"
        link = ["link", "add", port, "up", "master", "eth0", "type", "veth", "peer", "eth0", "netns", str(host.pid)]
        subprocess.run(["ip", *link], env=self._variables, check=True)
        self._bring_up(host)

        host.run("hostname", name)
        host.run("mount", "--bind", self._names, "/etc/hosts")
        host.run("mount", "--bind", self._lookup, "/etc/nsswitch.conf")
        return host

    def publish(self, names):
        """From now on each name stands for the addresses of its hosts."""
        lines = [f"{host.address} {name}\n" for name, hosts in names.items() for host in hosts]
        self._names.write_text("".join(["127.0.0.1 localhost\n", *lines]))

    def _make_host(self, name):
        self._hosts.append(Host(name, f"192.0.2.{len(self._hosts) + 1}", self._variables))
        self.callback(self._hosts[-1].close)
        return self._hosts[-1]

    def _bring_up(self, host):
        host.run("ip", "address", "add", f"{host.address}/24", "dev", "eth0")
        for interface in ("lo", "eth0"):
            host.run("ip", "link", "set", interface, "up")


def _join(namespace):
    assert ctypes.CDLL(None).setns(namespace.fileno(), CLONE_NEWNET) == 0
