"""Incremental detokenization. It works on each token's bytes, so text is never cut inside a UTF-8 character."""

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
    """Maps each token id to its bytes, for byte-level and SentencePiece tokenizers."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        to_bytes = _choose_byte_decoder(tokenizer)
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
        self.special_tokens_except = functools.cache(self._special_tokens_except)

    def token_bytes(self, token: int) -> bytes:
        """Returns the token's bytes. They are empty for the ids with which a model pads its vocabulary."""
        return self._bytes.get(token, b"")

    def first_token_bytes(self, token: int) -> bytes:
        """Returns the token's bytes at the start of a text, where SentencePiece drops the space that encoding adds."""
        data = self.token_bytes(token)
        if not data.startswith(b" "):
            return data
        alone = self._tokenizer.decode([token], skip_special_tokens=False).encode()
        return alone if alone.strip(b" ") == data.strip(b" ") else data

    def name(self, token: int) -> str:
        """Returns the token as OpenAI writes it in logprobs: as text, or as escaped bytes if it is not valid UTF-8."""
        data = self.token_bytes(token)
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)

    def _special_tokens_except(self, markup: tuple[str, ...]) -> frozenset[int]:
        """Returns the special tokens, without those that occur in `markup`, which a parser must see."""
        return frozenset(token for token, text in self._special.items() if not any(text in tag for tag in markup))


class Detokenizer:
    """Turns tokens into text one at a time, and holds back an unfinished character. Tokens in `hidden` give no text."""

    def __init__(self, vocabulary: Vocabulary, hidden: frozenset[int], *, starts_text: bool = False) -> None:
        """With `starts_text`, the first token is decoded as a text's start, where a tokenizer may drop its space."""
        self._at_start = starts_text
        self._vocabulary = vocabulary
        self._hidden = hidden
        self._unfinished = b""

    def add(self, token: int) -> str:
        if token in self._hidden:
            return ""
        data = self._vocabulary.token_bytes(token)
        if self._at_start and data:
            self._at_start = False
            data = self._vocabulary.first_token_bytes(token)
        data = self._unfinished + data
        text, used = codecs.utf_8_decode(data, "replace", False)  # An IncrementalDecoder would only wrap this call.
        self._unfinished = data[used:]
        return text

    def finish(self) -> str:
        """Returns what was held back, as a replacement character."""
        text = self._unfinished.decode(errors="replace")
        self._unfinished = b""
        return text


def _choose_byte_decoder(tokenizer: Tokenizer) -> Callable[[str], bytes]:
    """Returns the function that turns one of this tokenizer's pieces into bytes."""
    decoder: Any = tokenizer.decoder
    description = json.loads(decoder.__getstate__()) if decoder is not None else {"type": "none"}
    kinds = {step["type"] for step in description.get("decoders", [description])}
    if "ByteLevel" in kinds:
        return _byte_level()
    if kinds & {"ByteFallback", "Metaspace"}:
        return _sentence_piece
    raise StartupError(f"the tokenizer's decoder ({', '.join(sorted(kinds))}) is neither byte-level nor SentencePiece")


def _byte_level() -> Callable[[str], bytes]:
    """Returns the decoder of byte-level BPE. A printable byte stands for itself, and the others count from U+0100."""
    unprintable = [byte for byte in range(256) if byte <= 0x20 or 0x7F <= byte <= 0xA0 or byte == 0xAD]
    table = {0x100 + index: byte for index, byte in enumerate(unprintable)}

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
