"""Opens the model that a command names. JAX is imported only here, once there is work for it."""

from typing import TYPE_CHECKING

from absl.flags import FlagValues

from .program_cache import keep_compiled_programs

if TYPE_CHECKING:
    from ..generator import Generator


def load_generator(model: str, values: FlagValues) -> "Generator":
    from ..generator import load

    keep_compiled_programs()
    generator = load(model, dtype=values.dtype, revision=values.revision)
    if not generator.has_tokenizer:
        raise ValueError(f"{model} has no tokenizer, so it cannot read text; copy the tokenizer's files into it")
    return generator
