"""Draws one search: its tree, the entropy along the best result, and that result's cross-attention."""

import dataclasses
import os
import pathlib
from collections.abc import Callable
from typing import Any

import numpy as np

from ...configs.extras import require
from ...configs.search import Search
from ..generator import Generator
from ..results import Result

MOST_BEAMS, MOST_STEPS = 32, 256
_BEST, _FINISHED, _PRUNED = "#1d5fa8", "#2c8a4a", "#8c8c8c"
Path = tuple[int, ...]
Label = Callable[[int], str]


@dataclasses.dataclass(frozen=True)
class _Node:
    lane: int
    log_prob: float
    ending: str = ""


def _tree(trace: Any, results: list[Result]) -> dict[Path, _Node]:
    """Each sequence that was a beam, in its slot's lane, and each result, in a lane beyond those of its step."""
    nodes: dict[Path, _Node] = {(): _Node(0, 0.0)}
    paths: list[Path] = [()] * trace.token.shape[1]
    for tokens, parents, log_probs in zip(trace.token.tolist(), trace.parent, trace.log_prob, strict=True):
        paths = [(*paths[parent], token) for token, parent in zip(tokens, parents, strict=True)]
        for lane, path in enumerate(paths):
            if -1 not in path:
                nodes.setdefault(path, _Node(lane, nodes[path[:-1]].log_prob + float(log_probs[lane])))
    for result in results:
        path = tuple(result.tokens)
        free = 1 + max((node.lane for other, node in nodes.items() if len(other) == len(path)), default=-1)
        ending = f"{result.finish_reason}: {result.score:.2f}"
        nodes[path] = _Node(nodes[path].lane if path in nodes else free, sum(result.token_log_probs), ending)
    return nodes


def _draw_tree(axes: Any, nodes: dict[Path, _Node], best: Path, label: Label) -> None:
    kept = {path[:size] for path, node in nodes.items() if node.ending for size in range(len(path) + 1)}
    for path, node in nodes.items():
        colour = _BEST if path == best[: len(path)] else _FINISHED if path in kept else _PRUNED
        if path:
            lanes = nodes[path[:-1]].lane, node.lane
            axes.plot([len(path) - 1, len(path)], lanes, color=colour, linewidth=2 if colour == _BEST else 1)
        text = f"{label(path[-1])}\n{node.ending or f'{node.log_prob:.2f}'}" if path else "start"
        box = {"boxstyle": "round", "edgecolor": colour, "facecolor": colour if node.ending else "white"}
        ink = "white" if node.ending else colour
        axes.text(len(path), node.lane, text, ha="center", va="center", size=8, color=ink, bbox=box)
    axes.set_title(
        "Summed log-probs. Blue: best. Green: other results. Filled: finished, with score. Grey: pruned.",
        loc="left",
        size=9,
    )
    axes.set_ylim(max(node.lane for node in nodes.values()) + 0.6, -0.6)
    axes.set_axis_off()


def _draw(nodes: dict[Path, _Node], best: Result, source: list[int] | None, label: Label) -> Any:
    import matplotlib.figure

    steps, places = max(map(len, nodes)), np.arange(1, len(best.tokens) + 1)
    heights = [0.6 * max(node.lane for node in nodes.values()) + 0.8, 1.0]
    heights += [] if best.cross_attentions is None or not best.tokens else [min(0.16 * len(source or ()) + 0.3, 90)]
    figure = matplotlib.figure.Figure(figsize=(max(8, 0.95 * steps + 2), sum(heights) + 1.2), layout="constrained")
    tree, entropy, *alignment = figure.subplots(len(heights), sharex=True, height_ratios=heights)
    _draw_tree(tree, nodes, tuple(best.tokens), label)
    assert best.metrics is not None
    entropy.bar(places, best.metrics.entropy, width=0.5, color=_BEST)
    entropy.set_title("Entropy before each token of the best result, in bits", loc="left", size=9)
    for axes in alignment:
        weights = np.mean(np.asarray(best.cross_attentions), axis=(1, 2)).T
        axes.imshow(weights, cmap="Blues", aspect="auto", extent=(0.5, len(places) + 0.5, len(weights) - 0.5, -0.5))
        axes.set_yticks(range(len(weights)), list(map(label, source or ())), size=8)
        axes.set_title("Cross-attention, averaged over layers and heads", loc="left", size=9)
    figure.axes[-1].set_xticks(places, list(map(label, best.tokens)), size=8)
    figure.axes[-1].set_xlim(-0.6, steps + 0.6)
    return figure


def inspect(
    generator: Generator,
    item: Any,
    config: Search | None = None,
    *,
    path: str | os.PathLike[str] | None = None,
    **options: Any,
) -> Any:
    """A matplotlib figure of one input's search, also saved to a .png or .svg `path`. Options are `stream`'s."""
    require("plots", "matplotlib")
    import matplotlib

    if path is not None and pathlib.Path(path).suffix.lower() not in (".png", ".svg"):
        raise ValueError(f"{path} must end with .png or .svg")
    options |= {
        "output_metrics": True,
        "output_attentions": generator.model.config.decoder is not generator.model.config,
    }
    request, trace, results = generator._traced(item, config, MOST_BEAMS, **options)
    results = [result for result in results if result.finish_reason != "empty"]
    nodes, tokenizer = _tree(trace, results), generator.tokenizer
    if (steps := max(map(len, nodes))) > MOST_STEPS:
        raise ValueError(f"the search took {steps} steps, and a picture holds {MOST_STEPS}; lower max_new_tokens")

    def label(token: int) -> str:
        text = str(token) if tokenizer is None else tokenizer.decode([token], skip_special_tokens=False)
        return "".join(one if one.isprintable() else repr(one)[1:-1] for one in text).replace(" ", "␣") or "␣"

    with matplotlib.rc_context({"text.parse_math": False, "text.usetex": False, "svg.fonttype": "none"}):
        figure = _draw(nodes, results[0], request.source, label)
        if path is not None:
            figure.savefig(path)
    return figure
