"""Both sides of each line in docs/migrating.md. torch.nested is real; the other libraries are their definitions."""

import pathlib
import re
import types

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention.bias import causal_lower_right

import jagged
from jagged import testing
from tests.oracle import randn, random_rows, tensor

PAGE = (pathlib.Path(__file__).parents[2] / "docs" / "migrating.md").read_text(encoding="utf-8")
LINES = dict(re.findall(r"^\| `(.*)` \| `(.*)` \|$", PAGE, re.MULTILINE))


def rows_of(values, offsets):
    return values.split(offsets.diff().tolist())


def counting(lengths):
    return tensor([position for length in lengths.tolist() for position in range(length)])


FBGEMM = types.SimpleNamespace(
    asynchronous_complete_cumsum=lambda lengths: F.pad(lengths.cumsum(0), (1, 0)),
    asynchronous_exclusive_cumsum=lambda lengths: lengths.cumsum(0) - lengths,
    asynchronous_inclusive_cumsum=lambda lengths: lengths.cumsum(0),
    lengths_range=counting,
    offsets_range=lambda starts, total: counting(starts.diff(append=tensor([total]))),
    pack_segments=lambda values, lengths, size: torch.stack(
        [F.pad(row, (0, 0, 0, size - len(row))) for row in values.split(lengths.tolist())]
    ),
    segment_sum_csr=lambda _, offsets, values: torch.stack([row.sum() for row in rows_of(values, offsets)]),
)


def unpad_input(dense, mask):
    lengths = mask.sum(1)
    return dense[mask], mask.flatten().nonzero()[:, 0], F.pad(lengths.cumsum(0), (1, 0)).int(), int(lengths.max())


def index_put_first_axis(values, indices, size):
    return values.new_zeros(size, *values.shape[1:]).index_copy(0, indices, values)


def varlen(q, k, v, cu_seqlens_q, cu_seqlens_k, *longest, softmax_scale=None, causal=False, **options):
    """The rows of the result, each with its heads first."""
    k, v = (operand.repeat_interleave(q.size(1) // k.size(1), 1) for operand in (k, v))
    rows = []
    for query, key, value in zip(*map(rows_of, (q, k, v), (cu_seqlens_q, cu_seqlens_k, cu_seqlens_k)), strict=True):
        scores = torch.einsum("ihd,jhd->hij", query, key) * (softmax_scale or q.size(2) ** -0.5)
        behind = (tensor(range(len(key) - len(query), len(key)))[:, None] - tensor(range(len(key)))).abs()
        if "softcap" in options:
            scores = (scores / options["softcap"]).tanh() * options["softcap"]
            scores = scores - options["alibi_slopes"][:, None, None] * behind
        if "window_size" in options:
            scores = scores.masked_fill(behind > options["window_size"][0], -torch.inf)
        if causal:
            scores = scores + torch.full_like(scores, -torch.inf).triu(len(key) - len(query) + 1)
        rows.append(scores.softmax(2) @ value.transpose(0, 1))
    return rows


FLASH_ATTN = {
    "unpad_input": unpad_input,
    "index_first_axis": lambda values, indices: values[indices],
    "index_put_first_axis": index_put_first_axis,
    "pad_input": lambda values, indices, B, S: index_put_first_axis(values, indices, B * S).unflatten(0, (B, S)),
    "flash_attn_varlen_func": varlen,
    "flash_attn_varlen_kvpacked_func": lambda q, kv, *sizes: varlen(q, *kv.unbind(1), *sizes),
    "flash_attn_varlen_qkvpacked_func": lambda qkv, cu, _, causal: varlen(*qkv.unbind(1), cu, cu, causal=causal),
}


def padding_operands():
    dense, lengths = randn(3, 5, 4), tensor([4, 0, 2])
    mask = tensor(range(5)) < lengths[:, None]
    values, indices, cu_seqlens, max_seqlen = unpad_input(dense, mask)
    offsets = cu_seqlens.long()
    names = {"B": 3, "S": 5, "D": 4, "dense": dense, "mask": mask, "lengths": lengths, "values": values}
    names |= {"offsets": offsets, "indices": indices, "cu_seqlens": cu_seqlens, "max_seqlen": max_seqlen}
    names |= {"rows": list(rows_of(values, offsets)), "X": jagged.from_lengths(values, lengths)}
    return names | {"nt": torch.nested.nested_tensor_from_jagged(values, offsets)}


def attention_operands():
    q, kv, qkv = random_rows([3, 1, 2], 4, 8), random_rows([5, 1, 2], 2, 2, 8), random_rows([4, 0, 2], 3, 2, 8)
    heads = {"q": q, "k": kv[:, :, 0], "v": kv[:, :, 1]}
    names = {name: x.values() for name, x in {**heads, "kv": kv, "qkv": qkv}.items()}
    names |= {name.upper(): x.transpose(1, 2) for name, x in heads.items()}
    return names | {"slopes": randn(4), "KV": kv, "QKV": qkv, "sizes": (q.offsets(), kv.offsets(), 3, 5)}


def test_every_line_is_found():
    assert len(LINES) == PAGE.count("\n| `") > 0


@pytest.mark.parametrize("theirs", LINES)
def test_line(theirs):
    names = {
        "torch": torch,
        "jagged": jagged,
        "fbgemm": FBGEMM,
        **FLASH_ATTN,
        **padding_operands(),
        **attention_operands(),
    }
    names |= {"sdpa": F.scaled_dot_product_attention, "causal_lower_right": causal_lower_right}
    found, expected = eval(LINES[theirs], names), eval(theirs, names)
    if isinstance(found, jagged.JaggedTensor):
        testing.assert_close(found, expected if isinstance(expected, list) else expected.unbind())
    else:
        torch.testing.assert_close(found, expected)
