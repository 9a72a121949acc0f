"""A model's parameters to and from a checkpoint's named tensors."""

import dataclasses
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
from ..layers.models.whole import Model, build
from ..layers.sharding import weight_shardings
from ..layers.weights.matrix import Matrix
from .family import Family
from .files import Weights


@dataclasses.dataclass(frozen=True)
class _Link:
    """One parameter of ours, and the tensors that are fused into it.

    Their rows come part by part, in the proportions `shares`. Ours come KV head by KV head.
    """

    names: tuple[str, ...]
    shape: tuple[int, ...]
    kv_heads: int = 1
    shares: tuple[int, ...] = (1,)
    transposed: bool = False
    # BART's logit bias is [1, vocab], and zero when it is not stored.
    is_logit_bias: bool = False

    def _cuts(self, rows: int) -> list[int]:
        return [rows * share // sum(self.shares) for share in np.cumsum(self.shares[:-1], dtype=int)]

    def split(self, ours: np.ndarray) -> list[np.ndarray]:
        if len(self.shares) == 1:
            parts = [ours[None] if self.is_logit_bias else ours]
        else:
            by_head = ours.reshape(self.kv_heads, -1, *self.shape[1:])
            parts = [part.reshape(-1, *self.shape[1:]) for part in np.split(by_head, self._cuts(by_head.shape[1]), 1)]
            parts = [np.concatenate(parts)] if len(self.names) == 1 else parts
        return [part.T if self.transposed else part for part in parts]

    def fuse(self, theirs: list[np.ndarray]) -> np.ndarray:
        parts = [part.T if self.transposed else part for part in theirs]
        if len(self.shares) == 1:
            return parts[0].reshape(self.shape)
        parts = np.split(parts[0], self._cuts(self.shape[0])) if len(parts) == 1 else parts
        return np.concatenate([part.reshape(self.kv_heads, -1) for part in parts], axis=1).reshape(self.shape)

    def stored_shapes(self) -> list[tuple[int, ...]]:
        return [part.shape for part in self.split(np.broadcast_to(np.int8(0), self.shape))]


def _link(model: Model, path: tuple[Any, ...], shape: tuple[int, ...], family: Family | None) -> _Link:
    if family is None:
        return _Link((".".join(map(str, path)),), shape)
    layer = next((key for key in path if isinstance(key, int)), None)
    keys = ["{}" if isinstance(key, int) else key for key in path]
    if ".".join(keys) in family.tensors:
        return _Link((str(family.tensors[".".join(keys)]),), shape, is_logit_bias=keys[-1] == "logit_bias")
    theirs, suffix = family.tensors[".".join(keys[:-1])], "bias" if keys[-1] == "bias" else "weight"
    names = tuple(f"{name.format(layer)}.{suffix}" for name in ([theirs] if isinstance(theirs, str) else theirs))
    link = _Link(names, shape, shares=(1,) * len(names), transposed=family.transposed)
    if keys[-2] not in ("qkv", "key_value"):
        return link
    attention: Any = model
    for key in path[:-2]:
        attention = attention[key] if isinstance(key, int) else getattr(attention, key)
    shares = (attention.group, 1, 1) if keys[-2] == "qkv" else (1, 1)
    return dataclasses.replace(link, kv_heads=attention.kv_heads, shares=shares)


def _links(model: Model, family: Family | None) -> list[tuple[nnx.Variable, _Link]]:
    variables = nnx.to_flat_state(nnx.state(model))
    for path, variable in variables:
        if not isinstance(variable, nnx.Variable):
            raise ValueError(f"{'.'.join(map(str, path))} is a bare array; wrap it in nnx.Param or nnx.Variable")
    return [(variable, _link(model, path, _outline(variable).shape, family)) for path, variable in variables]


def _outline(variable: nnx.Variable) -> Any:
    """The shape and dtype of what is stored for it."""
    if not isinstance(variable, Matrix):
        return _as_data(variable.get_value())
    arrays = jax.tree.leaves(variable)
    return jax.ShapeDtypeStruct(arrays[0].shape[:: 1 - 2 * variable.output_axis], arrays[-1].dtype)


def _tensor(variable: nnx.Variable) -> np.ndarray:
    return np.asarray(variable.dense() if isinstance(variable, Matrix) else _as_data(variable.get_value()))


def _is_key(value: Any) -> bool:
    return jnp.issubdtype(value.dtype, jax.dtypes.prng_key)


def _as_data(value: Any) -> Any:
    """A user's layer may hold random keys, which are stored as their bits."""
    if not _is_key(value):
        return value
    return jax.random.key_data(value) if isinstance(value, jax.Array) else jax.eval_shape(jax.random.key_data, value)


def export(model: Model, family: Family | None) -> dict[str, np.ndarray]:
    """The tensors under a family's names or, without one, under our own paths."""
    rebuilt = nnx.eval_shape(lambda: build(model.config))
    found, implied = ({(link.names, link.shape) for _, link in _links(one, None)} for one in (model, rebuilt))
    if found != implied:
        names = _listed({names[0] for names, _ in found ^ implied})
        raise ValueError(f"the model no longer fits its config, so it could not be loaded again: see {names}")
    return {
        name: np.asarray(part, order="C")
        for variable, link in _links(model, family)
        for name, part in zip(link.names, link.split(_tensor(variable)), strict=True)
    }


def _listed(names: Iterable[str]) -> str:
    names = sorted(names)
    return ", ".join(names[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")


def _resolve_ties(config: ModelConfig, family: Family, stored: dict[str, str], weights: Weights) -> ModelConfig:
    """Leaves one name in `stored` for each shared table, and unties a head that is stored with other values."""
    stack = "decoder." if isinstance(config, EncoderDecoderConfig) else ""
    embedding, head = str(family.tensors[f"{stack}embedding"]), str(family.tensors[f"{stack}head"])
    tied = config.decoder.tie_embeddings
    for name in (*family.embedding_copies, *([head] if tied else [])):
        if name not in stored:
            continue
        if embedding in stored and not weights.equal(stored[name], stored[embedding]):
            if name == head:  # As transformers does.
                return config.override({f"{stack}tie_embeddings": False})
            raise ValueError(f"{name} differs from {embedding}, but this family shares one embedding table")
        stored.setdefault(embedding, stored.pop(name))
    return config


def restore(config: ModelConfig, family: Family | None, weights: Weights, dtype: DTypeLike, mesh: Mesh | None) -> Model:
    """Builds the model around the stored tensors, holding one at a time beside it."""
    stored = {name: name for name in weights.names}
    if family is not None:
        unprefixed = (family.base, *(str(name) for name in family.tensors.values() if isinstance(name, str)))
        stored = {name if name.startswith(unprefixed) else family.base + name: name for name in stored}
        stored = {name: original for name, original in stored.items() if not re.fullmatch(family.unused, name)}
        config = _resolve_ties(config, family, stored, weights)
    model = nnx.eval_shape(lambda: build(config, dtype=dtype))
    links = _links(model, family)
    wanted = {name for _, link in links for name in link.names if name in stored or not link.is_logit_bias}
    problems = {"lacks": wanted - stored.keys(), "has no place in the model for": stored.keys() - wanted}
    if report := "; it ".join(f"{problem} {_listed(names)}" for problem, names in problems.items() if names):
        raise ValueError(f"the checkpoint {report}")
    places = {id(variable): place for variable, place in weight_shardings(model, mesh)} if mesh else {}
    # Largest first: its copies then come and go while little else is in memory.
    for variable, link in sorted(links, key=lambda pair: -np.prod(pair[1].shape)):
        if isinstance(variable, Matrix):
            value = jax.tree.map(
                np.ascontiguousarray, variable.pack(_parameter(link, stored, weights, _outline(variable)))
            )
        else:
            value = _parameter(link, stored, weights, variable.get_value())
        variable.set_value(jax.block_until_ready(jax.device_put(value, places.get(id(variable)))))
    return model


def _parameter(link: _Link, stored: dict[str, str], weights: Weights, abstract: Any) -> np.ndarray | jax.Array:
    if link.names[0] not in stored:
        return np.zeros(link.shape, abstract.dtype)
    parts = [weights.read(stored[name]) for name in link.names]
    for name, part, shape in zip(link.names, parts, link.stored_shapes(), strict=True):
        if part.shape != shape:
            raise ValueError(f"{name} has shape {list(part.shape)}, but config.json implies {list(shape)}")
        if jnp.issubdtype(abstract.dtype, jnp.floating) and not jnp.issubdtype(part.dtype, jnp.floating):
            raise ValueError(f"{name} is stored as {part.dtype}; decodax reads float32, float16 and bfloat16 weights")
    if _is_key(abstract):
        return jax.random.wrap_key_data(jnp.asarray(parts[0]))
    return np.asarray(link.fuse(parts), abstract.dtype, order="C")
