"""Calls that between them launch every kernel, forward and backward. No kernel runs, so the values do not matter."""

import functools

import torch
import torch.nn.functional as F

import jagged
from jagged import functional, serving
from jagged._ops.fused import fused_reduce
from jagged_kernels.common import tuning
from jagged_kernels.common.prologue import Prologue, Reduction, Step, encode


def _leaf(dtype, *shape):
    return torch.ones(shape, dtype=dtype, requires_grad=True)


def _batch(dtype, size, length):
    return jagged.from_lengths(_leaf(dtype, length + 3, size), [length, 3])


def _backward(*results):
    for result in results:
        result.backward(torch.ones_like(result))


def rows(dtype, width):
    x = jagged.from_lengths(torch.ones(3003, width, dtype=dtype), [3, 0, 3000]).requires_grad_()
    results = [x.to_dense(), torch.cat([x, x], 1), torch.cat([x, x], 2)]
    results += [x[torch.tensor([2, 0, 1])], x[:, 1:]]
    for op, shape in ((torch.mul, (3, 3000)), (torch.div, (3, 1)), (torch.sub, (3000,))):
        results.append(op(x, torch.ones(*shape, width, dtype=dtype, requires_grad=True)))
    results += [x.mean(1), x.amin(1), x.max(1).values, x.var(1), x.logsumexp(1), x.median(1).values]
    results += [x.softmax(1), x.log_softmax(1), x.cumsum(1), x.cumprod(1), x.cummax(1).values, x.logcumsumexp(1)]
    results.append(jagged.linear_scan(x, x, initial=torch.ones(3, width, dtype=dtype)))
    flat, y = (torch.ones(shape, dtype=dtype, requires_grad=True) for shape in ((4,), (2, 2)))
    results.append(
        functional.jagged_dense_elementwise_mul_jagged_out(flat, y, torch.tensor([2]), torch.tensor([0, 4]), 2)
    )
    _backward(*results)


def uneven(dtype, width):
    """Mostly empty rows; many rows, and very long ones, that share a table."""
    sparse, many = ([0] * 500 + [3000], [9] * 100)
    x, y = (jagged.from_lengths(torch.ones(sum(rows), width, dtype=dtype), rows) for rows in (sparse, many))
    table = torch.ones(3000, width, dtype=dtype, requires_grad=True)
    with tuning.forced(interleaved_row_bytes=1):
        results = [x * table, y * table, x.requires_grad_().mean(1)]
    x.detach().cumsum(1).softmax(1)
    _backward(*results)


def short(dtype, width):
    """Small tiles, whose loops are short enough for LLVM to copy."""
    x = jagged.from_lengths(torch.ones(10, width, dtype=dtype), [3, 0, 5, 2]).requires_grad_()
    _backward(x.mean(1), x.amax(1), x.var(1))


def channel_layers(dtype, width, length):
    x, weight = _batch(dtype, width, length).mT, _leaf(dtype, width, 1, 3)
    _backward(F.conv1d(x, weight, padding=1, groups=width), F.max_pool1d(x, 2), F.group_norm(x, 1, weight[:, 0, 0]))


def sorts(dtype, width):
    """A small network has every kind of step, and compiles in a fraction of the time."""
    x = _batch(dtype, width, 100)
    with tuning.forced(sort_blocks=(32, 32)):
        _backward(x.sort(1).values, x.topk(2, 1).values, x.flip(1))


def fused(dtype, width):
    """Operands of each kind, a step from libdevice, two reductions and a store."""
    wide = torch.float32
    steps = Step("pow", wide, (0, 1)), Step("constant", wide, (-torch.inf,)), Step("where", wide, (2, 4, 5))
    reductions = Reduction("moments", 6, dtype, wide), Reduction("max", 3, dtype, dtype)
    prologue = encode(Prologue(("token", "row", "token", "left"), steps, reductions, ((4, dtype),)))
    operands = [torch.ones(*shape, width, dtype=dtype) for shape in ((3003,), (2, 1), (2, 3000))]
    operands.insert(2, torch.ones(3003, 1, dtype=torch.bool))
    fused_reduce(operands, torch.tensor([0, 3, 3003]), prologue, [3003, width], 3000)


def products(dtype, size, length):
    _backward(_batch(dtype, size, length) @ _leaf(dtype, 2, size, size))


def pairs(dtype, size, length):
    x = _batch(dtype, size, length)
    heads = x[:, None].expand(-1, 2, -1, -1)
    _backward((heads @ heads.mT).softmax(-1) @ heads)


def attention(dtype, size, length):
    _backward(F.scaled_dot_product_attention(*[_batch(dtype, size, length)] * 3, is_causal=True))


def masked_attention(dtype, size, length):
    x, mask = _batch(dtype, size, length), torch.ones(length, length, dtype=torch.bool)
    with tuning.forced(summed_work=0):
        _backward(F.scaled_dot_product_attention(x, x, x, mask, dropout_p=0.1))


def windows(dtype, size, length):
    x = _batch(dtype, size, length)
    with tuning.forced(summed_work=0):
        _backward(F.scaled_dot_product_attention(x, x, x, torch.ones(length, length, dtype=dtype)))
    x, each_head = x.detach()[:, :, None], torch.ones(1)
    functional.attention(x, x, x, window=9, softcap=1.0, sinks=each_head, alibi_slopes=each_head)


def decoding(dtype, size):
    cache, one = torch.ones(2, 2, 16, 1, size, dtype=dtype), torch.tensor([1])
    serving.paged_attention(torch.ones(1, 4, size, dtype=dtype), cache, one, torch.tensor([0, 1]), one)


def hstu(dtype, size, length):
    _backward(functional.hstu_mha(length, 1.0, *[_batch(dtype, size, length)[:, :, None]] * 3, max_attn_len=2))


def float32_forward():
    """Each kernel that chooses a precision, at both of torch's settings."""
    x = _batch(torch.float32, 16, 20).detach()
    try:
        for precision in ("highest", "high"):
            torch.set_float32_matmul_precision(precision)
            F.scaled_dot_product_attention(x, x, x)
        x @ torch.ones(2, 16, 16)
    finally:
        torch.set_float32_matmul_precision("highest")


def longest_norm(dtype):
    """The most threads that any plan asks for."""
    serving.rmsnorm(torch.ones(1, 1 << 15, dtype=dtype), torch.ones(1 << 15, dtype=dtype))


def layers(dtype, width):
    ones = functools.partial(_leaf, dtype)
    # The widest case has lines longer than a tile, and takes the other activation and the other pairing.
    is_wide = width >= 256
    line = width * 256 if is_wide else width
    activate = serving.gelu_tanh_and_mul if is_wide else serving.silu_and_mul
    q, k, indptr, offsets = ones(3, 4, 2 * width), ones(3, 1, 2 * width), torch.tensor([0, 3]), torch.tensor([5])
    results = [serving.rmsnorm(ones(3, line), ones(line)), activate(ones(3, 2 * width))]
    _backward(*results)
    with torch.no_grad():
        serving.fused_add_rmsnorm(ones(3, width), ones(3, width), ones(width))
        serving.apply_rope_inplace(q, k, indptr, offsets, interleave=is_wide)


def cache(dtype, width):
    key, cache = torch.ones(3, 2, width, dtype=dtype), torch.ones(2, 2, 4, 2, width, dtype=dtype)
    indptr, one = torch.tensor([0, 3]), torch.tensor([1])
    serving.append_paged_kv_cache(key, key, indptr, cache, one, torch.tensor([0, 1]), torch.tensor([3]))

    v, s = torch.ones(3, 2, 2, width, dtype=dtype, requires_grad=True), torch.ones(3, 2, 2)
    serving.merge_states(v, s)[0].sum().backward()
    serving.merge_state_in_place(key, s[:, 0], key.clone(), s[:, 1], torch.ones(3, dtype=torch.bool))

    if width > 1:
        serving.segment_packbits(torch.ones(3, dtype=torch.bool), indptr)
    else:
        serving.packbits(torch.ones(3, dtype=torch.bool))
        serving.SegmentGEMMWrapper().forward(key[:, 0], cache[0, 0, :, :1], 1, False, None, indptr, one)


def sampling(dtype, is_jagged):
    """Dense rows are a whole vocabulary with one setting, and jagged ones are short, with a setting each."""
    chain = torch.ones(2, 2, 128_256, dtype=dtype)
    top_k, uniforms = 5, torch.ones(2, 2)
    if is_jagged:
        chain, top_k = jagged.from_lengths(torch.ones(7, 2, dtype=dtype), [3, 4]).mT, torch.tensor([1, 2])
    rows = chain[:, 0]
    serving.sample(rows, top_k=top_k, top_p=0.5)
    serving.chain_speculative_sampling(chain[:, :1], torch.ones(2, 1, dtype=torch.int64), uniforms, chain)
    if is_jagged:
        serving.top_k_renorm_prob(rows, top_k)
    else:
        serving.sampling_from_probs(rows, uniforms[0])
        serving.top_p_renorm_prob(rows, 0.5)


def wide():
    for sample in (rows, uneven, fused, layers, cache):
        sample(torch.bfloat16, 256)
    channel_layers(torch.bfloat16, 256, 100)
    sorts(torch.bfloat16, 256)
    products(torch.bfloat16, 512, 300)
    attention(torch.bfloat16, 128, 300)
    windows(torch.bfloat16, 64, 256)
    with tuning.forced(hopper_work=0):  # on Hopper, its own kernels
        attention(torch.bfloat16, 64, 2000)
    decoding(torch.bfloat16, 128)
    sampling(torch.float32, is_jagged=False)


def odd():
    rows(torch.float16, 3)
    uneven(torch.float16, 3)
    for sample in (products, pairs, hstu):
        sample(torch.float16, 3, 50)


def narrow_with_64_bit_indices():
    with tuning.forced(narrow_index_limit=0):
        for sample in (rows, layers, cache):
            sample(torch.float32, 1)
        uneven(torch.float32, 64)
        channel_layers(torch.float32, 1, 300)
        masked_attention(torch.float64, 8, 50)
        sampling(torch.bfloat16, is_jagged=True)


EVERY_KERNEL = {
    "wide": wide,
    "odd": odd,
    "short": functools.partial(short, torch.float64, 6),
    "narrow": narrow_with_64_bit_indices,
}
# What asks the most of a card: an instruction that some lack, threads, or shared memory.
DEMANDING = {
    "float32": float32_forward,
    "longest-norm": functools.partial(longest_norm, torch.float16),
    "attention-float16-128": functools.partial(attention, torch.float16, 128, 2000),
    "attention-float16-256": functools.partial(attention, torch.float16, 256, 2000),
    "attention-float32-256": functools.partial(attention, torch.float32, 256, 300),
    "attention-float64-256": functools.partial(attention, torch.float64, 256, 300),
    "decoding-float32-256": functools.partial(decoding, torch.float32, 256),
    "products-float64": functools.partial(products, torch.float64, 512, 300),
}
SAMPLES = EVERY_KERNEL | DEMANDING
