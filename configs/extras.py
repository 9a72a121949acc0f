"""Optional dependencies."""

import importlib


class MissingExtra(ModuleNotFoundError):
    """Its message has the command that installs it."""


def require(extra: str, *modules: str) -> None:
    for module in modules:
        try:
            importlib.import_module(module)
        except ModuleNotFoundError as error:
            raise MissingExtra(f"this needs {module}; install it with: pip install 'decodax[{extra}]'") from error
