from pd.spec_decode.drafters.base import DraftNode
from pd.spec_decode.drafters.ngram import NgramDrafter
from tests.support.engines import sequence


def best_path(drafter, running, depth):
    node = DraftNode(running)
    for _ in range(depth):
        [[draft, *_]] = drafter.propose([node])
        node = DraftNode(running, node, draft, (*node.path, draft.token))
    return bytes(node.path)


def test_the_longest_match_goes_before_many_later_ones():
    running = sequence(b"the cat sat down. " + b"a t! " * 50 + b"Again: the cat")
    assert best_path(NgramDrafter(), running, 9) == b" sat down"
    [drafts] = NgramDrafter().propose([DraftNode(running)])
    assert bytes(draft.token for draft in drafts) == b" h!"


def test_a_repeat_runs_on_into_its_own_drafts():
    assert best_path(NgramDrafter(), sequence(b"xabcab"), 8) == b"cabcabca"


def test_it_follows_a_sequence_as_that_grows():
    drafter, running = NgramDrafter(), sequence(b"a")
    assert drafter.propose([DraftNode(running)]) == [[]]
    running.tokens += b"one two on"
    assert best_path(drafter, running, 5) == b"e two"
