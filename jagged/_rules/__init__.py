"""One module of rules for each family of operators. Importing a module registers its rules."""

from jagged._rules.autograd import backward, hooks  # noqa: F401
from jagged._rules.fallback import operators  # noqa: F401
from jagged._rules.generic import features, foreach, pointwise  # noqa: F401
from jagged._rules.indexing import gather, getitem, index_ops, masks, search  # noqa: F401
from jagged._rules.matmul import distances, einsum, matmul  # noqa: F401
from jagged._rules.nn import (  # noqa: F401
    attention,
    attention_flex,
    convolution,
    ctc,
    embedding_bag,
    interpolation,
    linear_loss,
    losses,
    multihead,
    normalization,
    pooling,
    pooling_2d,
    recurrent,
    stft,
    transformer,
)
from jagged._rules.reductions import decompositions, reduce, sampling, scans, sorting, top_k  # noqa: F401
from jagged._rules.shape import aliases, cat, copies, flip_roll_pad, inner_rows, reshape, slicing, views, whole_rows  # noqa: F401
