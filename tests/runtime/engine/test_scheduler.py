import itertools

import numpy as np
import pytest
import tiny

import decodax
from decodax.decoding.planning import make_plan
from decodax.runtime.engine import scheduler
from decodax.runtime.engine.devices import replicas
from decodax.runtime.engine.requests import Request
from decodax.runtime.engine.shapes import bucket, groups
from decodax.runtime.models.stacks import as_model

PLAN, SETTINGS = make_plan([decodax.Greedy(max_new_tokens=2)])


def request(index, length):
    return Request(index=index, source=None, prefix=[5] * length, settings=SETTINGS)


def test_sizes_round_up_to_few_buckets():
    assert [bucket(size, 32) for size in (0, 32, 33, 300, 513, 769)] == [32, 32, 64, 512, 768, 1024]


def test_one_long_input_does_not_size_the_arrays_of_many_short_ones():
    requests = [request(index, 2000 if index == 7 else 20) for index in range(100)]
    found = [(shape.capacity.prompt, len(group)) for shape, group in groups(PLAN, requests, 8, 1)]
    assert found == [(2048, 8), (32, 92)]


def test_an_endless_lane_of_requests_is_read_only_a_little_ahead(monkeypatch):
    monkeypatch.setattr(scheduler, "LOOK_AHEAD", 4)
    indices = itertools.count()
    finished = scheduler.decode(
        replicas(as_model(tiny.model()), None), PLAN, (request(index, 3) for index in indices), 2
    )
    assert sorted(request.index for request, _ in itertools.islice(finished, 8)) == list(range(8))
    assert next(indices) <= 12


@pytest.mark.parametrize("config", [tiny.DECODER, tiny.SEQ2SEQ])
def test_concurrent_lanes_give_what_one_slot_gives(config):
    inputs = [tiny.ids(1 + index % 23, seed=index).tolist() for index in range(70)]
    options = {"num_beams": 8, "max_new_tokens": 8, "eos_token_id": range(1, 6)}
    generator = decodax.Generator(tiny.model(config))
    together, alone = generator.generate(inputs, **options), generator.generate(inputs, slots=1, **options)
    assert [ranked[0].tokens for ranked in together] == [ranked[0].tokens for ranked in alone]
    assert [ranked[0].score for ranked in together] == pytest.approx([ranked[0].score for ranked in alone], abs=2e-5)


def test_rows_that_move_to_a_partner_keep_their_cache_and_metrics(monkeypatch):
    def in_turn(supplies, threads):
        lanes = [first := next(supplies[0])]
        first.refill()
        lanes.append(next(supplies[0]))
        while lanes := [lane for lane in lanes if lane.refill()]:
            counts.append(len(lanes))
            for lane in lanes:
                yield from lane.advance(once=True)

    inputs, counts = [tiny.ids(9 - index, seed=index).tolist() for index in range(6)], []
    configs = [decodax.BeamSearch(num_beams=2, max_new_tokens=n, output_metrics=True) for n in (3, 8, 8, 3, 7, 3)]
    generator = decodax.Generator(tiny.model())
    expected = generator.generate(inputs, configs, slots=3)
    monkeypatch.setattr(scheduler, "_run", in_turn)
    for [one], [other] in zip(generator.generate(inputs, configs, slots=3), expected, strict=True):
        assert one.tokens == other.tokens
        np.testing.assert_allclose(one.metrics.entropy, other.metrics.entropy, atol=1e-5)
    assert counts == [2] * 3 + [1] * 5
