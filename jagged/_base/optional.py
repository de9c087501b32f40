"""Import a library that only some features need."""

import importlib
from types import ModuleType


def require(module: str, extra: str, feature: str) -> ModuleType:
    """The module, or an ImportError that says what to install. `extra` is the project's extra that brings it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        package = module.partition(".")[0]
        if (error.name or "").partition(".")[0] != package:  # it is there, and lacks something of its own
            raise
        raise ModuleNotFoundError(
            f"{feature} needs {package}. Run `pip install {package}`, or `pip install '.[{extra}]'` in a clone",
            name=package,
        ) from error
