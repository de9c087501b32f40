"""Check the arguments of a call, and turn them into those that give each row what it would get alone."""

from typing import Any, NamedTuple

import torch

from jagged._api.constructors import from_dense, from_equal_rows
from jagged._base import torch_private
from jagged._structure import offsets_cache
from jagged._structure.layout import STANDARD_AXES
from jagged._tensor.tensor import JaggedTensor
from jagged.huggingface._architectures import Architecture, Positions, Task, longest_with_fixed_rope
from jagged.huggingface._examples import BOUNDARY_KEYWORDS, find_examples

_IGNORE_INDEX = -100

# These are served if the model's signature names them,
_NAMED = frozenset(
    "end_positions input_ids inputs_embeds labels logits_to_keep next_sentence_label position_ids "
    "start_positions".split()
)
# and these, which most models take through `**kwargs`, always.
_COMMON = frozenset(
    "attention_mask num_items_in_batch output_hidden_states output_router_logits token_type_ids".split()
)
_FOR_EACH_TOKEN = ("attention_mask", "position_ids", "token_type_ids", "shift_labels")
_FOR_EACH_ROW = ("end_positions", "next_sentence_label", "start_positions")
_ONLY_OFF = {
    "use_cache": "it keeps no cache; generate with the model itself",
    "output_attentions": "its attention never holds the weights; call the model itself on a padded batch",
}


class Call(NamedTuple):
    """`rows` and `examples` hold each token's position. They differ where several examples are packed into a row."""

    rows: JaggedTensor
    examples: JaggedTensor
    arguments: dict[str, Any]  # for the model


def served_keywords(parameters: list[str], task: Task) -> frozenset[str]:
    """Those of a model whose `forward` has these parameters."""
    for_task = {"shift_labels"} if task is Task.NEXT_TOKEN else set()
    return _COMMON | BOUNDARY_KEYWORDS | _NAMED.intersection(parameters) | for_task


def prepare(given: dict[str, Any], keywords: frozenset[str], architecture: Architecture, model: Any) -> Call:
    config = model.config
    arguments = _served(given, keywords, config)
    tokens, task = _tokens(arguments), architecture.task
    rows = tokens.positions()
    if rows.size(0) == 0 and task in (Task.EACH_ROW, Task.SPAN):
        raise ValueError(f"unpadded: {architecture.name} needs at least one row, but the batch has none")

    labels_tokens = task in (Task.NEXT_TOKEN, Task.EACH_TOKEN)
    for name, value in arguments.items():
        if name in _FOR_EACH_TOKEN or (name == "labels" and labels_tokens):
            arguments[name] = _for_each_token(name, value, rows)
        elif (name in _FOR_EACH_ROW or name == "labels") and isinstance(value, JaggedTensor):
            raise ValueError(f"unpadded: {architecture.name} takes {name} for each row, so it must not be jagged")
    if "attention_mask" in arguments:
        _require_no_padding(arguments["attention_mask"])
    examples = find_examples(rows, arguments, model)
    arguments = {name: x for name, x in arguments.items() if name != "attention_mask" and name not in BOUNDARY_KEYWORDS}
    if not isinstance(arguments.get("logits_to_keep", 0), int):
        raise ValueError("unpadded: logits_to_keep must be an integer; to pick others, index the jagged logits")
    if task in (Task.EACH_ROW, Task.SPAN) or "next_sentence_label" in arguments:
        _require_tokens(rows, architecture.name)
        if examples is not rows:
            raise ValueError(
                f"unpadded: {architecture.name} predicts for each row, but a row holds several packed examples; give "
                "each its own row, as jagged.from_position_ids(input_ids, position_ids) does"
            )

    positions = _position_ids(arguments, examples, architecture, config)
    arguments["position_ids"] = positions if examples is rows else rows.with_values(positions.values())
    if task is Task.EACH_ROW:  # without one, a head that averages would divide by the bound
        arguments["attention_mask"] = torch.ones_like(rows)
    if task is Task.NEXT_TOKEN and "labels" in arguments and "shift_labels" not in arguments:
        # No token predicts the first of an example. The model's own shift slices, which would read the offsets.
        labels = arguments["labels"].values().masked_fill(examples.values() == 0, _IGNORE_INDEX)
        arguments["shift_labels"] = rows.with_values(labels.roll(-1))
        if examples is not rows:  # for a loss function that does its own shifting
            arguments["labels"] = rows.with_values(labels)
    return Call(rows, examples, arguments)


def _served(given: dict[str, Any], keywords: frozenset[str], config: Any) -> dict[str, Any]:
    """Models swallow keywords that they do not know, and use others in ways that no test has seen. Neither passes."""
    arguments = {name: value for name, value in given.items() if value is not None}
    arguments.setdefault("output_attentions", config.output_attentions)
    for name, reason in _ONLY_OFF.items():
        if arguments.pop(name, False):
            raise NotImplementedError(f"unpadded does not serve {name}=True: {reason}")
    if unknown := [name for name in arguments if name not in keywords]:
        raise TypeError(
            f"unpadded does not serve {', '.join(unknown)} for this model, only {', '.join(sorted(keywords))} and "
            "return_dict. Leave it out, or call the model itself on a padded batch"
        )
    return arguments


def _tokens(arguments: dict[str, Any]) -> JaggedTensor:
    if ("input_ids" in arguments) == ("inputs_embeds" in arguments):
        raise ValueError("unpadded: pass exactly one of input_ids and inputs_embeds")
    name, rank = ("input_ids", 2) if "input_ids" in arguments else ("inputs_embeds", 3)
    x, is_marked = arguments[name], "position_ids" in arguments or "cu_seq_lens_q" in arguments
    if is_marked and isinstance(x, torch.Tensor) and not isinstance(x, JaggedTensor) and x.dim() == rank:
        arguments[name] = from_equal_rows(x)  # as transformers' DataCollatorWithFlattening gives it
    return _require_rows(name, arguments[name], rank)


def _require_rows(name: str, x: Any, rank: int) -> JaggedTensor:
    if not isinstance(x, JaggedTensor):
        raise TypeError(
            f"unpadded: {name} must be a JaggedTensor, not a {type(x).__name__}; build one with jagged.from_rows(rows) "
            "or jagged.from_dense(padded, mask=attention_mask.bool()). jagged.collate gives one for rows of equal "
            "lengths only if `ragged` says so"
        )
    if x.dim() != rank or x._layout.axes != STANDARD_AXES:
        raise ValueError(
            f"unpadded: {name} must be like {'[B, j]' if rank == 2 else '[B, j, C]'}, but its shape is "
            f"{list(x.shape)} and its batch and ragged axes are {x._layout.axes}"
        )
    return x


def _for_each_token(name: str, x: Any, rows: JaggedTensor) -> JaggedTensor:
    """`x` on these rows. As everywhere, a dense operand gives each row its first entries."""
    if isinstance(x, torch.Tensor) and not isinstance(x, JaggedTensor):
        if x.dim() != 2 or x.size(0) not in (1, rows.size(0)) or x.size(1) < rows.max_len:
            raise ValueError(
                f"unpadded: {name} needs an entry for each token, so it must be jagged, or dense and at least "
                f"{list(rows.shape)}, but it is {list(x.shape)}"
            )
        return from_dense(x.expand(rows.size(0), -1), like=rows)
    rows._layout.require_same_rows(_require_rows(name, x, 2)._layout, f"unpadded, comparing the input and {name}")
    return x if x._layout.offsets is rows._layout.offsets else rows.with_values(x.values())


def _can_read(rows: JaggedTensor) -> bool:
    return offsets_cache.is_readable(rows.offsets())


def _host_lengths(rows: JaggedTensor) -> torch.Tensor:
    return offsets_cache.host_copy(rows.offsets()).diff()


def _require_all(holds: Any, message: str) -> None:
    if not _can_read(holds):
        torch_private.assert_on_device(holds.values().all(), message)
    elif not holds.values().all():
        raise ValueError(message)


def _require_no_padding(mask: JaggedTensor) -> None:
    _require_all(
        mask,
        "unpadded: attention_mask hides some tokens, but every token of a jagged row counts; drop them from each input "
        "with jagged.keep_where(x, attention_mask.bool()), or from a dense one with jagged.from_dense(x, "
        "mask=attention_mask), and leave the mask out",
    )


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


def _position_ids(arguments: dict[str, Any], rows: JaggedTensor, architecture: Architecture, config: Any) -> Any:
    given = arguments.get("position_ids")
    if architecture.positions is Positions.ROTARY:
        if (limit := longest_with_fixed_rope(architecture.name, config)) is not None:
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
