"""`nn.MultiheadAttention` and the Transformer classes against the same module on each row alone."""

import contextlib
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend

import jagged
from jagged import JaggedTensor, testing
from jagged._rules.nn import multihead
from tests.oracle import DEVICE, randn, random_rows
from tests.rules.nn.test_attention import assert_same, dense

pytestmark = pytest.mark.filterwarnings("ignore:enable_nested_tensor is True")

C, H, S = 12, 2, 9
LENGTHS, KEY_LENGTHS = [3, 7, 1, 4], [5, 2, 6, 4]
B = len(LENGTHS)
LAYER = {"dim_feedforward": 8, "dropout": 0.0, "batch_first": True}


def rows(lengths, width=C):
    return random_rows(lengths, width, requires_grad=True)


def prepared(module):
    """With biases that are not 0."""
    for parameter in module.to(DEVICE, torch.float64).parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    return module


def causal(size=S):
    return torch.full((size, size), -math.inf, dtype=torch.float64, device=DEVICE).triu(1)


def hidden_keys(size=S):
    """Never a row's first key, since torch gives NaN for a query that sees none."""
    return (randn(B, size) > 0) & (torch.arange(size, device=DEVICE) > 0)


def one_row(masks, row, height, width):
    cut = dict(masks)
    if (mask := masks.get("key_padding_mask")) is not None:
        cut["key_padding_mask"] = mask[row][None, :width]
    if isinstance(mask := masks.get("attn_mask"), JaggedTensor):
        cut["attn_mask"] = mask.unbind()[row][:height, :width]
    elif mask is not None:
        cut["attn_mask"] = (mask if mask.dim() == 2 else mask[row * H : row * H + H])[..., :height, :width]
    return cut


def check(query, key, value, module=None, **options):
    module = prepared(module or nn.MultiheadAttention(C, H, batch_first=True))
    out, weights = module(query, key, value, **options)
    expected = []
    for row, (q, k, v) in enumerate(zip(query.unbind(), key.unbind(), value.unbind(), strict=True)):
        expected.append(module(q[None], k[None], v[None, : len(k)], **one_row(options, row, len(q), len(k))))
    found, wanted = list(out.unbind()), [result[0][0] for result in expected]
    assert (weights is None) == (expected[0][1] is None)
    if weights is not None:
        found, wanted = [*found, *weights.unbind()], [*wanted, *(result[1][0] for result in expected)]
    masks = [mask for mask in options.values() if torch.is_tensor(mask) and mask.requires_grad]
    assert_same(found, wanted, [query, key, value, *masks, *module.parameters()])


WEIGHTS = pytest.mark.parametrize("need_weights", [False, True])


@WEIGHTS
@settings(max_examples=settings.default.max_examples // 3)
@given(st.lists(st.tuples(st.integers(1, 20), st.integers(1, 20)), min_size=1, max_size=5))
def test_any_lengths(need_weights, pairs):
    x, z = (rows(lengths) for lengths in zip(*pairs, strict=True))
    check(x, x, x, need_weights=need_weights)
    check(x, z, z, need_weights=need_weights, average_attn_weights=False)


@WEIGHTS
def test_separate_projections_and_dense_inputs(need_weights):
    x, z, few = rows(LENGTHS), rows(KEY_LENGTHS), dense(B, 3, C)
    for inputs in ((x, z, rows(KEY_LENGTHS)), (few, z, z), (x, few, few), (x, z, dense(B, S, C))):
        check(*inputs, need_weights=need_weights)
    module = nn.MultiheadAttention(C, H, bias=False, kdim=5, vdim=3, batch_first=True)
    check(x, rows(KEY_LENGTHS, 5), rows(KEY_LENGTHS, 3), module, need_weights=need_weights)


MASKS = {
    "none": dict,
    "padding": lambda: {"key_padding_mask": hidden_keys()},
    "jagged padding": lambda: {"key_padding_mask": jagged.from_dense(hidden_keys(), KEY_LENGTHS)},
    "learned": lambda: {"attn_mask": dense(S, S)},
    "by head": lambda: {"attn_mask": randn(B * H, S, S)},
    "by head and padding": lambda: {"attn_mask": randn(B * H, S, S), "key_padding_mask": randn(B, S + 1)},
    "shared and padding": lambda: {"attn_mask": randn(S, S), "key_padding_mask": random_rows(KEY_LENGTHS)},
    "two ragged axes": lambda: {"attn_mask": random_rows(LENGTHS, 1) * random_rows(KEY_LENGTHS, 1).mT},
    "causal": lambda: {"attn_mask": causal(), "is_causal": True},
    "causal and padding": lambda: {"attn_mask": causal() < 0, "key_padding_mask": hidden_keys(), "is_causal": True},
    "a wrong hint": lambda: {"attn_mask": randn(S, S), "key_padding_mask": randn(B, S), "is_causal": True},
}


@WEIGHTS
@pytest.mark.parametrize("extra", [{}, {"add_bias_kv": True, "add_zero_attn": True}], ids=["plain", "extra keys"])
@pytest.mark.parametrize("kind", MASKS)
def test_masks(kind, extra, need_weights):
    module, z = nn.MultiheadAttention(C, H, batch_first=True, **extra), rows(KEY_LENGTHS)
    is_refused = kind == "two ragged axes" and extra
    with pytest.raises(NotImplementedError, match="add_bias_kv") if is_refused else contextlib.nullcontext():
        check(rows(LENGTHS), z, z, module, need_weights=need_weights, **MASKS[kind]())


@WEIGHTS
@pytest.mark.parametrize("extra", ["add_bias_kv", "add_zero_attn"])
def test_one_extra_key_beside_dense_inputs(extra, need_weights):
    module, x, few = nn.MultiheadAttention(C, H, batch_first=True, **{extra: True}), rows(LENGTHS), dense(B, S, C)
    check(x, few, few, module, need_weights=need_weights, key_padding_mask=hidden_keys())
    check(few, x, x, module, need_weights=need_weights, attn_mask=randn(S, S))


@pytest.mark.parametrize("kind", ["padding", "by head and padding", "causal", "causal and padding"])
def test_common_masks_take_the_fused_kernel(kind, monkeypatch):
    monkeypatch.setattr(multihead, "attend_unfused", None)
    x = rows(LENGTHS)
    check(x, x, x, need_weights=False, **MASKS[kind]())


def test_tokens_first():
    module, x, z = prepared(nn.MultiheadAttention(C, H)), rows(LENGTHS), rows(KEY_LENGTHS)
    out, weights = module(*(part.transpose(0, 1) for part in (x, z, z)))
    module.batch_first = True
    expected, expected_weights = module(x, z, z)
    testing.assert_close(out.transpose(0, 1), expected)
    torch.testing.assert_close(weights.values(), expected_weights.values())


@WEIGHTS
def test_a_query_without_keys_gets_the_output_bias(need_weights):
    module, x, z = prepared(nn.MultiheadAttention(C, H, batch_first=True)), rows([2, 0, 1]), rows([0, 3, 2])
    hidden = torch.tensor([[False], [False], [True]], device=DEVICE).expand(3, 3)
    out = module(x, z, z, hidden, need_weights)[0]
    torch.testing.assert_close(out.values(), module.out_proj.bias.expand(3, C))
    assert not torch.autograd.grad(out.sum(), x)[0].any()


@WEIGHTS
def test_dropout_acts_only_in_training(need_weights):
    module, x = prepared(nn.MultiheadAttention(C, H, 0.5, batch_first=True)), rows(LENGTHS)
    assert not torch.equal(*(module(x, x, x, need_weights=need_weights)[0] for _ in range(2)))
    check(x, x, x, module.eval(), need_weights=need_weights)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda mha, x: mha(*[x.transpose(0, 1)] * 3), "change batch_first"),
        (lambda mha, x: mha(*[x[..., 0]] * 3), r"must be \[B, j, C\]"),
        (lambda mha, x: mha(x, x[:2], x[:2]), "batch size 4 but key 2"),
        (lambda mha, x: mha(x[..., :4], x, x), "4 features, but needs embed_dim, 12"),
        (lambda mha, x: mha(x, x[..., :4], x), "4 features, but its projection takes 12"),
        (lambda mha, x: mha(x, x, rows(KEY_LENGTHS)), "key and value: row 0 has length 3"),
        (lambda mha, x: mha(x, x, x, attn_mask=randn(S, 1)), r"attn_mask must be .* but it is \[9, 1\]"),
        (lambda mha, x: mha(x, x, x, attn_mask=randn(B, S, S)), r"attn_mask must be .* but it is \[4, 9, 9\]"),
        (lambda mha, x: mha(x, x, x, randn(B, 6)), r"key_padding_mask must be \[B, S\]"),
        (lambda mha, x: mha(x, x, x, random_rows(KEY_LENGTHS)), "key and key_padding_mask: row 0 has length 3"),
        (lambda mha, x: mha(x, x, x, is_causal=True), "is_causal is a hint"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call(prepared(nn.MultiheadAttention(C, H, batch_first=True)), rows(LENGTHS))


MODES = {"train": contextlib.nullcontext, "eval": contextlib.nullcontext}
MODES |= {"no_grad": torch.no_grad, "inference": torch.inference_mode}


def check_stack(module, mode, run):
    """`run(x, z, rows)` gets the batch, or one row and its place. Torch's fast paths are for the last two modes."""
    x, z = rows(LENGTHS), rows(KEY_LENGTHS)
    prepared(module).train(mode == "train")
    expected = [run(x[row][None], z[row][None], slice(row, row + 1))[0] for row in range(B)]
    with MODES[mode]():
        found = run(x, z, slice(None))
    if found.requires_grad:
        assert_same(found.unbind(), expected, [x, z, *module.parameters()])
    else:
        assert mode in ("no_grad", "inference")
        torch.testing.assert_close(list(found.unbind()), expected)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("norm_first", [False, True])
def test_encoders(mode, norm_first):
    layer, hidden = nn.TransformerEncoderLayer(C, H, norm_first=norm_first, **LAYER), hidden_keys()
    encoder, trailing = nn.TransformerEncoder(layer, 2), hidden.cumsum(1) > 0
    check_stack(layer, mode, lambda x, z, rows: layer(x))
    check_stack(encoder, mode, lambda x, z, rows: encoder(x, causal(x.size(1))))
    check_stack(encoder, mode, lambda x, z, rows: encoder(x, src_key_padding_mask=trailing[rows, : x.size(1)]))
    check_stack(encoder, mode, lambda x, z, rows: encoder(x, causal(x.size(1)) < 0, hidden[rows, : x.size(1)]))


@pytest.mark.parametrize("mode", MODES)
def test_decoders(mode):
    layer, memory = nn.TransformerDecoderLayer(C, H, **LAYER), randn(B, 3, C)
    decoder, whole = nn.TransformerDecoder(layer, 2), nn.Transformer(C, H, 1, 1, **LAYER)
    check_stack(layer, mode, lambda x, z, rows: layer(x, memory[rows]))
    check_stack(decoder, mode, lambda x, z, rows: decoder(memory[rows], z))
    check_stack(whole, mode, lambda x, z, rows: whole(z, x, tgt_mask=causal(x.size(1))))


@pytest.mark.parametrize("masks", [(), ("src_key_padding_mask",), ("src_mask", "src_key_padding_mask")], ids=str)
def test_the_fast_path_that_the_compiler_takes(masks):
    layer = prepared(nn.TransformerEncoderLayer(C, H, activation="gelu", norm_first=True, **LAYER)).eval()
    x, given = rows(LENGTHS).detach(), {"src_mask": randn(7, 7), "src_key_padding_mask": randn(B, 7)}
    given = {name: given[name] for name in masks}
    with torch.no_grad():
        testing.assert_close(torch.compile(layer, fullgraph=True, backend="eager")(x, **given), layer(x, **given))


@WEIGHTS
def test_autocast(need_weights):
    module = nn.MultiheadAttention(C, H, batch_first=True, add_bias_kv=True).to(DEVICE)
    x, hidden = rows(LENGTHS).float(), hidden_keys()
    with torch.autocast(DEVICE, torch.bfloat16):
        out = module(x, x, x, hidden, need_weights)[0]
    assert out.dtype is torch.bfloat16
    testing.assert_close(out.float(), module(x, x, x, hidden)[0], rtol=0.03, atol=0.03)


@torch._dynamo.config.patch(specialize_float=True)  # or the one graph is traced twice, to find the dropout rate fixed
def test_one_graph_serves_every_batch():
    """No two sizes are equal, or the compiler would take them for one."""
    module, counter = (
        prepared(nn.MultiheadAttention(C, H, 0.2, batch_first=True)),
        CompileCounterWithBackend("aot_eager"),
    )

    def run(x, mask, few):
        x = module(x, x, x, x[..., 0].detach(), False, mask, is_causal=True)[0]
        return module(few, x, x, need_weights=False)[0]

    compiled = torch.compile(run, fullgraph=True, dynamic=True, backend=counter)
    for lengths in ([3, 7, 1, 4], [2, 0, 11]):
        operands, results = (rows(lengths), causal(17), randn(len(lengths), 9, C)), []
        for function in (compiled, run):
            torch.manual_seed(1)
            results.append([function(*operands)])
        assert_same(*results, [operands[0], *module.parameters()])
    assert counter.frame_count == 1
