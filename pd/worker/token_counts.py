"""Counts each penalized sequence's tokens on the device, so that a step uploads only the tokens that are new."""

from dataclasses import dataclass

import numpy as np
import torch

from pd.backends.base import GENERATED_COUNT, PROMPT_COUNT
from pd.backends.device import Device
from pd.core.sampling import LogitsCache, LogitsContext
from pd.worker.slots import SlotMap


@dataclass(slots=True)
class _Counted:
    """Which tokens one slot has counted."""

    owner: LogitsCache
    num_tokens: int
    draft_tokens: tuple[int, ...] = ()  # The next update takes them out, since they may never be committed.


class TokenCounts:
    """The table that `Backend.apply_penalties` reads, with a slot for each penalized sequence of a batch.

    The counts follow from a sequence's tokens, so a sequence that has lost its slot is simply counted again.
    """

    def __init__(self, device: Device, slots: int, vocab_size: int) -> None:
        self.table = torch.empty(slots, vocab_size, dtype=torch.int32, device=device.torch_device)
        self.penalties = np.zeros((slots, 3), np.float64)
        """Each slot's repetition, frequency and presence penalties."""

        self._device = device
        self._slots = SlotMap[LogitsCache](slots)
        self._counted: dict[int, _Counted] = {}

    def update(self, contexts: list[LogitsContext]) -> list[int]:
        """Brings the counts of these sequences up to date, and returns their slots."""
        try:
            return self._update(contexts)
        except Exception:
            self._counted.clear()  # The table may lack some of what was recorded, and the step will run again.
            raise

    def _update(self, contexts: list[LogitsContext]) -> list[int]:
        slots = self._slots.assign([context.cache for context in contexts])
        vocab_size = self.table.shape[1]
        added: list[int] = []  # These two index the flattened table.
        removed: list[int] = []
        for context, slot in zip(contexts, slots, strict=True):
            counted = self._counted.get(slot)
            if counted is None or counted.owner is not context.cache:
                counted = self._count_prompt(context, slot)
            offset = slot * vocab_size
            for token in context.tokens[counted.num_tokens :]:
                added.append(offset + token)
            counted.num_tokens = len(context.tokens)
            if context.draft_tokens or counted.draft_tokens:
                removed += [offset + token for token in counted.draft_tokens]
                added += [offset + token for token in context.draft_tokens]
                counted.draft_tokens = context.draft_tokens

        self._add(added, GENERATED_COUNT)
        self._add(removed, -GENERATED_COUNT)
        return slots

    def _count_prompt(self, context: LogitsContext, slot: int) -> _Counted:
        """Starts a slot anew. Only the repetition penalty looks at the prompt."""
        counts = self.table[slot].zero_()
        sampling = context.sampling
        self.penalties[slot] = sampling.repetition_penalty, sampling.frequency_penalty, sampling.presence_penalty
        if sampling.repetition_penalty != 1:
            prompt = np.array(context.tokens[: context.prompt_length], np.int64)
            counts.index_fill_(0, self._device.upload(prompt), PROMPT_COUNT)
        self._counted[slot] = _Counted(context.cache, context.prompt_length)
        return self._counted[slot]

    def _add(self, indices: list[int], amount: int) -> None:
        if indices:
            amounts = self.table.new_full((len(indices),), amount)
            self.table.view(-1).index_add_(0, self._device.upload(np.array(indices, np.int64)), amounts)
