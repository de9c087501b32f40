"""Notice an in-place edit of a plain copy where a dense tensor gives a view, such as `x[:, 0]` or `x[:, 1:][0]`.

Nothing here runs when a plain tensor is edited, so the next reading of its base raises instead. Memory is the key
on both sides, which covers every view of the copy and of the base.
"""

import weakref
from typing import Any

import torch

from jagged import _offsets, _torch

# Each reading of a base checks its copies, so a loop over `x[:, t]` must let go of the early ones.
_MOST_COPIES = 16
_PLAIN = (torch.Tensor, *_torch.TRACING_TENSORS)

_Memory = weakref.ref[torch.UntypedStorage]
_Copies = dict[_Memory, tuple[torch.Tensor, int]]  # a probe of each, and the version that the base has taken in
watched: dict[_Memory, _Copies] = {}


def watch(base: torch.Tensor, copy: torch.Tensor) -> torch.Tensor:
    """`copy`, which agrees with a part of the values `base`, in a form that counts its edits."""
    with _offsets.counting_edits():
        copy = copy.clone() if copy.is_inference() else copy
        probe = copy if _torch.is_traced(copy) else _torch.version_probe(copy)
    copies = watched.setdefault(weakref.ref(base.untyped_storage(), watched.pop), {})
    copies[weakref.ref(copy.untyped_storage())] = probe, _torch.version_of(probe)
    for oldest in list(copies)[:-_MOST_COPIES]:
        copies.pop(oldest, None)
    return copy


def _copies_of(base: torch.Tensor) -> _Copies:
    return watched.get(weakref.ref(base.untyped_storage()), {})


def is_watched(base: torch.Tensor, copy: Any) -> bool:
    return (
        type(copy) in _PLAIN
        and copy.layout is torch.strided
        and weakref.ref(copy.untyped_storage()) in _copies_of(base)
    )


def settle(base: torch.Tensor, copy: Any) -> None:
    """The edits that `copy` has had so far are not lost. `x[:, 0] += 1`, for one, goes on to assign it."""
    copies = _copies_of(base)
    if copies and is_watched(base, copy):
        probe, _ = copies[key := weakref.ref(copy.untyped_storage())]
        copies[key] = probe, _torch.version_of(probe)


def require_none(base: torch.Tensor, forget: bool = True) -> None:
    """With `forget`, a lost edit is reported only once."""
    copies = _copies_of(base)
    for key, (probe, version) in list(copies.items()):
        is_freed = key() is None  # asked first, so that its version is final
        if _torch.version_of(probe) != version:
            if forget:
                copies.pop(key, None)
            raise RuntimeError(
                "an earlier inplace edit did not reach this JaggedTensor, as a column such as x[:, 0], or a row of "
                "x[:, 1:], is a copy; assign instead, as in x[:, 0] = 0, or clone() that part before editing it"
            )
        if is_freed:
            copies.pop(key, None)
