"""Runs the model's part of a step: from the scheduled sequences to their sampled tokens.

1. One forward pass computes all tokens of the batch, prefill chunks and decodes alike, and writes their KV. If nothing
   is sampled, as for a chunk in the middle of a prompt, the pass computes only what the KV needs, and the step ends.
2. The LM head computes logits only for the tokens that are sampled from, in slices as large as its buffer.
3. The logits processors change a copy of those logits, and the device samples. Logprobs come from the original.
4. With overlap scheduling, the next step's forward pass is launched now. The device replaces its placeholder tokens
   with the ids of stage 3, so the host need not have read them.
5. The host reads the sampled tokens back. On a GPU, this is where it waits, for the pass itself if nothing is sampled.

With speculative decoding, `verify` runs stages 1 and 2 for every token, and leaves the sampling to its caller.
"""

import contextlib
from collections.abc import Iterator

import numpy as np
from torch import Tensor

from pd.backends.device import Device, SamplerOutput
from pd.core.batch import ScheduledSequence
from pd.core.engine import SampleFn
from pd.core.sampling import LogitsContext, RowSampling, SampleRequest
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
        """Runs one step, and launches the next step's forward pass before it waits for this one to end.

        With an empty `next_batch`, this is an ordinary step.
        """
        with self._synchronize_on_error():
            outputs = self._launch(batch)
            if next_batch:
                self._keep_sampled(outputs)
                self._launch_next_forward(next_batch)
            if not outputs:
                self._wait_for_pass()
            return [token for output in outputs for token in output.read()]

    def verify(self, batch: list[ScheduledSequence]) -> SampleFn:
        """Computes the logits of every token, and returns a function that samples from them until the next pass."""
        with self._synchronize_on_error():
            self._executor.forward(batch, kv_only=False)
            logits = self._executor.logits(list(range(sum(len(sequence.tokens) for sequence in batch))))

        def sample(requests: list[SampleRequest]) -> list[Token | None]:
            rows = [request.row for request in requests]
            with self._synchronize_on_error():
                if not rows:
                    self._wait_for_pass()
                    return []
                selected = logits if len(rows) == len(logits) else logits[self._device.upload(np.array(rows))]
                return self._sample_requests(selected, requests)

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
        """Launches the forward pass, unless the previous step has, and then the LM head and the sampler."""
        rows: list[int] = []
        samplings: list[RowSampling] = []
        contexts: list[LogitsContext | None] = []
        first_row = 0
        for entry in batch:
            for index, sampling in entry.samplings.items():
                rows.append(first_row + index)
                samplings.append(sampling)
                # A prompt logprob has a target token, and no logits processors apply to it.
                contexts.append(entry.logits_context if sampling.target_token is None else None)
            first_row += len(entry.tokens)

        if not self._is_forward_launched:
            self._executor.forward(batch, kv_only=not rows)
        self._is_forward_launched = False

        max_rows = len(self._sampled_tokens)
        parts = [slice(first, first + max_rows) for first in range(0, len(rows), max_rows)]
        return [self._sample(self._executor.logits(rows[part]), samplings[part], contexts[part]) for part in parts]

    def _keep_sampled(self, outputs: list[SamplerOutput]) -> None:
        """Puts the sampled ids where placeholders are filled from. A step that overlaps has one slice at most."""
        for output in outputs:
            ids = output.ids
            self._sampled_tokens[: len(ids)] = ids

    def _launch_next_forward(self, batch: list[ScheduledSequence]) -> None:
        with contextlib.suppress(Exception):  # The error belongs to the next step, which starts afresh and meets it.
            self._executor.forward(batch, kv_only=not any(entry.samplings for entry in batch))
            self._is_forward_launched = True

    def _wait_for_pass(self) -> None:
        """Waits until this step's forward pass has ended on all ranks. The next step's may go on."""
        if self._device.is_asynchronous:
            self._executor.wait(skip_latest=self._is_forward_launched)

    def _sample_requests(self, logits: Tensor, requests: list[SampleRequest]) -> list[Token | None]:
        """Samples a token for each request from its own row of these logits, and waits for the tokens."""
        samplings = [request.sampling for request in requests]
        return self._sample(logits, samplings, [request.context for request in requests]).read()

    def _sample(
        self, logits: Tensor, samplings: list[RowSampling], contexts: list[LogitsContext | None]
    ) -> SamplerOutput:
        by_row = {row: context for row, context in enumerate(contexts) if context is not None}
        return self._device.sample(logits, samplings, self._logits_processors.apply(logits, by_row))
