"""Long rows times large matrices, where arithmetic is the limit: a persistent kernel fed by the tensor copy engine."""

import torch
import triton
import triton.language as tl
from triton.tools.ragged_tma import create_ragged_descriptor, to_ragged_indices
from triton.tools.tensor_descriptor import TensorDescriptor

from jagged_kernels.common import tuning
from jagged_kernels.common.operands import Ragged
from jagged_kernels.matmul.dot import arithmetic_for, dot
from jagged_kernels.matmul.schedule import first_slots, schedule, scheduled
from jagged_kernels.runtime.devices import describe_device
from jagged_kernels.runtime.launch import kernel


@kernel()
@triton.jit
def _large_product_fwd_kernel(
    x_tiles: tl.tensor_descriptor,
    weight_tiles: tl.tensor_descriptor,
    out_tiles: tl.tensor_descriptor,
    index_ptr: tl.tensor,
    firsts_ptr: tl.tensor,
    tiles_ptr: tl.tensor,
    shape: tl.tuple,
    TRANSPOSED: tl.constexpr,
    CONFIG: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """`x [T, K]` times `weights [W, K, N]`, which lie as `[W, N, K]` if TRANSPOSED, to `out [T, N]`.

    Each multiprocessor runs one program, which takes tiles in turn and loads the next while it stores the last.
    The descriptors keep every access within a row. Accumulates in float32; deterministic.
    """
    rows, slots, matrices, depth, parts = shape
    count = tl.minimum(tl.load(firsts_ptr + rows), slots).to(tl.int32) * parts
    for turn in tl.range(tl.program_id(0), count, tl.num_programs(0), flatten=True):
        matrix, tile, start, length = scheduled(tiles_ptr, turn // parts, rows)
        if index_ptr is not None:
            matrix = tl.minimum(tl.maximum(tl.load(index_ptr + matrix), 0), matrices - 1).to(tl.int32)
        outer, inner, line = to_ragged_indices(start, length, tile * TILE.lines)
        column = turn % parts * TILE.columns
        total = tl.full((TILE.lines, TILE.columns), 0, tl.float32)
        for done in range(0, depth, TILE.step):
            x = x_tiles.load([outer, inner, line, done]).reshape(TILE.lines, TILE.step)
            if TRANSPOSED:
                weights = weight_tiles.load([matrix, column, done]).reshape(TILE.columns, TILE.step).T
            else:
                weights = weight_tiles.load([matrix, done, column]).reshape(TILE.step, TILE.columns)
            total = dot(x, weights, total, CONFIG)
        # In halves, which leaves shared memory for one more stage.
        left, right = total.to(out_tiles.dtype).reshape(TILE.lines, 2, TILE.columns // 2).permute(0, 2, 1).split()
        out_tiles.store([outer, inner, line, column], left.reshape(out_tiles.block_shape))
        out_tiles.store([outer, inner, line, column + TILE.columns // 2], right.reshape(out_tiles.block_shape))


def _can_be_described(tensor: torch.Tensor) -> bool:
    *outer, inner = tensor.stride()
    return (
        inner == 1 and tensor.data_ptr() % 16 == 0 and all(0 < stride < 1 << 32 and stride % 8 == 0 for stride in outer)
    )


def large_product(
    x: torch.Tensor, weights: torch.Tensor, out: torch.Tensor, m: Ragged, index: torch.Tensor | None
) -> bool:
    """Fill `out [T, N]` with `x [T, K]` times `weights [W, K, N]`, if this kernel can; and say whether it did."""
    device, tile, transposed = describe_device(x.get_device()), tuning.active.large_tile, weights.stride(2) != 1
    stored, parts = weights.mT if transposed else weights, tuning.ceil_div(out.size(1), tile.columns)
    # A coordinate has 32 bits, of which a ragged descriptor takes one.
    is_addressable = max(m.total * parts, m.offsets.size(0), *weights.shape) < 1 << 30
    if not (device.is_hopper and is_addressable and x.itemsize == 2 and all(map(_can_be_described, (x, stored, out)))):
        return False
    block = [1, tile.columns, tile.step] if transposed else [1, tile.step, tile.columns]
    tiles = schedule(m, tile.lines)
    _large_product_fwd_kernel.launch(
        min(device.processors, tiles.size(0) * parts),
        (
            create_ragged_descriptor(x, [tile.lines, tile.step]),
            TensorDescriptor.from_tensor(stored, block),
            create_ragged_descriptor(out, [tile.lines, tile.columns // 2]),
            index,
            first_slots(m, tile.lines),
            tiles,
        ),
        ((m.offsets.size(0) - 1, tiles.size(0), weights.size(0), x.size(1), parts),),
        (transposed, arithmetic_for(x), tile),
        tile.warps,
        None,
    )
    return True
