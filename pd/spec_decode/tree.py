"""Builds the draft trees of a step, and lays them out as one batch."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from itertools import accumulate

from pd.core.batch import ScheduledSequence
from pd.core.page_pool import pages_for
from pd.spec_decode.budget import AcceptanceRates
from pd.spec_decode.drafters.base import Drafter, DraftNode, DraftToken

MIN_PATH_PROB = 0.15
"""A node is not expanded if its whole path is less likely than this to be accepted."""


@dataclass(frozen=True)
class TreeBuilder:
    """Grows the trees of all sequences best first, for as long as more draft tokens promise more tokens a second."""

    drafter: Drafter
    acceptance_rates: AcceptanceRates
    now: Callable[[], float]

    def grow(self, roots: list[DraftNode], step_costs: list[float], baseline_s: float) -> list[DraftNode]:
        """Returns the draft nodes to verify, most probable first, which puts parents before their children.

        Each round asks the drafter about some nodes, and then chooses the number of draft tokens with the most expected
        tokens for its cost. The next round expands the chosen leaves, unless it is expected to take more time than it
        saves.
        """
        drafts: list[DraftNode] = []
        chosen: list[DraftNode] = []
        frontier = roots
        began_at = self.now()
        while frontier:
            round_began_at = self.now()
            for node, proposals in zip(frontier, self.drafter.propose(frontier), strict=True):
                drafts += self._attach(node, proposals)
            drafts.sort(key=lambda node: -node.path_prob)

            spent = (self.now() - began_at) / baseline_s
            round_cost = (self.now() - round_began_at) / baseline_s
            # With the best n draft tokens, tokens[n] tokens are expected, at rates[n] for each baseline step of time.
            tokens = accumulate((node.path_prob for node in drafts), initial=float(len(roots)))
            rates = [expected / (spent + cost) for expected, cost in zip(tokens, step_costs, strict=False)]
            chosen = drafts[: rates.index(max(rates))]

            frontier = [node for node in chosen if node.children is None and node.path_prob >= MIN_PATH_PROB]
            if sum(node.path_prob * node.accept_prob for node in frontier) < max(rates) * round_cost:
                break
        return chosen

    def _attach(self, node: DraftNode, drafts: list[DraftToken]) -> list[DraftNode]:
        """Adds the drafter's proposals to a node as its children, and returns them.

        Nothing is sampled after a sequence's last token, so stop tokens and tokens at the length limit are left out.
        """
        sequence = node.sequence
        assert sequence.sampling is not None
        node.children = {}
        if node.position + 2 >= sequence.max_length:
            return []
        for draft in drafts:
            if draft.token not in sequence.sampling.stop_tokens:
                accept_prob = self.acceptance_rates.estimate(sequence, draft)
                path = (*node.path, draft.token)
                path_prob = node.path_prob * accept_prob
                node.children[draft.token] = DraftNode(sequence, node, draft, path, accept_prob, path_prob)
        return list(node.children.values())


@dataclass(frozen=True)
class DraftAllocation:
    """The pages and state slots that a step borrows for its draft tokens.

    Each draft token needs at most one page, and with recurrent state one slot. So there are as many slots as pages.
    """

    pages: list[int] = field(default_factory=list)
    slots: list[int] | None = None


class TreeBatch:
    """Lays trees out as the batch of one forward pass, without a tree attention mask.

    A tree is cut into chains, and each chain is one entry of the batch. A chain has pages of its own, from the page
    that holds its first token, and the forward pass copies the earlier KV of that page from the parent chain. So each
    draft token sees its own path at its true positions, as in a non-speculative step. The page table of the chain in
    which the accepted path ends becomes the sequence's new table.
    """

    def __init__(
        self,
        roots: dict[DraftNode, ScheduledSequence],
        drafts: list[DraftNode],
        allocation: DraftAllocation,
        page_tokens: int,
    ) -> None:
        """Takes each root with its non-speculative entry. `drafts` has parents first, and likelier siblings first."""
        self.entries: list[ScheduledSequence] = []
        self.rows: dict[DraftNode, int] = {}  # each node's row of logits
        self.entry_of: dict[DraftNode, ScheduledSequence] = {}

        self._page_tokens = page_tokens
        self._pages = iter(allocation.pages)
        self._slots = None if allocation.slots is None else iter(allocation.slots)
        self._children: dict[DraftNode | None, list[DraftNode]] = {node: [] for node in (*roots, *drafts)}
        for node in drafts:
            self._children[node.parent].append(node)
        for root, entry in roots.items():
            self._add_chain(root, replace(entry, samplings={}, logits_context=None))

    def _add_chain(self, first: DraftNode, entry: ScheduledSequence) -> None:
        """Adds the chain of likeliest children from `first`, and then a chain for each branch off it.

        Recurrent state is stored only at the end of an entry, so for a model that has it every chain is a single node.
        """
        chain = [first]
        forks: list[DraftNode] = []
        children = self._children[first]
        while children and self._slots is None:
            chain.append(children[0])
            forks += children[1:]
            children = self._children[chain[-1]]
        forks += children

        missing = pages_for(entry.start + len(chain), self._page_tokens) - len(entry.pages)
        pages = entry.pages  # A copy would have to be uploaded whole.
        if missing > 0:
            pages = pages + [next(self._pages) for _ in range(missing)]
        entry = replace(entry, tokens=entry.tokens + [node.path[-1] for node in chain[1:]], pages=pages)
        index = len(self.entries)
        self.entries.append(entry)
        for node in chain:
            self.rows[node] = len(self.rows)
            self.entry_of[node] = entry

        for fork in forks:
            start = entry.start + len(fork.path) - len(first.path)
            states = entry.states if self._slots is None else (entry.states[1], next(self._slots))
            shared_pages = pages[: start // self._page_tokens]
            branch = ScheduledSequence(
                [fork.path[-1]], start, shared_pages, states, num_dropped_tokens=entry.num_dropped_tokens, parent=index
            )
            self._add_chain(fork, branch)
