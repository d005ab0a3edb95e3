"""Ten minutes of load on two nodes in each pool, with a kill or a pause every 15 s."""

import itertools
import os
import random
import re
import signal
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.support.engines import load_model
from tests.support.processes import paused, serve, tokens_of, wait_until
from tests.support.traps import CheckedRequest

pytestmark = [pytest.mark.long, pytest.mark.timeout(1200)]

ROUNDS, ROUND_S = 40, 15
WARM_ROUNDS = 12  # Tombstones take two minutes to level off.
CLIENTS = 6

# decode-0 stays ready. It and prefill-0 live through it all, so a leak in either role would show.
FAULTS = [
    ("kill", "decode-1"),
    ("kill", "prefill-1"),
    *(("pause", name) for name in ("decode-1", "prefill-0", "prefill-1")),
]


def keep_asking(cluster, questions, seed, over):
    rng = random.Random(seed)
    outcomes = Counter()
    while not over.is_set():
        question = rng.choice(questions)
        with cluster.stream(question.prompt, **question.options) as stream:
            if rng.random() < 0.1:
                list(itertools.islice(stream, rng.choice((0, 1, 10))))
                outcomes["hung up"] += 1
            else:
                question.check(tokens_of(stream))
                outcomes["right"] += 1
    return outcomes


def disturb(cluster, rng):
    fault, name = rng.choice(FAULTS)
    [pid] = [
        node["pid"] for node in wait_until(lambda: len(cluster.nodes()) == 4 and cluster.nodes()) if node["id"] == name
    ]
    if fault == "kill":
        os.kill(pid, signal.SIGKILL)
    else:
        with paused(pid):
            time.sleep(rng.choice((1, 6, 13)))


def test_no_reply_is_wrong_or_fails_and_nothing_leaks(tiny):
    engine = load_model(tiny).engine
    rng = random.Random(0)
    over = threading.Event()
    questions = [CheckedRequest(engine, rng.choice((1, 30, 200)), temperature=rng.choice((0, 1))) for _ in range(300)]

    settings = {"prefill": 2, "decode": 2, "kv_tokens": 2048, "chunk_tokens": 32, "local_prefill_below": 0}
    with serve(tiny, **settings) as cluster, ThreadPoolExecutor(CLIENTS) as pool:
        parent = psutil.Process(cluster.process.popen.pid)
        mortal = {node["pid"] for node in cluster.nodes() if node["id"].endswith("-1")}
        survivors = [parent, *(child for child in parent.children() if child.pid not in mortal)]
        clients = [pool.submit(keep_asking, cluster, questions, seed, over) for seed in range(CLIENTS)]

        memory = []
        descriptors = []
        start = time.monotonic()
        try:
            for index in range(ROUNDS):
                memory.append([process.memory_info().rss >> 20 for process in survivors])
                descriptors.append([process.num_fds() for process in survivors])
                disturb(cluster, rng)
                time.sleep(max(0, start + (index + 1) * ROUND_S - time.monotonic()))
        finally:
            over.set()

        outcomes = sum((client.result() for client in clients), Counter())
        cluster.wait_until_idle()
        failed_attempts = len(re.findall(r"attempt \d+ of \S+ failed on ", cluster.process.log))

    print(outcomes, f"{failed_attempts} attempts failed", "MiB:", *memory, "descriptors:", *descriptors, sep="\n")
    assert failed_attempts > ROUNDS / 2
    assert outcomes["hung up"] > outcomes["right"] / 20 > 50
    for series, slack in ((memory, 8), (descriptors, 4)):
        early, late = (map(max, zip(*rows, strict=True)) for rows in (series[:WARM_ROUNDS], series[-WARM_ROUNDS:]))
        assert all(after <= before + slack for before, after in zip(early, late, strict=True))
