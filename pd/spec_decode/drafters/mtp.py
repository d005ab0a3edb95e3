"""Drafts with the checkpoint's own multi-token-prediction (MTP) layer.

The layer's KV at a position is made from the model's hidden state there and the next token, and its output predicts the
token after that. Both roles write this KV in every step, so a page has it before it is cached or transferred.
"""

from collections import defaultdict
from dataclasses import replace
from itertools import accumulate

from torch import Tensor

from pd.backends.device import Device
from pd.core.batch import NO_PARENT, ScheduledSequence
from pd.core.sampling import SampleRequest
from pd.core.sequence import NO_STATE, Sequence
from pd.spec_decode.drafters.base import Drafter, DraftNode, DraftToken, sampling_after, top_candidates
from pd.worker.executor import Executor
from pd.worker.model_runner import ModelRunner
from wire.messages import Token


class MTPRunner(ModelRunner):
    """A model runner that runs the MTP layer after each forward pass of the model."""

    def __init__(self, executor: Executor, device: Device, sampled_tokens: Tensor, page_tokens: int) -> None:
        super().__init__(executor, device, sampled_tokens)
        self.page_tokens = page_tokens
        self._rows: dict[tuple[int, int], int] = {}  # the latest batch's sampled rows, by page and position

    def overlap(self, next_batch: list[ScheduledSequence], batch: list[ScheduledSequence]) -> list[Token | None]:
        rows = [start + index for entry, start in _with_starts(batch) for index in entry.samplings]
        with self._synchronize_on_error():
            outputs = self._launch(batch)
            if not next_batch:
                tokens = [token for output in outputs for token in output.read()]
                self.write_mtp_kv(batch, {row: token.id for row, token in zip(rows, tokens, strict=True) if token})
                return tokens

            self._keep_sampled(outputs)
            self._launch_mtp(batch, {row: ~index for index, row in enumerate(rows)})
            self._launch_next_forward(next_batch)
            self._wait_for_pass()
            return [token for output in outputs for token in output.read()]

    def write_mtp_kv(self, batch: list[ScheduledSequence], sampled: dict[int, int]) -> None:
        """Runs the MTP layer over the batch that the model has just computed, and waits until it has ended.

        `sampled` maps rows of that batch to their sampled tokens.
        """
        with self._synchronize_on_error():
            self._launch_mtp(batch, sampled)
            self._wait_for_pass()

    def row_before(self, sequence: Sequence) -> int | None:
        """Returns the row from which the sequence's latest token was sampled, if that was in the latest batch."""
        if not sequence.num_computed_tokens:
            return None
        return self._rows.get(self._location(sequence.pages, sequence.num_computed_tokens - 1))

    def predict(self, entries: list[ScheduledSequence], sources: list[int]) -> None:
        """Runs the MTP layer over draft tokens. `sources` says where each token's input hidden state lies."""
        with self._synchronize_on_error():
            self._executor.forward_mtp(entries, sources, kv_only=False)

    def sample(self, requests: list[SampleRequest]) -> list[Token | None]:
        """Samples from rows of the MTP layer's latest output."""
        with self._synchronize_on_error():
            return self._sample_requests(self._executor.logits([each.row for each in requests]), requests)

    def _launch_mtp(self, batch: list[ScheduledSequence], sampled: dict[int, int]) -> None:
        """Takes sampled tokens or placeholders by row. A row that no token follows gets a filler, and is never read."""
        self._rows = {}
        entries = []
        for entry, start in _with_starts(batch):
            next_tokens = [*entry.tokens[1:], entry.next_token or 0]
            for row in sampled.keys() & range(start, start + len(next_tokens)):
                next_tokens[row - start] = sampled[row]
                self._rows[self._location(entry.pages, entry.start + row - start)] = row
            entries.append(replace(entry, tokens=next_tokens))

        self._executor.forward_mtp(entries, None, kv_only=not sampled)

    def _location(self, pages: list[int], position: int) -> tuple[int, int]:
        return pages[position // self.page_tokens], position


def _with_starts(batch: list[ScheduledSequence]) -> list[tuple[ScheduledSequence, int]]:
    """Pairs each entry of a batch with its first row."""
    return list(zip(batch, accumulate((len(entry.tokens) for entry in batch), initial=0), strict=False))


class MTPDrafter(Drafter):
    """Proposes tokens from the MTP layer's logits.

    A root's proposals come from the previous step. For deeper nodes the layer takes its own outputs as hidden states. A
    branch can copy KV only from entries of its own batch, so each round computes all the nodes that the step has asked
    about.
    """

    def __init__(self, runner: MTPRunner) -> None:
        self._runner = runner
        self._pages: list[int] = []
        self._trees: defaultdict[Sequence, list[DraftNode]] = defaultdict(list)  # parents first, and without the roots
        self._sources: dict[DraftNode | None, int] = {}  # where each node's hidden state lies, for `forward_mtp`

    def begin_step(self, pages: list[int], spare_s: float) -> None:
        self._pages = pages

    def on_verified(self, batch: list[ScheduledSequence], sampled: dict[int, int]) -> None:
        self._trees.clear()
        self._sources.clear()
        self._runner.write_mtp_kv(batch, sampled)

    def propose(self, nodes: list[DraftNode]) -> list[list[DraftToken]]:
        rows = self._begin(nodes) if nodes[0].draft is None else self._grow(nodes)
        requests = [SampleRequest(row, sampling_after(node), None) for node, row in rows.items()]
        tokens = dict(zip(rows, self._runner.sample(requests) if requests else (), strict=True))
        return [top_candidates(tokens.get(node), None) for node in nodes]

    def _begin(self, roots: list[DraftNode]) -> dict[DraftNode, int]:
        """Starts new trees, and returns the row of each root that the previous step left one for."""
        rows = {root: row for root in roots if (row := self._runner.row_before(root.sequence)) is not None}
        self._trees.clear()
        self._sources = {root: ~row for root, row in rows.items()}
        return rows

    def _grow(self, nodes: list[DraftNode]) -> dict[DraftNode, int]:
        """Computes as many of these nodes as there are pages left for, and returns their rows."""
        nodes = nodes[: len(self._pages) - sum(map(len, self._trees.values()))]
        if not nodes:
            return {}
        for node in nodes:
            self._trees[node.sequence].append(node)

        rows = {node: row for row, node in enumerate(node for tree in self._trees.values() for node in tree)}
        self._runner.predict(self._lay_out(rows), [self._sources[node.parent] for node in rows])
        self._sources.update(rows.items())
        return {node: rows[node] for node in nodes}

    def _lay_out(self, rows: dict[DraftNode, int]) -> list[ScheduledSequence]:
        """Returns a batch with one entry for each node.

        A tree's first node uses the sequence's own pages, and its siblings copy the sequence's earlier KV from it.
        """
        entries: list[ScheduledSequence] = []
        for node, page in zip(rows, self._pages, strict=False):
            first = self._trees[node.sequence][0]
            start = node.position - 1  # The layer takes a token at the position before its own.
            if node is first:
                parent = NO_PARENT
                pages = node.sequence.pages
            else:
                parent = rows[node.parent if node.parent in rows else first]
                pages = [*entries[parent].pages[: start // self._runner.page_tokens], page]
            entries.append(ScheduledSequence([node.path[-1]], start, pages, (NO_STATE, NO_STATE), parent=parent))
        return entries
