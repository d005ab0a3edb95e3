"""Tokenizes a client's text in bounded memory.

The tokenizer takes 100 to 200 bytes of memory for each byte of a text. So a long text is first counted a window at a
time, and is refused as soon as it is far beyond the context. Windows give only an estimate, since a cut can change the
tokens around it. The ids that are served always come from the whole text.
"""

from router.errors import RequestError
from router.text.model import ModelTokenizer

ALWAYS_TOKENIZED_BYTES = 2**20
"""A text of up to this size is not counted first. /tokenize can count it even if it does not fit the context."""

MAX_BYTES_PER_TOKEN = 32
"""A text over ALWAYS_TOKENIZED_BYTES may have at most this many bytes for each token of the context. Prose has about 4
bytes per token, and only long runs of one character exceed the bound. Without it, 8 MB of spaces would fit a context of
131,072 tokens and take 700 MB to tokenize."""

WINDOW_CHARACTERS = 2**16

_MARGIN = 1.25
_TOKENS_PER_CUT = 64
"""An allowance for the tokens that a cut adds to a window. With _MARGIN, it keeps a text that fits from being
refused."""


def tokenize(model: ModelTokenizer, text: str, add_special_tokens: bool) -> list[int]:
    """Returns the text's token ids, or raises a 400 if the text is too large to be worth tokenizing."""
    size = len(text.encode())
    if size > ALWAYS_TOKENIZED_BYTES and _is_far_too_long(model, text):
        message = (
            f"This model's maximum context length is {model.max_model_len} tokens. The prompt has {size} bytes, "
            f"and more tokens than that. Such a text is counted only up to {ALWAYS_TOKENIZED_BYTES} bytes; "
            "shorten or split it."
        )
        raise RequestError(400, message, code="context_length_exceeded")
    limit = max(ALWAYS_TOKENIZED_BYTES, MAX_BYTES_PER_TOKEN * model.max_model_len)
    if size > limit:
        message = f"the prompt has {size:,} bytes, and this model's limit is {limit:,}; shorten it, or send token ids"
        raise RequestError(400, message, code="context_length_exceeded")
    return model.encode(text, add_special_tokens)


def _is_far_too_long(model: ModelTokenizer, text: str) -> bool:
    estimate = 0
    for start in range(0, len(text), WINDOW_CHARACTERS):
        window = text[start : start + WINDOW_CHARACTERS]
        [encoding] = model.tokenizer.encode_batch_fast([window], add_special_tokens=False)
        estimate += len(encoding) - _TOKENS_PER_CUT
        if estimate > _MARGIN * model.max_model_len:
            return True
    return False
