import gc

import jax.extend
import tiny

import decodax
from decodax.decoding import bounded


def live_programs():
    gc.collect()
    return len(jax.extend.backend.get_backend().live_executables())


def test_programs_are_released_once_there_are_too_many(monkeypatch):
    monkeypatch.setattr(bounded, "MOST_PROGRAMS", 6)
    generator = decodax.Generator(tiny.model(tiny.DECODER.override(num_layers=1)), tiny.tokenizer())
    counts = []
    for word in range(3, 8):
        # The size of an n-gram is part of a program.
        options = {"max_new_tokens": 4, "no_repeat_ngram_size": word}
        result = generator.generate("w5", stop_strings=f"w{word}", logit_bias={word: 99}, **options)[0][0]
        assert (result.tokens, result.finish_reason) == ([word], "stop")
        counts.append(live_programs())
    assert counts[-1] <= counts[1]
