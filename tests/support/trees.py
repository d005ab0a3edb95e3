"""Random trees of guesses, as the pieces of a pass."""

import itertools
import random
from typing import NamedTuple

import torch

from pd.backends.base import Batch
from pd.core.batch import ScheduledSequence
from tests.support.batches import PAGE


class Forest(NamedTuple):
    pieces: list[ScheduledSequence]
    paths: list[list[int]]  # for each row, the rows from its tree's root down to itself
    trunks: list[ScheduledSequence]  # for each row
    pages: int
    slots: int


def random_forest(roots, chains, longest, seed=0, vocabulary=1):
    """A tree of `chains` pieces at each root's position. Each piece has pages and a slot of its own, as a branch must.

    With chains longer than one, a branch may leave its parent at any row, and its slots mean nothing.
    """
    rng, pages, slots = random.Random(seed), itertools.count(), itertools.count()
    pieces, paths, trunks, firsts = [], [], [], []
    for root in roots:
        trunk = len(pieces)
        for index in range(trunk, trunk + chains):
            start, shared, state, parent, path = root, [], next(slots), -1, []
            if index > trunk:
                parent = max(rng.randrange(trunk, index), rng.randrange(trunk, index))
                above = pieces[parent]
                fork = rng.randrange(len(above.tokens))
                start, state, path = above.start + fork + 1, above.states[1], paths[firsts[parent] + fork]
                shared = above.pages[: start // PAGE]

            tokens = [rng.randrange(vocabulary) for _ in range(rng.randint(1, longest))]
            own = itertools.islice(pages, (start + len(tokens) - 1) // PAGE + 1 - len(shared))
            pieces.append(
                ScheduledSequence(tokens, start, [*shared, *own], (state if start else -1, next(slots)), parent=parent)
            )
            firsts.append(len(paths))
            for _ in tokens:
                paths.append(path := [*path, len(paths)])
                trunks.append(pieces[trunk])
    return Forest(pieces, paths, trunks, next(pages), next(slots))


def batch_of(pieces):
    """It has parents only if it has a branch."""
    width = max(len(piece.pages) for piece in pieces)
    positions = [piece.start + row for piece in pieces for row in range(len(piece.tokens))]
    columns = [
        [token for piece in pieces for token in piece.tokens],
        positions,
        [owner for owner, piece in enumerate(pieces) for _ in piece.tokens],
        [0, *itertools.accumulate(len(piece.tokens) for piece in pieces)],
        [piece.pages + [0] * (width - len(piece.pages)) for piece in pieces],
        [piece.states for piece in pieces],
        positions,
    ]
    if any(piece.parent >= 0 for piece in pieces):
        columns.append([*(piece.parent for piece in pieces), -1])
    return Batch(*(torch.tensor(column, dtype=torch.int32) for column in columns))
