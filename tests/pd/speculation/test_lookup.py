from pd.spec_decode.drafters.base import DraftNode
from pd.spec_decode.drafters.ngram import NgramDrafter
from tests.support.engines import sequence


def best_path(drafter, stream, depth):
    node = DraftNode(stream)
    for _ in range(depth):
        [[guess, *_]] = drafter.propose([node])
        node = DraftNode(stream, node, guess, (*node.path, guess.token))
    return bytes(node.path)


def test_the_longest_match_goes_before_many_later_ones():
    stream = sequence(b"the cat sat down. " + b"a t! " * 50 + b"Again: the cat")
    assert best_path(NgramDrafter(), stream, 9) == b" sat down"
    [guesses] = NgramDrafter().propose([DraftNode(stream)])
    assert bytes(guess.token for guess in guesses) == b" h!"


def test_a_repeat_runs_on_into_its_own_guesses():
    assert best_path(NgramDrafter(), sequence(b"xabcab"), 8) == b"cabcabca"


def test_it_follows_a_stream_as_that_grows():
    drafter, stream = NgramDrafter(), sequence(b"a")
    assert drafter.propose([DraftNode(stream)]) == [[]]
    stream.tokens += b"one two on"
    assert best_path(drafter, stream, 5) == b"e two"
