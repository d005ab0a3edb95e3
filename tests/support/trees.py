"""Random trees of draft tokens, split into the chains that a forward pass takes."""

import itertools
import random
from typing import NamedTuple

import torch

from pd.backends.base import Batch
from pd.core.batch import ScheduledSequence
from tests.support.batches import PAGE


class Forest(NamedTuple):
    """Several trees in one batch."""

    chains: list[ScheduledSequence]
    paths: list[list[int]]  # for each row, the rows from its tree's root down to itself
    root_chains: list[ScheduledSequence]  # for each row, the first chain of its tree
    pages: int
    slots: int


def random_forest(roots, num_chains, longest, seed=0, vocabulary=1):
    """Returns a tree at each root's position. Each chain has pages and a state slot of its own, as a branch must.

    With chains longer than one token, a branch may leave its parent at any row, and its slots mean nothing.
    """
    rng = random.Random(seed)
    pages = itertools.count()
    slots = itertools.count()
    chains = []
    paths = []
    root_chains = []
    first_rows = []
    for root in roots:
        root_index = len(chains)
        for index in range(root_index, root_index + num_chains):
            start = root
            shared_pages = []
            read_slot = next(slots)
            parent = -1
            path = []
            if index > root_index:
                parent = max(rng.randrange(root_index, index), rng.randrange(root_index, index))
                parent_chain = chains[parent]
                fork = rng.randrange(len(parent_chain.tokens))
                start = parent_chain.start + fork + 1
                read_slot = parent_chain.states[1]
                path = paths[first_rows[parent] + fork]
                shared_pages = parent_chain.pages[: start // PAGE]

            tokens = [rng.randrange(vocabulary) for _ in range(rng.randint(1, longest))]
            own_pages = itertools.islice(pages, (start + len(tokens) - 1) // PAGE + 1 - len(shared_pages))
            state_slots = read_slot if start else -1, next(slots)
            chains.append(ScheduledSequence(tokens, start, [*shared_pages, *own_pages], state_slots, parent=parent))
            first_rows.append(len(paths))
            for _ in tokens:
                path = [*path, len(paths)]
                paths.append(path)
                root_chains.append(chains[root_index])
    return Forest(chains, paths, root_chains, next(pages), next(slots))


def batch_of(chains):
    """Returns the Batch of these chains. It has parents only if one of them is a branch."""
    width = max(len(chain.pages) for chain in chains)
    positions = [chain.start + row for chain in chains for row in range(len(chain.tokens))]
    fields = {
        "tokens": [token for chain in chains for token in chain.tokens],
        "positions": positions,
        "seq_ids": [seq for seq, chain in enumerate(chains) for _ in chain.tokens],
        "query_start_loc": [0, *itertools.accumulate(len(chain.tokens) for chain in chains)],
        "page_table": [chain.pages + [0] * (width - len(chain.pages)) for chain in chains],
        "state_slots": [chain.states for chain in chains],
        "rope_positions": positions,
        "prefill_ends": [0] * len(chains),
    }
    if any(chain.parent >= 0 for chain in chains):
        fields["parents"] = [*(chain.parent for chain in chains), -1]
    return Batch(**{name: torch.tensor(values, dtype=torch.int32) for name, values in fields.items()})
