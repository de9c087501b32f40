"""Compile and launch Triton kernels under an explicit signature.

Triton's own launcher specialises on every integer that equals 1 or divides by 16, so a stream of
batch shapes keeps compiling, and it inspects each argument on each call. Here no integer is
specialised: a variant is fixed by dtypes, pointer alignment, constants and the index width.

All integers of a launch have one width, and a kernel does its address arithmetic in theirs. It is 64
bits unless every tensor is small enough for 32, which halves the instructions of a narrow copy.
"""

import functools
import importlib
import operator
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import torch
import triton
import triton.language as tl
from triton.compiler import ASTSource, CompilationError, CompiledKernel
from triton.runtime.errors import OutOfResources
from triton.tools.tensor_descriptor import TensorDescriptor

from jagged_kernels.common import tuning
from jagged_kernels.runtime.devices import INTERPRETED, Device, describe_device

Pointer: TypeAlias = torch.Tensor | TensorDescriptor | tuple[torch.Tensor, ...] | None
Number: TypeAlias = float | tuple["Number", ...]

TRITON_DTYPES = {
    torch.bool: tl.uint8,
    torch.uint8: tl.uint8,
    torch.int8: tl.int8,
    torch.int16: tl.int16,
    torch.int32: tl.int32,
    torch.int64: tl.int64,
    torch.float16: tl.float16,
    torch.bfloat16: tl.bfloat16,
    torch.float32: tl.float32,
    torch.float64: tl.float64,
}
_WORDS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_WIDEST_ACCESS = 16
_GLUON = "triton.experimental.gluon._runtime"
_TENSOR_MEMORY_COLUMNS = 512  # on Blackwell


class CannotRun(RuntimeError):
    """A kernel cannot be built or loaded for its device. It has not been launched."""


class TooLarge(CannotRun):
    """It needs more of some resource than the device has."""


class Variant(NamedTuple):
    """All that one compilation depends on."""

    signature: tuple[Any, ...]
    alignment: int
    constants: tuple[Any, ...]
    warps: int  # of 32 threads, on every device


class Kernel:
    """A kernel whose parameters are pointers, then numbers, then constants.

    A pointer or a number may be a tuple, and a pointer a `TensorDescriptor`. The constants must determine the
    tuple's length and the descriptor's block. Parameters named in `bits` hold data that is only copied: such a
    pointer is read as integers of its item size, which is bit-exact and serves every dtype, and such an integer
    always has 64 bits. So has every float. The pointers named in `unaligned` are never read in wide accesses, so
    where they start neither narrows the others' accesses nor makes a new variant.

    A true constant named EARLY asks for programmatic dependent launch: the kernel may start before the previous one
    ends, and must call `gdc_wait` before it reads that one's results. The previous kernel allows this by calling
    `gdc_launch_dependents`, under a constant named LEADS. One named REGISTERS caps those of a thread.
    """

    def __init__(self, function: Any, bits: tuple[str, ...] = (), unaligned: tuple[str, ...] = ()) -> None:
        self.function = function
        self.bits, self.unaligned = bits, unaligned
        self.is_gluon = hasattr(function, "is_gluon") and function.is_gluon()
        self.compiled: dict[tuple[int, Variant], CompiledKernel] = {}
        self._by_call: dict[tuple[Any, ...], CompiledKernel] = {}
        self._failures: dict[tuple[int, Variant], tuple[type[CannotRun], str]] = {}

    def launch(
        self,
        programs: int,
        pointers: tuple[Any, ...],
        numbers: tuple[Number, ...],
        constants: tuple[Any, ...],
        warps: int,
        extent: int | None,
    ) -> None:
        """Run on the current stream of the last pointer's device, or raise `CannotRun`.

        `extent` bounds every index: see `extent_of`. It is None for a kernel that must have 32 bits.
        """
        wide = is_wide(extent)
        if INTERPRETED:
            return self._interpret(programs, pointers, numbers, constants, wide)
        device = pointers[-1].get_device()
        if device != torch._C._cuda_getDevice():
            with torch.cuda.device(device):
                return self.launch(programs, pointers, numbers, constants, warps, extent)

        addresses: list[Any] = []
        dtype: Any
        key: list[Any] = [device, wide, warps, constants]
        low_bits = _WIDEST_ACCESS
        for pointer in pointers:
            if pointer is None:
                address, dtype = None, None
            elif type(pointer) is tuple:
                address, dtype = tuple([tensor.data_ptr() for tensor in pointer]), (pointer[0].dtype, pointer[-1].dtype)
                low_bits |= functools.reduce(operator.or_, address)
            elif type(pointer) is TensorDescriptor:
                address, dtype = pointer, pointer.base.dtype
                _bind_context()
            else:
                address, dtype = pointer.data_ptr(), pointer.dtype
                low_bits |= address
            addresses.append(address)
            key.append(dtype)
        if low_bits % _WIDEST_ACCESS and self.unaligned:
            low_bits = self._low_bits(addresses)
        alignment = low_bits & -low_bits
        compiled = self._by_call.get((alignment, *key))
        if compiled is None:
            variant = Variant(self.signature(pointers, numbers, wide), alignment, constants, warps)
            compiled = self._by_call[(alignment, *key)] = self.load(variant, device)

        stream = torch._C._cuda_getCurrentRawStream(device)
        if _has_launch_hooks():
            compiled[programs, 1, 1](*addresses, *numbers, *constants, stream=stream)
        else:  # as above, less the metadata that only hooks read
            run, binary, metadata = compiled.run, compiled.function, compiled.packed_metadata
            run(programs, 1, 1, stream, binary, metadata, None, None, None, *addresses, *numbers, *constants)

    def _low_bits(self, addresses: list[Any]) -> int:
        """As in `launch`, without the unaligned pointers."""
        low_bits = _WIDEST_ACCESS
        for name, address in zip(self.function.arg_names, addresses, strict=False):
            if name not in self.unaligned:
                for each in address if type(address) is tuple else (address or 0,):
                    low_bits |= each
        return low_bits

    def signature(self, pointers: tuple[Pointer, ...], numbers: tuple[Number, ...], wide: bool) -> tuple[Any, ...]:
        """Triton's type for each pointer and number."""
        types = self._convert(
            (*pointers, *numbers),
            wide,
            lambda _, dtype: f"*{TRITON_DTYPES[dtype].mangle()}",
            lambda _, dtype: TRITON_DTYPES[dtype].mangle(),
        )
        return tuple(
            _descriptor_type(kind, self.is_gluon) if type(kind) is TensorDescriptor else kind or "constexpr"
            for kind in types
        )

    def compile(self, variant: Variant, device: Device) -> CompiledKernel:
        """Build one variant. The device need not be present."""
        names = self.function.arg_names
        types = (*variant.signature, *["constexpr"] * len(variant.constants))
        constants = dict(zip(names[len(variant.signature) :], variant.constants, strict=True))
        aligned: dict[tuple[int, ...], Any] = {}
        for index, kind in enumerate(variant.signature):
            if kind == "constexpr":
                constants[names[index]] = None
            elif kind[0][0] == "*" and names[index] not in self.unaligned:
                paths = [(index, slot) for slot in range(len(kind))] if isinstance(kind, tuple) else [(index,)]
                aligned |= {path: [["tt.divisibility", variant.alignment]] for path in paths}
        source_type = importlib.import_module(_GLUON).GluonASTSource if self.is_gluon else ASTSource
        source = source_type(self.function, dict(zip(names, types, strict=True)), constants, aligned)
        # Whether to fuse a multiplication and an addition would otherwise follow Triton's version and environment.
        options: dict[str, Any] = {"num_warps": device.num_warps(variant.warps), "enable_fp_fusion": True}
        if constants.get("EARLY"):
            options["launch_pdl"] = True
        if "REGISTERS" in constants:
            options["maxnreg"] = constants["REGISTERS"]
        if isinstance(tile := constants.get("TILE"), tuning.Tile):
            options |= {"num_stages": tile.stages, "maxnreg": tile.registers}
        return triton.compile(source, target=device.target, options=options)

    def compile_to_fit(self, variant: Variant, device: Device) -> CompiledKernel:
        """A last constant that is a `Tile` gives way until the kernel fits the device. Raises `OutOfResources`."""
        while shortage := _shortage(compiled := self.compile(variant, device), device):
            tile = variant.constants[-1]
            if not (isinstance(tile, tuning.Tile) and (tile := tile.leaner())):
                raise shortage
            variant = variant._replace(constants=(*variant.constants[:-1], tile))
        return compiled

    def load(self, variant: Variant, index: int) -> CompiledKernel:
        """The variant, ready to run on the current device, which has this index. A failure is not tried again."""
        key = index, variant
        if key in self._failures:
            kind, message = self._failures[key]
            raise kind(message)
        if key not in self.compiled:
            device = describe_device(index)
            try:
                self.compiled[key] = _loaded(self.compile_to_fit(variant, device))
            except CompilationError:  # a fault in the kernel's source
                raise
            except Exception as error:  # from LLVM, ptxas, the C compiler or the driver, with no common type
                kind = TooLarge if isinstance(error, OutOfResources) else CannotRun
                message = f"{self.function.__name__} cannot run on {device.name}: {error}"
                self._failures[key] = kind, message
                raise kind(message) from error
        return self.compiled[key]

    def _convert(
        self,
        arguments: tuple[Pointer | Number, ...],
        wide: bool,
        pointer: Callable[[torch.Tensor, torch.dtype], Any],
        number: Callable[[float, torch.dtype], Any],
    ) -> list[Any]:
        """Map each pointer and number, given with the dtype that the kernel is to see."""

        def visit(name: str, argument: Pointer | Number) -> Any:
            if isinstance(argument, tuple):
                return tuple(visit(name, item) for item in argument)
            if isinstance(argument, torch.Tensor):
                return pointer(argument, _WORDS[argument.itemsize] if name in self.bits else argument.dtype)
            if argument is None or type(argument) is TensorDescriptor:
                return argument
            if isinstance(argument, float):
                return number(argument, torch.float64)
            return number(argument, torch.int64 if wide or name in self.bits else torch.int32)

        return list(map(visit, self.function.arg_names, arguments))

    def _interpret(
        self,
        programs: int,
        pointers: tuple[Pointer, ...],
        numbers: tuple[Number, ...],
        constants: tuple[Any, ...],
        wide: bool,
    ) -> None:
        import numpy as np
        from triton.runtime.interpreter import TensorHandle

        def pointer(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
            return tensor.detach().view(torch.uint8 if dtype is torch.bool else dtype)

        def number(value: float, dtype: torch.dtype) -> tl.tensor:
            kind = TRITON_DTYPES[dtype]
            return tl.tensor(TensorHandle(np.array([value], dtype=str(dtype).removeprefix("torch.")), kind), kind)

        # Masked-off lanes compute with zeros, which is harmless on a GPU but makes NumPy warn.
        with np.errstate(all="ignore"):
            self.function[(programs,)](*self._convert((*pointers, *numbers), wide, pointer, number), *constants)


def _shortage(compiled: CompiledKernel, device: Device) -> OutOfResources | None:
    """Triton checks the same when it loads a kernel, but that needs the device and a call of the C compiler."""
    for needed, limit, name in (
        (compiled.metadata.shared, device.shared_memory, "shared memory"),
        (getattr(compiled.metadata, "tmem_size", None) or 0, _TENSOR_MEMORY_COLUMNS, "tensor memory"),
    ):
        if needed > limit:
            return OutOfResources(needed, limit, name)
    return None


def _loaded(compiled: CompiledKernel) -> CompiledKernel:
    compiled.run  # noqa: B018  (this property builds the launcher and loads the binary)
    return compiled


def is_wide(extent: int | None) -> bool:
    return extent is not None and extent >= tuning.active.narrow_index_limit


def _descriptor_type(descriptor: TensorDescriptor, is_gluon: bool) -> str:
    """Gluon also wants the layout in shared memory, for which ours all have the widest swizzle."""
    block, bits = list(descriptor.block_shape), 8 * descriptor.base.itemsize
    layout = f",NVMMASharedLayout(128, {bits}, {len(block)})" * is_gluon
    return f"tensordesc<{TRITON_DTYPES[descriptor.base.dtype].mangle()}{block}{layout}>"


def _bind_context() -> None:
    """Triton encodes a descriptor before it gives a new thread, such as autograd's, a context. This query does that."""
    torch._C._cuda_isCurrentStreamCapturing()


def _has_launch_hooks() -> bool:
    hooks = triton.knobs.runtime.launch_enter_hook
    return bool(getattr(hooks, "calls", hooks))


def extent_of(*tensors: torch.Tensor | None) -> int:
    """A bound, within a factor of two, on the sizes and strides of these tensors and on any index into them."""
    extent = 0
    for tensor in tensors:
        if tensor is not None:
            extent |= tensor.numel()
            for stride in tensor.stride():  # an axis of size 1 may have any
                extent |= stride
            if not tensor.is_contiguous():
                extent |= tensor.untyped_storage().nbytes() // tensor.itemsize
    return extent


def kernel(*bits: str, unaligned: str = "") -> Callable[[Any], Kernel]:
    """Decorate a `triton.jit` function as a `Kernel`, which explains `bits` and the words of `unaligned`."""
    return lambda function: Kernel(function, bits, tuple(unaligned.split()))
