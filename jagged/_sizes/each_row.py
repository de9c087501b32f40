"""The exact meaning of any call with a ragged size: make it once for each distinct length."""

import copy
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

from jagged._api.map_rows import map_rows
from jagged._base import torch_private
from jagged._sizes import dense_parts
from jagged._sizes.forms import NUMBERS
from jagged._sizes.lifting import blank, layout_of, lifted, measured_axis
from jagged._sizes.uses import Use, as_number, batch_of, call_again
from jagged._structure import offsets_cache
from jagged._structure.ambiguity import Batch, mark_batch, set_origin
from jagged._structure.formula import Length
from jagged._structure.layout import Ragged
from jagged._tensor import watch
from jagged._tensor.sizes import PLAIN_BOUND, BatchSize, RaggedSize
from jagged._tensor.some_rows import can_change_kind
from jagged._tensor.tables import PerRow, Table
from jagged._tensor.tensor import JaggedTensor
from jagged._tensor.views import read_only

_CPU = torch.device("cpu")


def _lengths_in(use: Use) -> list[Length]:
    return list(dict.fromkeys(length for size in use.own_sizes for length in size.formula.lengths()))


def _for_row(lengths: dict[Length, int], rows: int, others: dict[int, Any]) -> Callable[[Any], Any]:
    """What turns a leaf into the one for `rows` rows of these lengths. `others` replace tensors, by their ids."""

    def value(size: Any) -> Any:
        return size.formula.evaluate(lambda length: torch.tensor(lengths[length], device=_CPU), torch.float64).item()

    def change(item: Any) -> Any:
        if type(item) in NUMBERS:
            return value(item)
        if type(item) is Table:
            dense = item.as_subclass(torch.Tensor)
            for dim, label in item._axes.items():
                if type(label) is Batch:
                    dense = dense.repeat_interleave(rows * (label.size // label.rows), dim)
                elif (size := value(label)) <= dense.size(dim):
                    dense = dense.narrow(dim, 0, size)
                else:  # a made-up length, of which only the result's shape is asked
                    dense = dense.new_zeros(*dense.shape[:dim], size, *dense.shape[dim + 1 :])
            return dense
        return rows * item.factor if rows and type(item) is BatchSize else others.get(id(item), as_number(item))

    return change


def for_each_length(use: Use) -> Any:
    """For a call with no batch axis. Its tensors come back as `PerRow`, and its other results must agree."""
    use.rows()
    lengths = _lengths_in(use)
    columns = [offsets_cache.host_copy(length.offsets).diff().tolist() for length in lengths]
    keys = list(zip(*columns, *(x._choices for x in use.per_row), strict=True))
    distinct = list(dict.fromkeys(keys)) or [(*(length.axis.bound for length in lengths), *[0] * len(use.per_row))]
    results = []
    for key in distinct:
        versions = {id(x): x._versions[choice] for x, choice in zip(use.per_row, key[len(lengths) :], strict=True)}
        try:
            results.append(use.run(_for_row(dict(zip(lengths, key, strict=False)), 0, versions)))
        except Exception as error:
            if keys and hasattr(error, "add_note"):  # Python 3.11
                error.add_note(f"with the sizes that the ragged axis has in row {keys.index(key)}")
            raise
    for x in use.per_row:  # as after `contiguous()`, so that an edit of one is an edit of the other
        if len(results) == len(x._versions) and all(map(operator.is_, results, x._versions)):
            return x
    is_probed = len(distinct) == 1 and any(map(torch.is_tensor, torch_private.tree_leaves(results)))
    probe = _probe(use, dict(zip(lengths, distinct[0], strict=False))) if is_probed else None
    choices, lease = list(map({key: place for place, key in enumerate(distinct)}.__getitem__, keys)), watch.held()
    sources = [size.leased(lease) for size in {(size.formula, size.made_in): size for size in use.sizes}.values()]

    return _gathered(use, results, probe, choices, sources)


def _gathered(use: Use, results: Sequence[Any], probe: Any, choices: Sequence[int], sources: Sequence[Any]) -> Any:
    first = results[0]
    if isinstance(first, torch.Tensor) and all(x.dim() == first.dim() for x in results):
        probe = probe if isinstance(probe, torch.Tensor) and probe.dim() == first.dim() else None
        is_whole = len(choices) == 1 and probe is not None and probe.shape == first.shape
        return first if is_whole else PerRow(results, choices, probe, sources)
    if isinstance(first, tuple) and all(len(each) == len(first) for each in results):
        probes = probe if isinstance(probe, tuple) and len(probe) == len(first) else [None] * len(first)
        columns = zip(zip(*results, strict=True), probes, strict=True)
        return type(first)([_gathered(use, *column, choices, sources) for column in columns])
    if isinstance(first, (torch.Tensor, tuple)) or any(result != first for result in results[1:]):
        raise _disagreement(use)
    return first


def agreed(use: Use, x: PerRow) -> torch.Tensor:
    """The one tensor that `x` is in all rows. Reads the device if their lengths differ."""
    first, *others = x._versions
    if others and (first.requires_grad or not all(map(first.equal, others))):
        raise _disagreement(use)
    return first


def _disagreement(use: Use) -> ValueError:
    return ValueError(
        f"{use.name}: this was computed from the size of a ragged axis and differs from row to row, so it has no one "
        "value. Give the tensor the batch axis first, as in t.expand(B, *t.shape), or call this code in "
        f"jagged.map_rows(fn, x). {PLAIN_BOUND}"
    )


def _probe(use: Use, lengths: dict[Length, int]) -> Any:
    """The results at other lengths, without their values. So equal lengths do not hide a ragged axis."""
    for_row = _for_row({length: own // 2 if own else 1 for length, own in lengths.items()}, 0, {})

    def change(item: Any) -> Any:
        item = (item._versions[0] if item._probe is None else item._probe) if type(item) is PerRow else for_row(item)
        return item.detach().to("meta") if isinstance(item, torch.Tensor) else item

    try:
        args, kwargs = use.arguments(change)
        if "device" in kwargs or not use.tensors:
            kwargs["device"] = "meta"
        is_move = use.name in ("to", "cpu", "cuda")
        return args[0] if is_move else use.func(*args, **kwargs)
    except Exception:  # such as an operator whose shape depends on data
        return None


def beside_rows(use: Use) -> Any:
    """For a call with a batch axis: on groups of equal rows, as dense calls."""
    rows, lengths = use.rows(), _lengths_in(use)
    batches = {id(x): (x, batch) for x in use.tensors if (batch := batch_of(x)) is not None}
    if any(x._layout.is_nested for x in use.jagged):
        raise use.refusal("in this call on rows of rows", "Count from the end, as in x[:, :-1], or use x.lengths().")
    if use.is_edit or "out" in use.kwargs:
        return _edit_beside_rows(use)
    if use.name == "as_strided":
        raise use.refusal("with strides, as rows do not lie in memory as they would alone")
    if any(label.holds_row_numbers for _, (_, label) in batches.values()):
        raise use.refusal("beside the numbers of rows, such as arange(B)")
    dense = {key: x.movedim(dim, 0) for key, (x, (dim, _)) in batches.items() if not isinstance(x, JaggedTensor)}
    given = {id(x): x for x in use.jagged} | dense
    given |= {id(x): lifted(use.name, x, rows, -1 - x.dim()) for x in use.per_row}
    # These hold nothing, and only tell the groups apart.
    axes = [Ragged(length.offsets, length.axis.bound, 0) for length in lengths]
    axes += [
        measured_axis(use.name, torch.tensor(x._choices, dtype=torch.int64, device=_CPU), 0, _CPU) for x in use.per_row
    ]
    blanks = [
        blank(layout_of(use.name, 0, {1: axis})[0], int(offsets_cache.host_copy(axis.offsets)[-1]), [0])
        for axis in axes
    ]

    def run(parts: Sequence[torch.Tensor], blanks: Sequence[torch.Tensor]) -> Any:
        others = dict(zip(given, parts, strict=True))
        others |= {key: others[key].movedim(0, batches[key][1][0]) for key in dense}
        others |= {id(x): others[id(x)][0] for x in use.per_row}
        own = {length: part.size(1) for length, part in zip(lengths, blanks, strict=False)}
        return use.run(_for_row(own, len(blanks[0]), others))

    try:
        result = map_rows(run, list(given.values()), blanks, per_row=list(given.values()))
    except ValueError as error:
        if not str(error).startswith("map_rows"):
            raise
        raise use.refusal("where it has no separate result for each row") from error
    is_view = use.name == "__getitem__" or any(op.is_view for op in torch_private.overloads_of(use.name)[:1])

    def finished(x: torch.Tensor) -> torch.Tensor:
        if is_view and use.tensors and isinstance(x, JaggedTensor):
            read_only(x, use.tensors[0], "it is a copy that stands for a view")
        return dense_parts.linked(use, x) if is_view else x

    return torch_private.tree_map_only(torch.Tensor, finished, result)


def _on_copies(use: Use) -> Use:
    """The out-of-place form of an edit."""

    def edit(own: torch.Tensor, /, *args: Any, **kwargs: Any) -> torch.Tensor:
        use.func(own := own.clone(), *args, **kwargs)
        return own

    other = copy.copy(use)
    other.func, other.is_edit = edit, False
    return other


def _edit_beside_rows(use: Use) -> Any:
    target: Any = use.args[0] if use.args and "out" not in use.kwargs else None
    if not torch.is_tensor(target) or (batch := batch_of(target)) is None or torch_private.edits_form(use.name):
        raise use.refusal("in this edit", "Use the out-of-place operator.")
    value, (dim, label) = use.args[-1], batch
    lines_up = use.name == "__setitem__" and type(value) is torch.Tensor and value.dim() == target.dim()
    if lines_up and batch_of(value) is None and value.size(dim) == label.size == use.rows() > 1:
        use = Use(use.func, (*use.args[:2], mark_batch(value.view_as(value), label.rows, dim)), use.kwargs)
    call_again(torch.Tensor.copy_, target, beside_rows(_on_copies(use)))
    return None if use.name == "__setitem__" else target


def edit_for_each_length(use: Use) -> Any:
    """An edit whose result differs from row to row. That result takes over the Python object of the target."""
    target = use.args[0]
    if use.per_row and not (use.tables or use.numbers or type(target) is PerRow):
        return use.again(lambda x: agreed(use, x) if type(x) is PerRow else x)
    if _is_count(use):
        return _become(use, _counted(use))
    memory = target._memory() if type(target) is PerRow else [target]
    if type(target) not in (Table, PerRow) or any(map(torch_private.has_aliases, memory)) or "out" in use.kwargs:
        raise use.refusal(
            "to edit a tensor that all rows share, or that has views",
            "Use the out-of-place operator, edit a JaggedTensor, or call this code in jagged.map_rows(fn, x).",
        )
    return _become(use, for_each_length(_on_copies(use)))


def _is_count(use: Use) -> bool:
    """Whether it is `seen += T`, as a cache counts its positions."""
    if use.name not in ("add_", "__iadd__") or use.kwargs or type(use.args[1]) is not RaggedSize:
        return False
    return use.args[0].dim() == 0 and use.args[0].dtype is torch.int64 and can_change_kind(use.args[0])


def _counted(use: Use) -> PerRow:
    (counter, size), _ = use.args, use.rows()
    steps = size.formula.on_host().tolist()
    places = {step: place for place, step in enumerate(dict.fromkeys(steps or [size.value]))}
    versions = torch_private.add_each([counter] * len(places), list(places))
    set_origin(counter, None)  # whose weak reference would forbid the swap
    return PerRow(versions, [places[step] for step in steps], None, [size])


def _become(use: Use, result: torch.Tensor) -> Any:
    try:
        torch.utils.swap_tensors(use.args[0], result)
    except RuntimeError:
        raise use.refusal("to edit a tensor that is still in use elsewhere", "Use the out-of-place operator.") from None
    return None if use.name == "__setitem__" else use.args[0]


def require_size(use: Use, size: Any) -> RaggedSize:
    if type(size) is not RaggedSize:
        raise TypeError(f"{use.name}: a size or an index must be an integer; round it, as in T // 2")
    return size
