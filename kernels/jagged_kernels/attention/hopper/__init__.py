"""Attention on long rows for Hopper, in Gluon: persistent programs whose warps either copy or compute."""

import importlib
import warnings
from typing import Any

import torch

_unbuilt: set[str] = set()


def has_run(name: str, operands: tuple[torch.Tensor, ...], *arguments: Any) -> bool:
    """Call the launcher of this name, as "module.function", unless the copy engine cannot address an operand.

    Gluon is experimental, so a release of Triton may fail on them in any way. The general kernels then take over.
    """
    if name in _unbuilt or any(x.data_ptr() % 16 for x in operands):
        return False
    try:
        module, _, launcher = name.partition(".")
        getattr(importlib.import_module(f"{__name__}.{module}"), launcher)(operands, *arguments)
    except (torch.OutOfMemoryError, torch.AcceleratorError):
        raise
    except Exception as error:
        _unbuilt.add(name)
        message = f"jagged is using its general attention kernel, as the one for Hopper did not build: {error!r}"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
        return False
    return True
