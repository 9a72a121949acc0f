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
        step_compiler_options: What to pass to `compile` for the program that steps.
        float32_cache: Keep keys and values in float32, whatever the weights are.
        skips_empty_cells: A step's attention loops over the filled cells only, so the loop's length depends on data.
        weight_first_rows: With fewer rows than this, a float32 weight is the left operand of its product.
        fences_narrow_products: Keep 16-bit and int8 products out of XLA's fusions.
        interprets_kernels: Run Pallas kernels in the interpreter.
    """

    lanes: int
    step_rows: int
    prefill_tokens: int
    products_at_once: int
    step_compiler_options: dict[str, int]
    float32_cache: bool
    skips_empty_cells: bool
    weight_first_rows: int
    fences_narrow_products: bool
    interprets_kernels: bool


def cpu() -> Platform:
    """The choices for XLA's CPU back end."""
    return Platform(
        # A step's small operations use one core, so a second lane fills the gaps.
        lanes=2,
        # Products near their full speed at this many rows.
        step_rows=128,
        prefill_tokens=256,
        products_at_once=4 * 10**10,
        # Level 3 unrolls short loops into scalar code, which makes copying a page of keys twice as slow.
        step_compiler_options={"xla_backend_optimization_level": 2},
        # A 16-bit cache would be converted whole at every step.
        float32_cache=True,
        skips_empty_cells=True,
        weight_first_rows=128,
        fences_narrow_products=True,
        interprets_kernels=True,
    )


def accelerator() -> Platform:
    """The choices for GPUs and TPUs."""
    return Platform(
        lanes=1,
        step_rows=512,
        prefill_tokens=4096,
        products_at_once=4 * 10**12,
        step_compiler_options={},
        float32_cache=False,
        # Each turn of a loop whose length depends on data would wait for the host.
        skips_empty_cells=False,
        weight_first_rows=0,
        fences_narrow_products=False,
        interprets_kernels=False,
    )


def current() -> Platform:
    """The choices for JAX's default back end. Asking starts that back end, so do not ask at import."""
    return cpu() if jax.default_backend() == "cpu" else accelerator()
