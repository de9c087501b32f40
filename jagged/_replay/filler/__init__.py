"""Run one step so that its result's real entries are what they would be without filler, or refuse it.

If that holds for every step, forward and backward, it holds for the results and the gradients. By default an operator
must keep each varying axis in place, as `token_axis` tells. The table has those that may act along one.
"""

import functools
import re
from typing import Any

from jagged._base import replay_private
from jagged._replay.filler import axes, moves, sums
from jagged._replay.filler.axes import Rule
from jagged._replay.run import Run
from jagged._replay.steps import Step, Value, found, symbols_in

_SHAPES = frozenset(
    "size shape input_sizes stride repeats end n m N num_weights output_size split_sizes storage_offset".split()
)
_TAKES_SHAPE = re.compile("expand|repeat|normal|unfold_backward|native_group_norm(_backward)?")

_RULES: dict[str, Rule] = {
    "cum(sum|prod|max|min)|logcumsumexp|tri[lu]|diagonal|diag_embed|arange|eye|new_.*|_assert.*": axes.as_is,
    "zeros|ones|empty|full|rand|randn|randint|empty_(strided|permuted)": axes.as_is,
    "view|_unsafe_view|reshape|squeeze": axes.reshaped,
    "sum|nansum|prod|any|all|count_nonzero|linalg_vector_norm|a?max|a?min|argm(ax|in)|logsumexp": sums.reduced,
    "_is_(any|all)_true|_(safe_|log_)?softmax|sort|topk": sums.reduced,
    "mean|var|std|var_mean|std_mean": sums.averaged,
    "(add)?m[mv]|b(add)?b?mm|_addmm_activation|v?dot": sums.summed,
    "_(log_)?softmax_backward_data|embedding_dense_backward|diagonal_backward": sums.summed,
    "((mse|smooth_l1|huber|soft_margin)_loss|binary_cross_entropy(_with_logits)?)(_backward)?": sums.loss,
    "embedding|gather|index_select|index|_unsafe_index|nll_loss(2d)?_(for|back)ward": axes.indexed,
    "index_(add|copy|fill|reduce)|_?index_put(_impl)?|_unsafe_index_put|scatter(_add|_reduce)?": moves.scattered,
    "slice|select": moves.sliced,
    "split_with_sizes": moves.split,
    "as_strided": moves.strided,
    "convolution(_backward)?|jagged::convolve(_bwd)?": sums.convolved,
    "(native|cudnn)_batch_norm(_backward)?|_native_batch_norm_legit": sums.normalized,
    "slice_backward|select_backward": moves.unsliced,
    "flip|roll": moves.moved,
    "cat|jagged::cat": moves.joined,
    "constant_pad_nd": moves.padded,
    "searchsorted": sums.searched,
    "repeat_interleave": moves.repeated,
}


@functools.cache
def _rule_named(name: str) -> Rule:
    return next(
        (rule for pattern, rule in _RULES.items() if re.fullmatch(pattern, name.removesuffix("_"))), axes.in_place
    )


def rule_for(step: Step) -> Rule:
    if not symbols_in(step):
        return axes.as_is
    rule: Rule
    if step.name.startswith("jagged::") and ("offsets" in step.arguments or step.name.startswith("jagged::rope")):
        rule, takes = axes.on_rows, replay_private.size_parameters(step.op)
    elif (rule := _rule_named(step.name)) is axes.in_place and not _TAKES_SHAPE.fullmatch(step.name):
        takes = frozenset()  # to `randperm` or `interpolate`, a size means more than how many entries to give
    else:
        takes = _SHAPES | {"start", "index"} if rule in (moves.sliced, moves.unsliced) else _SHAPES
    numbers = tuple(item for key, item in step.arguments.items() if key not in takes and not [*found(Value, item)])
    return functools.partial(sums.with_counts, numbers) if symbols_in(numbers) else rule


def on_host(run: Run, step: Step) -> Any:
    """The host computes once for a bucket, and has no counts."""
    rule = rule_for(step)
    is_prefix = rule in (axes.as_is, axes.reshaped) or (rule is moves.sliced and not moves.counts_from_end(step))
    if not is_prefix and (rule is not axes.in_place or axes.lost_axes(step)):
        axes.refuse(step, "it runs on the host, which would count the filler; do it on the device")
    return run.call(step)
