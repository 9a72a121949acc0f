"""All of a call's constraints as arrays: an automaton for choices and phrases, and grammars for the host."""

import functools
from typing import Any, NamedTuple

import numpy as np
from flax import struct
from jaxtyping import Array, Int, UInt8

from ...configs.constraints import Choices, Constraint, JsonSchema, Phrases, Regex
from ..vocabulary import Vocabulary
from .automaton import Automaton
from .graphs import graph_of
from .matchers import Matchers, as_table, grammar_of, matchers_of


class Wanted(NamedTuple):
    """A config's constraint, and the EOS ids that may end its output."""

    constraint: Constraint | None
    eos: tuple[int, ...]


class Start(struct.PyTreeNode):
    """A row's first node in the automaton, and its grammar, or -1 for none.

    Some tokenizers drop the space before a text's first token, so a row whose output opens the text has a second pair.
    """

    node: Any
    grammar: Any
    opening_node: Any
    opening_grammar: Any


class Constraints(struct.PyTreeNode):
    """The tables that `Start` points into.

    Attributes:
        silent_ids: The tokens that add no text, padded with -1. After nothing but these, the output opens the text.
    """

    automaton: Automaton | None
    grammars: UInt8[Array, "grammars width"] | None
    silent_ids: Int[Array, " ids"]
    matchers: Matchers | None = struct.field(pytree_node=False)
    has_phrases: bool = struct.field(pytree_node=False)


def _check(wanted: Wanted, vocabulary: Vocabulary | None) -> None:
    constraint = wanted.constraint
    name = type(constraint).__name__
    if not isinstance(constraint, Choices | Phrases | Regex | JsonSchema | None):
        raise TypeError(f"a constraint is a Choices, Phrases, Regex or JsonSchema, got {name}")
    if not wanted.eos and not isinstance(constraint, Phrases | None):
        raise ValueError(f"{name} needs eos_token_id, with which an output ends once it is complete")
    if vocabulary is None and constraint is not None and constraint.holds_text():
        raise ValueError(f"{name} holds text, so it needs a tokenizer")


def _grammar(constraint: Regex | JsonSchema, vocabulary: Vocabulary, opening: bool) -> bytes:
    lead = '" "' if opening else '" "?' if vocabulary.separates_tokens else ""
    grammar = grammar_of(constraint, lead).encode()
    if problem := matchers_of(vocabulary).problem(grammar):
        # The lines after the message quote the grammar.
        cause = " ".join(problem.partition("\n   ")[0].split() if "error:" not in problem else problem.split())
        raise ValueError(f"the {type(constraint).__name__} cannot be enforced: {cause:.240}")
    return grammar


def _silent_ids(vocabulary: Vocabulary | None) -> Int[np.ndarray, " ids"]:
    return np.array(sorted(vocabulary.special_ids) if vocabulary and vocabulary.special_ids else [-1], np.int32)


@functools.lru_cache(maxsize=4)
def constraints_of(
    all_wanted: tuple[Wanted, ...], vocabulary: Vocabulary | None
) -> tuple[Constraints | None, dict[Wanted, Start]]:
    """The tables, as NumPy's arrays, and where each of the wanted constraints starts in them."""
    kinds = [wanted.constraint for wanted in all_wanted]
    if not any(kinds):
        return None, {}
    for wanted in all_wanted:
        _check(wanted, vocabulary)
    on_text = vocabulary is not None and any(kind.holds_text() for kind in kinds if kind)
    drops_space = vocabulary is not None and on_text and vocabulary.drops_first_space
    cases = [(wanted, opening) for wanted in all_wanted for opening in {False, drops_space}]

    automaton = None
    nodes = dict.fromkeys(cases, 0)
    if any(isinstance(kind, Choices | Phrases) for kind in kinds):
        graphs = [graph_of(wanted.constraint, wanted.eos, vocabulary, opening) for wanted, opening in cases]
        automaton, first_nodes = Automaton.of(graphs)
        nodes = dict(zip(cases, first_nodes, strict=True))

    grammars: list[bytes] = []
    indices = dict.fromkeys(cases, -1)
    for wanted, opening in cases:
        if isinstance(wanted.constraint, Regex | JsonSchema) and vocabulary is not None:
            indices[wanted, opening] = len(grammars)
            grammars.append(_grammar(wanted.constraint, vocabulary, opening))

    def start(wanted: Wanted) -> Start:
        within = (wanted, False)
        opening = (wanted, drops_space)
        return Start(*np.array([nodes[within], indices[within], nodes[opening], indices[opening]], np.int32))

    tables: dict[str, Any] = {
        "grammars": as_table(grammars) if grammars else None,
        "silent_ids": _silent_ids(vocabulary),
    }
    constraints = Constraints(
        **tables,
        automaton=automaton,
        matchers=matchers_of(vocabulary) if grammars else None,
        has_phrases=any(isinstance(kind, Phrases) for kind in kinds),
    )
    return constraints, {wanted: start(wanted) for wanted in all_wanted}
