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
    """Worked out with no cache."""
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(_next_token(_cell(*pair, head) for head in range(HEADS) for pair in enumerate(tokens)))
    return tokens[len(prompt) :]


class Runner:
    """Of all a node's ranks, each of which has a pool."""

    def __init__(self, pools, page_tokens):
        self._pools = pools
        self._page_tokens = page_tokens

    def __call__(self, work):
        if any(RAISES in piece.tokens for piece in work):
            raise ArithmeticError("planted")
        for piece in work:
            for position, token in enumerate(piece.tokens, piece.start):
                for head in range(HEADS):
                    self._place(piece, position, head)[:] = _cell(position, token, head)
        return [Token(id=_next_token(self._read(piece)), logprob=0.0) for piece in work if piece.samplings]

    def _read(self, piece):
        positions = range(piece.start + len(piece.tokens))
        return [self._place(piece, position, head) for head in range(HEADS) for position in positions]

    def _place(self, piece, position, head):
        held = HEADS // len(self._pools)
        rank, index = divmod(head, held)
        page, within = divmod(position, self._page_tokens)
        start = ((piece.pages[page] * held + index) * self._page_tokens + within) * HEAD_BYTES
        return self._pools[rank].data[start : start + HEAD_BYTES]
