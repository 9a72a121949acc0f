"""Opens the model that a command names. JAX is imported only here, once there is work for it."""

from typing import TYPE_CHECKING

import platformdirs
from absl.flags import FlagValues

if TYPE_CHECKING:
    from ..generator import Generator


def keep_compiled_programs() -> None:
    """Points JAX's compilation cache at the user's cache folder, unless it already has one."""
    import jax

    if jax.config.jax_compilation_cache_dir is None:  # pyright: ignore[reportAttributeAccessIssue]
        jax.config.update("jax_compilation_cache_dir", str(platformdirs.user_cache_path("decodax") / "jax"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def load_generator(model: str, values: FlagValues) -> "Generator":
    from ..generator import load

    keep_compiled_programs()
    generator = load(model, dtype=values.dtype, revision=values.revision)
    if not generator.has_tokenizer:
        raise ValueError(f"{model} has no tokenizer, so it cannot read text; copy the tokenizer's files into it")
    return generator
