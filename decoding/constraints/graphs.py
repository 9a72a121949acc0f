"""Each kind of constraint as a graph over token ids, built on the host."""

import collections
import itertools
import json
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import tokenizers
from jaxtyping import Int

from ...configs.constraints import Choices, Constraint, JsonSchema, Phrases, Regex
from ...configs.extras import require
from ..vocabulary import token_bytes

Tokens = tuple[int, ...]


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


def _closed(edges: Any, size: int, accepting: Sequence[int]) -> Graph:
    needed = np.ones(size, np.int32)
    needed[list(accepting)] = 0
    return Graph(np.array(edges, np.int32).reshape(-1, 3), np.full(size, -1, np.int32), needed)


def _trie(choices: Sequence[Tokens]) -> Graph:
    children, ends = {}, []
    for choice in choices:
        node = 0
        for token in choice:
            node = children.setdefault((node, token), len(children) + 1)
        ends.append(node)
    return _closed([(*edge, child) for edge, child in children.items()], len(children) + 1, ends)


def _distances(edges: list[tuple[int, int, int]], goal: int, size: int) -> Int[np.ndarray, " nodes"]:
    before, distance, queue = collections.defaultdict(list), {goal: 0}, [goal]
    for node, _, child in edges:
        before[child].append(node)
    for child in queue:
        for node in before[child]:
            if node not in distance:
                distance[node] = distance[child] + 1
                queue.append(node)
    return np.array([distance[node] for node in range(size)], np.int32)


def _containing(phrases: Sequence[Tokens]) -> Graph:
    """A node is the phrases still missing, and the longest start of one that the output ends with."""
    nodes: list[tuple[frozenset[Tokens], Tokens]] = [(frozenset(phrases), ())]
    index, edges, default = {nodes[0]: 0}, [], []

    def number(missing: frozenset[Tokens], text: Tokens) -> int:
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
    return Graph(np.array(edges, np.int32).reshape(-1, 3), np.array(default, np.int32), needed)


def _unanchored(pattern: str) -> str:
    """Patterns match as a whole anyway, and anchors cannot stand inside a longer one."""
    return re.sub(r"\A(\^|\\A)|(?<!\\)(\$|\\[zZ])\Z", "", pattern)


def _pattern_of(constraint: Regex | JsonSchema, outlines: Any) -> str:
    def guard(schema: dict[str, Any]) -> dict[str, Any]:
        """A string's pattern is pasted between its quotes."""
        if not isinstance(schema.get("pattern"), str):
            return schema
        pattern = f"(?:{_unanchored(schema['pattern'])})"
        index = outlines.Index(f"{pattern}$", outlines.Vocabulary(256, {bytes([byte]): [byte] for byte in range(256)}))
        if any(
            byte < 32 or byte in b'"\\' for moves in index.get_transitions().values() for byte in moves if byte < 256
        ):
            raise ValueError(f"{schema['pattern']!r} can match a quote, a backslash or a control character; narrow it")
        return schema | {"pattern": pattern}

    if isinstance(constraint, Regex):
        return _unanchored(constraint.pattern)
    return outlines.json_schema.build_regex_from_schema(json.dumps(json.loads(constraint.schema, object_hook=guard)))


def _matching(constraint: Regex | JsonSchema, tokenizer: tokenizers.Tokenizer, eos: Tokens) -> Graph:
    require("constraints", "outlines_core")
    import outlines_core

    outlines: Any = outlines_core
    spellings, words = token_bytes(tokenizer), collections.defaultdict(list)
    unseen = {*eos, *(token for token, added in tokenizer.get_added_tokens_decoder().items() if added.special)}
    for token, spelling in enumerate(spellings):
        if spelling and token not in unseen:
            words[spelling].append(token)
    # Some decoders drop the space with which a text's first token starts.
    lead = tokenizer.encode("a", add_special_tokens=False).ids
    space = " " * (spellings[lead[0]].startswith(b" ") and not tokenizer.decode(lead, False).startswith(" "))
    try:
        pattern = _pattern_of(constraint, outlines)
        # Without the anchor, the first alternative to match would hide longer ones.
        index = outlines.Index(f"{space}(?:{pattern})$", outlines.Vocabulary(eos[0], words))
    except (ValueError, TypeError) as error:
        raise ValueError(f"the {type(constraint).__name__} cannot be compiled: {error}") from error
    moves, start = index.get_transitions(), index.get_initial_state()
    states = np.array(sorted({start, *moves}.union(*(one.values() for one in moves.values()))))
    rows = [np.array([[state] * len(one), list(one), list(one.values())], np.int32).T for state, one in moves.items()]
    edges = np.concatenate(rows)
    edges = edges[edges[:, 1] != eos[0]]

    def number(state: Any) -> Any:
        return (np.searchsorted(states, state) - np.searchsorted(states, start)) % len(states)

    edges[:, ::2] = number(edges[:, ::2])
    return _closed(edges, len(states), number(list(index.get_final_states())))


def _tokens(constraint: Choices | Phrases, tokenizer: tokenizers.Tokenizer | None, eos: Tokens) -> list[Tokens]:
    texts, encoded = [entry for entry in constraint.entries if isinstance(entry, str)], {}
    if texts and tokenizer is not None:
        lead = "a " if isinstance(constraint, Phrases) else ""
        skipped = len(tokenizer.encode(lead.strip(), add_special_tokens=False).ids)
        rows = tokenizer.encode_batch_fast([lead + (t.strip() if lead else t) for t in texts], add_special_tokens=False)
        encoded = {text: tuple(row.ids[skipped:]) for text, row in zip(texts, rows, strict=True)}
        for text, written in zip(encoded, tokenizer.decode_batch(list(encoded.values())), strict=True):
            if written.strip() != text.strip():
                raise ValueError(f"the tokenizer cannot write {text!r:.80}; it comes out as {written!r:.80}")
    entries = [encoded[entry] if isinstance(entry, str) else entry for entry in constraint.entries]
    if isinstance(constraint, Choices):
        entries = [entry[:-1] if entry and entry[-1] in eos else entry for entry in entries]
    if not set(eos).isdisjoint(itertools.chain.from_iterable(entries)):
        raise ValueError(f"an entry of {type(constraint).__name__} holds an EOS id, which would end the output")
    return entries


def graph_of(constraint: Constraint | None, eos: Tokens, tokenizer: tokenizers.Tokenizer | None) -> Graph:
    if constraint is None:
        return _containing([])
    name = type(constraint).__name__
    if not eos and not isinstance(constraint, Phrases):
        raise ValueError(f"{name} needs eos_token_id, with which an output ends once it is complete")
    if tokenizer is None and any(isinstance(entry, str) for entry in getattr(constraint, "entries", [""])):
        raise ValueError(f"{name} holds text, so it needs a tokenizer")
    if isinstance(constraint, Choices | Phrases):
        return (_trie if isinstance(constraint, Choices) else _containing)(_tokens(constraint, tokenizer, eos))
    if not isinstance(constraint, Regex | JsonSchema) or tokenizer is None:
        raise TypeError(f"a constraint is a Choices, Phrases, Regex or JsonSchema, got {name}")
    return _matching(constraint, tokenizer, eos)
