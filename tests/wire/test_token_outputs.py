"""A step's outputs as arrays on the wire."""

from functools import partial

import msgpack
import pytest

from wire.codec import BadFrame, decode, encode
from wire.messages import AttemptId, Token, TokenDetails
from wire.token_outputs import TokenOutput, pack_outputs

OUTPUTS = [
    TokenOutput(AttemptId("plain", 1), 9, (Token(5, -0.5),)),
    TokenOutput(AttemptId("drafts", 2), 3, (Token(6, -1.0), Token(7, -2.0))),
    TokenOutput(AttemptId("first", 1), 0, (Token(8, 0.0),), cached_tokens=16, prompt_logprobs=(Token(1, -3.0),)),
    TokenOutput(AttemptId("top", 1), 4, (Token(9, -1.5, ((2, -0.25),)), Token(2, -0.5, ((2, -0.5),)))),
    TokenOutput(AttemptId("last", 3), 7, (Token(0, -4.0),), finish="stop"),
    TokenOutput(AttemptId("sparse", 1), 7, (Token(3, -4.0),), used_sparse_kv=True),
]


def test_every_kind_of_output_arrives_as_it_was_sent():
    message = decode(encode(pack_outputs(OUTPUTS)))
    assert (message.counts, message.ids) == ((1, 2, 1, 2, 1, 1), (5, 6, 7, 8, 9, 2, 0, 3))
    details = partial(TokenDetails, top=((),), finish=None, used_sparse_kv=False, cached_tokens=0, prompt_logprobs=())
    assert message.details == (
        details(row=2, cached_tokens=16, prompt_logprobs=(Token(1, -3.0),)),
        details(row=3, top=(((2, -0.25),), ((2, -0.5),))),
        details(row=4, finish="stop"),
        details(row=5, used_sparse_kv=True),
    )


def test_ordinary_tokens_travel_in_arrays_alone():
    fields = msgpack.unpackb(encode(pack_outputs(OUTPUTS[:2])))
    del fields["version"]
    assert fields == {
        "type": "tokens",
        "requests": ["plain", "drafts"],
        "attempt_numbers": [1, 2],
        "first_indices": [9, 3],
        "counts": [1, 2],
        "ids": [5, 6, 7],
        "logprobs": [-0.5, -1.0, -2.0],
        "details": [],
    }


@pytest.mark.parametrize("name", ["requests", "attempt_numbers", "first_indices", "counts", "ids", "logprobs"])
def test_an_array_that_is_too_short_is_refused(name):
    fields = msgpack.unpackb(encode(pack_outputs(OUTPUTS)))
    fields[name].pop()
    with pytest.raises(BadFrame, match="the arrays differ"):
        decode(msgpack.packb(fields))


@pytest.mark.parametrize("change", [{"row": len(OUTPUTS)}, {"top": []}])
def test_details_that_fit_no_attempt_are_refused(change):
    fields = msgpack.unpackb(encode(pack_outputs(OUTPUTS)))
    fields["details"][0] |= change
    with pytest.raises(BadFrame, match="the details do not fit"):
        decode(msgpack.packb(fields))
