"""Stop strings, against a search of the whole text."""

import itertools

from hypothesis import given, settings
from hypothesis import strategies as st

from router.cluster.request import Generated
from router.generation.output_processor import OutputProcessor
from router.query import Query, StopConditions
from router.text.parsers.reply import ParserConfig

texts = st.text("ab字🙂", min_size=1, max_size=3)


class Pieces:
    """A vocabulary in which token n is the n-th piece."""

    def __init__(self, pieces):
        self.token_bytes = pieces.__getitem__

    def special_tokens_except(self, markup):
        return frozenset()


def process(pieces, finish="length", **query):
    processor, found = OutputProcessor(0, Query(("go on",), **query), ParserConfig(), Pieces(pieces)), []
    while not found or found[-1].finish is None:
        found.append(
            processor.process(
                Generated((len(found),), (0,), b"node", 0, finish if len(found) == len(pieces) - 1 else None)
            )
        )
    return ["".join(part.text for part in delta.parts) for delta in found], found[-1].finish, found[-1].stop_reason


@settings(max_examples=300)
@given(st.text("ab字🙂", min_size=1, max_size=12), st.lists(texts, max_size=3), st.booleans(), st.data())
def test_the_stop_that_ends_first_wins_however_the_bytes_are_split(text, stops, include_stop, data):
    raw = text.encode()
    cuts = sorted({0, len(raw), *data.draw(st.sets(st.integers(0, len(raw))))})
    outputs, *ending = process(
        [raw[a:b] for a, b in itertools.pairwise(cuts)], stops=StopConditions(tuple(stops), (), include_stop)
    )

    matches = sorted((text.find(stop) + len(stop), text.find(stop), stop) for stop in stops if stop in text)
    if matches:
        end, start, stop = matches[0]
        assert ("".join(outputs), ending) == (text[: end if include_stop else start], ["stop", stop])
    else:
        assert ("".join(outputs), ending) == (text, ["length", None])


def test_held_text_is_released_as_soon_as_the_match_fails():
    assert process([b"x<", b"en", b"x", b"<e"], stops=StopConditions(("<end>",)))[0] == ["x", "", "<enx", "<e"]


def test_stop_strings_wait_for_min_tokens():
    assert process([b".", b".", b"a", b".", b"b"], stops=StopConditions((".",)), min_tokens=2) == (
        [".", ".", "a", ""],
        "stop",
        ".",
    )


def test_a_stop_token_is_named_and_shown_only_when_asked():
    assert process([b"a", b"b"], "stop", stops=StopConditions(tokens=(1,))) == (["a", ""], "stop", 1)
    assert process([b"a", b"b"], "stop", stops=StopConditions(tokens=(1,), include_in_output=True)) == (
        ["a", "b"],
        "stop",
        1,
    )
