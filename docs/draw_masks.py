"""Draws docs/masks/*.svg from the masks themselves: python docs/draw_masks.py"""

import pathlib

import numpy as np

import decodax

SIZE, CELL = 12, 11
PLAIN = decodax.Tokens.of(1, SIZE)
PICTURES = {
    "causal": (decodax.Causal(), PLAIN),
    "cached": (decodax.Causal(), decodax.Tokens.of(1, 4, offset=8), PLAIN),
    "window": (decodax.SlidingWindow(size=4), PLAIN),
    "chunked": (decodax.Chunked(size=4), PLAIN),
    "bidirectional": (decodax.Bidirectional(), PLAIN),
    "bidirectional-window": (decodax.BidirectionalWindow(size=3), PLAIN),
    "prefix": (decodax.PrefixLM(length=5), PLAIN),
    "padding": (decodax.KeyPadding(), decodax.Tokens.of(1, SIZE, lengths=[9])),
    "segments": (decodax.SameSegment(), decodax.Tokens.of(1, SIZE, segment_ids=[[1] * 5 + [2] * 3 + [3] * 4])),
    "function": (
        decodax.Causal()
        & (decodax.SlidingWindow(size=3) | decodax.MaskFunction(function=lambda query, key: key.position < 2)),
        PLAIN,
    ),
}


def draw(shown: np.ndarray) -> str:
    cells = "".join(
        f'<rect x="{key * CELL}" y="{query * CELL}" width="{CELL - 1}" height="{CELL - 1}" '
        f'fill="{"#2b6cb0" if seen else "#e2e8f0"}"/>'
        for (query, key), seen in np.ndenumerate(shown)
    )
    height, width = (CELL * size for size in shown.shape)
    return f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}">{cells}</svg>\n'


if __name__ == "__main__":
    for name, arguments in PICTURES.items():
        path = pathlib.Path(__file__).with_name("masks") / f"{name}.svg"
        path.write_text(draw(np.asarray(decodax.dense_mask(*arguments))[0, 0]))
