"""Tells a call's inputs apart, and pairs each with what goes with it."""

import numbers
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np


class Input(NamedTuple):
    """One input as the caller gave it, with what goes with it."""

    item: Any
    decoder_prefix: Any = None
    cross_attention_data: Any = None
    cross_attention_logit_biases: Any = None


def is_features(item: Any) -> bool:
    """Whether it is one input's float array [length, ...]."""
    return getattr(item, "ndim", 0) >= 2 and jnp.issubdtype(item.dtype, jnp.floating)


def as_batch(inputs: Any) -> list[Any]:
    """A lone text, id list, conversation or matrix of features becomes a batch of one."""
    if isinstance(inputs, str):
        return [inputs]
    if isinstance(inputs, Mapping | bytes):
        raise ValueError(f"inputs must be a list of texts, id lists or conversations, got {type(inputs).__name__}")
    if is_features(inputs):
        return [inputs] if inputs.ndim == 2 else list(np.asarray(inputs))
    inputs = inputs.tolist() if hasattr(inputs, "tolist") else list(inputs)
    return [inputs] if inputs and all(isinstance(item, numbers.Number | Mapping) for item in inputs) else inputs


def inputs_of(items: Any, prefixes: Any, data: Any, biases: Any) -> list[Input]:
    """The inputs of a call. Each of the other arguments is None, or has an entry for each item."""
    items = as_batch(items)
    named = {"decoder_prefixes": prefixes, "cross_attention_data": data, "cross_attention_logit_biases": biases}
    for name, values in named.items():
        if isinstance(values, str) or (values is not None and len(values) != len(items)):
            raise ValueError(f"{name} must be a list with one entry for each of the {len(items)} inputs")
    columns = [[None] * len(items) if values is None else values for values in named.values()]
    return [Input(*row) for row in zip(items, *columns, strict=True)]


def each_input(items: Iterable[Any], decoder_prefix: Any, data: Any, biases: Any) -> Iterator[Input]:
    """`inputs_of` for iterables, with one decoder prefix for all."""
    named = {"cross_attention_data": data, "cross_attention_logit_biases": biases}
    companions = {name: values for name, values in named.items() if values is not None}
    for item, *values in zip(items, *companions.values(), strict=True):
        yield Input(item, decoder_prefix, **dict(zip(companions, values, strict=True)))
