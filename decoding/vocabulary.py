"""The bytes that each token stands for."""

import re

import tokenizers

# Byte-level vocabularies spell printable bytes as themselves, and the others as the characters from 256 on.
_PRINTABLE = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(256 + rank): byte for rank, byte in enumerate(byte for byte in range(256) if byte not in _PRINTABLE)
}


def token_bytes(tokenizer: tokenizers.Tokenizer) -> list[bytes]:
    """What each id adds to a text. Special tokens have their spellings."""
    ids, lead = range(max(tokenizer.get_vocab().values()) + 1), tokenizer.encode("a", add_special_tokens=False).ids
    # Decoders drop the space before a text's first token, so each id follows another.
    texts = tokenizer.decode_batch([[*lead, token] for token in ids], skip_special_tokens=False)
    start = len(tokenizer.decode(lead, skip_special_tokens=False))

    def spell(token: int, text: str) -> bytes:
        if "\ufffd" not in text:
            return text.encode()
        # The token holds part of a character.
        piece = tokenizer.id_to_token(token) or ""
        if re.fullmatch("<0x[0-9A-F]{2}>", piece):
            return bytes.fromhex(piece[3:5])
        return bytes(map(_BYTE_OF.__getitem__, piece)) if set(piece) <= _BYTE_OF.keys() else text.encode()

    return [spell(token, text[start:]) for token, text in enumerate(texts)]
