"""Draws each stream's tokens exactly as plain steps would, for as long as its tree has guessed them.

A draw is made only once the path to it is accepted, so penalties and grammars never see a rejected guess.
"""

from dataclasses import dataclass, field, replace

from pd.core.sampling import Wanted, draw_at
from pd.engine import Drawer
from pd.speculation.drafter import Node
from wire.messages import Token


@dataclass
class Verdict:
    """Each node gave the token of its index. There are none if the root's logits were not numbers."""

    nodes: list[Node] = field(default_factory=list)
    tokens: list[Token] = field(default_factory=list)


def judge(roots: list[Node], rows: dict[Node, int], draw: Drawer) -> list[Verdict]:
    verdicts = [Verdict() for _ in roots]
    reached = list(zip(roots, verdicts, strict=True))
    while reached:
        tokens = draw([_wanted(node, rows[node]) for node, _ in reached])
        drawn, reached = zip(reached, tokens, strict=True), []
        for (node, verdict), token in drawn:
            if token is not None:  # Else the sequence fails, now or at this position's plain step.
                verdict.nodes.append(node)
                verdict.tokens.append(token)
                if (child := (node.children or {}).get(token.id)) in rows:
                    reached.append((child, verdict))
    return verdicts


def _wanted(node: Node, row: int) -> Wanted:
    sequence = node.sequence
    assert sequence.sampling is not None
    history = sequence.history  # If it has none now, it has none later.
    if history is not None:
        history = replace(history, tokens=[*history.tokens, *node.path])
    return Wanted(row, draw_at(sequence.sampling, node.position + 1), history)
