"""A constraint whose masks are late or fail when a test says so."""

import threading

import numpy as np

from pd.errors import GrammarError

NEVER = -1


class Scripted:
    """Allows every token, or a third of the vocabulary that shifts with each token."""

    def __init__(self, blocks_at=NEVER, fails_at=NEVER, vocabulary=None):
        self.blocks_at, self.fails_at, self.vocabulary = blocks_at, fails_at, vocabulary
        self.released = threading.Event()
        self.asked = []

    def allowed(self, generated):
        self.asked.append(list(generated))
        if len(generated) == self.blocks_at:
            assert self.released.wait(20), "the test never released the mask"
        if len(generated) == self.fails_at:
            raise GrammarError("planted")
        if self.vocabulary is None:
            return None
        return np.packbits(np.arange(self.vocabulary) % 3 == len(generated) % 3, bitorder="little")
