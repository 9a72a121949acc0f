"""Turns a recording's attempts into the engine's requests: the caller's search first, and then samples."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import UInt32

from ...configs.sampling import Sampling
from ...configs.search import Search
from ...decoding.model import ModelSpec
from ...decoding.plan import Plan
from ...decoding.settings import key_data
from ...decoding.strategy import build_strategy
from ..engine.requests import Request
from ..pipeline import Call, Job, Pipeline, key_of
from ..text.batches import Input
from .recording import Attempt

_SAMPLES_IN_RETRY = 5


def _retry(config: Search, temperature: float) -> Sampling:
    """The search of a further try, under the same limits and processors."""
    shared = {name: getattr(config, name) for name in Search.field_names()}
    sampling = config if isinstance(config, Sampling) else Sampling(**shared)
    count = max(_SAMPLES_IN_RETRY, getattr(config, "num_return_sequences", None) or 1)
    return sampling.override(temperature=temperature, num_return_sequences=count)


def _input_keys(call: Call, count: int, samples: bool) -> UInt32[np.ndarray, "inputs 3"]:
    """Each input's source of randomness. Unless the caller samples, it is the one that the input would get alone."""
    is_unseeded = call.seed is None and call.key is None
    data = np.asarray(key_data(key_of(call if samples or not is_unseeded else Call(seed=0)), count))
    index = np.arange(count, dtype=np.uint32) * (samples and data.ndim == 1)
    return np.column_stack([np.broadcast_to(data, (count, 2)), index])


class Searches:
    """The plans and requests of a call's windows.

    Args:
        spec: Of the decoder alone, which takes the encoder's output.
        configs: Each input's search, with the defaults filled in.
        longest_prefix: Every request gets room for so many tokens, so that they all share their programs.
    """

    def __init__(
        self,
        pipeline: Pipeline,
        spec: ModelSpec,
        configs: Sequence[Search],
        temperatures: Sequence[float],
        longest_prefix: int,
    ) -> None:
        call = pipeline.call
        self._pipeline = pipeline
        self._spec = spec
        self._longest_prefix = longest_prefix
        self._retries_each = len(temperatures)
        distinct = {config: place for place, config in enumerate(dict.fromkeys(configs))}
        self._places = [distinct[config] for config in configs]
        samples = build_strategy(configs[0]).needs_key
        if not samples and not temperatures and (call.seed is not None or call.key is not None):
            raise ValueError("a seed or key needs sampling (do_sample=True), or retry_temperatures")
        self._keys = _input_keys(call, len(configs), samples)
        self._first = self._templates(list(distinct))
        self._retries = self._templates([_retry(config, one) for config in distinct for one in temperatures])

    def _templates(self, configs: list[Any]) -> Job:
        """A checked request for each config, with stand-ins for its source and prefix."""
        assert self._spec.source is not None
        stand_in = Input([0], cross_attention_data=np.zeros((1, self._spec.source.feature_dim or 1), np.float32))
        pipeline = dataclasses.replace(self._pipeline, defaults={}, call=Call(config=configs))
        return pipeline.prepare(self._spec, [stand_in] * len(configs))

    def plan(self, is_retry: bool) -> Plan:
        return (self._retries if is_retry else self._first).plan

    def request(self, index: int, attempt: Attempt) -> Request:
        """The request for an attempt of the input with this index."""
        place = self._places[index]
        if attempt.number:
            template = self._retries.requests[place * self._retries_each + attempt.number - 1]
        else:
            template = self._first.requests[place]
        settings = template.settings
        if settings.key is not None:
            seeds = np.random.SeedSequence([*self._keys[index].tolist(), attempt.start, attempt.number])
            settings = settings.with_key(seeds.generate_state(2))
        return dataclasses.replace(
            template,
            index=index,
            source=attempt.encoded,
            source_positions=len(attempt.encoded),
            prefix=attempt.prefix,
            prompt_room=self._longest_prefix,
            settings=settings,
        )
