"""Starts real processes through the `pd` command, and talks to them as a client."""

import contextlib
import http.client
import json
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from pathlib import Path

import openai
import psutil
from prometheus_client.parser import text_string_to_metric_families

from wire.messages import Token

PD = str(Path(sys.executable).with_name("pd"))
START_WAIT_S = 240


def wait_until(condition, timeout_s=30):
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition did not come true in time"
        time.sleep(0.02)
    return result


def has_ended(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    return True


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def fetch(url, body=None):
    """Returns the status, headers and JSON of a GET, or of a POST if there is a body."""
    data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
    try:
        response = urllib.request.urlopen(url, data, timeout=120)
    except urllib.error.HTTPError as error:
        response = error
    with response:
        return response.status, response.headers, json.load(response)


def scrape(url):
    """Returns each metric sample's value, by its name and its labels' values."""
    with urllib.request.urlopen(f"{url}/metrics", timeout=120) as response:
        families = text_string_to_metric_families(response.read().decode())
    return {(each.name, *each.labels.values()): each.value for family in families for each in family.samples}


def flags(settings):
    return [text for name, value in settings.items() for text in (f"--{name.replace('_', '-')}", str(value))]


class Process:
    """A process whose output goes to a log. Leaving the context kills it, and asserts that it logged no traceback."""

    may_show_tracebacks = False

    def __init__(self, command, **options):
        self._log = tempfile.NamedTemporaryFile("a")  # noqa: SIM115
        self.popen = subprocess.Popen(list(map(str, command)), stdout=self._log, stderr=self._log, **options)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.popen.kill()
        self.popen.wait()
        log = self.log
        self._log.close()
        print(log)
        assert self.may_show_tracebacks or "Traceback" not in log

    @property
    def log(self):
        return Path(self._log.name).read_text()

    def expect(self, pattern):
        """Waits until the log matches a pattern, and returns the match."""

        def found():
            ended = self.popen.poll() is not None
            match = re.search(pattern, self.log)
            assert match or not ended, self.log
            return match

        return wait_until(found, START_WAIT_S)


def error_line(*arguments, **options):
    """Runs a `pd` command that must fail, and returns its one line of error."""
    result = subprocess.run([PD, *map(str, arguments)], capture_output=True, text=True, timeout=240, **options)
    assert result.returncode != 0
    [line] = result.stderr.splitlines()
    assert line.startswith("pd: error: ")
    return line


class Cluster:
    """A client of a running router."""

    def __init__(self, url, model, process=None):
        self.url = url
        self.model = str(model)
        self.process = process
        self.client = openai.OpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0, timeout=120)

    def status(self):
        return fetch(f"{self.url}/pool_status")[2]

    def nodes(self, role=None):
        return [node for node in self.status()["nodes"] if role in (None, node["role"]) and node["state"] == "ready"]

    def total(self, counter, role=None):
        return sum(node[counter] for node in self.nodes(role))

    def wait_until_idle(self):
        def idle():
            status = self.status()
            return not status["queued"] and not any(node["requests"] or node["pages_held"] for node in status["nodes"])

        wait_until(idle)

    def stream(self, prompt, max_tokens=8, top_k=0, ignore_eos=True, salt=None, **options):
        extra = {"ignore_eos": ignore_eos, "return_tokens_as_token_ids": True, "top_k": top_k}
        extra |= {"cache_salt": salt} if salt else {}
        options = {"seed": 1, "logprobs": 3} | options
        return self.client.completions.create(
            model=self.model, prompt=prompt, max_tokens=max_tokens, stream=True, extra_body=extra, **options
        )

    def complete(self, prompt, max_tokens=8, **options):
        return tokens_of(self.stream(prompt, max_tokens, **options))


def tokens_of(chunks):
    def number(name):
        return int(name.removeprefix("token_id:"))

    return [
        Token(id=number(name), logprob=logprob, top=tuple((number(other), value) for other, value in top.items()))
        for logprobs in (chunk.choices[0].logprobs for chunk in chunks)
        for name, logprob, top in zip(logprobs.tokens, logprobs.token_logprobs, logprobs.top_logprobs, strict=True)
    ]


@contextlib.contextmanager
def serve(model, command=(PD,), options=None, **settings):
    with Process([*command, "serve", model, *flags({"port": 0} | settings)], **options or {}) as process:
        yield Cluster(process.expect(r"ready at (\S+)/v1")[1], model, process)


@contextlib.contextmanager
def router(model, options=None, **settings):
    with Process([PD, "router", model, *flags({"port": 0, "control_port": 0} | settings)], **options or {}) as process:
        url, control = process.expect(r"listening on (\S+); nodes join at (\S+)\n").groups()
        cluster = Cluster(url, model, process)
        cluster.control = control
        yield cluster


def node(role, model, control, variables=None, **settings):
    return Process(
        [PD, role, model, *flags({"router": control, "kv_tokens": 8192, "threads": 1} | settings)], env=variables
    )


@contextlib.contextmanager
def paused(pid):
    os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGCONT)


@contextlib.contextmanager
def open_request(cluster, path="/v1/completions", **body):
    """Sends a completion request whose client hangs up when the context ends."""
    with contextlib.closing(http.client.HTTPConnection(cluster.url.removeprefix("http://"), timeout=120)) as connection:
        connection.request("POST", path, json.dumps({"ignore_eos": True} | body))
        yield connection
