"""Chooses the few array shapes that requests are decoded in, since each one costs a compile.

Our own layers' searches start with room for few steps, and grow. Where a kernel skips empty cells, their sizes are
coarse. In plain JAX a step reads all that is allocated, so the sizes stay close to what is filled. Other models get
close sizes and all their steps.
"""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence

from ...decoding.model import Capacity, ModelSpec
from ...decoding.plan import Plan
from ...layers.kernels import platform
from .requests import Request

# So few inputs step faster together than apart, even if the shorter ones are padded.
_FEW_INPUTS = 16
_MOST_WASTE = 4
# An input's beams start with about this many cells among them.
_FIRST_CELLS = 512
_MOST_RESERVED_STEPS = 1024


@dataclasses.dataclass(frozen=True, kw_only=True)
class Shape:
    """The sizes of one slot's arrays.

    Attributes:
        bias_shape: The heads and target rows of cross-attention's biases, if any request has them.
        grows: Whether `capacity.steps` is only a start.
        is_coarse: Whether empty cells and idle slots cost its searches next to nothing.
    """

    capacity: Capacity
    bias_shape: tuple[int, int] | None
    grows: bool = False
    is_coarse: bool = False

    @property
    def width(self) -> int:
        """The room for the tokens that are read before the first step."""
        return self.capacity.source + self.capacity.prompt

    def with_steps(self, steps: int) -> "Shape":
        return dataclasses.replace(self, capacity=dataclasses.replace(self.capacity, steps=steps))

    def grown(self) -> "Shape":
        """The shape for searches that have used up this one's steps."""
        steps = self.capacity.steps
        if not self.is_coarse:
            return self.with_steps(2 * steps)
        return self.with_steps(coarse(steps + 1) if steps >= 128 else 4 * steps)


def bucket(size: int, smallest: int = 1, fine_from: int = 512) -> int:
    """Rounds up to a power of two or, beyond `fine_from`, also to three quarters of one."""
    power = max(smallest, 1 << max(size - 1, 0).bit_length())
    return power * 3 // 4 if power > max(fine_from, smallest) and size <= power * 3 // 4 else power


def coarse(size: int) -> int:
    """Rounds up to 128, or to a power of two from 512 on."""
    return 128 if size <= 128 else max(512, 1 << (size - 1).bit_length())


def _can_grow(spec: ModelSpec, plan: Plan, request: Request) -> bool:
    # Attention weights and biases have an axis of steps of their own, and drafts cannot wrap around a window.
    has_step_axis = plan.search.output_attentions or (request.biases is not None and request.biases.shape[1] > 1)
    drafts_in_window = plan.search.prompt_lookup_num_tokens and spec.window is not None
    return spec.grows and not has_step_axis and not drafts_in_window


def _first_steps(plan: Plan, width: int, limit: int, is_coarse: bool) -> int:
    """How many steps a search that can grow starts with, after `width` tokens and under a `limit`."""
    if drafted := plan.search.prompt_lookup_num_tokens:
        return coarse(2 * drafted)
    if not is_coarse:
        # The cells for new tokens start at about twice those that are filled already.
        return bucket(min(2 * max(width, 32) // plan.strategy.num_rows, limit, 128), 16)
    return min(max(bucket(_FIRST_CELLS // plan.strategy.num_rows), 16), 128)


def close_capacity(request: Request, steps: int, narrowest_source: int = 64) -> Capacity:
    """Room for a request's source and prompt, with little to spare."""
    prompt = request.prompt_capacity
    source = 0 if request.source is None else bucket(request.source_length, narrowest_source)
    return Capacity(source=source, prompt=prompt and bucket(prompt, 32), steps=steps)


def bias_shape_of(requests: Sequence[Request], capacity: Capacity) -> tuple[int, int] | None:
    """Heads and rows to which all the requests' biases broadcast or can be padded."""
    tables = [request.biases for request in requests if request.biases is not None]
    if not tables:
        return None
    by_step = any(table.shape[1] > 1 for table in tables)
    return max(map(len, tables)), capacity.prompt + capacity.steps if by_step else 1


def _capacity(request: Request, is_coarse: bool, steps: int) -> Capacity:
    # A caller who asks for room keeps to one shape, so coarse sizes would spare no compile.
    if not is_coarse or request.prompt_room:
        return close_capacity(request, steps)
    prompt = request.prompt_capacity
    if request.source is None:
        return Capacity(source=0, prompt=coarse(prompt), steps=steps)
    return Capacity(source=coarse(request.source_length), prompt=prompt and coarse(prompt), steps=steps)


def _reserved_steps(requests: Sequence[Request], grows: bool) -> int:
    """How many steps the requests' searches must have room for from their start."""
    longest = max((request.steps for request in requests), default=0)
    whole = bucket(longest, 8, fine_from=128)
    if not grows:
        return whole
    reserves = longest <= _MOST_RESERVED_STEPS and any(request.reserves_steps for request in requests)
    return whole if reserves else 0


def _joined(first: Capacity, second: Capacity) -> Capacity:
    return dataclasses.replace(first, source=max(first.source, second.source), prompt=max(first.prompt, second.prompt))


def groups(spec: ModelSpec, plan: Plan, requests: Sequence[Request]) -> Iterator[tuple[Shape, list[Request]]]:
    """The requests in groups that share a shape, the widest first. None has over four times the room that it needs."""
    grows = all(_can_grow(spec, plan, request) for request in requests)
    is_coarse = grows and spec.skips_empty_cells
    steps = _reserved_steps(requests, grows)

    def capacity_of(request: Request) -> Capacity:
        return _capacity(request, is_coarse, steps)

    def widest_first(request: Request) -> tuple[int, int]:
        capacity = capacity_of(request)
        return -capacity.source - capacity.prompt, capacity.source

    found: list[tuple[Capacity, list[Request]]] = []
    for capacity, alike in itertools.groupby(sorted(requests, key=widest_first), capacity_of):
        group = list(alike)
        if found:
            wider, earlier = found[-1]
            joined = _joined(wider, capacity)
            is_close = joined.source + joined.prompt <= _MOST_WASTE * max(capacity.source + capacity.prompt, 32)
            if is_close and (not grows or len(earlier) + len(group) <= _FEW_INPUTS):
                found[-1] = (joined, earlier + group)
                continue
        found.append((capacity, group))
    for capacity, group in found:
        limit = max(request.steps for request in group)
        first_steps = _first_steps(plan, capacity.source + capacity.prompt, limit, is_coarse) if grows else 0
        capacity = dataclasses.replace(capacity, steps=max(steps, first_steps))
        yield (
            Shape(capacity=capacity, bias_shape=bias_shape_of(group, capacity), grows=grows, is_coarse=is_coarse),
            group,
        )


def slots_for(shape: Shape, plan: Plan, count: int, most: int | None) -> int:
    """How many of `count` inputs step together. `most` is the caller's limit."""
    most = most or max(1, platform.current().step_rows // plan.strategy.num_rows)
    if not shape.is_coarse:
        return min(bucket(count, fine_from=2), most)
    slots = 1
    while slots < count:
        slots *= 4
    return min(slots, most)


def staged_for(shape: Shape, slots: int) -> int:
    """How many inputs are prefilled together."""
    return min(slots, max(1, platform.current().prefill_tokens // max(shape.width, 32)))
