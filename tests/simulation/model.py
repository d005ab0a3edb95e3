"""A model whose next token depends on every byte of its cache. One token makes it raise, and one kills its node."""

import zlib

from wire.kv.layout import Layout, Plane
from wire.messages import Token

HEADS = 2
HEAD_BYTES = 2
RAISES, CRASHES = 254, 255


def layout(page_tokens, ranks=1):
    plane = Plane(name="keys", layers=(0,), dtype="uint8", heads=HEADS, head_bytes=HEAD_BYTES)
    return Layout(planes=(plane,), page_tokens=page_tokens, ranks=ranks)


def _cell(position, token, head):
    return bytes((token, position * HEADS + head))


def _next_token(cells):
    return zlib.crc32(b"".join(cells)) % RAISES


def answer(prompt, count):
    """Returns the right reply, worked out without a cache."""
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(_next_token(_cell(*pair, head) for head in range(HEADS) for pair in enumerate(tokens)))
    return tokens[len(prompt) :]


class Runner:
    """Runs a step for all of a node's ranks, each of which has a pool."""

    def __init__(self, pools, page_tokens):
        self._pools = pools
        self._page_tokens = page_tokens

    def __call__(self, batch):
        if any(RAISES in scheduled.tokens for scheduled in batch):
            raise ArithmeticError("planted")
        for scheduled in batch:
            for position, token in enumerate(scheduled.tokens, scheduled.start):
                for head in range(HEADS):
                    self._bytes_of(scheduled, position, head)[:] = _cell(position, token, head)
        return [Token(id=_next_token(self._read(scheduled)), logprob=0.0) for scheduled in batch if scheduled.samplings]

    def _read(self, scheduled):
        positions = range(scheduled.start + len(scheduled.tokens))
        return [self._bytes_of(scheduled, position, head) for head in range(HEADS) for position in positions]

    def _bytes_of(self, scheduled, position, head):
        held = HEADS // len(self._pools)
        rank, index = divmod(head, held)
        page, within = divmod(position, self._page_tokens)
        start = ((scheduled.pages[page] * held + index) * self._page_tokens + within) * HEAD_BYTES
        return self._pools[rank].data[start : start + HEAD_BYTES]
