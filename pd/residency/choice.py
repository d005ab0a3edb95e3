"""Which of a sequence's whole pages it attends to. Pages are known here by their numbers within the sequence."""

from collections.abc import Container

import numpy as np
from numpy.typing import NDArray

Scores = NDArray[np.float32]

SINK_PAGES = 1
RECENT_PAGES = 2

NEIGHBOUR_SHARE = 0.25
"""Of a page's score, what the pages beside it get at least. What is being read may go on there."""

COOLING = 0.5
"""Of a page's heat, what is left at the next scoring."""

HEAD_START = 2.0
"""How many times as hot a page must be to take a resident one's place."""


def update_importance(heat: Scores, scores: Scores) -> Scores:
    """The pages' heat after a scoring, which may cover more of them."""
    beside = NEIGHBOUR_SHARE * np.pad(scores, 1)
    cooled = COOLING * np.pad(heat, (0, len(scores) - len(heat)))
    hottest: Scores = np.max([scores, beside[:-2], beside[2:], cooled], axis=0)
    return hottest


def select_pages(heat: Scores, resident: list[int], lost: Container[int], room: int, most_recalls: int) -> set[int]:
    """As many pages as there is room for. One that has yet to be scored stays, even beyond that."""
    latest = range(min(len(heat), resident[-1] + 1 - RECENT_PAGES), resident[-1] + 1)
    chosen, present = {*range(SINK_PAGES), *latest}, set(resident)

    weights = heat.copy()
    weights[[number for number in resident if number < len(heat)]] *= HEAD_START
    for number in np.argsort(-weights, kind="stable").tolist():
        if len(chosen) >= room:
            break
        if number in present:
            chosen.add(number)
        elif most_recalls and number not in lost:
            chosen.add(number)
            most_recalls -= 1
    return chosen
