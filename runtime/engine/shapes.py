"""Chooses the few array shapes that a stream of requests is decoded in, since each one costs a compile."""

import dataclasses
from collections.abc import Iterator, Sequence

import jax

from ...configs.layers import AttentionConfig
from ...configs.models import DecoderConfig
from ...decoding.plan import Plan
from ...decoding.settings import Settings
from .devices import device_memory


@dataclasses.dataclass(frozen=True, kw_only=True)
class Request:
    """One input. `settings` has one row."""

    index: int
    source: list[int] | None
    prefix: list[int]
    settings: Settings

    @property
    def length(self) -> int:
        return len(self.source or ()) + len(self.prefix) - 1


@dataclasses.dataclass(frozen=True, kw_only=True)
class Shape:
    """`slots` inputs decode together, and `staged` are prefilled together."""

    slots: int
    staged: int
    source: int
    prompt: int
    many: bool

    def encoder_width(self, length: int) -> int:
        """Closer widths waste less padding, which pays for their compiles only over many inputs."""
        return bucket(length, 16, fine_from=16) if self.many else bucket(length, 32)


def bucket(size: int, smallest: int = 1, fine_from: int = 512) -> int:
    """Rounds up to a power of two or, beyond `fine_from`, also to three quarters of one."""
    power = max(smallest, 1 << max(size - 1, 0).bit_length())
    return power * 3 // 4 if power > max(fine_from, smallest) and size <= power * 3 // 4 else power


def _slot_bytes(config: DecoderConfig, plan: Plan, source: int, prompt: int) -> int:
    """About what one input needs: its keys and values, its lineage, a step's scores and the notes of every step."""
    total = 16 * plan.num_beams * config.vocab_size + plan.num_beams * plan.steps * 64
    notes = 4 * plan.search.output_metrics + plan.search.output_attentions * (source + prompt + plan.steps)
    total += 8 * plan.num_beams * plan.steps * config.num_layers * config.num_heads * notes
    for block in map(config.block_at, range(config.num_layers)):
        width, window = config.dim, prompt + plan.steps
        if isinstance(attention := block.attention, AttentionConfig):
            kv_heads, _, head_dim = attention.head_shape(config.dim, config.num_heads)
            width = kv_heads * head_dim
            if attention.mask is not None and attention.mask.lookback is not None:
                window = attention.mask.lookback + 1
        total += 8 * width * (source + min(prompt, window) + plan.num_beams * min(plan.steps, window))
    return total


def _shape(config: DecoderConfig, plan: Plan, requests: Sequence[Request], slots: int | None, lanes: int) -> Shape:
    longest_prompt = max(len(request.prefix) for request in requests) - 1
    prompt = longest_prompt and bucket(longest_prompt, 32)
    source = 0 if requests[0].source is None else bucket(max(len(request.source or ()) for request in requests), 64)
    needed, memory = _slot_bytes(config, plan, source, prompt), device_memory()
    if needed > memory:
        raise ValueError(
            f"{plan.num_beams} sequences of up to {plan.steps} tokens after {source + prompt} need "
            f"{needed / 1e9:.0f} GB, and the device has {memory / 1e9:.0f} GB; lower max_new_tokens or "
            + ("num_beams" if plan.is_beam_search else "num_return_sequences")
        )
    on_cpu = jax.default_backend() == "cpu"
    if slots is None:
        # The CPU's products near full speed at 128 rows. Below 32, reading the weights costs more than they do.
        most = max(1, min((128 if on_cpu else 512) // plan.num_beams, memory // 8 // needed))
        least = min(most, max(1, 32 // plan.num_beams))
        # Outputs follow their sources' lengths, so uneven sources need inputs in reserve to keep the slots busy.
        turns = 2 if source and requests[0].length > 1.5 * requests[-1].length else 1
        share = -(-len(requests) // turns)
        slots = min(most, max(least, bucket(share if share <= most else -(-share // lanes))))
    slots = min(slots, bucket(len(requests), fine_from=2))
    typical = bucket(requests[len(requests) // 2].length, 32)
    staged = min(slots, max(1, (256 if on_cpu else 4096) // typical))
    return Shape(slots=slots, staged=staged, source=source, prompt=prompt, many=len(requests) > 64)


def groups(
    config: DecoderConfig, plan: Plan, requests: Sequence[Request], slots: int | None, lanes: int
) -> Iterator[tuple[Shape, Sequence[Request]]]:
    """Longest first, so the last inputs to finish are quick ones. Many shorter inputs get smaller arrays."""
    requests = sorted(requests, key=lambda request: -request.length)
    while requests:
        shape, end = _shape(config, plan, requests, slots, lanes), len(requests)
        for cut in range(shape.slots, len(requests) - 4 * shape.slots + 1, shape.slots):
            if 4 * bucket(requests[cut].length, 64) <= shape.source + shape.prompt:
                end = cut
                break
        yield shape, requests[:end]
        requests = requests[end:]
