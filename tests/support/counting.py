"""Counts what the engine does, so that tests need no clock."""

import contextlib
import dataclasses

import jax
import numpy as np
import pytest

from decodax.runtime.engine import lane, prefill


@dataclasses.dataclass
class Counts:
    """`prefilled` has each prompt's computed tokens, `lanes` each state's (slots, width, steps), `sizes` its bytes."""

    prefilled: list = dataclasses.field(default_factory=list)
    lanes: list = dataclasses.field(default_factory=list)
    sizes: list = dataclasses.field(default_factory=list)
    busy: list = dataclasses.field(default_factory=list)
    compiles: int = 0


@contextlib.contextmanager
def counting():
    counts = Counts()
    run = prefill._prefill
    adopt = lane.Lane._adopt
    advance = lane.Lane.advance

    def counted_prefill(model, begun, prefix, lengths, *others, **sizes):
        held = 0 if begun is None else np.array(begun.held)
        counts.prefilled += [count for count in (lengths - 1 - held).tolist() if count]
        return run(model, begun, prefix, lengths, *others, **sizes)

    def counted_adopt(self, shape, slots, state):
        counts.lanes.append((slots, shape.width, shape.capacity.steps))
        counts.sizes.append(sum(leaf.nbytes for leaf in jax.tree.leaves(state)))
        adopt(self, shape, slots, state)

    def counted_advance(self, **options):
        counts.busy.append(self.busy)
        advance(self, **options)

    def listen(event, *_, **__):
        counts.compiles += event == "/jax/core/compile/backend_compile_duration"

    counted_prefill.eval_shape = run.eval_shape
    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(prefill, "_prefill", counted_prefill)
            patch.setattr(lane.Lane, "_adopt", counted_adopt)
            patch.setattr(lane.Lane, "advance", counted_advance)
            yield counts
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
