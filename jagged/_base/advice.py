"""What a refusal advises. Each route must give the right result for the calls that name it, which tests check."""

REFUSED = "is not supported on a JaggedTensor"

EACH_ROW = (
    "If it treats the entries of a batch independently, call it in jagged.map_rows(fn, x), which gives what fn gives "
    "on each row alone."
)
ACROSS_ROWS = (
    "Not every row reaches every position; jagged.from_row_ids(x.values(), x.positions().values()) has a row for each "
    "position, with the values that are there, so apply it along axis 1 of that."
)
ALL_VALUES = (
    "To take the values of all rows together, apply it to x.values(); to keep rows apart, name only axes within a "
    "row, if need be in jagged.map_rows(fn, x)."
)
PADDED = (
    "It relates different rows, so pad with a value that it ignores, as x.to_dense(0) for a sum or a product, and "
    "keep what x.mask() marks."
)
MOVE_BATCH = "Move the batch axis out of those that it acts on, as with x.transpose(0, 1)."
KEEP_BATCH_APART = (
    "Name other axes, or move the batch axis out of those that it acts on. If it is meant to relate rows, apply it to "
    "the tensors of x.unbind()."
)
ONE_BATCH_AXIS = "Take one group at a time, as with x.unbind()."
SPLIT_BATCH_AXIS = "Split the batch from the features again, as with x.unflatten(0, (B, -1)), or loop over x.unbind()."
INNER_ROWS = "Take the inner rows as a batch with x.flatten(0, 1), or use x.to_dense() and x.mask()."
LOOP = "Apply it to each row of x.unbind()."
LOOP_OVER_TIME = "A loop over range(T) runs to the bound; call code that has one in jagged.map_rows(fn, x)."
BOUND_BESIDE_SIZE = (
    "The call uses the size of a ragged axis, which is each row's own to torch, but the bound to Python's range, min "
    "and int. If the code mixes the two, or works on dense rows, call it in jagged.map_rows(fn, x)."
)
NO_OUT = "Call it without `out`."
OTHER_REDUCTION = "Use reduction='sum', and divide by the count that you mean."

_EXPORT = "Export x.values() and x.offsets(), or each row of x.unbind()."
_IN_PLACE = "Use the out-of-place form, in jagged.map_rows(fn, x) if that is refused too."
_LOSS = "Call it with reduction='none' in jagged.map_rows(fn, x, ...), and reduce the result."
_BY_NAMES = {
    "numpy __array__ __dlpack__": _EXPORT,
    "unique unique_consecutive _unique _unique2 histc histogram bincount": (
        "To take the values of all rows together, apply it to x.values(); for each row, loop over x.unbind()."
    ),
    "batch_norm_stats": "Its statistics cover all rows, so pass x.values(), and rewrap with x.with_values().",
    "equal": "Compare with jagged.from_dense(dense, like=x).",
    "unbind chunk split split_with_sizes keep_where slice_rows split_rows": LOOP,
    "__setitem__": "Assign to each row of x.unbind(), or to a clone() in jagged.map_rows(fn, x).",
    "broadcast": (
        "Send x.values() and x.offsets(). If accelerate is sending the batches of an IterableDataset, set "
        "dispatch_batches=False, so that each process loads its own."
    ),
    "_make_dual": "Forward-mode autograd cannot follow it; use torch.autograd.grad.",
}
_BY_NAME = {name: advice for names, advice in _BY_NAMES.items() for name in names.split()}
_BY_CASE = {"along the batch axis": ACROSS_ROWS, "along the batch and ragged axes": ALL_VALUES}
_BY_CASE_WITH_SEVERAL_AXES = {"along the batch axis": PADDED, "without `dim`": ALL_VALUES}
# Along the batch axis these go by the numbers of rows, which the row of a position does not preserve.
_BY_ROW_NUMBER = {
    **dict.fromkeys(
        "gather scatter scatter_add scatter_reduce take_along_dim".split(),
        "Index rows and positions together, as in x[rows, positions].",
    ),
    **dict.fromkeys("diagonal unflatten unfold".split(), PADDED),
}


def refusal(name: str, case: str = "", advice: str | None = None, *, kind: str = "") -> NotImplementedError:
    """The error for an unsupported call. Without `advice`, that follows from the operator and the axes it names."""
    what = " ".join(filter(None, [name, REFUSED + kind, case]))
    return NotImplementedError(f"{what}. {advice or _advice_for(name, case, bool(kind))}")


def func_transform_refusal() -> NotImplementedError:
    """A transform wraps tensors in its own, which neither a wrapper subclass nor a kernel can see through."""
    return NotImplementedError(
        "a JaggedTensor, or a kernel of jagged, cannot be used inside a torch.func transform such as grad, vmap, jvp "
        "or functionalize; use torch.autograd.grad, or apply the transformed function to dense rows, as in "
        "jagged.map_rows(torch.func.vmap(torch.func.grad(f)), x)"
    )


def _advice_for(name: str, case: str, has_several_axes: bool) -> str:
    if name in _BY_NAME:
        return _BY_NAME[name]
    if advice := (_BY_CASE_WITH_SEVERAL_AXES if has_several_axes else _BY_CASE).get(case):
        return _BY_ROW_NUMBER.get(name.removesuffix("_"), advice) if advice is ACROSS_ROWS else advice
    if name.endswith("_") and not name.endswith("__"):
        return _IN_PLACE
    return _LOSS if name.endswith("_loss") else EACH_ROW
