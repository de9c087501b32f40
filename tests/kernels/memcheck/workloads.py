"""Calls that between them launch every kernel, each on indices that may be good or garbage."""

import dataclasses
import itertools
import random

import torch
import torch.nn.functional as F

from jagged import JaggedTensor, functional, linear_scan, serving
from jagged._ops.backend import launchers_for
from jagged._ops.fused import fused_reduce
from jagged._ops.library import ragged
from jagged._ops.serving.rope import rope
from jagged._ops.serving.segments import segment_product
from jagged._ops.windows import depthwise, pool
from jagged_kernels.common import tuning
from jagged_kernels.common.operands import Attention, Scoring, Weighting
from jagged_kernels.common.prologue import Prologue, Reduction, Step, encode
from jagged_kernels.common.serving import Frequencies, PageTable
from jagged_kernels.common.taps import Taps
from tests.oracle import DEVICE, TINY_TILES
from tests.serving.sampling_oracle import TINY_GROUPS


@dataclasses.dataclass(frozen=True)
class Form:
    """What decides which variant of a kernel runs."""

    dtype: torch.dtype
    width: int
    index_dtype: torch.dtype
    longest: int
    settings: dict


_TINY = {**TINY_TILES, **TINY_GROUPS, "min_chunk_tokens": 4, "large_tile": tuning.Tile(16, 32, 16, 4, 2)}
FORMS = {
    "tiny tiles": Form(torch.float32, 3, torch.int64, 19, {**_TINY, "narrow_index_limit": 0}),
    "wide": Form(torch.float16, 64, torch.int64, 2501, {}),
    "scalar": Form(torch.float16, 1, torch.int32, 2501, {}),
}
_EXTREMES = [-(2**31), 2**31 - 1, 2**30, 2**32 + 3, 2**62, 2**63 - 1, -(2**63)]


class Batch:
    """A workload's operands. Its indices are good, or with a `seed` garbage; a second run gets the same tensors."""

    def __init__(self, form, seed=None):
        self.form, self.seed, self.width, self.longest, self.indices = form, seed, form.width, form.longest, {}
        self.lengths = [3, 0, form.longest, 1, 6]
        self.count, self.total = len(self.lengths), sum(self.lengths)

    def index(self, entries):
        if (entries := tuple(entries)) not in self.indices:
            spoiled = entries if self.seed is None else self._spoil(entries)
            self.indices[entries] = torch.tensor(spoiled).to(self.form.index_dtype).to(DEVICE)
        return self.indices[entries]

    def _spoil(self, entries):
        """Entries just out of range matter most: memcheck cannot see a stray access that lands in another tensor."""
        draw, top = random.Random(repr((self.seed, entries))), max(entries)
        spoiled = list(entries)
        for place in draw.sample(range(len(entries)), len(entries) if self.seed % 3 == 2 else 2):
            wild = -draw.randint(1, 3), top + draw.randint(1, 3), draw.randint(0, 2 * top), draw.choice(_EXTREMES)
            spoiled[place] = draw.choice(wild)
        return spoiled

    def offsets(self, lengths=None):
        return self.index(itertools.accumulate(lengths or self.lengths, initial=0))

    def dense(self, *shape, dtype=None):
        return (torch.rand(shape) / 2 + 0.5).to(dtype or self.form.dtype).to(DEVICE).requires_grad_()

    def rows(self, *features, lengths=None, dtype=None):
        """A tensor on unchecked offsets, and its leaf."""
        lengths = lengths or self.lengths
        values = self.dense(sum(lengths), *features, dtype=dtype)
        return JaggedTensor(values, self.offsets(lengths), max(lengths), check=False), values


def _values(result):
    return result.values() if isinstance(result, JaggedTensor) else result


def with_gradients(result, *leaves):
    result = _values(result)
    return [result, *torch.autograd.grad(result, leaves, torch.full_like(result, 2**-6))]


def padding(batch):
    x, values = batch.rows(batch.width)
    yield from with_gradients(x.to_dense(), values)
    yield from with_gradients(x[..., ::2].to_dense(padding_side="left"), values)
    yield x.inverse_offsets()
    dense, inverse = batch.dense(batch.count, 2, batch.width), batch.index([0, 0, 2, 4])
    offsets = batch.offsets([2, 0, 1, 0, 1])
    yield from with_gradients(functional.dense_to_jagged(dense, offsets, inverse, check=False), dense)


def dense_operands(batch):
    x, values = batch.rows(batch.width)
    for shape in ((batch.count, batch.longest), (batch.count, 1), (batch.longest,)):
        dense = batch.dense(*shape, batch.width)
        yield from with_gradients(x * dense, values, dense)
    (x, values), dense = batch.rows(4), batch.dense(batch.count, batch.longest, 4)  # whole packets, in every form
    yield from with_gradients(x / dense, values, dense)


def uneven(batch):
    """Mostly empty rows, which take two tiles, and whose table gets its gradient in groups or from sorted rows."""
    empty = min(batch.longest // 4, 300)
    x, values = batch.rows(batch.width, lengths=[2, *[0] * empty, batch.longest, 1])
    table = batch.dense(batch.longest, batch.width)
    yield from with_gradients(x.mean(1).nan_to_num().sum() + x.softmax(1).cumsum(1).values(), values)
    for padding in (0, 1000):
        with tuning.forced(table_padding=padding, table_scratch=1 << 26, interleaved_row_bytes=1):
            yield from with_gradients(x * table, values, table)


def prologues(batch):
    wide, dtype = torch.float32, batch.form.dtype
    steps = Step("mul", wide, (0, 1)), Step("add", wide, (3, 2))
    reductions = Reduction("moments", 3, dtype, wide), Reduction("sum", 4, dtype, wide)
    prologue = encode(Prologue(("token", "row", "left"), steps, reductions, ((4, dtype),)))
    lengths = [3, batch.longest, 2]  # the mean of an empty row would look unwritten
    shapes = (sum(lengths),), (3, 1), (3, batch.longest)
    operands = [batch.dense(*shape, batch.width).detach() for shape in shapes]
    yield from fused_reduce(operands, batch.offsets(lengths), prologue, [sum(lengths), batch.width], batch.longest)


def squares(batch):
    sides = [3, 0, 9, 1]
    x, y = batch.dense(91), batch.dense(9, 9)
    indices = batch.index(sides), batch.offsets([side * side for side in sides])
    product = functional.jagged_dense_elementwise_mul_jagged_out(x, y, *indices, 9, check=False)
    yield from with_gradients(product, x, y)


def copies(batch):
    (x, values), (z, others) = batch.rows(batch.width), batch.rows(batch.width, lengths=[1, 2, 0, 0, 7])
    yield from with_gradients(torch.cat([x, z], 1), values, others)
    yield from with_gradients(torch.cat([x, x], 2), values)
    yield from with_gradients(x.flip(0), values)
    yield from with_gradients(F.pad(x, (0, 0, 1, 2)), values)
    # Its caller would refuse what it reads back.
    yield from launchers_for(values).pick_rows_fwd(batch.offsets(), batch.index([4, -3, 1]), True, True)


def reductions(batch):
    x, values = batch.rows(batch.width, lengths=[3, batch.longest, 2])
    for result in (x.var(1), x.amax(1), x.max(1).values):
        yield from with_gradients(result, values)


def softmaxes_and_medians(batch):
    x, values = batch.rows(batch.width)
    yield from with_gradients(x.softmax(1), values)
    values = batch.dense(2, batch.total)
    yield from with_gradients(JaggedTensor(values.T, batch.offsets(), batch.longest, check=False).softmax(1), values)
    yield (x.detach() * 100).char().median(1).values


def scans(batch):
    x, values = batch.rows(batch.width)
    initial = batch.dense(batch.count, batch.width).detach()
    for result in (x.cumsum(1), x.cumprod(1), linear_scan(x, x, initial=initial)):
        yield from with_gradients(result, values)


def sorts(batch):
    x, values = batch.rows(min(batch.width, 2), lengths=[3, batch.longest, 2])
    with tuning.forced(sort_blocks=(8, 8) if batch.longest < 100 else (512, 512)):
        for result in (x.sort(1).values, x.flip(1).roll(2, 1), x.cummax(1).values):
            yield from with_gradients(result, values)
        yield from launchers_for(values).sort_fwd(values.detach(), x.offsets(), True, 2, x.max_len, lambda _, f: f())


def windows(batch):
    """These go below the rules, which read the offsets for the size of a result."""
    values, weight = batch.dense(batch.total, batch.width), batch.dense(batch.width, 1, 3)
    counts = [(length + 1) // 2 for length in batch.lengths]
    taps = Taps(
        batch.offsets(), batch.offsets(counts), batch.total, sum(counts), batch.longest, max(counts), 3, 2, 1, 1
    )
    yield from with_gradients(depthwise(values, weight, weight[:, 0, 0], taps), values, weight)
    yield from with_gradients(pool(values, "max", taps)[0], values)
    x, values = batch.rows(batch.width)
    yield from with_gradients(F.group_norm(x.mT, 1, weight[:, 0, 0]), values, weight)


def attention(batch):
    size = max(batch.width, 2)
    (q, queries), (k, keys) = batch.rows(2, size, lengths=[2, 1, 17, 0, 5]), batch.rows(1, size)
    q, k, mask = q.transpose(1, 2), k.transpose(1, 2), batch.dense(17, batch.longest).detach() < 0.9
    result = F.scaled_dot_product_attention(q, k, k, mask, dropout_p=0.1, enable_gqa=True)
    yield from with_gradients(result, queries, keys)


def hstu(batch):
    q, targets = batch.dense(batch.total, 1, batch.width), batch.index([1, 0, 4, 0, 2])
    result = functional.hstu_mha(batch.longest, 0.1, q, q, q, batch.offsets(), num_targets=targets, check=False)
    yield from with_gradients(result, q)


def masks(batch):
    """Summed-up masks, for all rows and for each, and a window."""
    x, values = batch.rows(1, max(batch.width, 2))
    q, mask = x.transpose(1, 2), batch.dense(batch.longest, batch.longest).detach().tril().log()
    with tuning.forced(summed_mask=1, summed_work=0):
        yield from with_gradients(F.scaled_dot_product_attention(q, q, q, mask), values)
        yield from with_gradients(
            F.scaled_dot_product_attention(q, q, q, mask.isfinite().repeat(len(q), 1, 1, 1)), values
        )
    yield from with_gradients(functional.attention(x, x, x, window=9, sinks=batch.dense(1).detach()), values)


def long_rows(batch):
    """On Hopper, its own kernels."""
    for size in (128, 256) if DEVICE == "cuda" else ():
        q, queries = batch.rows(2, size, dtype=torch.float16)
        k, keys = batch.rows(1, size, lengths=[130, 2, batch.longest, 0, 6], dtype=torch.float16)
        with tuning.forced(hopper_row=0, hopper_work=0):
            yield from with_gradients(functional.attention(q, k, k, causal=True), queries, keys)


def decoding(batch):
    """The paged call goes below the public function, which on a CPU refuses bad indices."""
    q, _ = batch.rows(4, 64, lengths=[1, 2], dtype=torch.float16)
    k, _ = batch.rows(2, 64, lengths=[2 * batch.longest, 7], dtype=torch.float16)
    with tuning.forced(long_keys=1):
        yield functional.attention(q.detach(), k.detach(), k.detach(), causal=True).values()

    counts = [batch.longest // 3, 1, 2]
    q, cache = batch.dense(6, 4, batch.width).detach(), batch.dense(9, 2, 3, 2, batch.width).detach()
    table = PageTable(batch.index(n % 9 for n in range(sum(counts))), batch.offsets(counts), batch.index([1, 3, 2]))
    sides = ragged(batch.offsets([3, 1, 2]), 6, 6), ragged(table.indptr, sum(counts), 3 * sum(counts))
    call = Attention(q, *cache.unbind(1), *sides, Weighting(1.0, "end"), scoring=Scoring())
    yield launchers_for(q).paged_attention_fwd(call, table)[0]


def products(batch):
    x, values = batch.rows(batch.width)
    weights, index = batch.dense(batch.count, batch.width, batch.width), batch.index([2, 0, 4, 2, 3])
    yield from with_gradients(x @ weights, values, weights)
    yield segment_product(values.detach(), weights.detach(), batch.offsets(), index, None)
    yield batch.rows(16)[0].mT @ x  # never narrow


def large_products(batch):
    tile = tuning.active.large_tile
    lengths, depth = [2 * tile.lines + 3, 0, tile.lines], 8 * tile.step
    x, weights = (
        batch.dense(*shape, dtype=torch.float16) for shape in ((sum(lengths), depth), (3, depth, tile.columns))
    )
    yield segment_product(x.detach(), weights.detach(), batch.offsets(lengths), batch.index([2, 0, 1]), None)


def layers(batch):
    for width in (batch.width, 64 * tuning.active.tile_packets + 2):  # the second is longer than a tile
        x, weight = batch.dense(2, width), batch.dense(width)
        yield from with_gradients(serving.rmsnorm(x, weight), x, weight)
    x = batch.dense(3, 2 * batch.width)
    yield from with_gradients(serving.silu_and_mul(x), x)
    x, residual, weight = (batch.dense(*shape, batch.width).detach() for shape in ((3,), (3,), ()))
    serving.fused_add_rmsnorm(x, residual, weight)
    yield from (x, residual)


def caches(batch):
    """These go below the public functions, which on a CPU refuse bad indices."""
    q, k = (batch.dense(batch.total, heads, 2 * batch.width).detach() for heads in (2, 1))
    frequencies = Frequencies(1e4, 0.0, 0.0, 1.0, 1.0)
    yield from rope(q, k, batch.offsets(), batch.index([5, 0, 0, 9, 2]), False, frequencies, 0)
    yield from rope(q, k, None, batch.index(range(batch.total)), False, frequencies, 2)

    key, cache = batch.dense(7, 2, batch.width).detach(), batch.dense(8, 2, 2, 2, batch.width).detach()
    table = PageTable(batch.index([4, 0, 2, 5, 7]), batch.offsets([2, 1, 2]), batch.index([1, 2, 2]))
    launchers_for(key).append_fwd(key, key, batch.offsets([3, 1, 3]), table, *cache.unbind(1))
    yield cache

    flags, sizes = batch.dense(batch.total) < 0.75, [(length + 7) // 8 for length in batch.lengths]
    yield launchers_for(flags).packbits_fwd(flags, sum(sizes), True, batch.offsets(), batch.offsets(sizes))
    yield serving.packbits(flags)

    (v, values), (s, scores) = batch.rows(2, batch.width), batch.rows(2, dtype=torch.float32)
    yield from with_gradients(serving.merge_states(v, s)[0], values, scores)


def samplers(batch):
    probs, top_k = batch.rows()[0].detach(), batch.index([1, 2, 9, 1, 3])
    yield serving.sample(probs, top_k=top_k, top_p=0.5)
    yield serving.top_k_renorm_prob(probs, top_k).values()


def speculation(batch):
    target, uniforms = batch.rows(2)[0].detach().mT, batch.dense(batch.count, 2, dtype=torch.float32).detach()
    ids = batch.index([2, 0, 11, 0, 5])[:, None]
    yield serving.chain_speculative_sampling(target[:, 1:], ids, uniforms, target)


WORKLOADS = {
    workload.__name__: workload
    for workload in (
        *(attention, hstu, reductions, scans, softmaxes_and_medians, samplers, dense_operands, padding, copies),
        *(products, large_products, layers, caches, speculation, masks, decoding, squares, uneven),
        *(sorts, windows, prologues, long_rows),
    )
}
