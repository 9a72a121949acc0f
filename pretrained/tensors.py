"""A model's parameters to and from a checkpoint's named tensors."""

import math
import re
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh
from jax.typing import DTypeLike

from ..configs.models import EncoderDecoderConfig, ModelConfig
from ..layers.models.whole import WholeModel, build
from ..layers.sharding import weight_shardings
from ..layers.weights.matrix import Matrix, Narrow
from ..layers.weights.narrow import exact_copy
from .family import Family
from .links import Link, Linked, as_data, is_key, links_of, outline
from .weights import Weights


def _listed(names: Iterable[str]) -> str:
    names = sorted(names)
    more = f" and {len(names) - 5} more" if len(names) > 5 else ""
    return ", ".join(names[:5]) + more


def _own_links(model: WholeModel) -> set[Link]:
    return {linked.link for linked in links_of(model, None)}


def _check_fits_its_config(model: WholeModel) -> None:
    rebuilt = nnx.eval_shape(lambda: build(model.config))
    differing = _own_links(model) ^ _own_links(rebuilt)
    if differing:
        names = _listed({link.names[0] for link in differing})
        raise ValueError(f"the model no longer fits its config, so it could not be loaded again: see {names}")


def export(model: WholeModel, family: Family | None) -> dict[str, np.ndarray]:
    """A model's tensors under a family's names or, without one, under our own paths."""
    _check_fits_its_config(model)
    tensors = {}
    for variable, link in links_of(model, family):
        ours = variable.dense() if isinstance(variable, Matrix) else as_data(variable.get_value())
        for name, part in zip(link.names, link.split(np.asarray(ours)), strict=True):
            if name not in link.absent:
                tensors[name] = np.asarray(part, order="C")
    return tensors


def _stored_names(family: Family, weights: Weights) -> dict[str, str]:
    """The name that each tensor has in the files, by its name in the family's table."""
    complete = (family.base, *(name for name in family.tensors.values() if isinstance(name, str)))
    stored = {name if name.startswith(complete) else family.base + name: name for name in weights.names}
    return {name: original for name, original in stored.items() if not re.fullmatch(family.unused, name)}


def _resolve_ties(config: ModelConfig, family: Family, stored: dict[str, str], weights: Weights) -> ModelConfig:
    """Leaves one name in `stored` for each shared table, and unties a head that is stored with other values."""
    stack = "decoder." if isinstance(config, EncoderDecoderConfig) else ""
    embedding = str(family.tensors[f"{stack}embedding"])
    head = str(family.tensors[f"{stack}head"])
    copies = list(family.embedding_copies)
    if config.decoder.tie_embeddings:
        copies.append(head)
    for name in copies:
        if name not in stored:
            continue
        if embedding in stored and not weights.equal(stored[name], stored[embedding]):
            if name == head:  # As transformers does.
                return config.override({f"{stack}tie_embeddings": False})
            raise ValueError(f"{name} differs from {embedding}, but this family shares one embedding table")
        stored.setdefault(embedding, stored.pop(name))
    return config


def _check_names(links: list[Linked], stored: dict[str, str]) -> None:
    """Raises unless the checkpoint has just the tensors that the model needs."""
    wanted = {name for _, link in links for name in link.names if name in stored or not link.is_logit_bias}
    wanted -= {name for _, link in links for name in link.absent}
    problems = []
    if missing := wanted - stored.keys():
        problems.append(f"lacks {_listed(missing)}")
    if leftover := stored.keys() - wanted:
        problems.append(f"has no place in the model for {_listed(leftover)}")
    if problems:
        raise ValueError(f"the checkpoint {'; it '.join(problems)}")


def _read_array(
    link: Link, stored: dict[str, str], weights: Weights, abstract: Any, narrow: bool = False
) -> np.ndarray | jax.Array:
    """A link's tensors, checked and fused into the array that `abstract` outlines. `narrow` keeps 16-bit ones so."""
    parts = []
    for name, shape in zip(link.names, link.stored_shapes(), strict=True):
        part = weights.read(stored[name]) if name in stored else np.zeros(shape, abstract.dtype)
        parts.append(part)
        if part.shape != shape:
            raise ValueError(f"{name} has shape {list(part.shape)}, but config.json implies {list(shape)}")
        if jnp.issubdtype(abstract.dtype, jnp.floating) and not jnp.issubdtype(part.dtype, jnp.floating):
            raise ValueError(f"{name} is stored as {part.dtype}; decodax reads float32, float16 and bfloat16 weights")
    if is_key(abstract):
        return jax.random.wrap_key_data(jnp.asarray(parts[0]))
    keeps_type = narrow and all(part.dtype == parts[0].dtype and part.itemsize == 2 for part in parts)
    return np.asarray(link.fuse(parts), None if keeps_type else abstract.dtype, order="C")


def _read_value(variable: nnx.Variable, link: Link, stored: dict[str, str], weights: Weights, narrow: bool) -> Any:
    """What a variable holds, on the host."""
    if not isinstance(variable, Matrix):
        return _read_array(link, stored, weights, variable.get_value())
    packed = variable.pack(_read_array(link, stored, weights, outline(variable), narrow))
    return jax.tree.map(np.ascontiguousarray, packed)


def restore(
    config: ModelConfig, family: Family | None, weights: Weights, dtype: DTypeLike, mesh: Mesh | None, narrow: bool
) -> WholeModel:
    """Builds the model around the stored tensors, holding one at a time beside it.

    With `narrow`, each float32 matrix is kept in 16 bits if that is exact, until the model is passed to `widen`.
    """
    if family is None:
        stored = {name: name for name in weights.names}
    else:
        stored = _stored_names(family, weights)
        config = _resolve_ties(config, family, stored, weights)
    model = nnx.eval_shape(lambda: build(config, dtype=dtype))
    links = links_of(model, family)
    _check_names(links, stored)
    places = {id(variable): place for variable, place in weight_shardings(model, mesh)} if mesh else {}
    # Largest first: its copies then come and go while little else is in memory.
    for variable, link in sorted(links, key=lambda linked: math.prod(linked.link.shape), reverse=True):
        may_narrow = narrow and type(variable) is Matrix and outline(variable).dtype == jnp.float32
        value = jax.device_put(_read_value(variable, link, stored, weights, may_narrow), places.get(id(variable)))
        if may_narrow:
            copy = exact_copy(value) if value.dtype == jnp.float32 else value
            value = value if copy is None else Narrow(copy)
        variable.set_value(jax.block_until_ready(value))
    return model
