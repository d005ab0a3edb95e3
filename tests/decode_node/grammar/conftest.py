import contextlib

import pytest
from llguidance import LLTokenizer

from decode_node.grammar.backend import GrammarMatcher
from decode_node.grammar.pool import GrammarPool
from tests.decode_node.grammar.helpers import END, workers
from tests.support.checkpoints import TINY_VOCABULARY
from tests.support.processes import wait_until
from wire.messages import Grammar


@pytest.fixture(scope="module")
def tokenizer(tiny):
    return LLTokenizer((tiny / "tokenizer.json").read_text(), n_vocab=TINY_VOCABULARY)


@pytest.fixture(scope="module")
def pool(tiny):
    with contextlib.closing(GrammarPool(tiny / "tokenizer.json", TINY_VOCABULARY, cores=1)) as pool:
        yield pool


@pytest.fixture
def matcher(pool):
    with contextlib.ExitStack() as stack:
        yield lambda source, **fields: stack.enter_context(
            contextlib.closing(GrammarMatcher(pool, Grammar(source=source, end_tokens=(END,), **fields)))
        )
    wait_until(lambda: not workers(pool))
