"""Give each example that is packed into a row a row of its own, by the marks that transformers goes by.

Its eager and SDPA attention start an example wherever `position_ids` do not go up by one, but only in a causal model
that has no `attention_mask`. Its flash attention takes `cu_seq_lens_q`, or else starts one at each smallest position,
in any model. Where those rules give different answers and neither is clearly meant, the call is refused.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch

from jagged._api.constructors import breaks_in, from_dense, from_equal_rows, from_starts
from jagged._base import torch_private
from jagged._structure import offsets_cache
from jagged._structure.layout import STANDARD_AXES
from jagged._tensor.tensor import JaggedTensor
from jagged._transformers.caches import NAMES as CACHE_NAMES
from jagged.huggingface._architectures import Task, task_of

IGNORE_INDEX = -100

# The longest length follows from the boundaries, so the last three are not read.
_BOUNDARIES = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx")
_MAY_BE_DENSE = ("attention_mask", "labels", "position_ids", "shift_labels", "token_type_ids")
_CACHES = (*CACHE_NAMES, "use_cache")
_OWN_ROWS = "give each its own row, as jagged.from_position_ids(input_ids, position_ids) does"


def tokens_of(arguments: dict[str, Any]) -> Any:
    ids = arguments.get("input_ids")
    return arguments.get("inputs_embeds") if ids is None else ids


def for_each_token(name: str, x: Any, rows: JaggedTensor) -> JaggedTensor:
    """`x` on these rows. As everywhere, a dense operand gives each row its first entries."""
    if isinstance(x, JaggedTensor):
        rows._layout.require_same_rows(x._layout, f"unpadded, comparing the input and {name}")
        if x._layout.axes == STANDARD_AXES:
            return x if x._layout.offsets is rows._layout.offsets else rows.with_values(x.values())
    elif torch.is_tensor(x) and x.dim() > 1 and x.size(0) in (1, rows.size(0)) and x.size(1) >= rows.max_len:
        return from_dense(x.expand(rows.size(0), *x.shape[1:]), like=rows)
    raise ValueError(
        f"unpadded: {name} needs an entry for each token, so it must be jagged like [B, j], or dense and at least "
        f"{list(rows.shape)}, but it is {list(x.shape) if torch.is_tensor(x) else type(x).__name__}"
    )


def split_examples(model: Any, given: dict[str, Any]) -> tuple[dict[str, Any], Callable[[Any], Any] | None]:
    """The arguments with a row for each example, and if that is a change, what puts an output back in its rows."""
    tokens, positions, has_mask = tokens_of(given), given.get("position_ids"), given.get("attention_mask") is not None
    has_boundaries = given.get("cu_seq_lens_q") is not None or given.get("cu_seq_lens_k") is not None
    if not (has_boundaries or getattr(positions, "ndim", None) == 2) or getattr(tokens, "ndim", 0) < 2:
        return given, None
    caches = [name for name in _CACHES if given.get(name) is not None and given[name] is not False]
    is_dense = not isinstance(tokens, JaggedTensor)
    if is_dense and (caches or (has_mask and not has_boundaries)):  # padded, or being generated
        return given, None
    if is_dense:
        tokens = from_equal_rows(tokens)
    if tokens._layout.axes != STANDARD_AXES or (tokens.max_len < 2 and not has_boundaries):
        return given, None

    rows = tokens.positions()
    arguments = {name: x for name, x in given.items() if name not in _BOUNDARIES}
    if has_boundaries:
        starts = _starts_by_boundaries(rows, given.get("cu_seq_lens_q"), given.get("cu_seq_lens_k"))
    else:
        starts = _starts_by_positions(rows, for_each_token("position_ids", positions, rows).values(), has_mask, model)
    if starts is None and has_boundaries and not has_mask and positions is not None:
        arguments["attention_mask"] = rows.mask() if is_dense else torch.ones_like(rows)  # so positions mark nothing
    if starts is None:
        return arguments, None

    tensors = {
        name: x for name, x in arguments.items() if torch.is_tensor(x) and x.dim() and name != "num_items_in_batch"
    }
    by_rows = caches + [name for name, x in tensors.items() if not _goes_by_tokens(name, x, rows, is_dense)]
    by_rows += [] if _is_zero(given.get("logits_to_keep")) else ["logits_to_keep"]
    by_rows += [type(model).__name__] if task_of(model) in (Task.EACH_ROW, Task.SPAN) else []
    if by_rows:
        raise ValueError(f"unpadded: {by_rows[0]} goes by rows, but a row holds several packed examples; {_OWN_ROWS}")
    examples = from_starts(rows.values(), starts | (rows.values() == 0))
    arguments |= {name: examples.with_values(for_each_token(name, x, rows).values()) for name, x in tensors.items()}
    if has_boundaries and not has_mask and positions is not None:
        arguments["attention_mask"] = torch.ones_like(examples)
    if "use_cache" in inspect.signature(type(model).forward).parameters:
        arguments["use_cache"] = False
    return arguments, functools.partial(_joined, rows, examples, is_dense)


def without_first_labels(model: Any, given: dict[str, Any]) -> dict[str, Any]:
    """For dense rows that stay packed: no token is asked to predict the first label of the next example."""
    arguments, join = split_examples(model, given)
    if join is None or given.get("labels") is None or task_of(model) is not Task.NEXT_TOKEN:
        return given
    labels = arguments["labels"]
    return {**given, "labels": join(labels.masked_fill(labels.positions() == 0, IGNORE_INDEX))}


def _goes_by_tokens(name: str, x: torch.Tensor, rows: JaggedTensor, is_dense: bool) -> bool:
    if name.startswith(("decoder_", "encoder_")) or x.dim() < 2:
        return False
    return isinstance(x, JaggedTensor) or name in _MAY_BE_DENSE or (is_dense and x.size(1) == rows.max_len)


def _is_zero(count: Any) -> bool:
    return count is None or (isinstance(count, int) and count == 0)


@torch.compiler.disable(reason="the examples differ from call to call")
def _joined(rows: JaggedTensor, examples: JaggedTensor, is_dense: bool, output: Any) -> Any:
    def join(x: JaggedTensor) -> torch.Tensor:
        layout = x._layout
        if not (layout.is_sequences and layout.axes == STANDARD_AXES and x.lengths().equal(examples.lengths())):
            raise ValueError(f"unpadded: an output of shape {list(x.shape)} does not fit packed examples; {_OWN_ROWS}")
        return x.values().unflatten(0, (rows.size(0), rows.max_len)) if is_dense else rows.with_values(x.values())

    return torch_private.tree_map_only(JaggedTensor, join, output)


def _starts_by_boundaries(rows: JaggedTensor, queries: Any, keys: Any) -> torch.Tensor | None:
    if not (isinstance(queries, torch.Tensor) and isinstance(keys, torch.Tensor) and queries.equal(keys.to(queries))):
        raise ValueError("unpadded: cu_seq_lens_q and cu_seq_lens_k must be equal tensors, as there is no cache")
    try:
        examples = JaggedTensor(rows.values(), queries.to(rows.device))
    except ValueError as error:
        raise ValueError(f"unpadded: cu_seq_lens_q must be offsets into the whole batch's tokens: {error}") from None
    starts = (examples.positions().values() == 0) & (rows.values() > 0)
    return starts if starts.any() else None


def _starts_by_positions(
    rows: JaggedTensor, positions: torch.Tensor, has_mask: bool, model: Any
) -> torch.Tensor | None:
    breaks = breaks_in(positions) & (rows.values() > 0)
    if not offsets_cache.is_readable(rows.offsets()):
        torch_private.assert_on_device(
            ~breaks.any(), "unpadded: in a captured graph position_ids must go up by one in each row"
        )
        return None
    if not breaks.any():
        return None
    all_restart = bool((positions[breaks] == positions.min()).all())
    if has_mask and not all_restart:
        return None
    if has_mask:
        raise ValueError(
            "unpadded: position_ids restart inside a row, which marks packed examples, but attention_mask says that "
            "the row is one sequence. Leave the mask out to keep the examples apart; to join them, pass "
            "input_ids.offsets() as both cu_seq_lens_q and cu_seq_lens_k"
        )
    if not (all_restart or _is_causal(model)):
        raise ValueError(
            "unpadded: position_ids jump inside a row, and in a model that is not causal that need not mark a new "
            "example. If it does, pass jagged.from_position_ids(x, position_ids) for each input x; if not, pass "
            "attention_mask=torch.ones_like(position_ids)"
        )
    return breaks


def _is_causal(model: Any) -> bool:
    is_causal = getattr(getattr(model, "config", None), "is_causal", True)
    return is_causal and any(vars(part).get("is_causal") for part in model.modules())
