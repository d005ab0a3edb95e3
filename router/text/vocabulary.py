"""Each token's bytes, and from them text that is never cut inside a character."""

import codecs
import functools
import json
import re
from collections.abc import Callable
from typing import Any

from tokenizers import Tokenizer

from pd.errors import StartupError

_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")


class Vocabulary:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        to_bytes = _spelling(tokenizer)
        self._bytes = {token: to_bytes(piece) for piece, token in tokenizer.get_vocab(False).items()}
        self._special: dict[int, str] = {}
        for token, added in tokenizer.get_added_tokens_decoder().items():
            # The piece is the token's text after the normalizer, which may have put a space before it.
            piece = tokenizer.id_to_token(token) or ""
            self._bytes[token] = _sentence_piece(piece) if to_bytes is _sentence_piece else piece.encode()
            # A token that tokenizer.json calls special is skipped even if another file has cleared its flag.
            if added.special or tokenizer.decode([token]) != tokenizer.decode([token], skip_special_tokens=False):
                self._special[token] = added.content
        self.longest_token = max(map(len, self._bytes.values()))
        self.special_tokens_except = functools.cache(self._special_but)

    def token_bytes(self, token: int) -> bytes:
        """Models pad their vocabulary with ids that have no text."""
        return self._bytes.get(token, b"")

    def first_token_bytes(self, token: int) -> bytes:
        """The token's bytes at the start of a text, where SentencePiece drops the space that encoding adds."""
        spelling = self.token_bytes(token)
        if not spelling.startswith(b" "):
            return spelling
        alone = self._tokenizer.decode([token], skip_special_tokens=False).encode()
        return alone if alone.strip(b" ") == spelling.strip(b" ") else spelling

    def name(self, token: int) -> str:
        """As OpenAI spells a token in logprobs."""
        spelling = self.token_bytes(token)
        try:
            return spelling.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelling)

    def _special_but(self, markup: tuple[str, ...]) -> frozenset[int]:
        """The special tokens, less those that a parser must see."""
        return frozenset(token for token, text in self._special.items() if not any(text in tag for tag in markup))


class Detokenizer:
    """Holds back an unfinished character. The pieces join to the same text however tokens are grouped."""

    def __init__(self, vocabulary: Vocabulary, hidden: frozenset[int], *, starts_text: bool = False) -> None:
        """`starts_text`: the tokens begin a text, and do not continue one."""
        self._at_start = starts_text
        self._vocabulary = vocabulary
        self._hidden = hidden
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def add(self, token: int) -> str:
        if token in self._hidden:
            return ""
        spelling = self._vocabulary.token_bytes(token)
        if self._at_start and spelling:
            self._at_start = False
            spelling = self._vocabulary.first_token_bytes(token)
        return self._decoder.decode(spelling)

    def finish(self) -> str:
        return self._decoder.decode(b"", final=True)


def _spelling(tokenizer: Tokenizer) -> Callable[[str], bytes]:
    decoder: Any = tokenizer.decoder
    description = json.loads(decoder.__getstate__()) if decoder is not None else {"type": "none"}
    kinds = {step["type"] for step in description.get("decoders", [description])}
    if "ByteLevel" in kinds:
        return _byte_level()
    if kinds & {"ByteFallback", "Metaspace"}:
        return _sentence_piece
    raise StartupError(f"the tokenizer's decoder ({', '.join(sorted(kinds))}) is neither byte-level nor SentencePiece")


def _byte_level() -> Callable[[str], bytes]:
    """A printable byte stands for itself, and the others are numbered from U+0100."""
    hidden = [byte for byte in range(256) if byte <= 0x20 or 0x7F <= byte <= 0xA0 or byte == 0xAD]
    table = {0x100 + index: byte for index, byte in enumerate(hidden)}

    def to_bytes(piece: str) -> bytes:
        try:
            return piece.translate(table).encode("latin-1")
        except UnicodeEncodeError:
            return piece.encode()

    return to_bytes


def _sentence_piece(piece: str) -> bytes:
    if match := _BYTE_TOKEN.fullmatch(piece):
        return bytes.fromhex(match[1])
    return piece.replace("\u2581", " ").encode()
