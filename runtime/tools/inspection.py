"""Draws one search: its tree, the entropy along the best result, and that result's cross-attention."""

import dataclasses
import os
import pathlib
from collections.abc import Callable
from typing import Any

import numpy as np

from ...configs.extras import require
from ...configs.search import Search
from ...layers.models.whole import WholeModel
from ..engine.devices import outside_mesh
from ..engine.lane import Answer
from ..generator import Generator
from ..models.stacks import as_model
from ..pipeline import Job, Pipeline
from ..results import Result, results_of

MOST_BEAMS = 32
MOST_STEPS = 256
_BEST = "#1d5fa8"
_FINISHED = "#2c8a4a"
_PRUNED = "#8c8c8c"
Route = tuple[int, ...]
Label = Callable[[int], str]


@dataclasses.dataclass(frozen=True)
class _Node:
    level: int
    log_prob: float
    ending: str = ""


def _tree(trace: Any, results: list[Result]) -> dict[Route, _Node]:
    """Each sequence that was a beam, at its row's level, and each result, in a level beyond those of its step."""
    nodes: dict[Route, _Node] = {(): _Node(0, 0.0)}
    paths: list[Route] = [()] * trace.token.shape[1]
    for tokens, parents, log_probs in zip(trace.token.tolist(), trace.parent, trace.log_prob, strict=True):
        paths = [(*paths[parent], token) for token, parent in zip(tokens, parents, strict=True)]
        for level, path in enumerate(paths):
            if -1 not in path:
                nodes.setdefault(path, _Node(level, nodes[path[:-1]].log_prob + float(log_probs[level])))
    for result in results:
        path = tuple(result.tokens)
        free = 1 + max((node.level for other, node in nodes.items() if len(other) == len(path)), default=-1)
        ending = f"{result.finish_reason}: {result.score:.2f}"
        nodes[path] = _Node(nodes[path].level if path in nodes else free, sum(result.token_log_probs), ending)
    return nodes


def _draw_tree(axes: Any, nodes: dict[Route, _Node], best: Route, label: Label) -> None:
    kept = {path[:size] for path, node in nodes.items() if node.ending for size in range(len(path) + 1)}
    for path, node in nodes.items():
        colour = _BEST if path == best[: len(path)] else _FINISHED if path in kept else _PRUNED
        if path:
            levels = nodes[path[:-1]].level, node.level
            axes.plot([len(path) - 1, len(path)], levels, color=colour, linewidth=2 if colour == _BEST else 1)
        text = f"{label(path[-1])}\n{node.ending or f'{node.log_prob:.2f}'}" if path else "start"
        box = {"boxstyle": "round", "edgecolor": colour, "facecolor": colour if node.ending else "white"}
        ink = "white" if node.ending else colour
        axes.text(len(path), node.level, text, ha="center", va="center", size=8, color=ink, bbox=box)
    axes.set_title(
        "Summed log-probs. Blue: best. Green: other results. Filled: finished, with score. Grey: pruned.",
        loc="left",
        size=9,
    )
    axes.set_ylim(max(node.level for node in nodes.values()) + 0.6, -0.6)
    axes.set_axis_off()


def _source_labels(source: np.ndarray | None, label: Label) -> list[str]:
    """A source's tokens or, for features, their positions."""
    if source is None:
        return []
    return list(map(label, source.tolist())) if source.ndim == 1 else list(map(str, range(len(source))))


def _draw(nodes: dict[Route, _Node], best: Result, source: list[str], label: Label) -> Any:
    import matplotlib.figure

    steps = max(map(len, nodes))
    places = np.arange(1, len(best.tokens) + 1)
    heights = [0.6 * max(node.level for node in nodes.values()) + 0.8, 1.0]
    heights += [] if best.cross_attentions is None or not best.tokens else [min(0.16 * len(source) + 0.3, 90)]
    figure = matplotlib.figure.Figure(figsize=(max(8, 0.95 * steps + 2), sum(heights) + 1.2), layout="constrained")
    tree, entropy, *alignment = figure.subplots(len(heights), sharex=True, height_ratios=heights)
    _draw_tree(tree, nodes, tuple(best.tokens), label)
    assert best.metrics is not None
    entropy.bar(places, best.metrics.entropy, width=0.5, color=_BEST)
    entropy.set_title("Entropy before each token of the best result, in bits", loc="left", size=9)
    for axes in alignment:
        weights = np.mean(np.asarray(best.cross_attentions), axis=(1, 2)).T
        axes.imshow(weights, cmap="Blues", aspect="auto", extent=(0.5, len(places) + 0.5, len(weights) - 0.5, -0.5))
        axes.set_yticks(range(len(weights)), source, size=8)
        axes.set_title("Cross-attention, averaged over layers and heads", loc="left", size=9)
    figure.axes[-1].set_xticks(places, list(map(label, best.tokens)), size=8)
    figure.axes[-1].set_xlim(-0.6, steps + 0.6)
    return figure


@outside_mesh
def _traced(pipeline: Pipeline, model: Any, job: Job) -> Answer:
    """The one input's answer, with every beam's moves and all that finished."""
    [answer] = pipeline.run(model, Job(job.plan.replace(keeps_trace=True), job.requests))
    return answer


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
    model = generator.decoding_model
    has_cross_attention = isinstance(model, WholeModel) and as_model(model).spec.source is not None
    options |= {"output_metrics": True, "output_attentions": has_cross_attention}
    pipeline, job = generator.prepare_one(item, config, **options)
    if (rows := job.plan.strategy.num_rows) > MOST_BEAMS:
        raise ValueError(f"a picture holds {MOST_BEAMS} beams or samples, got {rows}")
    answer = _traced(pipeline, model, job)
    results = [result for result in results_of(answer, pipeline.text) if result.finish_reason != "empty"]
    nodes = _tree(answer.hypotheses.trace, results)
    vocabulary = pipeline.tokenizer.vocabulary
    if (steps := max(map(len, nodes))) > MOST_STEPS:
        raise ValueError(f"the search took {steps} steps, and a picture holds {MOST_STEPS}; lower max_new_tokens")

    def label(token: int) -> str:
        text = str(token) if vocabulary is None else vocabulary.decode([[token]])[0]
        return "".join(one if one.isprintable() else repr(one)[1:-1] for one in text).replace(" ", "␣") or "␣"

    with matplotlib.rc_context({"text.parse_math": False, "text.usetex": False, "svg.fonttype": "none"}):
        figure = _draw(nodes, results[0], _source_labels(answer.request.source, label), label)
        if path is not None:
            figure.savefig(path)
    return figure
