"""The kernels for long rows on Hopper. Gluon has no interpreter, so elsewhere `cross_compile` only builds them."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from jagged_kernels.attention import hopper
from tests.kernels.test_matmul import attention_call, check_attention, launchers, row_slices, run_attention
from tests.oracle import kernels_under, randn

pytestmark = pytest.mark.parametrize("backend", ["triton"], indirect=True)
ALWAYS = {"hopper_row": 0, "hopper_work": 0}


@pytest.fixture
def on_hopper(backend, monkeypatch):
    """Fails a call that the general kernels would take."""
    from jagged_kernels.attention import backward, forward
    from jagged_kernels.runtime.devices import describe_device

    if not describe_device(randn(1).get_device()).is_hopper:
        pytest.skip("needs Hopper")
    monkeypatch.setattr(forward, "_attention_fwd_kernel", None)
    monkeypatch.setattr(backward, "_attention_bwd_keys_kernel", None)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("size", "heads", "dtype", "causal"),
    [
        (128, (6, 2), torch.bfloat16, "end"),
        (128, (2, 2), torch.float16, None),
        (64, (6, 2), torch.float16, "end"),
        (64, (1, 1), torch.bfloat16, None),
        (256, (2, 2), torch.bfloat16, "start"),
        (256, (4, 2), torch.float16, None),
    ],
    ids=str,
)
def test_more_tiles_than_programs(on_hopper, size, heads, dtype, causal):
    lengths = [2500, 0, 64, 1, 129, 700, *range(100, 400, 3)]
    key_lengths = [2431, 9, 0, 513, 128, 130, *range(400, 100, -3)]
    call = attention_call(lengths, key_lengths, heads, (size, size), dtype, causal=causal)
    check_attention(call._replace(q=call.q * 2), ALWAYS)


@pytest.mark.gpu
@given(
    st.lists(st.tuples(st.integers(17, 400), st.integers(1, 400)), min_size=2, max_size=5),
    st.integers(0, 4),
    st.sampled_from([math.nan, math.inf]),
)
def test_rows_never_see_each_other(on_hopper, pairs, row, poison):
    """The other rows keep their bits, which also shows that the results do not depend on which program takes a tile."""
    call = attention_call(*zip(*pairs, strict=True), (6, 2), (128, 128), torch.bfloat16, causal="end")
    check_attention(call, ALWAYS)
    grad, (queries, keys) = torch.randn_like(call.q), (row_slices(side)[row % len(pairs)] for side in call[3:5])
    parts = queries, queries, keys, keys

    def others():
        return [torch.cat([x[: p.start], x[p.stop :]]) for x, p in zip(run_attention(call, grad), parts, strict=True)]

    with kernels_under(ALWAYS):
        before = others()
        for operand, part in zip((grad, *call[:3]), parts, strict=True):
            operand[part] = poison
        torch.testing.assert_close(others(), before, rtol=0, atol=0)


@pytest.mark.gpu
def test_heads_that_lie_apart_or_are_shared_and_joined_gradients(on_hopper):
    call = attention_call([700, 5, 300], None, (6, 2), (128, 128), torch.bfloat16, causal="end")
    call = call._replace(q=call.q.transpose(0, 1).contiguous().transpose(0, 1), v=call.v[:, :1].expand(-1, 2, -1))
    check_attention(call, ALWAYS)
    with kernels_under(ALWAYS):
        out, statistics = launchers().attention_fwd(call)
        arguments = call, out, statistics, torch.randn_like(out)
        joined, separate = launchers().attention_joined_bwd(*arguments), launchers().attention_bwd(*arguments)
    assert torch.equal(joined, torch.cat(separate, 1))


@pytest.mark.gpu
def test_a_cuda_graph_replays_other_rows(on_hopper):
    call = attention_call([700, 5, 300], None, (6, 2), (128, 128), torch.bfloat16, causal="end")
    grad, graph = torch.randn_like(call.q), torch.cuda.CUDAGraph()
    with kernels_under(ALWAYS):
        run_attention(call, grad)
        with torch.cuda.graph(graph):
            found = run_attention(call, grad)
        for first in (400, 5):
            call.queries.offsets[1] = first
            graph.replay()
            torch.testing.assert_close(found, run_attention(call, grad), rtol=0, atol=0)


def test_a_kernel_that_does_not_build_gives_way_with_one_warning(backend, monkeypatch):
    monkeypatch.setattr(hopper, "_unbuilt", set())
    with pytest.warns(RuntimeWarning, match="general attention kernel.*ModuleNotFoundError") as caught:
        assert not any(hopper.has_run("absent", (randn(4),)) for _ in range(2))
    assert len(caught) == 1
