"""What a GPU offers the kernels: its limits, and the instructions that not every card has."""

import functools
from typing import NamedTuple

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import make_backend

INTERPRETED: bool = triton.knobs.runtime.interpret

_PLANNED_WARP = 32
_OLDEST = {"cuda": 70, "hip": 0x908}  # sm_6x lacks the atomics of `partials.py`, and Triton refuses gfx906


class Device(NamedTuple):
    target: GPUTarget
    shared_memory: int  # bytes for one program
    processors: int

    @property
    def capability(self) -> int:
        """NVIDIA's compute capability, such as 90; or 0 for another maker's card."""
        return self.target.arch if self.target.backend == "cuda" else 0

    @property
    def name(self) -> str:
        return f"sm_{self.capability}" if self.capability else self.target.arch

    @property
    def is_supported(self) -> bool:
        return (self.capability or int(self.target.arch.removeprefix("gfx"), 16)) >= _OLDEST[self.target.backend]

    @property
    def has_tensor_cores(self) -> bool:
        """Or AMD's matrix cores. Before Ampere, Triton unrolls each product into scalar instructions."""
        return not 0 < self.capability < 80

    @property
    def is_hopper(self) -> bool:
        """It has the tensor copy engine, and the shared memory for its largest tiles."""
        return self.capability // 10 == 9

    def num_warps(self, planned: int) -> int:
        """Plans count threads in warps of 32. A card with wider warps runs as many threads in fewer."""
        return max(planned * _PLANNED_WARP // self.target.warp_size, 1)


# Stands for the CPU, whose tensors reach a launcher in the interpreter and when cross-compiling.
stand_in = Device(GPUTarget("cuda", 90, 32), 227 << 10, 2)


@functools.cache
def describe_device(index: int) -> Device:
    """The CPU has index -1. The first call for a GPU starts Triton's driver, which builds a C extension."""
    if index < 0:
        return stand_in
    driver = triton.runtime.driver.active
    facts = driver.utils.get_device_properties(index)
    with torch.cuda.device(index):
        return Device(driver.get_current_target(), facts["max_shared_mem"], facts["multiprocessor_count"])


@functools.cache
def why_unusable(index: int) -> str | None:
    """What keeps every kernel from running on this GPU, if anything does."""
    try:
        device = describe_device(index)
    except Exception as error:  # a missing compiler, Python.h or libcuda.so each raises its own type
        return f"Triton's driver did not start; it needs a C compiler and Python's headers ({error})"
    return None if device.is_supported else f"{device.name} is too old for Triton"


@functools.cache
def can_start_early(device: torch.device) -> bool:
    """Whether the device has programmatic dependent launch."""
    return not INTERPRETED and describe_device(-1 if device.index is None else device.index).capability >= 90


@functools.cache
def dot_precision(index: int, wanted: str) -> str:
    """`wanted` as the `input_precision` of `tl.dot` if the device has it, and otherwise full precision."""
    device = describe_device(index)
    if not device.has_tensor_cores:  # Triton accepts TF32 for every NVIDIA card
        return "ieee"
    return wanted if wanted in make_backend(device.target).parse_options({}).allowed_dot_input_precisions else "ieee"
