"""Softmax, scans and the other operators that keep the axis along which they work."""

import functools

from jagged._rules.axes import DimArgument, implements_along, one_operand, several_operands

for _rule, _dim, _names in [
    (one_operand, DimArgument(1), "softmax log_softmax softmin _softmax _log_softmax _safe_softmax"),
    (one_operand, DimArgument(1), "special_softmax special_log_softmax cumsum cumprod cummax cummin logcumsumexp"),
    (one_operand, DimArgument(2, 1), "normalize"),
    (one_operand, DimArgument(2, -1), "kthvalue"),
    (one_operand, DimArgument(4, -1), "gumbel_softmax"),
    (several_operands, DimArgument(2), "_softmax_backward_data _log_softmax_backward_data"),
    (several_operands, DimArgument(2, 1), "cosine_similarity"),
    (several_operands, DimArgument(2, -1), "linalg_vecdot"),
]:
    implements_along(_names)(functools.partial(_rule, _dim))
