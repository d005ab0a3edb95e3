"""Runs a cluster of separate processes, whose threads can be held at fault points.

tests/support/hooks/sitecustomize.py is the other end, and lists the traps' names.
"""

import contextlib
import itertools
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.support.checkpoints import random_prompt
from tests.support.engines import load_model, run, sequence
from tests.support.processes import fetch, node, router, wait_until

CRASHES, RAISES, RAISES_ON_RANK_1 = ([7, 7, 7, 7, last] for last in (1, 2, 3))
"""A prompt that starts so aborts its node, raises in the model, or raises on rank 1 alone between two collectives."""

PROMPT_TOKENS, CHUNK, REPLY = 100, 32, 20
_seeds = itertools.count(1)


def trap_environment(directory):
    """Returns the environment in which a process installs the fault handlers, and looks for traps in this directory."""
    paths = Path(__file__).with_name("hooks"), Path(__file__).parents[2]
    return os.environ | {"TRAPS": str(directory), "PYTHONPATH": os.pathsep.join(map(str, paths))}


class Trap:
    """Holds the first thread of any node that reaches it, until `release`."""

    def __init__(self, directory, name):
        self._directory = directory
        self._name = name
        (directory / name).touch()

    def wait(self):
        """Waits until the trap holds a thread, and returns the id of that thread's process."""
        [self._held] = wait_until(lambda: list(self._directory.glob(f"{self._name}.*")))
        return int(self._held.suffix[1:])

    def release(self):
        self._held.unlink()


class CheckedRequest:
    """A request with a new prompt. Its right answer comes from an engine in this process."""

    def __init__(self, engine, max_tokens=REPLY, **sampling):
        self.seed = next(_seeds)
        self.prompt = random_prompt(PROMPT_TOKENS, f"question {self.seed}")
        self.options = {"max_tokens": max_tokens, "seed": self.seed} | sampling
        [self._expected] = run(engine, [sequence(self.prompt, **self.options)])

    def check(self, tokens):
        assert [(each.id, each.logprob) for each in tokens] == [(each.id, each.logprob) for each in self._expected]

    def ask(self, cluster):
        self.check(cluster.complete(self.prompt, **self.options))


class Rig:
    """A router, and nodes that a test starts, kills and traps by name."""

    def __init__(self, stack, model, directory, router_settings, node_settings):
        self.cluster = stack.enter_context(router(model, **{"local_prefill_below": 0} | router_settings))
        self.processes = {}  # by name
        self._stack = stack
        self._model = model
        self._directory = directory
        self._settings = {"chunk_tokens": CHUNK} | node_settings
        self._engine = load_model(model).engine
        self._clients = ThreadPoolExecutor(16)

    def start(self, *names, **settings):
        """Starts nodes, and waits until they join. Each name starts with its role. A running node is left alone."""
        for name in names:
            if name not in self.processes or self.processes[name].popen.poll() is not None:
                own = {"node_id": name, "router": self.cluster.control} | self._settings | settings
                process = node(
                    name.partition("-")[0], self._model, own.pop("router"), trap_environment(self._directory), **own
                )
                self.processes[name] = self._stack.enter_context(process)
        pids = {self.processes[name].popen.pid for name in names}
        wait_until(lambda: pids <= {each["pid"] for each in self.cluster.nodes()}, 240)

    def name_of(self, pid):
        return next(name for name, process in self.processes.items() if process.popen.pid == pid)

    def kill(self, name):
        self.processes[name].popen.kill()
        self.processes[name].popen.wait()

    def swap(self, old, new, **settings):
        self.kill(old)
        self.start(new, **settings)
        wait_until(lambda: self.status_of(old)["state"] == "lost")

    def status_of(self, name):
        return next(each for each in self.cluster.status()["nodes"] if each["id"] == name)

    def rank_pids(self, name):
        return [rank["pid"] for rank in fetch(f"{self.status_of(name)['url']}/ranks")[2]["ranks"]]

    def trap(self, name):
        return Trap(self._directory, name)

    def question(self, **options):
        return CheckedRequest(self._engine, **options)

    def ask(self, **options):
        """Sends a new request in the background, and returns a future that fails unless the reply is right."""
        return self.in_background(self.question(**options).ask, self.cluster)

    def in_background(self, function, *arguments):
        return self._clients.submit(function, *arguments)


@contextlib.contextmanager
def rig(model, directory, *names, router_settings=None, **node_settings):
    with contextlib.ExitStack() as stack:
        made = Rig(stack, model, directory, router_settings or {}, node_settings)
        made.start(*names)
        yield made
