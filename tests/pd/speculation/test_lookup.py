from pd.speculation.drafter import Node
from pd.speculation.lookup import Lookup
from tests.support.engines import sequence


def best_path(drafter, stream, depth):
    node = Node(stream)
    for _ in range(depth):
        [[guess, *_]] = drafter.guess([node])
        node = Node(stream, node, guess, (*node.path, guess.token))
    return bytes(node.path)


def test_the_longest_match_goes_before_many_later_ones():
    stream = sequence(b"the cat sat down. " + b"a t! " * 50 + b"Again: the cat")
    assert best_path(Lookup(), stream, 9) == b" sat down"
    [guesses] = Lookup().guess([Node(stream)])
    assert bytes(guess.token for guess in guesses) == b" h!"


def test_a_repeat_runs_on_into_its_own_guesses():
    assert best_path(Lookup(), sequence(b"xabcab"), 8) == b"cabcabca"


def test_it_follows_a_stream_as_that_grows():
    drafter, stream = Lookup(), sequence(b"a")
    assert drafter.guess([Node(stream)]) == [[]]
    stream.tokens += b"one two on"
    assert best_path(drafter, stream, 5) == b"e two"
