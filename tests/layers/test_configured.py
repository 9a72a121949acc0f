import copy
import pickle

import jax
import numpy as np
import pytest
import tiny
from flax import nnx

import decodax


def test_assigning_a_config_is_refused_by_a_model_and_each_of_its_layers():
    model = nnx.clone(tiny.model(tiny.SEQ2SEQ))
    block = model.decoder.blocks[0]
    layers = [block.attention, block.cross_attention, block.feed_forward]
    for module in [model, model.encoder, model.decoder, block, *layers]:
        before = module.config
        with pytest.raises(AttributeError, match=r"decodax\.load\(name, overrides=\{\.\.\.\}\)"):
            module.config = tiny.DECODER
        assert module.config is before


def test_assigning_a_layers_mask_is_refused_too():
    model = nnx.clone(tiny.model())
    with pytest.raises(AttributeError, match=r"Attention\.mask .* overrides="):
        model.blocks[0].attention.mask = decodax.SlidingWindow(size=2)
    with pytest.raises(AttributeError, match="overrides="):
        model.set_attributes(mask=decodax.SlidingWindow(size=2))


def updated(model):
    other = decodax.build(model.config, seed=1)
    nnx.update(other, nnx.state(model))
    return other


COPIES = {
    "split and merge": lambda model: nnx.merge(*nnx.split(model)),
    "clone": nnx.clone,
    "update": updated,
    "jit": jax.jit(lambda model: model),
    "nnx.jit": lambda model: nnx.jit(lambda model: model)(nnx.clone(model)),
    "tree.map": lambda model: jax.tree.map(lambda leaf: leaf, model),
    "pickle": lambda model: pickle.loads(pickle.dumps(model)),
    "deepcopy": copy.deepcopy,
}


@pytest.mark.parametrize("way", COPIES)
def test_a_copy_computes_the_same_and_still_refuses(way):
    model = tiny.model()
    copied = COPIES[way](model)
    np.testing.assert_array_equal(tiny.full_pass(copied, tiny.ids(1, 4)), tiny.full_pass(model, tiny.ids(1, 4)))
    with pytest.raises(AttributeError, match="overrides="):
        copied.config = tiny.CROSS
