"""The one place that knows which platform JAX computes on. Other code asks it what to do."""

import dataclasses

import jax

_OLDEST_JAX_ON_HOPPER = (0, 11, 2)
_OLDEST_JAX_TO_INTERPRET = (0, 12, 1)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Platform:
    """What is fastest on the default platform.

    Attributes:
        lanes: How many threads step batches of inputs at once.
        step_rows: The most rows (inputs × beams) that are worth putting in one step.
        speech_slots: The most windows of audio that are worth it, since each brings 1,500 keys to read.
        prefill_tokens: About how many tokens to prefill in one call.
        products_at_once: About how many multiplications to make before returning to Python, which heeds Ctrl-C.
        wide_beams: From this many beams on, each reads its ancestors by index. A mask costs the square of the beams.
        maximum_drops_nan: XLA's maximum passes over a NaN, so finding one takes a pass of its own.
        float32_cache: Keep keys and values in float32, whatever the weights are.
        narrows_weights: Decode from 16-bit copies of the float32 matrices that lose nothing by it.
        interprets_kernels: Run Pallas kernels in the interpreter.
        attends_in_kernel: Attend in the CPU's kernel unasked.
        far_from_host: A branch, or a loop whose count depends on data, waits for the host, and so does each call from
            Python. Fixed counts and a few large calls are then faster, even though they do needless work.
    """

    lanes: int
    step_rows: int
    speech_slots: int
    prefill_tokens: int
    products_at_once: int
    wide_beams: int
    maximum_drops_nan: bool
    float32_cache: bool
    narrows_weights: bool
    interprets_kernels: bool
    attends_in_kernel: bool
    far_from_host: bool


def cpu() -> Platform:
    """The choices for XLA's CPU back end."""
    return Platform(
        # A step's small operations use one core, so a second lane fills the gaps.
        lanes=2,
        # Products near their full speed at this many rows.
        step_rows=64,
        speech_slots=4,
        prefill_tokens=512,
        products_at_once=10**11,
        wide_beams=32,
        maximum_drops_nan=jax.__version_info__ < (0, 12, 2),
        # The attention kernel reads nothing else.
        float32_cache=True,
        narrows_weights=True,
        interprets_kernels=True,
        attends_in_kernel=True,
        far_from_host=False,
    )


def accelerator() -> Platform:
    """The choices for GPUs and TPUs."""
    return Platform(
        lanes=1,
        step_rows=512,
        speech_slots=32,
        prefill_tokens=4096,
        products_at_once=4 * 10**12,
        # Reading by index copies the keys, so it serves only where the mask would fill the memory.
        wide_beams=128,
        maximum_drops_nan=False,
        float32_cache=False,
        narrows_weights=False,
        interprets_kernels=False,
        attends_in_kernel=False,
        far_from_host=True,
    )


def current() -> Platform:
    """The choices for JAX's default back end. Asking starts that back end, so do not ask at import."""
    return cpu() if jax.default_backend() == "cpu" else accelerator()


def what_pallas_lacks() -> str | None:
    """What the GPU kernel needs and does not have here, in words. None if it can run."""
    interprets = current().interprets_kernels
    device = jax.devices()[0]
    if not interprets and getattr(device, "compute_capability", None) != "9.0":
        return f"a Hopper GPU (H100, H200), got {device.device_kind}"
    oldest = _OLDEST_JAX_TO_INTERPRET if interprets else _OLDEST_JAX_ON_HOPPER
    if jax.__version_info__ < oldest:
        return f"jax {'.'.join(map(str, oldest))} or later, got {jax.__version__}"
    return None
