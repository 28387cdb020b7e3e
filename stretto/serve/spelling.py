"""Single tokens as logprobs show them. Decoding one alone would lose its leading space, or its part of a character."""

import functools
import re
from typing import NamedTuple

from stretto.engine.text import Tokenizer

# A byte-level vocabulary writes these bytes as the characters with their numbers, and the others from U+0100 on.
_VISIBLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_HIDDEN = sorted(set(range(256)) - set(_VISIBLE))
_BYTE_OF = {chr(byte): byte for byte in _VISIBLE} | {chr(0x100 + at): byte for at, byte in enumerate(_HIDDEN)}


class Token(NamedTuple):
    name: str  # its text or, as OpenAI writes a part of a character, such as bytes:\xe2\x80
    utf8: bytes
    characters: int  # that start in it
    is_control: bool


class Spelling:
    def __init__(self, tokenizer: Tokenizer | None) -> None:
        self._tokenizer = tokenizer
        self._added = tokenizer.backend.get_added_tokens_decoder() if tokenizer else {}
        self._byte_level = tokenizer is not None and "ByteLevel" in repr(tokenizer.backend.decoder)
        self.of = functools.cache(self._spell)

    def _spell(self, token: int) -> Token:
        piece = self._tokenizer.backend.id_to_token(token) if self._tokenizer else None
        if piece is None:
            return Token(f"token_id:{token}", b"", 0, False)
        if token in self._added:
            return Token(piece, piece.encode(), len(piece), self._added[token].special)
        if self._byte_level and set(piece) <= _BYTE_OF.keys():
            utf8 = bytes(map(_BYTE_OF.__getitem__, piece))
        elif byte := re.fullmatch("<0x([0-9A-F]{2})>", piece):
            utf8 = bytes.fromhex(byte[1])
        else:
            utf8 = piece.replace("▁", " ").encode()
        try:
            name = utf8.decode()
        except UnicodeDecodeError:
            name = "bytes:" + "".join(f"\\x{byte:02x}" for byte in utf8)
        return Token(name, utf8, sum(byte & 0xC0 != 0x80 for byte in utf8), False)
