"""transformers' caches of keys and values, once they hold rows of different lengths."""

import functools
from collections.abc import Callable
from typing import Any, NoReturn

import torch

from jagged._api.per_row import slice_rows
from jagged._ops.indices import inverse_offsets
from jagged._sizes.lifting import measured_axis
from jagged._structure import offsets_cache
from jagged._structure.formula import Length
from jagged._structure.layout import sequences
from jagged._tensor import watch
from jagged._tensor.autograd import unwrap
from jagged._tensor.sizes import RaggedSize, size_of
from jagged._tensor.tensor import JaggedTensor, wrap_result

NAMES = ("cache", "past_key_values", "cache_params")  # of the argument and the output, by version and model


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
            self.__dict__["cumulative_length"] = seen.for_keeping() if type(seen) is RaggedSize else seen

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
            self.pick_counts(lambda seen: seen[beam_idx.cpu()])

        def batch_repeat_interleave(self, repeats: int) -> None:
            super().batch_repeat_interleave(repeats)
            self.pick_counts(lambda seen: seen.repeat_interleave(repeats))

        def batch_select_indices(self, indices: torch.Tensor) -> None:
            super().batch_select_indices(indices)
            self.pick_counts(lambda seen: seen[torch.as_tensor(indices).cpu()])

        def pick_counts(self, rows_of: Callable[[torch.Tensor], torch.Tensor]) -> None:
            seen = vars(self)["cumulative_length"]
            if type(seen) is RaggedSize and not (picked := rows_of(own := seen.formula.on_host())).equal(own):
                self.cumulative_length = size_of_rows(picked, int(seen), self.keys.device)

    Window.__name__ = kind.__name__
    return Window


def update_window(
    original: Callable[..., Any], layer: Any, /, key_states: Any, value_states: Any, *args: Any, **kwargs: Any
) -> Any:
    is_step = hasattr(layer, "has_rows") and isinstance(layer.keys, JaggedTensor) and type(key_states) is torch.Tensor
    if is_step and not layer.record_past:  # as the original does, but it would plan each slice afresh
        vars(layer)["cumulative_length"] += key_states.size(-2)
        keys, values = torch.cat([layer.keys, key_states], -2), torch.cat([layer.values, value_states], -2)
    else:
        keys, values = original(layer, key_states, value_states, *args, **kwargs)
    if isinstance(keys, JaggedTensor):
        if not hasattr(layer, "has_rows"):
            count_rows(layer, layer.cumulative_length)
        if not layer.record_past:
            layer.keys, layer.values = (_last(x, layer.sliding_window - 1) for x in (keys, values))
            layer.whole_offsets = keys._offsets  # which the next layers share only while they are alive
    return keys, values


def _last(x: Any, count: int) -> JaggedTensor:
    """So many positions from the end of each row. Tensors that share offsets get one index, and share again."""
    layout, old = x._layout, x._offsets
    if layout.max_len <= count:
        return x  # type: ignore[no-any-return]

    def build() -> torch.Tensor:
        host = offsets_cache.running_sums(offsets_cache.host_copy(old).diff().clamp(max=count))
        return offsets_cache.from_host(host, old.device)

    new = offsets_cache.shared([old], ("last", count), build)
    tokens = offsets_cache.cached(new, "sources", lambda: _tokens_from(offsets_cache.host_copy(old)[1:], new))
    return wrap_result(unwrap(x).index_select(0, tokens), sequences(new, layout.rows, count, layout.axes))


def _tokens_from(ends: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
    """Where the values of rows with these offsets come from, if those of each end at `ends`, which is on the host."""
    host = offsets_cache.host_copy(offsets)
    total, shifts = int(host[-1]), offsets_cache.upload(ends - host[1:], offsets.device)
    return torch.arange(total, device=offsets.device) + shifts[inverse_offsets(offsets, total)]


def count_rows(layer: Any, seen: Any) -> None:
    """Make a sliding layer one that has seen this many tokens in each row."""
    layer.__class__ = _with_rows(layer.__class__)
    layer.cumulative_length = seen


def size_of_rows(lengths: torch.Tensor, bound: int, device: torch.device) -> RaggedSize:
    axis = measured_axis("cache", lengths, bound, device)
    return size_of(Length(axis, axis.total), None)


def reorder(original: Callable[..., Any], cache: Any, /, beam_idx: torch.Tensor) -> None:
    """Beams change places only within a prompt. So the offsets stay, and one read and one index serve all layers."""
    if not any(isinstance(getattr(layer, "keys", None), JaggedTensor) for layer in cache.layers):
        return original(cache, beam_idx)  # type: ignore[no-any-return]
    rows = beam_idx.cpu()

    @functools.cache
    def tokens_for(offsets: torch.Tensor) -> torch.Tensor | None:
        host = offsets_cache.host_copy(offsets)
        return _tokens_from(host[1:][rows], offsets) if host.diff()[rows].equal(host.diff()) else None

    for layer in cache.layers:
        is_plain = type(layer).__name__ in ("DynamicLayer", "DynamicSlidingWindowLayer")
        if (
            is_plain
            and isinstance(layer.keys, JaggedTensor)
            and (tokens := tokens_for(layer.keys._offsets)) is not None
        ):
            layer.keys, layer.values = (wrap_result(unwrap(x)[tokens], x._layout) for x in (layer.keys, layer.values))
            if hasattr(layer, "has_rows"):
                layer.pick_counts(lambda seen: seen[rows])
        else:
            layer.reorder_cache(beam_idx)
    return None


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
