"""Records the draft tokens that a checkpoint's MTP layer proposes."""

from pd.spec_decode.drafters.mtp import MTPDrafter


def recording(record):
    """Returns a replacement for `MTPDrafter.propose` that records each node's tokens, its path and its proposals."""

    def propose(drafter, nodes, original=MTPDrafter.propose):
        proposals = original(drafter, nodes)
        for node, drafts in zip(nodes, proposals, strict=True):
            if drafts:
                record((list(node.sequence.tokens), node.path, [(each.token, each.prior) for each in drafts]))
        return proposals

    return propose
