"""Checks that need several devices or processes, which must be set before JAX starts. Run it as a script."""

import collections
import json
import logging
import re
import sys
import tempfile

import foreign
import jax
import numpy as np
import speech
import tiny
from jax.sharding import NamedSharding, PartitionSpec

import decodax
from decodax.runtime.engine import engine, lane
from decodax.runtime.engine.devices import replicas
from decodax.runtime.models.stacks import as_model

INPUTS = [tiny.ids(1 + index, seed=index).tolist() for index in range(13)]
SEARCH = decodax.BeamSearch(num_beams=3, max_new_tokens=30, min_new_tokens=30)


def evaluator(inputs=INPUTS, **options):
    return decodax.Evaluator(None, inputs, inputs, SEARCH, metrics="chrf", **options)


def record_steps():
    """Collects every compiled step from here on."""
    steps, start = [], lane.Lane.__init__

    def spy(self, *arguments, **options):
        start(self, *arguments, **options)
        steps.append((self._advance.as_text(), self._state.cache.layers[0]["attention"].generated.keys.sharding))

    lane.Lane.__init__ = spy
    return steps


def collectives(text):
    return collections.Counter(re.findall(r" (all-[a-z-]+|collective-[a-z-]+|reduce-scatter)\(", text))


def transcribing():
    clips = [speech.babble(1, seed) for seed in range(3)]
    generator = speech.generator()
    expected = generator.transcribe(clips, num_beams=1, **speech.UNCHECKED)
    generator.mesh = jax.make_mesh((2, 2), ("data", "model"))
    found = generator.transcribe(clips, num_beams=1, **speech.UNCHECKED)
    assert [one.segments for one in found] == [one.segments for one in expected]


def one_process():
    model = tiny.model(tiny.SEQ2SEQ.override({"decoder.block.feed_forward.gated": True}))
    expected, scores = evaluator(slots=1)(model), decodax.Generator(model).score(INPUTS, INPUTS)
    assert expected["cut"] == 13
    steps, compiles = record_steps(), []
    logging.getLogger("jax._src.interpreters.pxla").addFilter(compiles.append)
    for shape in ((4, 1), (2, 2)):
        mesh = jax.make_mesh(shape, ("data", "model"))
        evaluate = evaluator(mesh=mesh, slots=2)
        with jax.set_mesh(mesh):
            found = evaluate(model)
        assert (found.hypotheses, found["chrf"]) == (expected.hypotheses, expected["chrf"])
        assert len({device for _, sharding in steps for device in sharding.device_set}) == 4
        for text, sharding in steps:
            assert sharding.shard_shape((2, 2, 8, 4)) == (2, 2 // shape[1], 8, 4)
            # A sum for the embedding and for each of two blocks' three layers, and the logits.
            assert collectives(text) == ({"all-reduce": 1 + 2 * 3, "all-gather": 1} if shape[1] > 1 else {}), (
                collectives(text)
            )
        with jax.log_compiles():
            compiles.clear()
            assert evaluate(tiny.randomized(model, seed=1)).hypotheses != expected.hypotheses
            assert not compiles
        steps.clear()

    with tempfile.TemporaryDirectory() as folder:
        decodax.Generator(model).save(folder)
        loaded = decodax.load(folder, mesh=mesh)
    decoding = loaded.decoding_model
    assert buffers(*jax.tree.leaves([one.model for one in replicas(as_model(decoding), mesh)])) == buffers(
        *jax.tree.leaves(decoding)
    )
    assert evaluator(slots=2)(decoding).hypotheses == expected.hypotheses
    jax.tree.map(np.testing.assert_array_equal, loaded.model, model)
    table = loaded.model.decoder.head.get_value()
    assert table.sharding.shard_shape(table.shape) == (16, 16)
    weight = loaded.model.decoder.blocks[0].attention.qkv.weight.get_value()
    assert weight.sharding.shard_shape(weight.shape) == (len(weight) // 2, 16)
    views = [
        one.model.whole().module.decoder.blocks[0].attention.qkv.weight.get_value()
        for one in replicas(as_model(loaded.model), None)
    ]
    assert buffers(*views) == buffers(weight)
    found = loaded.score(INPUTS, INPUTS)
    np.testing.assert_allclose([one[0].score for one in found], [one[0].score for one in scores], rtol=1e-5)

    # Split over the data axis, as fully sharded training leaves them.
    spread = jax.device_put(model, NamedSharding(mesh, PartitionSpec("data")))
    assert buffers(*jax.tree.leaves([one.model for one in replicas(as_model(spread), mesh)])) == buffers(
        *jax.tree.leaves(spread)
    )
    assert evaluator()(spread).hypotheses == expected.hypotheses


def other_models():
    """A user's functions, an ensemble with ours, and a constraint on the host."""
    mesh = jax.make_mesh((2, 2), ("data", "model"))
    fused = decodax.Ensemble([tiny.model(), foreign.recurrent().model], [1.0, 0.5])
    options = {"num_beams": 2, "max_new_tokens": 5, "eos_token_id": 1, "constraint": decodax.Regex("(w1[0-9] ?)+")}
    expected, found = (
        decodax.Generator(fused, tiny.tokenizer(), mesh=one).generate(INPUTS[:4], **options) for one in (None, mesh)
    )
    assert [ranked[0].tokens for ranked in found] == [ranked[0].tokens for ranked in expected]


def buffers(*arrays):
    return {shard.data.unsafe_buffer_pointer() for array in arrays for shard in array.addressable_shards}


def two_processes(address, index):
    jax.distributed.initialize(address, 2, index, coordinator_bind_address=address)
    model, steps = tiny.model(), []
    submit = engine.Engine.submit
    engine.Engine.submit = lambda self, requests: steps.append(len(requests)) or submit(self, requests)
    spread = NamedSharding(jax.make_mesh((2,), ("data",)), PartitionSpec("data"))
    spread = jax.tree.map(
        lambda leaf: jax.make_array_from_callback(leaf.shape, spread, np.asarray(leaf).__getitem__), model
    )
    results = [evaluator([INPUTS[:5], INPUTS[5:7]][index])(model), evaluator(INPUTS[:7])(spread)]
    print(json.dumps([steps, [[result.hypotheses, result["chrf"]] for result in results]]))


if __name__ == "__main__":
    if sys.argv[1:]:
        two_processes(sys.argv[1], int(sys.argv[2]))
    else:
        other_models()
        transcribing()
        one_process()
