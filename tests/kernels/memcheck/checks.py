"""Run the workloads, and keep account of what they launch."""

import contextlib
import importlib
import pkgutil
from unittest import mock

import torch
import triton
import triton.language as tl

import jagged_kernels
from jagged_kernels.runtime.devices import describe_device
from jagged_kernels.runtime.launch import Kernel, kernel
from tests.kernels.memcheck.workloads import Batch
from tests.oracle import DEVICE, kernels_under

_CYCLES_PER_SECOND = 2_000_000_000
_OF_A_MASK = "bits_ptr", "flags_ptr", "runs_ptr"  # their integers are made from a mask, and from no index


def all_kernels():
    """Each `Kernel` of the package, and its name. Those in Gluon run only on Hopper, and in no interpreter."""
    names, has_gluon = {}, DEVICE == "cuda" and describe_device(0).is_hopper
    for found in pkgutil.walk_packages(jagged_kernels.__path__, "jagged_kernels."):
        for name, member in vars(importlib.import_module(found.name)).items():
            if isinstance(member, Kernel) and (has_gluon or not member.is_gluon):
                names.setdefault(member, f"{found.name}.{name}")
    return names


@contextlib.contextmanager
def before_each_launch(note):
    """Calls `note(kernel, tensors)`, with a list of the tensors for each of the kernel's pointer parameters."""
    launch = Kernel.launch

    def noted(self, programs, pointers, *rest, **options):
        parts = [pointer if isinstance(pointer, tuple) else (pointer,) for pointer in pointers]
        tensors = [[x if torch.is_tensor(x) else x.base for x in part if x is not None] for part in parts]
        note(self, dict(zip(self.function.arg_names, tensors, strict=False)))
        launch(self, programs, pointers, *rest, **options)

    with mock.patch.object(Kernel, "launch", noted):
        yield


def run(workload, batch):
    """The results, on the host. Memory that no kernel wrote holds NaN or the largest integer."""
    torch.manual_seed(0)
    with kernels_under(batch.form.settings):
        results = list(workload(batch))
    return [result.detach().cpu() for result in results]


def survey(workload, form, seeds):
    """Run on good indices, then on garbage. For each kernel launched, whether garbage is missing from its indices.

    It is there if some launch had other integers before it than all those of the good run.
    """
    names, runs = all_kernels(), []

    def note(launched, pointers):
        data = _OF_A_MASK if launched.function.__name__.startswith("_mask_") else launched.bits
        tensors = [x for name, part in pointers.items() if name not in data for x in part]
        integers = [x.flatten().tolist() for x in tensors if x.dtype in (torch.int32, torch.int64)]
        runs[-1].setdefault(names[launched], set()).add(repr(integers) if integers else None)

    with before_each_launch(note):
        for seed in (None, *seeds):
            runs.append({})
            results = run(workload, Batch(form, seed))
            assert seed is not None or not any(result.isnan().any() for result in results), "a result was not written"
    good, *garbage = runs
    return {
        name: "no indices"
        if seen == {None}
        else "both"
        if any(bad.get(name, seen) - seen for bad in garbage)
        else "good"
        for name, seen in good.items()
    }


def gaps(surveys):
    """The kernels that these surveys left out, and those that took indices but never garbage."""
    found = {name: {each[name] for each in surveys if name in each} for name in all_kernels().values()}
    return {
        name: "never given garbage" if kinds else "never launched"
        for name, kinds in found.items()
        if not kinds or ("good" in kinds and "both" not in kinds)
    }


def check_side_stream(workload, form):
    """While the default stream is held up, another must give the same bits, in memory of its own.

    A launch on the default stream would come too late. That stream has already built all that is kept with the
    offsets, which the other must not use. This needs the caching allocator, since freeing waits for every stream.
    """
    used = set()

    def note(_, pointers):
        used.update(x.untyped_storage().data_ptr() for part in pointers.values() for x in part if x.numel())

    for seconds in (0.5, 3, 15):
        batch, side = Batch(form), torch.cuda.Stream()
        expected = run(workload, batch)
        with torch.cuda.stream(side):
            run(workload, Batch(form))  # so that no call for new memory waits below
        torch.cuda.synchronize()
        used.clear()
        torch.cuda._sleep(int(seconds * _CYCLES_PER_SECOND))
        with torch.cuda.stream(side), before_each_launch(note):
            found = run(workload, batch)
        was_held = not torch.cuda.default_stream().query()
        torch.cuda.synchronize()
        if was_held:
            break
    assert was_held, "the side stream waited for the default one"
    torch.testing.assert_close(found, expected, rtol=0, atol=0, msg=lambda text: f"the streams differ: {text}")

    used -= {index.data_ptr() for index in batch.indices.values()}
    for segment in torch.cuda.memory_snapshot():
        if segment["stream"] == side.cuda_stream:
            used = {address for address in used if not 0 <= address - segment["address"] < segment["total_size"]}
    assert not used, f"{len(used)} buffers belong to another stream"


@kernel()
@triton.jit
def _planted_kernel(out_ptr, count, BLOCK: tl.constexpr):
    index = tl.arange(0, BLOCK)
    tl.store(out_ptr + index, 1.0, mask=index <= count)


def overrun():
    """Write one element past a tensor, where the caching allocator's rounding would hide it."""
    out = torch.zeros(100, device=DEVICE)
    _planted_kernel.launch(1, (out,), (out.numel(),), (128,), 4, out.numel())
    out.cpu()
