import itertools
import queue

import pytest
import tiny
from counting import counting

import decodax
from decodax.runtime.text import reading


def test_an_input_is_answered_before_the_next_one_comes():
    generator = decodax.Generator(tiny.model())
    lines = queue.Queue()
    results = generator.generate_each(iter(lambda: lines.get(timeout=100), None), max_new_tokens=3)
    for item in ([5], [6, 7]):
        lines.put(item)
        assert next(results) == generator.generate([item], max_new_tokens=3)[0]
    lines.put(None)
    assert not list(results)


def test_endless_inputs_are_read_only_a_little_ahead(monkeypatch):
    monkeypatch.setattr(reading, "READ_AHEAD", 4)
    indices = itertools.count()
    inputs = ([3 + index % 29] for index in indices)
    results = decodax.Generator(tiny.model()).generate_each(inputs, max_new_tokens=2, slots=2)
    assert len(list(itertools.islice(results, 8))) == 8
    results.close()
    assert next(indices) <= 12


def test_slots_are_not_drained_between_what_is_read(monkeypatch):
    monkeypatch.setattr(reading, "READ_AHEAD", 15)
    monkeypatch.setattr(reading, "_PAUSE", 100)
    generator = decodax.Generator(tiny.model())
    inputs = [[3 + index % 29] for index in range(60)]
    with counting() as counts:
        found = list(generator.generate_each(iter(inputs), max_new_tokens=2, slots=2))
    assert found == generator.generate(inputs, max_new_tokens=2, slots=2)
    # Windows of 15 that each ran dry would take 32 turns.
    assert counts.busy == [2] * 30


def test_a_failure_to_read_comes_after_the_answers_before_it():
    def inputs():
        yield [5]
        raise OSError("the disk is gone")

    results = decodax.Generator(tiny.model()).generate_each(inputs(), max_new_tokens=2)
    assert len(next(results)[0].tokens) == 2
    with pytest.raises(OSError, match="the disk is gone"):
        next(results)
