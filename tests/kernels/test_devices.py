"""Cards and machines on which some kernel, or every kernel, cannot run. A mock stands for what is not here."""

import contextlib
import functools
import warnings
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

pytest.importorskip("triton")

import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.build import compile_module_from_src

import jagged
from jagged._ops import attention as attention_op
from jagged._ops import backend as _backend
from jagged_kernels import fallback, reference
from jagged_kernels.attention import plan
from jagged_kernels.common import tuning
from jagged_kernels.common.tuning import Tile
from jagged_kernels.runtime import devices, launch
from tests.kernels.cross_compile.cards import CARDS
from tests.oracle import randn, random_rows

ON_A_GPU = SimpleNamespace(is_cuda=True, get_device=lambda: 7)
on_triton = pytest.mark.parametrize("backend", ["triton"], indirect=True)


@pytest.fixture(autouse=True)
def _forgetting(monkeypatch):
    monkeypatch.setattr(fallback, "_reported", set())
    monkeypatch.setattr(fallback, "_attended_by_reference", set())
    monkeypatch.setattr(plan, "_shortened", {})
    caches = devices.describe_device, devices.why_unusable, _backend._automatic, _backend._require_usable
    yield
    for cache in caches:
        cache.cache_clear()


def install_driver(monkeypatch, target, start=lambda: None):
    """Triton's driver for a GPU of this target. It is made on first use, as the real one is."""

    class Drivers:
        @property
        def active(self):
            start()
            utils = SimpleNamespace(get_device_properties=lambda _: {"max_shared_mem": 1, "multiprocessor_count": 1})
            return SimpleNamespace(utils=utils, get_current_target=lambda: target)

    monkeypatch.setattr(triton.runtime, "driver", Drivers())
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)


def assert_gets_the_references(reason):
    with jagged.backend(None), pytest.warns(RuntimeWarning, match=f"PyTorch path: .*{reason}"):
        assert _backend.launchers_for(ON_A_GPU) is reference
    with jagged.backend("triton"), pytest.raises(RuntimeError, match=f"(?s){reason}.*Choose the 'torch' backend"):
        _backend.launchers_for(ON_A_GPU)


@pytest.mark.parametrize("target", [("cuda", 61, 32), ("hip", "gfx906", 64)], ids=str)
def test_an_old_card_gets_the_references(monkeypatch, target):
    install_driver(monkeypatch, GPUTarget(*target))
    assert_gets_the_references(f"{target[1]} is too old")


def test_a_machine_without_a_c_compiler_gets_the_references(monkeypatch, tmp_path):
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    install_driver(monkeypatch, CARDS["sm_90"].target, lambda: compile_module_from_src("", "utils"))
    assert_gets_the_references("Failed to find C compiler")


@pytest.mark.parametrize("card", CARDS)
def test_a_supported_card_gets_the_kernels(monkeypatch, card):
    install_driver(monkeypatch, CARDS[card].target)
    with jagged.backend(None):
        assert _backend.launchers_for(ON_A_GPU) is fallback


@pytest.mark.parametrize(
    ("card", "expected"),
    [
        *[(card, ["tf32x3", "tf32"]) for card in ("sm_80", "sm_90", "sm_120")],
        ("gfx942", ["ieee", "tf32"]),
        *[(card, ["ieee", "ieee"]) for card in ("sm_75", "gfx90a", "gfx1100")],
    ],
)
def test_a_card_is_asked_only_for_precisions_that_it_has(monkeypatch, card, expected):
    install_driver(monkeypatch, CARDS[card].target)
    assert [devices.dot_precision.__wrapped__(7, wanted) for wanted in ("tf32x3", "tf32")] == expected


def kernel_needing(monkeypatch, needs, load=lambda compiled: compiled):
    """A kernel whose metadata is `needs(tile)`, and the tiles that were compiled."""
    kernel, tried = launch.Kernel(SimpleNamespace(__name__="_mock_kernel")), []

    def compile_(variant, device):
        tried.append(variant.constants[-1])
        return SimpleNamespace(metadata=SimpleNamespace(**needs(tried[-1])))

    monkeypatch.setattr(kernel, "compile", compile_)
    monkeypatch.setattr(launch, "_loaded", load)
    return functools.partial(kernel.load, launch.Variant((), 16, (Tile(64, 0, 64, 4, 3),), 4), -1), tried


def test_a_tile_gives_way_until_it_fits(monkeypatch):
    load, tried = kernel_needing(monkeypatch, lambda tile: {"shared": tile.step * tile.stages << 11})
    assert load().metadata.shared == 128 << 10
    assert [(tile.step, tile.stages) for tile in tried] == [(64, 3), (64, 2), (32, 2)]


@pytest.mark.parametrize(
    ("needs", "resource"), [({"shared": 1 << 20}, "shared memory"), ({"shared": 0, "tmem_size": 1024}, "tensor memory")]
)
def test_a_kernel_that_never_fits_is_compiled_once(monkeypatch, needs, resource):
    load, tried = kernel_needing(monkeypatch, lambda tile: needs)
    for _ in range(2):
        with pytest.raises(launch.TooLarge, match=f"_mock_kernel cannot run on sm_90: .*{resource}"):
            load()
    assert len(tried) == len(set(tried)) and (tried[-1].step, tried[-1].stages) == (16, 1)


def test_a_launcher_that_cannot_be_built_is_named(monkeypatch):
    """Triton 3.6 calls the C compiler for each signature, so a warm cache can hide its absence until now."""

    def fail(compiled):
        raise FileNotFoundError("gcc")

    with pytest.raises(launch.CannotRun, match=r"_mock_kernel .* gcc"):
        kernel_needing(monkeypatch, lambda tile: {"shared": 0}, fail)[0]()


def refuse(monkeypatch, is_too_large):
    """Returns the launches that were tried, as the kernel's name and its last constant."""
    run, tried = launch.Kernel.launch, []

    def launch_or_refuse(self, programs, pointers, numbers, constants, *rest):
        tried.append((self.function.__name__, constants[-1]))
        if is_too_large(*tried[-1]):
            raise launch.TooLarge(f"{self.function.__name__} is too large")
        run(self, programs, pointers, numbers, constants, *rest)

    monkeypatch.setattr(launch.Kernel, "launch", launch_or_refuse)
    return tried


def attention_with_gradients(q, v):
    """Values have another size than keys, so that the reference works on a CPU as it does on a GPU."""
    out = F.scaled_dot_product_attention(q, q, v, is_causal=True)
    return [x.values() for x in (out, *torch.autograd.grad(out, (q, v), out.detach()))]


@pytest.fixture
def attend():
    operands = [random_rows([35, 0, 3], size, requires_grad=True) for size in (4, 6)]
    with jagged.backend("torch"):
        expected = attention_with_gradients(*operands)
    return lambda: torch.testing.assert_close(attention_with_gradients(*operands), expected)


@on_triton
def test_attention_halves_its_lines_until_they_fit(backend, monkeypatch, attend):
    tried = refuse(monkeypatch, lambda name, tile: "attention" in name and tile.lines > 16)
    with tuning.forced(attention_tiles=(Tile(64, 0, 16, 4, 2),) * 3):
        attend()
        attend()
    assert [tile.lines for name, tile in tried if "attention" in name] == [64, 32, 16] * 3 + [16] * 3


@on_triton
@pytest.mark.parametrize("kernel", ["_attention_fwd", "_attention_bwd_queries", "_attention_bwd_keys"])
def test_attention_is_right_whichever_kernel_cannot_run(backend, monkeypatch, attend, kernel):
    refuse(monkeypatch, lambda name, tile: name.startswith(kernel))
    with pytest.raises(launch.TooLarge):
        attend()
    monkeypatch.setattr(attention_op, "launchers_for", lambda tensor, has_kernel: fallback)
    with pytest.warns(RuntimeWarning, match=f"PyTorch path: {kernel}"):
        attend()
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "jagged is using")
        attend()


def test_an_edit_in_place_is_made_once_by_the_reference(monkeypatch):
    refuse(monkeypatch, lambda name, constant: True)
    x, residual, weight = randn(3, 8), randn(3, 8), randn(8)
    total = x + residual
    with pytest.warns(RuntimeWarning, match="_rmsnorm_fwd_kernel"):
        fallback.rmsnorm_fwd(x, weight, residual, x, residual, 1e-6)
    torch.testing.assert_close((x, residual), (F.rms_norm(total, [8], weight, 1e-6), total))


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "warns"), [(torch.float16, False), (torch.float64, True)])
def test_attention_on_a_gpu_with_less_shared_memory(monkeypatch, dtype, warns):
    """Real kernels, under a limit that leaves one dtype shorter tiles and the other none."""
    small = devices.describe_device(0)._replace(shared_memory=48 << 10)
    monkeypatch.setattr(launch, "describe_device", lambda index: small)
    q, v = (random_rows([70, 0, 3], size).to(dtype).requires_grad_() for size in (248, 232))  # no other test's sizes
    with jagged.backend("torch"):
        expected = attention_with_gradients(q, v)
    with jagged.backend(None), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.testing.assert_close(attention_with_gradients(q, v), expected, rtol=0.03, atol=0.03)
    assert plan._shortened or warns
    assert any("shared memory" in str(warning.message) for warning in caught) == warns
