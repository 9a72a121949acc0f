"""decodax: the decoding framework for JAX."""

import lazy_loader

# The names come from __init__.pyi and load on first use, so `decodax --help` does not import JAX.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
