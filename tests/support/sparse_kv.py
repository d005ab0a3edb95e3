"""An engine with sparse KV, watched from outside: the pool's bytes tell which pages each token saw."""

from collections import defaultdict

import torch
from transformers import AutoModelForCausalLM

from tests.support.engines import load_model, step_until

PAGE = 16
BUDGET_PAGES = 8
BOUNDED = {"resident_tokens": BUDGET_PAGES * PAGE, "offload": True, "offload_host_gib": 0.05, "offload_disk_gib": 0}


class Witness:
    """Steps an engine, and records which pages were hidden from each token."""

    def __init__(self, model, **changes):
        self.parts = load_model(model, **{"dtype": "float32", "kv_tokens": 1024} | BOUNDED | changes)
        self.engine, self.pool = self.parts.engine, self.parts.engine.pool
        self.replies = defaultdict(list)
        self.hidden = defaultdict(dict)  # for each sequence and position, the pages that it did not see
        self._numbers = {}  # from a whole page's digest to its number in its sequence

    @property
    def events(self):
        return self.engine.stats().events

    def step(self, meanwhile=lambda: None):
        if (step := self.engine.schedule()) is None:
            return
        hidden = [self._left_out(entry) for entry in step.batch]
        sampled = {chunk.sequence for chunk in step.chunks if chunk.does_sample}
        meanwhile()
        step.execute()
        for chunk, entry in zip(step.chunks, step.batch, strict=True):
            self._note_new_pages(entry, chunk.start, chunk.end)
        for output in self.engine.commit(step):
            assert output.error is None
            self.replies[output.sequence] += output.tokens

        for chunk, left_out in zip(step.chunks, hidden, strict=True):
            sequence = chunk.sequence
            end = len(sequence.tokens) - 1 if sequence in sampled else chunk.end
            self.hidden[sequence] |= dict.fromkeys(range(chunk.start, end), left_out)
            self._note_new_pages(sequence, chunk.end, sequence.num_computed_tokens)  # of accepted drafts

    def until(self, condition):
        step_until(self, condition)

    def run(self, *sequences):
        for each in sequences:
            self.engine.submit(each)
        self.until(lambda: all(each.finish for each in sequences))
        return [self.replies[each] for each in sequences]

    def latest_hidden(self, sequence):
        return self.hidden[sequence][len(sequence.tokens) - 2]

    def _digest(self, page):
        size, memory = self.parts.layout.page_bytes, self.parts.memory
        pool = memory.tensor.cpu().numpy() if memory.on_device else memory.bytes
        return hash(pool[page * size : (page + 1) * size].tobytes())

    def _left_out(self, entry):
        if not entry.num_dropped_tokens:
            return set()
        seen = [self._numbers[self._digest(page)] for page in entry.pages[: entry.start // PAGE]]
        assert seen == sorted(set(seen))
        return set(range((entry.start + entry.num_dropped_tokens) // PAGE)) - set(seen)

    def _note_new_pages(self, holder, start, end):
        for number in range(start // PAGE, end // PAGE):
            self._numbers[self._digest(holder.pages[number - holder.num_dropped_tokens // PAGE])] = number

    def error(self, model, sequence, first=0):
        """Returns the largest error of a logprob against transformers, under a mask that hides the same pages."""
        tokens = sequence.tokens[:-1]
        visible = torch.ones(len(tokens), len(tokens), dtype=torch.bool).tril()
        for position, pages in self.hidden[sequence].items():
            for number in pages:
                visible[position, number * PAGE : (number + 1) * PAGE] = False

        oracle = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
        mask = visible[None, None]
        if "linear_attention" in (getattr(oracle.config, "layer_types", None) or ()):
            mask = {"full_attention": mask, "linear_attention": None}
        with torch.no_grad():
            logits = oracle(torch.tensor([tokens]), attention_mask=mask, use_cache=False).logits[0]
        rows = logits[sequence.prompt_length - 1 + first :].log_softmax(-1)
        replies = zip(rows, self.replies[sequence][first:], strict=True)
        return max(abs(float(row[token.id]) - token.logprob) for row, token in replies)
