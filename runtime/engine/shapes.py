"""Chooses the few array shapes that requests are decoded in, since each one costs a compile."""

import dataclasses
from collections.abc import Iterator, Sequence

from ...decoding.model import Capacity
from ...decoding.plan import Plan
from ...layers.kernels import platform
from .requests import Request

# Below this many rows, reading the weights costs more than the products do.
_FEWEST_ROWS = 32


@dataclasses.dataclass(frozen=True, kw_only=True)
class Shape:
    """The sizes of the arrays for a group of requests.

    Attributes:
        slots: How many inputs decode together.
        staged: How many are prefilled together.
        bias_shape: The heads and target rows of cross-attention's biases, if any request has them.
        many: Whether there are enough requests to pay for more programs.
    """

    slots: int
    staged: int
    capacity: Capacity
    bias_shape: tuple[int, int] | None
    many: bool = False

    def encoder_width(self, length: int) -> int:
        """The padded width at which a source is read. Closer widths waste less padding."""
        return bucket(length, 16, fine_from=16) if self.many else bucket(length, 32)

    def with_slots(self, slots: int) -> "Shape":
        return dataclasses.replace(self, slots=slots, staged=min(self.staged, slots))


def bucket(size: int, smallest: int = 1, fine_from: int = 512) -> int:
    """Rounds up to a power of two or, beyond `fine_from`, also to three quarters of one."""
    power = max(smallest, 1 << max(size - 1, 0).bit_length())
    return power * 3 // 4 if power > max(fine_from, smallest) and size <= power * 3 // 4 else power


def capacity_of(requests: Sequence[Request], steps: int, narrowest_source: int = 64) -> Capacity:
    """Room for the longest source and the longest prompt among the requests."""
    prompt = max(len(request.prefix) for request in requests) - 1
    source = bucket(max(request.source_length for request in requests), narrowest_source)
    return Capacity(
        source=0 if requests[0].source is None else source, prompt=prompt and bucket(prompt, 32), steps=steps
    )


def bias_shape_of(requests: Sequence[Request], capacity: Capacity) -> tuple[int, int] | None:
    """Heads and rows to which all the requests' biases broadcast or can be padded."""
    tables = [request.biases for request in requests if request.biases is not None]
    if not tables:
        return None
    by_step = any(table.shape[1] > 1 for table in tables)
    return max(map(len, tables)), capacity.prompt + capacity.steps if by_step else 1


def _default_slots(plan: Plan, requests: Sequence[Request], lanes: int) -> int:
    rows = plan.strategy.num_rows
    most = max(1, platform.current().step_rows // rows)
    least = max(1, _FEWEST_ROWS // rows)
    # Outputs follow their sources' lengths, so uneven sources need inputs in reserve to keep the slots busy.
    uneven = requests[0].source is not None and requests[0].length > 1.5 * requests[-1].length
    at_once = -(-len(requests) // (2 if uneven else 1))
    in_one_lane = at_once if at_once <= most else -(-at_once // lanes)
    return min(most, max(least, bucket(in_one_lane)))


def _shape(plan: Plan, requests: Sequence[Request], slots: int | None, lanes: int) -> Shape:
    slots = min(slots or _default_slots(plan, requests, lanes), bucket(len(requests), fine_from=2))
    typical = bucket(requests[len(requests) // 2].length, 32)
    capacity = capacity_of(requests, plan.steps)
    return Shape(
        slots=slots,
        staged=min(slots, max(1, platform.current().prefill_tokens // typical)),
        capacity=capacity,
        bias_shape=bias_shape_of(requests, capacity),
        many=len(requests) > 64,
    )


def groups(
    plan: Plan, requests: Sequence[Request], slots: int | None, lanes: int
) -> Iterator[tuple[Shape, Sequence[Request]]]:
    """The requests in groups, longest first, so the last to finish are quick. Many shorter ones get smaller arrays."""
    requests = sorted(requests, key=lambda request: -request.length)
    while requests:
        shape = _shape(plan, requests, slots, lanes)
        width = shape.capacity.source + shape.capacity.prompt
        cuts = range(shape.slots, len(requests) - 4 * shape.slots + 1, shape.slots)
        end = next((cut for cut in cuts if 4 * bucket(requests[cut].length, 64) <= width), len(requests))
        yield shape, requests[:end]
        requests = requests[end:]
