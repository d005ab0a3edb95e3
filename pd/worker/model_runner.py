"""Runs the model's part of a step: from the scheduled sequences to their sampled tokens.

1. One forward pass computes all tokens of the batch, prefill chunks and decodes alike, and writes their KV. If nothing
   is sampled, as for a chunk in the middle of a prompt, the pass computes only what the KV needs, and the step ends.
2. The LM head computes logits only for the tokens that are sampled from, in slices as large as its buffer.
3. The logits processors change a copy of those logits, and the device samples. Logprobs come from the original.
4. With overlap scheduling, the next step's forward pass is launched now. The device replaces its placeholder tokens
   with the ids of stage 3, so the host need not have read them.
5. The host reads the sampled tokens back. On a GPU, this is where it waits.

With speculative decoding, `verify` runs stages 1 and 2 for every token, and leaves the sampling to its caller.
"""

import contextlib
from collections.abc import Iterator
from itertools import accumulate

import numpy as np
from torch import Tensor

from pd.backends.device import Device, SamplerOutput
from pd.core.batch import ScheduledSequence
from pd.core.engine import SampleFn
from pd.core.sampling import SampleRequest
from pd.worker.executor import Executor
from pd.worker.logits_processors import LogitsProcessors
from wire.messages import Token


class ModelRunner:
    """Runs steps on rank 0. A result of None in place of a token means that the logits were NaN."""

    def __init__(self, executor: Executor, device: Device, sampled_tokens: Tensor) -> None:
        """`sampled_tokens` is the executor's buffer from which placeholders are filled."""
        self._executor = executor
        self._device = device
        self._sampled_tokens = sampled_tokens
        self._logits_processors = LogitsProcessors(device, len(sampled_tokens))
        self._is_forward_launched = False  # True if the previous step has launched the coming step's forward pass

    def __call__(self, batch: list[ScheduledSequence]) -> list[Token | None]:
        """Runs one step, and returns a token for each of the batch's samplings, in order."""
        return self.overlap([], batch)

    def overlap(self, next_batch: list[ScheduledSequence], batch: list[ScheduledSequence]) -> list[Token | None]:
        """Runs one step, and launches the next step's forward pass before it waits for this one's tokens.

        With an empty `next_batch`, this is an ordinary step. Otherwise both steps must sample.
        """
        with self._synchronize_on_error():
            outputs = self._launch(batch)
            if next_batch:
                self._launch_next_forward(next_batch, outputs[0].ids)
            return [token for output in outputs for token in output.read()]

    def verify(self, batch: list[ScheduledSequence]) -> SampleFn:
        """Computes the logits of every token, and returns a function that samples from them until the next pass."""
        with self._synchronize_on_error():
            self._executor.forward(batch, kv_only=False)
            logits = self._executor.logits(list(range(sum(len(sequence.tokens) for sequence in batch))))

        def sample(requests: list[SampleRequest]) -> list[Token | None]:
            rows = [request.row for request in requests]
            with self._synchronize_on_error():
                selected = logits if len(rows) == len(logits) else logits[self._device.upload(np.array(rows))]
                return self._sample(selected, requests).read()

        return sample

    @contextlib.contextmanager
    def _synchronize_on_error(self) -> Iterator[None]:
        """Waits for the device after an error, so that no kernel is left that could touch the batch's pages."""
        try:
            yield
        except Exception:
            self._is_forward_launched = False
            self._device.synchronize()
            raise

    def _launch(self, batch: list[ScheduledSequence]) -> list[SamplerOutput]:
        first_rows = accumulate((len(sequence.tokens) for sequence in batch), initial=0)
        requests = [  # A prompt logprob has a target token, and no logits processors apply to it.
            SampleRequest(first + index, sampling, sequence.logits_context if sampling.target_token is None else None)
            for sequence, first in zip(batch, first_rows, strict=False)
            for index, sampling in sequence.samplings.items()
        ]
        if not self._is_forward_launched:
            self._executor.forward(batch, kv_only=not requests)
        self._is_forward_launched = False

        max_rows = len(self._sampled_tokens)
        slices = (requests[first : first + max_rows] for first in range(0, len(requests), max_rows))
        return [self._sample(self._executor.logits([request.row for request in part]), part) for part in slices]

    def _launch_next_forward(self, batch: list[ScheduledSequence], sampled_ids: Tensor) -> None:
        with contextlib.suppress(Exception):  # The error belongs to the next step, which starts afresh and meets it.
            self._sampled_tokens[: len(sampled_ids)] = sampled_ids
            self._executor.forward(batch, kv_only=False)
            self._is_forward_launched = True

    def _sample(self, logits: Tensor, requests: list[SampleRequest]) -> SamplerOutput:
        contexts = {index: request.context for index, request in enumerate(requests) if request.context is not None}
        processed = self._logits_processors.apply(logits, contexts)
        return self._device.sample(logits, [request.sampling for request in requests], processed)
