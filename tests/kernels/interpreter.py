"""Triton's interpreter spends most of its time on what it has already worked out. None of this changes a result."""

import dataclasses
import inspect

import numpy as np
import triton.language as tl
from triton.language.semantic import TritonSemantic
from triton.runtime import interpreter
from triton.runtime.interpreter import ReduceOps, ScanOps
from triton.runtime.interpreter import interpreter_builder as builder

# Kept from one test to the next.
_NUMPY_DTYPES, _BLOCK_TYPES, _TENSOR_FIELDS, _BROADCASTS, _PROMOTIONS, _BUILTINS = {}, {}, {}, {}, {}, {}


def speed_up(monkeypatch):
    _vectorise_joins(monkeypatch)
    _patch_language_once(monkeypatch)
    _find_builtins_once(monkeypatch)
    _skip_unread_overflow_tests(monkeypatch)
    _remember_types(monkeypatch)


def _remember_types(monkeypatch):
    """Every operation builds and validates several types, each of which is a function of a name and some sizes."""
    numpy_dtype, make_block, make_tensor = interpreter._get_np_dtype, tl.block_type.__init__, tl.tensor.__init__
    promote, broadcast = TritonSemantic.computation_type_impl, TritonSemantic.broadcast_impl_value

    def known_numpy_dtype(kind):
        if kind.name not in _NUMPY_DTYPES:
            _NUMPY_DTYPES[kind.name] = numpy_dtype(kind)
        return _NUMPY_DTYPES[kind.name]

    def known_block(self, element_ty, shape):
        key = element_ty.name, *[size.value if type(size) is tl.constexpr else size for size in shape]
        if key not in _BLOCK_TYPES:
            make_block(self, element_ty, shape)
            _BLOCK_TYPES[key] = vars(self).copy()
        self.__dict__ = _BLOCK_TYPES[key].copy()

    def known_tensor(self, handle, type):
        if type.name not in _TENSOR_FIELDS:
            make_tensor(self, None, type)
            _TENSOR_FIELDS[type.name] = vars(self).copy()
        self.__dict__ = _TENSOR_FIELDS[type.name].copy()
        self.handle = handle

    def known_promotion(self, left, left_is_scalar, right, *rest):
        key = left.name, left_is_scalar, right.name, rest
        if key not in _PROMOTIONS:
            _PROMOTIONS[key] = promote(self, left, left_is_scalar, right, *rest)
        return _PROMOTIONS[key]

    def stretch(tensor, kind, sizes):
        if tensor.type.name == kind.name:
            return tensor
        data, dtype = tensor.handle.data, tensor.handle.dtype
        data = (
            np.broadcast_to(data, sizes) if tensor.type.is_block() else np.full(sizes, data, known_numpy_dtype(dtype))
        )
        return tl.tensor(interpreter.TensorHandle(data, dtype.scalar), kind)

    def known_broadcast(self, left, right):
        key = left.type.name, right.type.name
        if key not in _BROADCASTS:
            _BROADCASTS[key] = [(x.type, [size.value for size in x.shape]) for x in broadcast(self, left, right)]
        to_left, to_right = _BROADCASTS[key]
        return stretch(left, *to_left), stretch(right, *to_right)

    monkeypatch.setattr(interpreter, "_get_np_dtype", known_numpy_dtype)
    monkeypatch.setattr(tl.block_type, "__init__", known_block)
    monkeypatch.setattr(tl.tensor, "__init__", known_tensor)
    monkeypatch.setattr(TritonSemantic, "computation_type_impl", known_promotion)
    monkeypatch.setattr(TritonSemantic, "broadcast_impl_value", known_broadcast)


def _find_builtins_once(monkeypatch):
    """Each launch lists and sorts every member of the language's modules, to find the same builtins."""

    def patch_builtins(package, *rest):
        if package not in _BUILTINS:
            _BUILTINS[package] = [name for name, _ in inspect.getmembers(package, tl.core.is_builtin)]
        for name in _BUILTINS[package]:
            if tl.core.is_builtin(member := getattr(package, name)):
                interpreter._patch_attr(package, name, member, *rest)

    monkeypatch.setattr(interpreter, "_patch_builtin", patch_builtins)


def _patch_language_once(monkeypatch):
    """The interpreter patches Triton's language again at each call of a helper, which is most of a kernel's time."""
    patch, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def patch_once(function):
        package = function.__module__.partition(".")[0]
        if package not in patched:
            patched.add(package)
            return patch(function)

    def launch_afresh(*args, **kwargs):
        patched.clear()
        return launch(*args, **kwargs)

    monkeypatch.setattr(interpreter, "_patch_lang", patch_once)
    monkeypatch.setattr(interpreter.GridExecutor, "__call__", launch_afresh)


def _skip_unread_overflow_tests(monkeypatch):
    """Triton repeats each 32-bit sum and product in 64 bits, for an assertion that only debug mode makes."""
    options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)
    monkeypatch.setattr(builder, "options", options)


def _vectorise_joins(monkeypatch):
    """The interpreter calls a custom join once for each element. Call it on whole slices, as a GPU's tree would."""

    def join(op, state, earlier, later):
        tiles = [op.to_tensor(data.take(at, op.axis), dtype) for at in (earlier, later) for data, dtype in state]
        joined = op.combine_fn.fn(*tiles)
        return [part.handle.data for part in (joined if isinstance(joined, tuple) else (joined,))]

    def reduce(op, tiles):
        state = [(tile.handle.data, tile.dtype) for tile in tiles]
        while (size := state[0][0].shape[op.axis]) > 1:
            halves = np.arange(size // 2, size), np.arange(size // 2)  # a reduction may not rely on the order
            state = list(zip(join(op, state, *halves), (tile.dtype for tile in tiles), strict=True))
        return [op.to_tensor(data if op.keep_dims else data.squeeze(op.axis), dtype) for data, dtype in state]

    def scan(op, tiles):
        state, size = [(tile.handle.data.copy(), tile.dtype) for tile in tiles], tiles[0].shape[op.axis]
        for distance in (1 << level for level in range(int(size).bit_length() - 1)):
            later, reached = np.arange(int(size)), (slice(None),) * op.axis + (slice(distance, None),)
            for (data, _), joined in zip(state, join(op, state, later - distance, later), strict=True):
                data[reached] = joined[reached]
        return [op.to_tensor(data, dtype) for data, dtype in state]

    monkeypatch.setattr(ReduceOps, "generic_reduce", reduce)
    monkeypatch.setattr(ScanOps, "generic_scan", scan)
