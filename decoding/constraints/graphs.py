"""Choices and phrases as graphs over token ids, built on the host."""

import collections
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int

from ...configs.constraints import Choices, Constraint, Phrases
from ..vocabulary import Vocabulary

Ids = tuple[int, ...]


class Graph(NamedTuple):
    """Node 0 is the start.

    Attributes:
        edges: Rows of node, token and next node.
        default: Where any other token leads; -1 if it is banned.
        needed: 0 where the constraint is met. With a default, exactly the fewest tokens that would meet it.
    """

    edges: Int[np.ndarray, "edges 3"]
    default: Int[np.ndarray, " nodes"]
    needed: Int[np.ndarray, " nodes"]


def _edge_table(edges: Any) -> Int[np.ndarray, "edges 3"]:
    return np.array(edges, np.int32).reshape(-1, 3)


def _trie(choices: Sequence[Ids]) -> Graph:
    children: dict[tuple[int, int], int] = {}
    ends = []
    for choice in choices:
        node = 0
        for token in choice:
            node = children.setdefault((node, token), len(children) + 1)
        ends.append(node)
    needed = np.ones(len(children) + 1, np.int32)
    needed[ends] = 0
    return Graph(_edge_table([(*edge, child) for edge, child in children.items()]), np.full_like(needed, -1), needed)


def _distances(edges: list[tuple[int, int, int]], goal: int, size: int) -> Int[np.ndarray, " nodes"]:
    """The fewest edges from each node to the goal."""
    before = collections.defaultdict(list)
    distance = {goal: 0}
    queue = [goal]
    for node, _, child in edges:
        before[child].append(node)
    for child in queue:
        for node in before[child]:
            if node not in distance:
                distance[node] = distance[child] + 1
                queue.append(node)
    return np.array([distance[node] for node in range(size)], np.int32)


def _containing(phrases: Sequence[Ids]) -> Graph:
    """A node is the phrases still missing, and the longest start of one that the output ends with."""
    nodes: list[tuple[frozenset[Ids], Ids]] = [(frozenset(phrases), ())]
    index = {nodes[0]: 0}
    edges = []
    default = []

    def number(missing: frozenset[Ids], text: Ids) -> int:
        tails = [text[cut:] for cut in range(len(text))]
        missing -= set(tails)
        node = missing, next((tail for tail in tails if any(one[: len(tail)] == tail for one in missing)), ())
        if node not in index:
            index[node] = len(nodes)
            nodes.append(node)
        return index[node]

    for node, (missing, text) in enumerate(nodes):
        tails = [text[cut:] for cut in range(len(text) + 1)]
        going_on = {one[len(tail)] for one in missing for tail in tails if one[: len(tail)] == tail}
        edges += [(node, token, number(missing, (*text, token))) for token in going_on]
        default.append(number(missing, ()))
    needed = _distances(edges, index[frozenset(), ()], len(nodes))
    return Graph(_edge_table(edges), np.array(default, np.int32), needed)


def _spelled(constraint: Choices | Phrases, vocabulary: Vocabulary, opening: bool) -> dict[str, Ids]:
    """The tokens of each entry that is a text."""
    texts = [entry for entry in constraint.entries if isinstance(entry, str)]
    if isinstance(constraint, Phrases):
        rows = vocabulary.encode_after([" " + text.strip() for text in texts])
    elif opening or vocabulary.separates_tokens:
        rows = vocabulary.encode(texts)
    else:
        rows = vocabulary.encode_after(texts)
    for text, written in zip(texts, vocabulary.decode(rows, skip_special=True), strict=True):
        if written.strip() != text.strip():
            raise ValueError(f"the tokenizer cannot write {text!r:.80}; it comes out as {written!r:.80}")
    return dict(zip(texts, map(tuple, rows), strict=True))


def graph_of(constraint: Constraint | None, eos: Ids, vocabulary: Vocabulary | None, opening: bool) -> Graph:
    """The graph of some choices or phrases; for any other constraint, one that allows everything.

    With `opening`, the output starts a text, whose first token loses its space.
    """
    if not isinstance(constraint, Choices | Phrases):
        return _containing([])
    spelled = _spelled(constraint, vocabulary, opening) if vocabulary and constraint.holds_text() else {}
    entries = [spelled[entry] if isinstance(entry, str) else entry for entry in constraint.entries]
    if isinstance(constraint, Choices):
        entries = [entry[:-1] if entry and entry[-1] in eos else entry for entry in entries]
    if not set(eos).isdisjoint(itertools.chain.from_iterable(entries)):
        raise ValueError(f"an entry of {type(constraint).__name__} holds an EOS id, which would end the output")
    return _trie(entries) if isinstance(constraint, Choices) else _containing(entries)
