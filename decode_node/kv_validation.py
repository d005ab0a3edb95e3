"""Whether another engine's KV is this node's own, but for rounding.

Computes a prompt whose KV has come from another engine, and compares the two.

What has come cannot be preempted, so to wait for pages beside it could be to wait for ever. A check gives up instead.
"""

import secrets
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from functools import partial

import numpy as np
from numpy.typing import NDArray

from pd.core.sequence import Sequence
from pd.distributed.channel import RankHandler
from pd.distributed.messages import Finished
from pd.distributed.transfer_messages import Compare, Compared
from pd.node.role import LoadedEngine
from wire.kv.layout import Layout, Plane
from wire.kv.memory import DevicePool, HostBytes, Memory
from wire.kv.plan import Ranges
from wire.messages import AttemptId, Checked, Failed

COMPARABLE_DTYPES = ("bfloat16", "float32")

MAX_RELATIVE_ERROR = 0.25
"""As a share of how far tokens lie from their mean. Misplaced numbers come to about 1.4."""

ROUNDING = 2**-6
"""Of the numbers' own size, which a large bias can make far more than their spread."""

Floats = NDArray[np.float32]


def read_pages(memory: Memory, layout: Layout, pages: tuple[int, ...]) -> NDArray[np.uint8]:
    """[pages, bytes]"""
    ranges = Ranges(np.array(pages) * layout.page_bytes, np.full(len(pages), layout.page_bytes))
    if isinstance(memory, DevicePool):
        stage, pieces = memory.new_staging_buffer(), []
        for part in ranges.split(stage.size):
            stage.copy_from_pool(part)
            pieces.append(stage.bytes[: part.size].copy())
    else:
        assert isinstance(memory, HostBytes)
        pieces = [memory.bytes[piece] for piece in ranges.slices()]
    return np.concatenate(pieces).reshape(len(pages), -1)


def compare_kv(layout: Layout, rank: int, tokens: int, theirs: NDArray[np.uint8], own: NDArray[np.uint8]) -> str | None:
    """Of two sets of a rank's pages.

    Rounding grows from layer to layer, and may send a token to other experts, so a head is judged over all tokens.
    The first layer has no such past, and there each token is judged by itself.
    """
    for plane in layout.planes:
        found, expected = (_numbers(layout, plane, pages)[:, :, :tokens] for pages in (theirs, own))
        with np.errstate(all="ignore"):
            errors = np.square(found - expected).sum(-1) / np.square(_scale(expected))
        heads = plane.heads_on(rank, layout.ranks)

        by_head, by_token = np.sqrt(errors.mean(-1)), np.sqrt(errors[0])
        for layer, head in np.argwhere(~(by_head <= MAX_RELATIVE_ERROR)):
            return _describe(plane, layer, f"head {heads[head]}", by_head[layer, head])
        for head, token in np.argwhere(~(by_token <= MAX_RELATIVE_ERROR)):
            return _describe(plane, 0, f"head {heads[head]}, token {token}", by_token[head, token])
    return None


def _numbers(layout: Layout, plane: Plane, pages: NDArray[np.uint8]) -> Floats:
    """[layers, heads, tokens, size]"""
    start, layers = layout.plane_offset(plane), len(plane.layers)
    stored = pages[:, start : start + layers * layout.layer_stride(plane)]
    words = stored.view("<u2").astype("<u4") << 16 if plane.dtype == "bfloat16" else stored

    heads = len(plane.heads_on(0, layout.ranks))
    numbers: Floats = words.view(np.float32).reshape(len(pages), layers, heads, layout.page_tokens, -1)
    return numbers.transpose(1, 2, 0, 3, 4).reshape(layers, heads, len(pages) * layout.page_tokens, -1)


def _scale(expected: Floats) -> Floats:
    """[layers, heads, 1]"""

    def length(vectors: Floats) -> Floats:
        return np.asarray(np.sqrt(np.square(vectors).sum(-1).mean(-1, keepdims=True)), np.float32)

    spread = length(expected - expected.mean(2, keepdims=True))
    return np.maximum(np.maximum(spread, length(expected) * ROUNDING / MAX_RELATIVE_ERROR), 1e-12, dtype=np.float32)


def _describe(plane: Plane, layer: int, where: str, error: float) -> str:
    place = f"the {plane.name} of layer {plane.layers[layer]}, {where}"
    return f"{place}, are off by {error:.0%}, and rounding explains at most {MAX_RELATIVE_ERROR:.0%}"


@dataclass
class PendingValidation:
    received: Sequence  # It is never submitted, so its pages enter no cache.
    own: Sequence
    is_comparing: bool = False
    mismatches: list[str | None] = field(default_factory=list)  # of the ranks that have answered


class KVValidator:
    def __init__(
        self, parts: LoadedEngine, ranks: Collection[RankHandler], conclude: Callable[[Checked | Failed], None]
    ) -> None:
        """Whoever is told a conclusion ends that examination."""
        self._parts = parts
        self._engine = parts.engine
        self._ranks = ranks
        self._conclude = conclude
        self._open: dict[AttemptId, PendingValidation] = {}

    @property
    def is_able(self) -> bool:
        return all(plane.dtype in COMPARABLE_DTYPES and plane.per == "token" for plane in self._parts.layout.planes)

    def begin(self, received: Sequence) -> None:
        tokens = received.tokens[:-1]
        own = Sequence(received.attempt, tokens, len(tokens), sampling=None, salt=secrets.token_bytes(16))
        if self._engine.allocate(own):
            self._open[received.attempt] = PendingValidation(received, own)
            self._engine.submit(own)
        else:
            self._give_up(received.attempt)

    def end(self, attempt: AttemptId) -> None:
        if examination := self._open.pop(attempt, None):
            self._engine.abort(examination.own)

    def stepped(self) -> None:
        for attempt, examination in list(self._open.items()):
            if not examination.own.pages:
                self._give_up(attempt)
            elif not examination.own.num_uncomputed_tokens and not examination.is_comparing:
                self._compare(examination)

    def _give_up(self, attempt: AttemptId) -> None:
        self._conclude(Failed(attempt=attempt, detail="the pool is too full for a check", retry=True))

    def _compare(self, examination: PendingValidation) -> None:
        tokens, examination.is_comparing = len(examination.own.tokens), True
        theirs, own = (
            self._parts.page_table(each, 0, tokens).pages for each in (examination.received, examination.own)
        )
        for rank in self._ranks:
            rank.submit(Compare(tokens=tokens, theirs=theirs, own=own), partial(self._hear, examination))

    def _hear(self, examination: PendingValidation, answer: Compared | Finished) -> None:
        """An answer counts for nothing if the pages have gone to others meanwhile."""
        attempt, found = examination.own.attempt, examination.mismatches
        if self._open.get(attempt) is not examination or not examination.own.pages:
            return
        if isinstance(answer, Finished):
            self._conclude(Failed(attempt=attempt, detail=f"the KV could not be compared: {answer.error}", retry=True))
            return
        found.append(answer.mismatch)
        if len(found) == len(self._ranks):
            self._conclude(Checked(attempt=attempt, mismatch=min(filter(None, found), default=None)))
