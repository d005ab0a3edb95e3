"""Runs llguidance for one request, in a process of its own: a private worker.

A short grammar can overflow llguidance's stack, take all memory or compute for seconds, at compile time or at any later
token. A thread could not be stopped, and llguidance keeps the GIL while it consumes a token. A process can be paused or
killed, and its crash costs only its own request.

A private worker receives a grammar, and after that one token at a time. It replies to each with a HEADER and the next
mask, in which bit i stands for token i, or with a HEADER and an error's text.

Those messages are binary and do not use `wire.channel`, since a mask is tens of kilobytes and a step waits for one at
every token.
"""

import json
import re
import struct
import time
from collections.abc import Sequence
from multiprocessing.connection import Connection
from pathlib import Path

from llguidance import LLMatcher, LLTokenizer

from pd.files import read_text

MAX_MEMORY_BYTES = 2**30
STACK_BYTES = 2**20
"""Both are fixed, so that a grammar which exceeds one does so on every node."""

NUMBER = struct.Struct("<I")
HEADER = struct.Struct("<?d")
"""Whether the call succeeded, and the CPU seconds that the worker has used so far."""

_DIAGNOSTICS = re.compile(r"\n +\d+ \||<state>|<backtrace>|<grammar>")


def load_tokenizer(path: Path, vocabulary: int) -> LLTokenizer:
    """Loads a tokenizer.json for llguidance. Raises ValueError for one that it cannot read."""
    return LLTokenizer(read_text(path), n_vocab=vocabulary)


def mask_bytes(vocabulary: int) -> int:
    return -(-vocabulary // 8)


def pack_grammar(source: str, end_tokens: Sequence[int]) -> bytes:
    """Returns the message from which a worker makes a CompiledGrammar."""
    return f"{json.dumps(end_tokens)}\n{source}".encode()


class CompiledGrammar:
    """One request's llguidance matcher. Its masks allow the request's end tokens once the grammar is satisfied."""

    def __init__(self, tokenizer: LLTokenizer, message: bytes) -> None:
        end_tokens, source = message.decode().split("\n", 1)
        self._matcher = LLMatcher(tokenizer, source, log_level=0)
        self._end_tokens: list[int] = json.loads(end_tokens)
        self._tokenizers_end_tokens = tokenizer.eos_tokens  # llguidance guesses these, and may have the wrong ones.
        self._mask_bytes = mask_bytes(tokenizer.vocab_size)

    def advance(self, token: int) -> bytes | None:
        """Consumes a token, and returns the mask that follows it."""
        self._matcher.consume_token(token)
        return self.next_mask()

    def next_mask(self) -> bytes | None:
        """Returns the mask for the next token, or None if the grammar has failed."""
        bits = self._matcher.compute_bitmask()[: self._mask_bytes]
        if self._matcher.is_error():
            return None
        if not self._matcher.is_accepting():
            return bits
        mask = bytearray(bits)
        for token in self._tokenizers_end_tokens:
            mask[token // 8] &= ~(1 << token % 8)
        for token in self._end_tokens:
            mask[token // 8] |= 1 << token % 8
        return bytes(mask)

    def error(self) -> str:
        """Returns why the grammar has failed, without llguidance's diagnostics."""
        return " ".join(_DIAGNOSTICS.split(self._matcher.get_error())[0].split())[:300]


def serve_one(tokenizer: LLTokenizer, node: Connection) -> None:
    """Compiles the grammar that the node sends, and then replies to each token with the next mask."""
    grammar = CompiledGrammar(tokenizer, node.recv_bytes())
    mask = grammar.next_mask()
    while True:
        body = grammar.error().encode() if mask is None else mask
        node.send_bytes(HEADER.pack(mask is not None, time.process_time()) + body)
        mask = grammar.advance(*NUMBER.unpack(node.recv_bytes()))
