"""Makes needle-in-a-haystack prompts: long made-up texts with facts at even depths, and a question for each fact."""

import random
from collections.abc import Callable
from dataclasses import dataclass

_WHO = ["The baker", "A tired clerk", "Her cousin", "The old pilot", "One of the farmers", "A child", "The night guard"]
_DID = ["mended", "painted", "carried", "lost", "sold", "washed", "borrowed", "measured", "found", "packed"]
_WHAT = ["a wooden chair", "the red kettle", "some rope", "a map", "two lamps", "the spare wheel", "a box of nails"]
_WHERE = ["by the river", "in the yard", "behind the mill", "at the market", "on the hill", "near the station"]
_WHEN = ["before dawn", "after lunch", "in the rain", "last spring", "at dusk", "on a cold morning", "once more"]
_PLACES = ["library", "lighthouse", "museum", "greenhouse", "observatory", "theatre", "hospital", "aquarium", "castle"]
_SENTENCES_A_PARAGRAPH = 6

Encode = Callable[[str], list[int]]


@dataclass(frozen=True)
class Question:
    prompt: list[int]  # All of one text's prompts share it as a prefix.
    answer: str


def ramble(rng: random.Random, sentences: int) -> list[str]:
    """Returns random sentences of about 14 tokens each."""
    return [" ".join(map(rng.choice, (_WHO, _DID, _WHAT, _WHERE, _WHEN))) + "." for _ in range(sentences)]


def plant(seed: int, tokens: int, facts: int, encode: Encode) -> list[Question]:
    """Returns a question for each fact of one text, as prompts of about `tokens` tokens in SmolLM2's chat format.

    Each prompt includes the start of the reply, so the next tokens should be the code that was asked for.
    """
    rng = random.Random(seed)
    codes = {place: str(rng.randrange(10_000, 100_000)) for place in rng.sample(_PLACES, facts)}
    sentences: list[str] = []
    while len(encode(" ".join(sentences))) < tokens - 20 * facts - 60:
        sentences += ramble(rng, _SENTENCES_A_PARAGRAPH)

    for number, (place, code) in enumerate(codes.items()):
        depth = (number + rng.random()) / facts
        sentences.insert(int(depth * len(sentences)), f"The secret door code of the {place} is {code}.")

    text = f"<|im_start|>user\nRead this, and then answer a question.\n\n{' '.join(sentences)}\n\n"
    asked = "What is the secret door code of the {0}?<|im_end|>\n<|im_start|>assistant\n"
    begun = "The secret door code of the {0} is"
    return [Question(encode(text + (asked + begun).format(place)), code) for place, code in codes.items()]
