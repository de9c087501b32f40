"""transformers' caches of keys and values, once they hold rows of different lengths."""

import functools
from collections.abc import Callable
from typing import Any, NoReturn

import torch

from jagged._api.per_row import slice_rows
from jagged._sizes.lifting import measured_axis
from jagged._structure.formula import Length
from jagged._tensor import watch
from jagged._tensor.sizes import RaggedSize, size_of
from jagged._tensor.tensor import JaggedTensor


@functools.cache
def _with_rows(kind: Any) -> type:
    """For a sliding layer, which counts the tokens that it has seen in a Python number."""

    class Window(kind):  # type: ignore[misc]
        _layer_type = None  # or transformers would register the class for all new caches
        has_rows = True

        @property
        def cumulative_length(self) -> Any:
            """The caller hands a cache on, so this is no leftover of an earlier call, and it needs no mode."""
            seen = vars(self)["cumulative_length"]
            return seen.leased(watch.lease()) if type(seen) is RaggedSize else seen

        @cumulative_length.setter
        def cumulative_length(self, seen: Any) -> None:
            vars(self)["cumulative_length"] = seen.for_keeping() if type(seen) is RaggedSize else seen

        def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
            """How many keys there are, and the first one's position. transformers asks if the window is full."""
            seen, kept = self.cumulative_length, self.sliding_window - 1
            if type(seen) is not RaggedSize:
                return super().get_mask_sizes(query_length)  # type: ignore[no-any-return]
            if seen <= kept:
                return seen + query_length, 0
            return seen.at_most(kept) + query_length, (seen - kept).at_least(0)

        def reorder_cache(self, beam_idx: torch.Tensor) -> None:
            super().reorder_cache(beam_idx)
            self._pick(lambda seen: seen[beam_idx.cpu()])

        def batch_repeat_interleave(self, repeats: int) -> None:
            super().batch_repeat_interleave(repeats)
            self._pick(lambda seen: seen.repeat_interleave(repeats))

        def batch_select_indices(self, indices: torch.Tensor) -> None:
            super().batch_select_indices(indices)
            self._pick(lambda seen: seen[torch.as_tensor(indices).cpu()])

        def _pick(self, rows_of: Callable[[torch.Tensor], torch.Tensor]) -> None:
            if type(seen := self.cumulative_length) is RaggedSize:
                self.cumulative_length = size_of_rows(rows_of(seen.formula.on_host()), int(seen), self.keys.device)

    return Window


def update_window(original: Callable[..., Any], layer: Any, /, *args: Any, **kwargs: Any) -> Any:
    result = original(layer, *args, **kwargs)
    if isinstance(result[0], JaggedTensor) and not hasattr(layer, "has_rows"):
        count_rows(layer, layer.cumulative_length)
    return result


def count_rows(layer: Any, seen: Any) -> None:
    """Make a sliding layer one that has seen this many tokens in each row."""
    layer.__class__ = _with_rows(type(layer))
    layer.cumulative_length = seen


def size_of_rows(lengths: torch.Tensor, bound: int, device: torch.device) -> RaggedSize:
    axis = measured_axis("cache", lengths, bound, device)
    return size_of(Length(axis, axis.total), None)


def cached_lengths(cache: Any, rows: int) -> torch.Tensor:
    """How many tokens it has seen in each row, on the host."""
    if has_layer(cache, "LinearAttention"):  # which has no length in some versions; it only matters if there is any
        return torch.full((rows,), int(cache.has_previous_state()), device="cpu")
    seen = 0 if cache is None else cache.get_seq_length()
    if type(seen) is not RaggedSize:
        return torch.full((rows,), int(seen), device="cpu")
    if seen.formula.rows != rows:
        raise ValueError(f"generate: the cache has {seen.formula.rows} rows, but {rows} sequences are to be generated")
    return seen.formula.on_host()


def has_layer(cache: Any, *kinds: str) -> bool:
    """Whether one of these words is in the name of a layer's class, or of a base of it."""
    classes = {own for layer in getattr(cache, "layers", ()) for own in type(layer).__mro__}
    return any(kind in own.__name__ for own in classes for kind in kinds)


def has_fixed_form(cache: Any) -> bool:
    """Whether it stores anything but the tensors that it is given, on their device."""
    parts = [getattr(cache, name, cache) for name in ("self_attention_cache", "cross_attention_cache")]
    return any(getattr(part, "offloading", False) or has_layer(part, "Static", "Quantized") for part in parts)


def forget_last(cache: Any, counts: torch.Tensor) -> None:
    """Drop so many tokens from the end of each row: those that it was fed after it had stopped."""
    if cache is None or not counts.any():
        return
    layers = getattr(cache, "layers", None)
    if layers and all(type(layer).__name__ == "DynamicLayer" for layer in layers):
        for layer in (layer for layer in layers if isinstance(layer.keys, JaggedTensor)):
            stops = layer.keys.lengths().cpu() - counts
            layer.keys, layer.values = (slice_rows(x, None, stops) for x in (layer.keys, layer.values))
    else:
        cache.layers = [_SpentLayer()] * len(layers or [None])


class _SpentLayer:
    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__"):
            raise AttributeError(name)
        raise ValueError(
            "this cache cannot be used again: some rows stopped before others, and a sliding window or a recurrent "
            "state cannot be taken back to where they did. Call generate on the whole sequences, without a cache"
        )
