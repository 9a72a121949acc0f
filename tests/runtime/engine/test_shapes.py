import tiny

import decodax
from decodax.decoding.planning import make_plan
from decodax.runtime.engine.requests import Request
from decodax.runtime.engine.shapes import bucket, coarse, groups
from decodax.runtime.models.stacks import as_model

PLAN, SETTINGS = make_plan([decodax.Greedy(max_new_tokens=2)])


def grouped(*lengths):
    requests = [Request(index=index, prefix=[5] * length, settings=SETTINGS) for index, length in enumerate(lengths)]
    return [(shape.capacity.prompt, len(group)) for shape, group in groups(as_model(tiny.model()).spec, PLAN, requests)]


def test_sizes_round_up_to_few_buckets():
    assert [bucket(size, 32) for size in (0, 32, 33, 300, 513, 769)] == [32, 32, 64, 512, 768, 1024]
    assert [coarse(size) for size in (0, 128, 129, 513, 1025)] == [128, 128, 512, 1024, 2048]


def test_one_long_input_does_not_size_the_arrays_of_short_ones():
    assert grouped(*[20] * 7, 2000, *[20] * 92) == [(2048, 1), (128, 99)]
    assert grouped(*[20] * 31, 400) == [(512, 1), (128, 31)]
    assert grouped(20, 1000) == [(1024, 1), (128, 1)]


def test_a_few_inputs_of_like_lengths_step_together():
    assert grouped(20, 400, 100) == [(512, 3)]
