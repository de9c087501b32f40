"""Find the examples that are packed into a row, by the marks that transformers goes by.

Its eager and SDPA attention start an example wherever `position_ids` do not go up by one, but only in a causal model
that has no `attention_mask`. Its flash attention takes `cu_seq_lens_q`, or else starts one at each smallest position,
in any model. Where those rules give different answers and neither is clearly meant, the call is refused.
"""

from typing import Any

import torch

from jagged._api.constructors import breaks_in, from_starts
from jagged._base import torch_private
from jagged._structure import offsets_cache
from jagged._tensor.tensor import JaggedTensor

# The longest length follows from the boundaries, so the last two are not read.
BOUNDARY_KEYWORDS = frozenset({"cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k"})


def find_examples(rows: JaggedTensor, arguments: dict[str, Any], model: Any) -> JaggedTensor:
    """The tokens' positions, with a row for each example; or `rows` itself, if no row holds several."""
    if "cu_seq_lens_q" in arguments or "cu_seq_lens_k" in arguments:
        starts = _starts_by_boundaries(rows, arguments.get("cu_seq_lens_q"), arguments.get("cu_seq_lens_k"))
    elif "position_ids" in arguments:
        starts = _starts_by_positions(rows, arguments["position_ids"].values(), "attention_mask" in arguments, model)
    else:
        starts = None
    return rows if starts is None else from_starts(rows.values(), starts | (rows.values() == 0)).positions()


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
    return getattr(model.config, "is_causal", True) and any(vars(part).get("is_causal") for part in model.modules())
