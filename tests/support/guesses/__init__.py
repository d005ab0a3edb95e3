"""Listens to what a checkpoint's own layer guesses."""

from pd.spec_decode.drafters.mtp import MTPDrafter


def telling(tell):
    """In place of `MTPDrafter.guess`. It tells each node's tokens, its path, and its guesses with their chances."""

    def guess(drafter, nodes, original=MTPDrafter.propose):
        found = original(drafter, nodes)
        for node, guesses in zip(nodes, found, strict=True):
            if guesses:
                tell((list(node.sequence.tokens), node.path, [(each.token, each.prior) for each in guesses]))
        return found

    return guess
