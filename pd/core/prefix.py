"""Keys for prefixes. A page's key chains to its parent's, so it stands for every token up to its end."""

import hashlib
import struct
from collections.abc import Sequence

HASH_BYTES = 16


def hash_pages(
    keys: list[bytes], tokens: Sequence[int], length: int, page_tokens: int, salt: bytes = b""
) -> list[bytes]:
    """Grows `keys` to cover each whole page in the first `length` tokens. Other salts' keys never match."""
    start, end = len(keys) * page_tokens, length - length % page_tokens
    if end > start:
        packed, page_bytes = struct.pack(f"<{end - start}I", *tokens[start:end]), 4 * page_tokens
        key = keys[-1] if keys else salt
        for offset in range(0, len(packed), page_bytes):
            key = hashlib.sha256(key + packed[offset : offset + page_bytes]).digest()[:HASH_BYTES]
            keys.append(key)
    return keys
