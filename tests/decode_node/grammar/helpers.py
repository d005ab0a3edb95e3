"""Grammars for the tests, and ways to look at masks and workers."""

import numpy as np
import psutil

END, THINK, END_THINK = 381, 382, 383
AMBIGUOUS = "start: e\ne: e e | /[a-z ]/"
SLOW_AFTER_A = 'start: "b" | "a" q{100000}\nq: /x{10000}/'
"""After an "a", llguidance spells out the 10⁹ bytes that must follow, until memory runs out."""

NEVER_COMPILES = "start: /" + "a?" * 100_000 + "/"


def workers(pool):
    return psutil.Process(pool._server.pid).children(recursive=True)


def ids(mask):
    return set(np.flatnonzero(np.unpackbits(mask, bitorder="little")).tolist())


def llguidances_ids(matcher):
    return set(np.flatnonzero(np.frombuffer(matcher.compute_logit_bias(), np.uint8)).tolist())


def spelled(tokenizer, text):
    return [token for letter in text for token in tokenizer.tokenize_str(letter)]
