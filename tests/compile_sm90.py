"""Build every kernel for sm_90 without a GPU, and print for each launch its name and some facts about its code.

Run by test_sm90.py, in a process that has no TRITON_INTERPRET.
"""

import json
import re

import torch
import torch.nn.functional as F
from triton.backends.compiler import GPUTarget

import jagged
from jagged import functional
from jagged_kernels import launch, launchers, reduce, table_sum, tuning
from jagged_kernels.serving import groups
from tests.serving import sm90_cache, sm90_layers, sm90_sampling


def has_idle_loop(ptx):
    """Whether a loop has global accesses, and each is under a predicate that is always false."""
    cleared = set(re.findall(r"mov\.pred\s+(%p\d+), 0;", ptx))
    never = {name for name in cleared if len(re.findall(rf"^\s*[\w.]+\s+{name},", ptx, re.MULTILINE)) == 1}
    loops = re.findall(r"^(?=(\$L__BB\w+):(.*)\sbra\S*\s+\1;)", ptx, re.MULTILINE | re.DOTALL) if never else []
    guards = [set(re.findall(r"(?:@(%p\d+) )?(?:ld|st)\.global", body)) for _, body in loops]
    return any(found and found <= never for found in guards)


def compile_instead(self, programs, pointers, numbers, constants, warps, extent):
    signature = self.signature(pointers, numbers, launch.is_wide(extent))
    ptx = self.compile(launch.Variant(signature, 16, constants, warps), GPUTarget("cuda", 90, 32)).asm["ptx"]
    stores = sorted(set(re.findall(r"st\.global\.(\S+)", ptx)))
    found = {"stores": stores, "asynchronous": "wgmma" in ptx and "cp.async" in ptx, "idle": has_idle_loop(ptx)}
    print(json.dumps({"kernel": self.function.__name__, "workload": workload, **found}))


def exercise(dtype, width):
    x = jagged.from_lengths(torch.ones(3003, width, dtype=dtype), [3, 0, 3000]).requires_grad_()
    results = [x.to_dense(), torch.cat([x, x], 1), torch.cat([x, x], 2)]
    results += [x[torch.tensor([2, 0, 1])], x[:, 1:]]
    for op, shape in ((torch.mul, (3, 3000)), (torch.div, (3, 1)), (torch.sub, (3000,))):
        results.append(op(x, torch.ones(*shape, width, dtype=dtype, requires_grad=True)))
    results += [x.mean(1), x.amin(1), x.max(1).values, x.var(1), x.logsumexp(1), x.median(1).values]
    results += [x.softmax(1), x.log_softmax(1), x.cumsum(1), x.cumprod(1), x.cummax(1).values, x.logcumsumexp(1)]
    flat, y = (torch.ones(shape, dtype=dtype, requires_grad=True) for shape in ((4,), (2, 2)))
    results.append(
        functional.jagged_dense_elementwise_mul_jagged_out(flat, y, torch.tensor([2]), torch.tensor([0, 4]), 2)
    )
    for result in results:
        result.backward(torch.ones_like(result))


def exercise_uneven(dtype, width):
    """Mostly empty rows; many rows, and very long ones, that share a table."""
    sparse, many = ([0] * 500 + [3000], [9] * 100)
    x, y = (jagged.from_lengths(torch.ones(sum(rows), width, dtype=dtype), rows) for rows in (sparse, many))
    table = torch.ones(3000, width, dtype=dtype, requires_grad=True)
    with tuning.forced(interleaved_row_bytes=1):
        results = [x * table, y * table, x.requires_grad_().mean(1)]
    x.detach().cumsum(1).softmax(1)
    for result in results:
        result.backward(torch.ones_like(result))


def exercise_short(dtype, width):
    """Small tiles, whose loops are short enough for LLVM to copy."""
    x = jagged.from_lengths(torch.ones(10, width, dtype=dtype), [3, 0, 5, 2]).requires_grad_()
    for result in (x.mean(1), x.amax(1), x.var(1)):
        result.backward(torch.ones_like(result))


def exercise_matrices(dtype, size, length):
    def ones(*shape):
        return torch.ones(shape, dtype=dtype, requires_grad=True)

    x = jagged.from_lengths(ones(length + 3, size), [length, 3])
    if workload == "wide":
        results = [x @ ones(2, size, size), F.scaled_dot_product_attention(*[x[..., :128]] * 3, is_causal=True)]
    elif workload == "odd":
        results = [x @ ones(2, size, size), (x @ x.mT) @ x]
        results.append(functional.hstu_mha(length, 1.0, *[x[:, :, None]] * 3, max_attn_len=2))
    else:
        results = [F.scaled_dot_product_attention(x, x, x, ones(length, length).bool(), dropout_p=0.1)]
    for result in results:
        result.backward(torch.ones_like(result))


if __name__ == "__main__":
    launch.Kernel.launch = compile_instead
    reduce.can_start_early = groups.can_start_early = table_sum.can_start_early = lambda device: True
    launchers.INTERPRETED = True  # lets the launchers take CPU tensors
    with jagged.backend("triton"):
        workload = "wide"
        exercise(torch.bfloat16, 256)
        exercise_uneven(torch.bfloat16, 256)
        exercise_matrices(torch.bfloat16, 512, 300)
        sm90_layers.exercise(torch.bfloat16, 256)
        sm90_cache.exercise(torch.bfloat16, 256)
        sm90_sampling.exercise(torch.float32, is_jagged=False)
        workload = "odd"
        exercise(torch.float16, 3)
        exercise_uneven(torch.float16, 3)
        exercise_matrices(torch.float16, 3, 50)
        workload = "short"
        exercise_short(torch.float64, 6)
        workload = "narrow, 64-bit"
        with tuning.forced(narrow_index_limit=0):
            exercise(torch.float32, 1)
            exercise_uneven(torch.float32, 64)
            exercise_matrices(torch.float64, 8, 50)
            sm90_layers.exercise(torch.float32, 1)
            sm90_cache.exercise(torch.float32, 1)
            sm90_sampling.exercise(torch.bfloat16, is_jagged=True)
