"""Validates an external engine's KV: the node prefills the same prompt itself, and compares the two up to rounding.

A router asks for this once before it gives requests to a vLLM prefill node. Checksums show only that the bytes arrived;
this shows that they are in the right order and from the right model. The protocol and the logs call it a *check*.

Validation needs a second copy of the prompt's KV. The received copy cannot be preempted, so waiting for more pages
could deadlock. If the pool is full, the validation fails and the router retries.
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
"""The largest error that passes, relative to how far tokens lie from their mean. Misplaced values give about 1.4."""

ROUNDING_ERROR = 2**-6
"""The error that always passes, relative to the values' own size. A large bias can make that exceed their spread."""

Floats = NDArray[np.float32]


def read_pages(memory: Memory, layout: Layout, pages: tuple[int, ...]) -> NDArray[np.uint8]:
    """Returns a copy of these pages in host memory, as [pages, bytes]."""
    ranges = Ranges(np.array(pages) * layout.page_bytes, np.full(len(pages), layout.page_bytes))
    if isinstance(memory, DevicePool):
        staging = memory.new_staging_buffer()
        pieces = []
        for part in ranges.split(staging.size):
            staging.copy_from_pool(part)
            pieces.append(staging.bytes[: part.size].copy())
    else:
        assert isinstance(memory, HostBytes)
        pieces = [memory.bytes[piece] for piece in ranges.slices()]
    return np.concatenate(pieces).reshape(len(pages), -1)


def compare_kv(layout: Layout, rank: int, tokens: int, theirs: NDArray[np.uint8], own: NDArray[np.uint8]) -> str | None:
    """Compares two copies of one rank's KV, and describes the first difference that rounding cannot explain, if any.

    Rounding errors grow from layer to layer, and may send a token to other experts, so each head is judged by its mean
    error over all tokens. The first layer has no such history, so there each token is also judged alone.
    """
    for plane in layout.planes:
        found = _plane_values(layout, plane, theirs)[:, :, :tokens]
        expected = _plane_values(layout, plane, own)[:, :, :tokens]
        with np.errstate(all="ignore"):
            squared_errors = np.square(found - expected).sum(-1) / np.square(_error_scale(expected))
        heads = plane.heads_on(rank, layout.ranks)

        by_head = np.sqrt(squared_errors.mean(-1))  # [layers, heads]
        by_token = np.sqrt(squared_errors[0])  # [heads, tokens], of the first layer
        # The comparisons are negated so that NaN fails too.
        for layer, head in np.argwhere(~(by_head <= MAX_RELATIVE_ERROR)):
            return _describe(plane, layer, f"head {heads[head]}", by_head[layer, head])
        for head, token in np.argwhere(~(by_token <= MAX_RELATIVE_ERROR)):
            return _describe(plane, 0, f"head {heads[head]}, token {token}", by_token[head, token])
    return None


def _plane_values(layout: Layout, plane: Plane, pages: NDArray[np.uint8]) -> Floats:
    """Returns one plane of the pages as float32, in the shape [layers, heads, tokens, head size]."""
    start = layout.plane_offset(plane)
    layers = len(plane.layers)
    stored = pages[:, start : start + layers * layout.layer_stride(plane)]
    # A bfloat16 is the upper half of a float32.
    words = stored.view("<u2").astype("<u4") << 16 if plane.dtype == "bfloat16" else stored

    heads = len(plane.heads_on(0, layout.ranks))
    numbers: Floats = words.view(np.float32).reshape(len(pages), layers, heads, layout.page_tokens, -1)
    return numbers.transpose(1, 2, 0, 3, 4).reshape(layers, heads, len(pages) * layout.page_tokens, -1)


def _error_scale(expected: Floats) -> Floats:
    """Returns the size that each head's errors are measured against, as [layers, heads, 1].

    That is the spread of its tokens around their mean, but never so little that rounding alone would exceed the limit.
    """

    def rms_length(vectors: Floats) -> Floats:
        return np.asarray(np.sqrt(np.square(vectors).sum(-1).mean(-1, keepdims=True)), np.float32)

    spread = rms_length(expected - expected.mean(2, keepdims=True))
    floor = rms_length(expected) * ROUNDING_ERROR / MAX_RELATIVE_ERROR
    return np.maximum(np.maximum(spread, floor), 1e-12, dtype=np.float32)


def _describe(plane: Plane, layer: int, where: str, error: float) -> str:
    place = f"the {plane.name} of layer {plane.layers[layer]}, {where}"
    return f"{place}, are off by {error:.0%}, and rounding explains at most {MAX_RELATIVE_ERROR:.0%}"


@dataclass
class PendingValidation:
    """A validation in progress: the sequence whose KV was received, and the node's own copy of it."""

    received: Sequence  # It is never submitted, so its pages enter no cache.
    own: Sequence
    is_comparing: bool = False
    mismatches: list[str | None] = field(default_factory=list)  # one for each rank that has replied


class KVValidator:
    """Prefills the node's own copy of each prompt that is being validated, and has the ranks compare the two.

    `on_result` gets each validation's result, and must then call `end` for it.
    """

    def __init__(
        self, loaded: LoadedEngine, ranks: Collection[RankHandler], on_result: Callable[[Checked | Failed], None]
    ) -> None:
        self._loaded = loaded
        self._engine = loaded.engine
        self._ranks = ranks
        self._on_result = on_result
        self._pending: dict[AttemptId, PendingValidation] = {}

    @property
    def is_supported(self) -> bool:
        """True if this node's KV can be compared: it is in bfloat16 or float32, and has no recurrent state."""
        return all(plane.dtype in COMPARABLE_DTYPES and plane.per == "token" for plane in self._loaded.layout.planes)

    def begin(self, received: Sequence) -> None:
        """Starts to prefill the node's own copy of a sequence whose KV has been received."""
        tokens = received.tokens[:-1]
        own = Sequence(received.attempt, tokens, len(tokens), sampling=None, salt=secrets.token_bytes(16))
        if self._engine.allocate(own):
            self._pending[received.attempt] = PendingValidation(received, own)
            self._engine.submit(own)
        else:
            self._fail_for_lack_of_pages(received.attempt)

    def end(self, attempt: AttemptId) -> None:
        """Frees the node's own copy, if the attempt is being validated."""
        if validation := self._pending.pop(attempt, None):
            self._engine.abort(validation.own)

    def on_step(self) -> None:
        """Compares each copy whose prefill has finished, and fails each one that was preempted."""
        for attempt, validation in list(self._pending.items()):
            if not validation.own.pages:
                self._fail_for_lack_of_pages(attempt)
            elif not validation.own.num_uncomputed_tokens and not validation.is_comparing:
                self._compare(validation)

    def _fail_for_lack_of_pages(self, attempt: AttemptId) -> None:
        self._on_result(Failed(attempt=attempt, detail="the pool is too full for a check", retry=True))

    def _compare(self, validation: PendingValidation) -> None:
        """Asks every rank to compare its heads of the two copies."""
        validation.is_comparing = True
        tokens = len(validation.own.tokens)
        theirs = self._loaded.page_table(validation.received, 0, tokens).pages
        own = self._loaded.page_table(validation.own, 0, tokens).pages
        for rank in self._ranks:
            rank.submit(Compare(tokens=tokens, theirs=theirs, own=own), partial(self._on_compared, validation))

    def _on_compared(self, validation: PendingValidation, reply: Compared | Finished) -> None:
        """Collects one rank's result. It is ignored if the pages have meanwhile gone to other sequences."""
        attempt = validation.own.attempt
        if self._pending.get(attempt) is not validation or not validation.own.pages:
            return
        if isinstance(reply, Finished):
            self._on_result(Failed(attempt=attempt, detail=f"the KV could not be compared: {reply.error}", retry=True))
            return
        validation.mismatches.append(reply.mismatch)
        if len(validation.mismatches) == len(self._ranks):
            # The minimum does not depend on the order in which the ranks reply.
            mismatch = min(filter(None, validation.mismatches), default=None)
            self._on_result(Checked(attempt=attempt, mismatch=mismatch))
