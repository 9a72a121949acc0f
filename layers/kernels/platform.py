"""The one place that knows which platform JAX computes on. Other code asks it what to do."""

import dataclasses

import jax


@dataclasses.dataclass(frozen=True, kw_only=True)
class Platform:
    """What is fastest on the default platform.

    Attributes:
        lanes: How many threads step batches of inputs at once.
        step_rows: The most rows (inputs × beams) that are worth putting in one step.
        prefill_tokens: About how many tokens to prefill in one call.
        products_at_once: About how many multiplications to make before returning to Python, which heeds Ctrl-C.
        float32_cache: Keep keys and values in float32, whatever the weights are.
        narrows_weights: Decode from 16-bit copies of the float32 matrices that lose nothing by it.
        interprets_kernels: Run Pallas kernels in the interpreter.
    """

    lanes: int
    step_rows: int
    prefill_tokens: int
    products_at_once: int
    float32_cache: bool
    narrows_weights: bool
    interprets_kernels: bool


def cpu() -> Platform:
    """The choices for XLA's CPU back end."""
    return Platform(
        # A step's small operations use one core, so a second lane fills the gaps.
        lanes=2,
        # Products near their full speed at this many rows.
        step_rows=64,
        prefill_tokens=512,
        products_at_once=10**11,
        # The attention kernel reads nothing else.
        float32_cache=True,
        narrows_weights=True,
        interprets_kernels=True,
    )


def accelerator() -> Platform:
    """The choices for GPUs and TPUs."""
    return Platform(
        lanes=1,
        step_rows=512,
        prefill_tokens=4096,
        products_at_once=4 * 10**12,
        float32_cache=False,
        narrows_weights=False,
        interprets_kernels=False,
    )


def current() -> Platform:
    """The choices for JAX's default back end. Asking starts that back end, so do not ask at import."""
    return cpu() if jax.default_backend() == "cpu" else accelerator()
