"""Reads a window's timestamps: which text was spoken when, and where the next window starts."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool

from ...configs.models import AudioEncoderConfig
from ...configs.speech import FRAME_STEP, SAMPLE_RATE
from .activity import BLOCK
from .prefixes import SpecialTokens

# Times are in samples from the window's start. This is the step from one timestamp to the next.
TICK = FRAME_STEP * AudioEncoderConfig.frames_per_position
# The model often rounds its times to seconds, so less sound than this beside a segment is taken for part of it.
_MISSED = 2 * SAMPLE_RATE
_SHORTEST_REST = SAMPLE_RATE // 2


class Piece(NamedTuple):
    """Text tokens and their times. One that was not closed has no `end`, and may have no tokens yet."""

    start: int
    end: int | None
    tokens: list[int]


class Heard(NamedTuple):
    """A window's audio: how long it is, which of its blocks have sound, and whether the sound runs past its end."""

    length: int
    changing: Bool[np.ndarray, " blocks"]
    is_cut: bool

    def sound_between(self, start: int, end: int) -> int:
        return int(self.changing[start // BLOCK : end // BLOCK].sum()) * BLOCK


class Settled(NamedTuple):
    """The pieces to keep, which all have an end, and how much of the window they account for."""

    pieces: list[Piece]
    length: int


def pieces_of(tokens: Sequence[int], special: SpecialTokens) -> list[Piece]:
    """The pieces of a search's tokens under `TimestampRules`."""
    pieces: list[Piece] = []
    for token in tokens:
        is_open = bool(pieces) and pieces[-1].end is None
        time = (token - special.first_timestamp) * TICK
        if token < special.eos and is_open:
            pieces[-1].tokens.append(token)
        elif time >= 0 and is_open:
            pieces[-1] = pieces[-1]._replace(end=time)
        elif time >= 0:
            pieces.append(Piece(time, None, []))
    return pieces


def as_they_are(pieces: Sequence[Piece], length: int) -> Settled:
    """All the pieces that start within the audio. The model heard only padding after it."""
    within = [piece for piece in pieces if piece.start < length]
    return Settled([piece._replace(end=min(piece.end or length, length)) for piece in within], length)


def settle(pieces: Sequence[Piece], heard: Heard) -> Settled:
    """Keeps the pieces up to the first place where speech may have been passed over, or was left unfinished."""
    closed = [piece for piece in pieces if piece.end is not None and piece.end > piece.start]
    if not closed:
        return as_they_are(pieces, heard.length)
    for count, (piece, following) in enumerate(itertools.pairwise(closed), 1):
        assert piece.end is not None
        if heard.sound_between(piece.end, following.start) > _MISSED:
            return as_they_are(closed[:count], piece.end)
    end = closed[-1].end
    assert end is not None
    sound_left = heard.sound_between(end, heard.length)
    has_more = len(closed) < len(pieces) and sound_left > _SHORTEST_REST
    if heard.is_cut or has_more or sound_left > _MISSED:
        return as_they_are(closed, min(end, heard.length))
    return as_they_are(pieces, heard.length)
