"""Draws each stream's tokens exactly as plain steps would, for as long as its tree has guessed them.

A draw is made only once the path to it is accepted, so penalties and grammars never see a rejected guess. A path
also ends where its grammar mask is late or has failed. The next step then asks for that mask as a plain step would.
"""

from dataclasses import dataclass, field, replace

from pd.core.sampling import LogitsContext, SampleRequest, sampling_at
from pd.engine import SampleFn
from pd.speculation.drafter import DraftNode
from wire.messages import Token


@dataclass
class AcceptedPath:
    """Each node gave the token of its index. There are none if the root had no mask, or logits of NaN."""

    nodes: list[DraftNode] = field(default_factory=list)
    tokens: list[Token] = field(default_factory=list)


def verify_trees(
    roots: dict[DraftNode, LogitsContext | None], rows: dict[DraftNode, int], draw: SampleFn
) -> list[AcceptedPath]:
    """Returns a verdict for each root, which comes with the history of its plain step."""
    verdicts = {root: AcceptedPath() for root in roots}
    reached = {root: root for root in roots}  # from each node that is drawn next to its root
    while True:
        wanted = {node: _wanted(node, rows[node], roots[root]) for node, root in reached.items()}
        wanted = {node: each for node, each in wanted.items() if _has_mask_in_time(each.context)}
        if not wanted:
            return list(verdicts.values())

        children = {}
        for node, token in zip(wanted, draw(list(wanted.values())), strict=True):
            if token is not None:  # Else the sequence fails, now or at this position's plain step.
                root = reached[node]
                verdicts[root].nodes.append(node)
                verdicts[root].tokens.append(token)
                if (child := (node.children or {}).get(token.id)) in rows:
                    children[child] = root
        reached = children


def _wanted(node: DraftNode, row: int, history: LogitsContext | None) -> SampleRequest:
    """Describes the node's draw, and starts its mask. If the root has no history, no node below it has one."""
    sampling = node.sequence.sampling
    assert sampling is not None
    if history is not None and node.path:
        mask = history.mask.after(node.path) if history.mask else None
        history = replace(history, draft_tokens=node.path, mask=mask)
    return SampleRequest(row, sampling_at(sampling, node.position + 1), history)


def _has_mask_in_time(history: LogitsContext | None) -> bool:
    return history is None or history.mask is None or history.mask.wait()
