"""Send a JaggedTensor through multiprocessing's queues and pipes.

Unlike in a file, the values go by shared memory, and the tensors of a batch go on sharing their offsets. Python
attributes stay behind, as those of a dense tensor do.
"""

import weakref
from multiprocessing.reduction import ForkingPickler
from typing import Any, NoReturn

import torch

from jagged._serialization import formats, structure
from jagged._tensor.tensor import JaggedTensor


class _SharedOffsets:
    """Unpickles as an offsets tensor. A pickler sends an object once, however many tensors refer to it.

    They go as bytes: shared memory would cost a file descriptor, and hide one process's edits from the other's caches.
    """

    def __init__(self, offsets: torch.Tensor) -> None:
        self.offsets = offsets

    def __reduce__(self) -> tuple[Any, ...]:
        offsets = self.offsets
        return formats.offsets_from_bytes, (formats.offsets_to_bytes(offsets), offsets.device, offsets.dtype)


_in_transit: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()  # alive while a pickler runs


def _send(x: JaggedTensor) -> tuple[Any, ...]:
    try:
        parts = structure.take_apart(x)
    except (ValueError, RuntimeError) as error:
        if torch.utils.data.get_worker_info() is None:
            raise
        # A worker's queue pickles in a thread that drops the batch on an error, and the DataLoader would hang.
        return _raise, (error,)
    ragged = tuple(
        axis._replace(offsets=_in_transit.setdefault(id(axis.offsets), _SharedOffsets(axis.offsets)))
        for axis in parts.ragged
    )
    return structure.assemble, (parts._replace(ragged=ragged),)


def _raise(error: Exception) -> NoReturn:
    raise error


ForkingPickler.register(JaggedTensor, _send)
