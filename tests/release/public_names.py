"""Lists the names that users of an installed pd can see, by running it as they would.

To record the names of a release, run this with that release's `pd` command:

    python -m tests.release.public_names PATH/TO/pd > tests/release/COMMIT/public_names.json
"""

import contextlib
import json
import os
import re
import subprocess
import sys
import tempfile
import urllib.request
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from tests.support.checkpoints import save_tiny_llama
from tests.support.processes import fetch, serve, wait_until

COMMANDS = ("serve", "router", "prefill", "decode", "status", "probe", "drain", "launch", "bench")
STATUS_ROUTES = ("/health", "/live", "/capabilities", "/pool_status", "/ranks", "/tenancies", "/v1/models")


def command_names(pd, command):
    """Returns a command's flags, the choices of each flag, and its variables."""
    environment = os.environ | {"COLUMNS": "1000", "NO_COLOR": "1"}
    usage = subprocess.check_output([pd, command, "--help"], env=environment, text=True)
    names = set(re.findall(r"\bPD_\w+", usage))
    for line in re.findall(r"^  (-.*?)(?:  |$)", usage, re.MULTILINE):
        names.update(re.findall(r"--[\w-]+", line))
        if match := re.fullmatch(r"(--[\w-]+) \{?([\w-]+(?:[|,][\w-]+)+)\}?", line):
            names.update(f"{match[1]} {choice}" for choice in re.split("[|,]", match[2]))
    return names


def field_paths(value, path):
    """Returns the path of every field in a JSON value, such as `/pool_status.nodes[].role`."""
    if isinstance(value, dict):
        return {path}.union(*(field_paths(item, f"{path}.{key}") for key, item in value.items()))
    if isinstance(value, list):
        return {path}.union(*(field_paths(item, f"{path}[]") for item in value))
    return {path}


def status_fields(url):
    replies = {route: fetch(url + route) for route in STATUS_ROUTES if answers(url + route)}
    return set().union(*(field_paths(body, route) for route, (_, _, body) in replies.items()))


def answers(url):
    try:
        urllib.request.urlopen(url, timeout=120).close()
    except urllib.error.HTTPError as error:
        error.close()
        return False
    return True


def metric_names(url):
    """Returns pd's own metrics with their types, and each value of each label."""
    with urllib.request.urlopen(f"{url}/metrics", timeout=120) as response:
        families = list(text_string_to_metric_families(response.read().decode()))
    names = set()
    for family in families:
        if not family.name.startswith("pd_"):
            continue
        for sample in family.samples:
            names.add(f"{sample.name} {family.type}")
            names.update(f"{sample.name} {label}={value}" for label, value in sample.labels.items())
    return names


def api_names(url):
    """Returns the routes of the OpenAPI document, and the names of all fields of its schemas."""
    document = fetch(f"{url}/openapi.json")[2]
    routes = {f"{method.upper()} {path}" for path, methods in document["paths"].items() for method in methods}
    schemas = document["components"]["schemas"].values()
    return routes | {field for schema in schemas for field in schema.get("properties", ())}


def reply_fields(url):
    options = {"max_tokens": 4, "ignore_eos": True, "seed": 0}
    messages = [{"role": "user", "content": "Hello"}]
    bodies = {
        "/v1/completions": options | {"prompt": list(range(10, 110)), "logprobs": 0},
        "/v1/chat/completions": options | {"messages": messages, "logprobs": True, "top_logprobs": 1},
        "/tokenize": {"prompt": "Hello", "return_token_strs": True},
        "/detokenize": {"tokens": [10]},
    }
    paths = field_paths(fetch(f"{url}/v1/completions", {})[2], "a refusal")
    for route, body in bodies.items():
        status, _, reply = fetch(url + route, body)
        assert status == 200, reply
        paths |= field_paths(reply, route)
    return {path for path in paths if ".top_logprobs[]." not in path or "chat" in path}  # Those keys are tokens.


def public_names(pd, model):
    """Returns the sorted names of each kind."""
    names = {f"pd {command}": command_names(pd, command) for command in COMMANDS}
    # Two features are on, so that their counters appear.
    variables = os.environ | {"PD_OFFLOAD": "true", "PD_OFFLOAD_DISK_GIB": "0", "PD_SPECULATE": "ngram"}
    with serve(model, (pd,), {"env": variables}, kv_tokens=1024, local_prefill_below=0, transport="tcp") as cluster:
        names["OpenAPI"] = api_names(cluster.url)
        names["replies"] = reply_fields(cluster.url)
        wait_until(lambda: cluster.total("kv_bytes_received") and cluster.total("tokens_generated") == 8)
        urls = {"router": cluster.url} | {node["role"]: node["url"] for node in cluster.nodes()}
        for role, url in urls.items():
            names[f"{role} status"] = status_fields(url)
            names[f"{role} metrics"] = metric_names(url)
    return {kind: sorted(each) for kind, each in names.items()}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory, contextlib.redirect_stdout(sys.stderr):
        recorded = public_names(sys.argv[1], save_tiny_llama(Path(directory)))
    print(json.dumps(recorded, indent=1))
