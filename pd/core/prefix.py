"""Keys for prefixes. A page's key chains to its parent's, so it stands for every token up to its end."""

import hashlib
import struct
from collections.abc import Sequence

KEY_BYTES = 16


def extend_keys(
    keys: list[bytes], tokens: Sequence[int], length: int, page_tokens: int, salt: bytes = b""
) -> list[bytes]:
    """Grows `keys` to cover each whole page in the first `length` tokens. Other salts' keys never match."""
    for end in range((len(keys) + 1) * page_tokens, length + 1, page_tokens):
        page = struct.pack(f"<{page_tokens}I", *tokens[end - page_tokens : end])
        keys.append(hashlib.sha256((keys[-1] if keys else salt) + page).digest()[:KEY_BYTES])
    return keys
