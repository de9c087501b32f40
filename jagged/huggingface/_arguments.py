"""The arguments of a call by the packed route, which give each row what it would get alone."""

import functools
import inspect
from typing import Any

import torch

from jagged._base import torch_private
from jagged._structure import offsets_cache
from jagged._structure.layout import STANDARD_AXES
from jagged._tensor.tensor import JaggedTensor
from jagged._transformers import rope
from jagged.huggingface._architectures import Architecture, Positions, Task
from jagged.huggingface._examples import IGNORE_INDEX, for_each_token, tokens_of

# These are served if the model's signature names them,
_NAMED = frozenset(
    "end_positions input_ids inputs_embeds labels logits_to_keep next_sentence_label position_ids "
    "start_positions".split()
)
# and these, which most models take through `**kwargs`, always. Some are for a head's loss, and only pass the base by.
_COMMON = frozenset(
    "attention_mask num_items_in_batch output_hidden_states output_router_logits return_dict return_token_accuracy "
    "shift_labels token_type_ids".split()
)
_FOR_EACH_TOKEN = ("attention_mask", "position_ids", "token_type_ids", "shift_labels")
_FOR_EACH_ROW = ("end_positions", "next_sentence_label", "start_positions")
_ONLY_OFF = ("use_cache", "output_attentions")


@functools.cache
def _served_keywords(forward: Any) -> frozenset[str]:
    return _COMMON | _NAMED.intersection(inspect.signature(forward).parameters)


def prepare(given: dict[str, Any], architecture: Architecture, model: Any) -> dict[str, Any] | None:
    """None if the packed route is not known to serve these, as models use keywords in ways that no test has seen."""
    config, task, tokens = model.config, architecture.task, tokens_of(given)
    arguments = {"output_attentions": config.output_attentions} | {k: v for k, v in given.items() if v is not None}
    if any([arguments.pop(name, False) for name in _ONLY_OFF]):  # noqa: C419  (each is removed)
        return None
    if not (arguments.keys() <= _served_keywords(type(model).forward) and _is_one_input(arguments, tokens)):
        return None
    if not isinstance(arguments.get("logits_to_keep", 0), int) or _mask_rank(arguments) != 2:
        return None
    rows = tokens.positions()
    if rows.size(0) == 0 and task in (Task.EACH_ROW, Task.SPAN):
        raise ValueError(f"unpadded: {architecture.name} needs at least one row, but the batch has none")

    labels_tokens = task in (Task.NEXT_TOKEN, Task.EACH_TOKEN)
    for name, value in arguments.items():
        if name in _FOR_EACH_TOKEN or (name == "labels" and labels_tokens):
            arguments[name] = for_each_token(name, value, rows)
        elif (name in _FOR_EACH_ROW or name == "labels") and isinstance(value, JaggedTensor):
            raise ValueError(f"unpadded: {architecture.name} takes {name} for each row, so it must not be jagged")
    if "attention_mask" in arguments and _hides_tokens(arguments.pop("attention_mask")):
        return None
    if task in (Task.EACH_ROW, Task.SPAN) or "next_sentence_label" in arguments:
        _require_tokens(rows, architecture.name)

    if "position_ids" not in arguments and _all_change_rope(rows, architecture, config):
        return None
    arguments["position_ids"] = _position_ids(arguments, rows, architecture, config)
    if task is Task.EACH_ROW:  # without one, a head that averages would divide by the bound
        arguments["attention_mask"] = torch.ones_like(rows)
    if task is Task.NEXT_TOKEN and "labels" in arguments and "shift_labels" not in arguments:
        # No token predicts the first of a row. The model's own shift slices, which would read the offsets.
        labels = arguments["labels"].values().masked_fill(rows.values() == 0, IGNORE_INDEX)
        arguments["shift_labels"] = rows.with_values(labels.roll(-1))
    return arguments


def _is_one_input(arguments: dict[str, Any], tokens: JaggedTensor) -> bool:
    rank = {(True, False): 2, (False, True): 3}.get(("input_ids" in arguments, "inputs_embeds" in arguments))
    return tokens.dim() == rank and tokens._layout.is_sequences and tokens._layout.axes == STANDARD_AXES


def _mask_rank(arguments: dict[str, Any]) -> int | None:
    return getattr(arguments["attention_mask"], "ndim", None) if "attention_mask" in arguments else 2


def _hides_tokens(mask: JaggedTensor) -> bool:
    if _can_read(mask):
        return not mask.values().all()
    torch_private.assert_on_device(mask.values().all(), "unpadded: in a captured graph the mask must hide no token")
    return False


def _can_read(rows: JaggedTensor) -> bool:
    return offsets_cache.is_readable(rows.offsets())


def _host_lengths(rows: JaggedTensor) -> torch.Tensor:
    return offsets_cache.host_copy(rows.offsets()).diff()


def _require_all(holds: Any, message: str) -> None:
    if not _can_read(holds):
        torch_private.assert_on_device(holds.values().all(), message)
    elif not holds.values().all():
        raise ValueError(message)


def _require_tokens(rows: JaggedTensor, name: str) -> None:
    need = f"unpadded: {name} needs a token in every row"
    if not _can_read(rows):
        torch_private.assert_on_device(rows.lengths().all(), need)
    elif not (lengths := _host_lengths(rows)).all():
        raise ValueError(f"{need}, but row {int(lengths.argmin())} is empty; drop it with x[x.lengths() > 0]")


def _require_at_most(rows: JaggedTensor, limit: int, reason: str) -> None:
    """The lengths are looked at only if the bound leaves a doubt."""
    if rows.max_len <= limit:
        return
    need = f"unpadded: rows may have {limit} tokens, as {reason}"
    if not _can_read(rows):
        torch_private.assert_on_device((rows.lengths() <= limit).all(), need)
    elif ((lengths := _host_lengths(rows)) > limit).any():
        row = int(lengths.argmax())
        raise ValueError(f"{need}, but row {row} has {int(lengths[row])}; cut the rows with x[:, :{limit}]")


def _all_change_rope(rows: JaggedTensor, architecture: Architecture, config: Any) -> bool:
    """The direct route then serves them if they agree on the frequencies, as under `"longrope"` they do."""
    limit = rope.longest_fixed(config) if architecture.positions is Positions.ROTARY else None
    return limit is not None and rows.max_len > limit and _can_read(rows) and bool((_host_lengths(rows) > limit).all())


def _position_ids(arguments: dict[str, Any], rows: JaggedTensor, architecture: Architecture, config: Any) -> Any:
    given = arguments.get("position_ids")
    if architecture.positions is Positions.ROTARY:
        if (limit := rope.longest_fixed(config)) is not None:
            reason = "beyond that this model's RoPE would follow the longest row of the batch"
            if given is None:
                _require_at_most(rows, limit, reason)
            else:
                _require_all(given < limit, f"unpadded: position_ids must be below {limit}, as {reason}")
        return rows if given is None else given
    if given is not None:
        return given

    first = config.pad_token_id + 1 if architecture.positions is Positions.TABLE_AFTER_PAD else 0
    _require_at_most(rows, config.max_position_embeddings - first, "the model's table of positions ends there")
    if architecture.positions is Positions.TABLE:
        return rows
    if "input_ids" not in arguments:
        return rows + first
    counts = rows.with_values(arguments["input_ids"].values() != config.pad_token_id)
    return counts.cumsum(1) * counts + config.pad_token_id
