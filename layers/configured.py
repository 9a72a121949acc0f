"""The base of our modules, whose configs are fixed once they are built."""

from typing import Any

from flax import nnx

from ..configs.base import Config


class Configured(nnx.Module):
    """A module that refuses a new value for an attribute that holds a config, such as `config` or `mask`.

    Its parts and weights were made from the old one, so it would run as one model and be saved as another.
    """

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(vars(self).get(name), Config):
            raise AttributeError(
                f"{type(self).__name__}.{name} cannot be assigned, because the model was built from it; "
                "use decodax.load(name, overrides={...}), or decodax.build(config.override(...)) for new weights"
            )
        super().__setattr__(name, value)
