"""Ordinary torch expressions, against the same expression on each row alone: values and gradients."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from hypothesis import example, given, settings
from hypothesis import strategies as st

import jagged
from jagged import JaggedTensor, _routing, testing
from tests.oracle import DEVICE, gradients, randn, random_rows

# x, y: jagged [B, j, 6], on equal but separate offsets; ids: jagged [B, j]; c: [B, 1, 6]; d: [B, S, 6];
# table: [S, 6]; v: [6]; m: [6, 6]. `xt` is x with its ragged axis last.
POINTWISE = """
    x * 2 + y; 3 - x; 2 / (x * x + 1); -abs(x) ** 2; 2 ** x; x.detach() // 0.3; x % 0.7; (x > y) & (x < 1) | ~(y > 0)
    x.add(c, alpha=2); torch.div(x, d, rounding_mode='floor'); torch.multiply(d, x); torch.rsub(x, c); x * v
    torch.where(x > 0, x, d); torch.where(condition=c > 0, input=x, other=y); x.where(y > 0, 0.5); x.clamp(min=c, max=d)
    torch.maximum(table, x); x.max(y); torch.lerp(x, d, c); torch.atan2(c, x); d.masked_fill(x > 0, 2.0)
    F.gelu(x, approximate='tanh'); F.silu(x); F.softplus(x); F.logsigmoid(x); F.hardswish(x); F.threshold(x, 0.1, 2.0)
    F.prelu(xt, v); F.dropout(x, 0.5, training=False); torch.special.expit(x); torch.isclose(x, y, atol=1)
    x[..., :1] * d; x[..., None] * d[..., None, :]; x * d[..., :1]; xt * c.mT; xt + table.T; ids * table[:, 0]
    torch.ops.aten.add.Tensor(x, d); torch.ops.aten.mul(c, x); torch.add(input=x, other=y); c.expand_as(x) * 1
    torch.broadcast_tensors(x[..., :1], c)[1] * 1; torch.complex(x, y).conj().imag; x.float().double() * 0
"""
IN_PLACE = """
    x.clone().mul_(c).add_(y).relu_(); x.clone().div_(d); F.relu(x * 1, inplace=True); x.clone().copy_(table)
    torch.zeros_like(x).addcmul_(y, c); x.clone().masked_fill_(y > 0, 0); x.clone().cumsum_(dim=2); x.clone().sgn_()
    edit(x * 1, lambda t: t[..., 1:3].mul_(y[..., :2])); edit(x * 1, lambda t: t.transpose(1, 2)[:, 0].exp_())
    edit(x * 1, lambda t: t.__setitem__((..., 0), y[..., 1])); edit(x * 1, lambda t: t.__setitem__((..., [0, 3]), 2.0))
    edit(torch.ones_like(x), lambda t: t[..., ::2].copy_(c[..., :3])); edit(xt * 1, lambda t: t[:, :2].zero_())
    edit(x * 1, lambda t: t.unflatten(2, (2, 3))[:, :, 1].add_(v[:3])); torch.neg(x.detach(), out=torch.empty_like(y))
"""
VIEWS = """
    x.unsqueeze(2).expand(-1, -1, 3, -1); x[..., None, 1:5:2].squeeze(2); x[..., -1]; x.narrow(2, 1, 3); xt.mT; xt[:, 2]
    x.view(*x.shape[:2], 2, 3).permute(0, 3, 1, 2).contiguous().transpose(1, 2).flatten(2); xt.reshape(*xt.shape)
    x.transpose(0, 1).sin().transpose(0, 1); x[:, :, [4, 0, 0]]; x[..., v > -1e9]
    x.split([1, 5], -1)[1]; xt.chunk(3, 1)[2]
    x.unbind(axis=-1)[3]; x.unfold(2, 3, 2); x.unflatten(-1, (2, 3)).diagonal(0, 2, 3); x.repeat(1, 1, 2); x.tile(2)
    x.flip(-1); x.roll(2, dims=2); torch.stack([x, y, d], 2); torch.view_as_real(torch.complex(x, y)); x[:, :][:, 0:]
    (x.view(-1, 6) @ m).view(x.shape); F.linear(x.flatten(0, 1), m).relu_().unflatten(0, x.shape[:2])
    x.reshape(-1).sin().view_as(x); x.unsqueeze(1).squeeze(1); x.unflatten(2, (2, 3)).mT.reshape(x.shape)
"""
FEATURES = """
    F.linear(x, m, v); x @ v; xt.mT @ m; F.layer_norm(x, (6,), v, v); F.rms_norm(x, (6,), v)
    F.embedding(ids, m); m[ids]
    torch.embedding(m, ids); F.one_hot(ids, 6); F.bilinear(x, y, m.expand(2, 6, 6)); F.pad(x, (1, 2)); F.glu(x)
    x[..., None] @ y[..., None, :]; x.diag_embed(1).tril(); F.softmax(x, dim=-1); xt.log_softmax(1); x.cumprod(2)
    x.sort().values; xt.topk(2, 1).indices; F.normalize(x, dim=-1); F.cosine_similarity(x, c, dim=2); x.diff()
    x.gather(2, y.argsort(-1)); x.scatter(-1, ids[..., None], 0.0); x.index_select(2, picks); torch.fft.rfft(x).real
    x.index_add(2, picks, y[..., :2]); torch.cross(x[..., :3], c[..., 3:], dim=2)
    x.sum(dim=-1); xt.mean(1, keepdim=True); x.amax(axis=2); x.min(-1).values; x.argmax(-1); x.var(2, correction=0)
    torch.std_mean(x, -1)[0]; x.logsumexp(2); x.norm(1, dim=-1); torch.linalg.norm(xt, dim=1); (x > 0).any(-1)
    x.unflatten(2, (2, 3)).transpose(1, 2).sum((1, 3)); torch.ops.aten.mean.dim(x, [2]); x.median(2).values
    x.quantile(0.3, -1); x.sum(1); xt.sum((1, 2), keepdim=True); ids.sum(1)
"""
WHOLE = "x.sum(); x.mean(); x.std(); x.var(False); x.max(); x.argmin(); x.norm(); x.prod(); (x > 0).all(); x.dist(y)"


def cases(*tables):
    return [case.strip() for table in tables for line in table.splitlines() for case in line.split(";") if case.strip()]


def edit(tensor, change):
    change(tensor)
    return tensor


def evaluate(case, names):
    x = names["x"]
    helpers = {"torch": torch, "F": F, "edit": edit, "picks": torch.tensor([5, 1], device=DEVICE)}
    return eval(case, {**helpers, **names, "xt": x.transpose(1, 2)})


def check(case, lengths, slack=0, context=contextlib.nullcontext, differentiate=True):
    torch.manual_seed(0)
    rows, bound = len(lengths), max(lengths) + slack
    ragged = {name: randn(sum(lengths), 6, requires_grad=True) for name in "xy"}
    shapes = {"c": (rows, 1, 6), "d": (rows, bound + 2, 6), "table": (bound + 2, 6), "v": (6,), "m": (6, 6)}
    dense = {name: randn(*shape, requires_grad=True) for name, shape in shapes.items()}
    leaves = [*ragged.values(), *dense.values()]
    ragged["ids"] = torch.randint(6, (sum(lengths),), device=DEVICE)

    names = {name: jagged.from_lengths(values, lengths, bound) for name, values in ragged.items()}
    with context():
        result = evaluate(case, names | dense)
    expected = []
    for index, length in enumerate(lengths):
        alone = {name: values.split(lengths)[index][None] for name, values in ragged.items()}
        line = slice(index, index + 1)
        cut = {"c": dense["c"][line], "d": dense["d"][line, :length], "table": dense["table"][:length]}
        expected.append(evaluate(case, dense | cut | alone)[0])
    found = result.unbind(0)
    testing.assert_close(found, expected)
    if differentiate:
        weights = [torch.randn(row.shape, device=DEVICE) for row in expected]
        torch.testing.assert_close(list(gradients(found, weights, leaves)), list(gradients(expected, weights, leaves)))


NEED_A_VALUE = ("rfft", "quantile", "reshape(-1)")


@pytest.mark.parametrize("case", cases(POINTWISE, IN_PLACE, VIEWS, FEATURES))
@settings(max_examples=4)
@given(testing.lengths(st.integers(1, 5), min_len=1, max_total=40), st.integers(0, 1))
@example([3, 0, 5, 2], 0)
@example([1, 0, 1], 0)
@example([6] * 6, 0)
@example([0, 0], 0)
def test_row_by_row(case, lengths, slack):
    if any(word in case for word in NEED_A_VALUE):  # torch itself refuses an empty tensor here
        lengths = [max(length, 1) for length in lengths]
    check(case, lengths, slack)


@pytest.mark.parametrize("case", cases(POINTWISE, IN_PLACE, VIEWS, FEATURES))
def test_inference_mode(case):
    check(case, [3, 1, 5, 2], context=torch.inference_mode, differentiate=False)


@pytest.mark.parametrize(
    "case", cases("x * y + 1; (x * c).tanh() * v; x.mT[:, 1:].clone(); x.softmax(-1).sum(-1); (x * 1).mul_(y)")
)
def test_dispatch_alone_differentiates_what_it_can(case):
    check(case, [3, 0, 5, 2], context=torch._C.DisableTorchFunctionSubclass)


@pytest.mark.parametrize("case", cases("x * d; table - x; torch.cat([x, c, y], 1); torch.cat([x, y], 2); x.sum(1)"))
def test_dispatch_alone_computes_but_refuses_a_padded_derivative(backend, case):
    @contextlib.contextmanager
    def without_gradients():
        with torch._C.DisableTorchFunctionSubclass(), torch.no_grad():
            yield

    check(case, [3, 0, 5, 2], context=without_gradients, differentiate=False)
    with pytest.raises(NotImplementedError, match="with gradients"):
        check(case, [3, 0, 5, 2], context=torch._C.DisableTorchFunctionSubclass)


@pytest.mark.parametrize("case", cases(WHOLE, "x.mean((0, 1)); x.amax((1, 0), keepdim=True); xt.var((0, 2))"))
def test_whole_reductions_see_real_values_only(case):
    x, y = (random_rows([3, 0, 5, 2], 6, requires_grad=True) for _ in range(2))
    values = x.values().detach().requires_grad_()
    found, expected = evaluate(case, {"x": x, "y": y}), evaluate(case, {"x": values[None], "y": y.values()[None]})
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(gradients([found], [2], [x])[0].values(), gradients([expected], [2], [values])[0])


def tagged_functions():
    names = [name for name in dir(torch) if not name.startswith("_") and not name.endswith("_")]
    return [
        name for name in names if callable(getattr(torch, name)) and _routing.is_pointwise(name) and name != "equal"
    ]


@pytest.mark.parametrize("name", tagged_functions())
def test_every_tagged_function_with_dense_operands(name):
    x, d = random_rows([3, 0, 2], 4).abs(), randn(3, 3, 4).abs()
    func, compared = getattr(torch, name), 0
    for convert in (lambda t: t, lambda t: (t * 3).long() + 1):
        for extra in ((), (d,), (d, d), (2,)):
            operands = [convert(item) if torch.is_tensor(item) else item for item in extra]
            flat = [item[x.mask()] if torch.is_tensor(item) else item for item in operands]
            try:
                expected = func(convert(x.values()), *flat)
            except (TypeError, RuntimeError, IndexError):
                continue
            if torch.is_tensor(expected) and expected.shape == x.values().shape and name != "rrelu":
                torch.testing.assert_close(func(convert(x), *operands).values(), expected, equal_nan=True)
                compared += 1
    if not compared:
        pytest.skip("takes none of these signatures")


def test_dropout_draws_once_for_each_value():
    x = torch.ones_like(random_rows([300, 0, 100], 8)).requires_grad_()
    dropped = F.dropout(x, 0.25)
    assert 0.2 < (dropped.values() == 0).double().mean() < 0.3
    testing.assert_close(torch.autograd.grad(dropped.sum(), x)[0], dropped)


@pytest.mark.parametrize(
    "case",
    cases("""
    x.softmax(1); x.mean(1); x.amax(0); x.cumsum(1); x.flip(1); x[:, 1:]; x[:, 0]; x[1:]; x[x > 0]; x.flatten(1)
    xt @ x; F.linear(xt, x[0].new_ones(2, 3)); F.layer_norm(x, (3, 6)); x.roll(1); xt.argmax(); torch.where(x > 0)
    x[:, :, None] * x[:, None]; F.conv1d(xt, xt[0][None]); x.numpy(); x.nonzero(); torch.func.grad(torch.mean)(x)
    F.embedding_bag(x[..., 0].long(), x[0]); x.diag_embed(0, 0, 2); torch.add(x[0], 1, out=x)
    """),
)
def test_what_is_not_supported_says_so(case):
    with pytest.raises(NotImplementedError, match=r"JaggedTensor.*(to_dense|autograd\.grad)"):
        evaluate(case, {"x": random_rows([3, 1, 2], 6)})


def test_an_error_names_the_operator_that_was_called():
    with pytest.raises(NotImplementedError, match=r"^max_pool1d is not supported"):
        torch.max_pool1d(random_rows([3, 2], 4).mT, 2)


def test_operands_with_other_rows():
    x = random_rows([2, 5, 1], 3)
    with pytest.raises(ValueError, match="add: row 1 has length 5 on the left and 4 on the right"):
        x + random_rows([2, 4, 2], 3)
    with pytest.raises(ValueError, match="3 rows and the right 1"):
        x * random_rows([8], 3)
    with pytest.raises(ValueError, match="row 0 has length 2 on the left and 1"):
        x - random_rows([1, 1, 1], 3)
    with pytest.raises(ValueError, match="cannot be written into a dense tensor"):
        randn(3, 5, 3).add_(x)
    assert not torch.equal(x, jagged.from_lengths(x.values(), [2, 4, 2]))


def test_bounds_may_differ():
    x = random_rows([1, 0, 1], 3, requires_grad=True)
    y = JaggedTensor(randn(2, 3), x.offsets().int(), 7).requires_grad_()
    (x * y).sum().backward()
    assert (x * y).shape == y.grad.shape == (3, 7, 3) and x.grad.shape == (3, 1, 3)
    testing.assert_close(x.grad, y)


def test_a_name_takes_one_rule():
    with pytest.raises(RuntimeError, match="cat already has a rule"):
        _routing.implements("cat")(print)
