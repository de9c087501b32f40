"""The module that `unpadded` returns."""

import functools
import inspect
import weakref
from collections.abc import Callable, Iterator
from types import MethodType
from typing import Any, TypeVar

import torch
from torch import nn
from transformers import PreTrainedModel

from jagged._tensor.tensor import JaggedTensor
from jagged._transformers import masks
from jagged.huggingface._architectures import is_listed
from jagged.huggingface._collator import without_padding
from jagged.huggingface._examples import split_examples, tokens_of, without_first_labels
from jagged.huggingface._layers import has_hooks
from jagged.huggingface._packed import packed_call

M = TypeVar("M", bound=nn.Module)
Forward = Callable[..., Any]

_ENCODERS = {"SentenceTransformer", "CrossEncoder"}  # sentence-transformers' other kinds may use what a mask hides
_parts: weakref.WeakValueDictionary[tuple[int, int, type], nn.Module] = weakref.WeakValueDictionary()


def unpadded(model: M) -> M:
    """`model`, a transformers model or a module around one such as PEFT's, made faster on jagged batches.

    Where that is known to be safe, the base model runs on plain tensors that hold all rows end to end. Every other
    call goes to the model as it is. Examples that are packed into a row, and marked by restarting `position_ids`,
    are kept apart either way.

    The result is an instance of the model's class that shares all its attributes, so what is done to one is done to
    both. The model is neither copied nor changed.

    >>> from transformers import BertConfig, BertModel
    >>> model = BertModel(BertConfig(vocab_size=50, hidden_size=24, intermediate_size=48, num_hidden_layers=1))
    >>> output = unpadded(model)(jagged.from_rows([[4, 8, 15], [16]]))
    >>> output.last_hidden_state.lengths().tolist(), output.pooler_output.shape
    ([3, 1], torch.Size([2, 24]))
    """
    if not (isinstance(model, nn.Module) and _holds_model(model)):
        raise TypeError(f"unpadded: {type(model).__name__} is no transformers model and holds none; call it as it is")
    return _wrap(model)


def _holds_model(module: nn.Module) -> bool:
    return any(isinstance(part, PreTrainedModel) for part in module.modules())


@torch.compiler.disable(reason="the compiler cannot follow modules that are made inside its graph")
def _wrap(model: Any, whole: nn.Module | None = None) -> Any:
    if isinstance(model, Unpadded):
        return model
    wrapper = _sharing(_subclass_of(model.__class__, _mixin_for(model, whole)), model)
    Unpadded._original.__set__(wrapper, model)  # type: ignore[attr-defined]
    Unpadded._whole.__set__(wrapper, whole)  # type: ignore[attr-defined]
    return wrapper


@torch.compiler.disable(reason="the compiler cannot follow modules that are made inside its graph")
def _wrap_part(part: nn.Module, whole: nn.Module | None) -> Any:
    """The same one for as long as it lives, since callers such as PEFT compare parts with `is`."""
    key = id(part), id(whole), part.__class__
    if (wrapper := _parts.get(key)) is None:
        wrapper = _parts[key] = _wrap(part, whole)
    return wrapper


def _mixin_for(model: nn.Module, whole: nn.Module | None) -> type:
    names = (cls.__name__ for cls in type(model).__mro__ if cls.__module__.startswith("sentence_transformers."))
    return _Base if whole is not None else Unpadded if _ENCODERS.isdisjoint(names) else _Encoder


def _sharing(cls: type, module: Any) -> Any:
    other: Any = object.__new__(cls)
    object.__setattr__(other, "__dict__", module.__dict__)
    return other


@functools.cache
def _subclass_of(cls: type, mixin: type) -> type:
    """It takes the names of `cls`, which transformers saves in checkpoints and looks up in its tables."""
    names = {name: getattr(cls, name) for name in ("__module__", "__qualname__", "__doc__")}
    return type(cls)(cls.__name__, (mixin, cls), {**names, "_model_class": cls})  # type: ignore[misc, no-any-return]


class _RoutedForward:
    """`forward`, around the class's own or the one that a library such as accelerate or Liger put on the instance."""

    def __get__(self, wrapper: Any, cls: Any) -> Forward:
        if wrapper is None:
            return cls._model_class.forward  # type: ignore[no-any-return]
        own = vars(wrapper).get("forward")
        if own is None:
            inner = cls._model_class.forward
        elif isinstance(own, MethodType) and vars(own.__self__) is vars(wrapper):
            inner = own.__func__
        else:
            inner = _as_method(own)
        return MethodType(_routed(inner), wrapper)

    def __set__(self, wrapper: Any, forward: Forward) -> None:
        vars(wrapper)["forward"] = forward

    def __delete__(self, wrapper: Any) -> None:
        del vars(wrapper)["forward"]


def _as_method(forward: Forward) -> Forward:
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        return forward(*args, **kwargs)

    signature, first = inspect.signature(forward), inspect.Parameter("_", inspect.Parameter.POSITIONAL_ONLY)
    method.__signature__ = signature.replace(parameters=[first, *signature.parameters.values()])  # type: ignore[attr-defined]
    return method


class Unpadded(nn.Module):
    """Mixed into the model's class. Its `__dict__` is the model's own, so nothing in it can go stale."""

    # What `model.compile()` makes is bound to the model, and would pass the wrapper by.
    __slots__ = ("_compiled_call_impl", "_original", "_whole")
    _model_class: type
    forward: Any = _RoutedForward()

    def __getattr__(self, name: str) -> Any:
        """A part that holds the base model is wrapped too, so any head, or a caller of the base alone, gains."""
        if name in Unpadded.__slots__:
            return _sharing(self._model_class, self) if name == "_original" else None
        is_model, parts = isinstance(self, PreTrainedModel), vars(self).get("_modules", {})
        if (part := parts.get(name)) is not None and (is_listed(part) if is_model else _holds_model(part)):
            return _wrap_part(part, self._original if is_model and name == "model" else None)
        if name == "model" and is_model and name not in parts and self.base_model_prefix != name:
            return self._original
        return super().__getattr__(name)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _wrap, (self._original,)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Only a pickle of version 0.1 comes here, whose wrapper had the model as a child."""
        model = state["_modules"]["model"]
        object.__setattr__(self, "__class__", _subclass_of(model.__class__, Unpadded))
        object.__setattr__(self, "__dict__", model.__dict__)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        """Version 0.1 saved each key under `model.`."""
        keys, old = [key for key in state if key.startswith(prefix)], f"{prefix}model."
        if keys and all(key.startswith(old) for key in keys):
            own = self.state_dict(prefix=prefix).keys()
            if own.isdisjoint(keys):
                state.update({prefix + key.removeprefix(old): state.pop(key) for key in keys})
        super()._load_from_state_dict(state, prefix, *args)


class _Base(Unpadded):
    """`wrapper.model`, where that is a base model. As elsewhere it is the whole one, saving it must keep the head."""

    def save_pretrained(self, *args: Any, **kwargs: Any) -> Any:
        return self._whole.save_pretrained(*args, **kwargs)


class _Encoder(Unpadded):
    """A model of sentence-transformers tokenizes and pads for itself, both in `encode` and for its trainer."""

    def preprocess(self, *args: Any, **kwargs: Any) -> Any:
        features = super().preprocess(*args, **kwargs)  # type: ignore[misc]
        return without_padding(features) if features.get("modality", "text") == "text" else features

    def named_children(self) -> Iterator[tuple[str, nn.Module]]:
        """By which its `forward` finds the stages."""
        return ((name, getattr(self, name)) for name, _ in super().named_children())


def _routed(inner: Forward) -> Forward:
    @functools.wraps(inner)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        call, finish = _route(self, inner, args, kwargs)
        return finish(call())

    return forward


@functools.cache
def _positional_names(forward: Forward) -> list[str]:
    parameters = inspect.signature(forward).parameters.values()
    return [parameter.name for parameter in parameters if parameter.kind is parameter.POSITIONAL_OR_KEYWORD][1:]


def _unchanged(output: Any) -> Any:
    return output


@torch.compiler.disable(reason="the compiler cannot follow modules that are made inside its graph")
def _route(wrapper: Any, inner: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Forward, Forward]:
    """The call to make in the place of this one, and what turns its output into that of this one."""
    if not isinstance(wrapper, Unpadded):  # a patch around our `forward` was handed the model, or its stand-in
        return functools.partial(inner, wrapper, *args, **kwargs), _unchanged
    model, names = wrapper._original, _positional_names(type(wrapper).forward)[: len(args)]
    is_around = not isinstance(model, PreTrainedModel)
    # The model inside tells packed examples apart, but PEFT's virtual tokens must go before each of them.
    is_prompted = is_around and getattr(getattr(model, "active_peft_config", None), "is_prompt_learning", False)
    if (is_around and not is_prompted) or len(names) < len(args) or not kwargs.keys().isdisjoint(names):
        return functools.partial(inner, wrapper, *args, **kwargs), _unchanged

    arguments = dict(zip(names, args, strict=True)) | kwargs
    has_packed_part = is_around or any(is_listed(part) and not has_hooks(part) for part in model.children())
    is_patched = inner is not type(wrapper).forward and inspect.ismethod(vars(model).get("forward"))
    if is_patched and has_packed_part and not isinstance(tokens_of(arguments), JaggedTensor):
        # The outputs of a library's own head need not go by tokens, so the base model tells the examples apart.
        arguments = without_first_labels(model, arguments)
        args = tuple(arguments.pop(name) for name in names)
        return functools.partial(inner, wrapper, *args, **arguments), _unchanged

    arguments, join = split_examples(model, masks.on_rows(arguments))
    is_jagged = isinstance(tokens_of(arguments), JaggedTensor)
    call, finish = (is_jagged and packed_call(model, inner, arguments)) or (None, None)
    if call is None:
        args = tuple(arguments.pop(name) for name in names)
        call = functools.partial(inner, wrapper if is_jagged and has_packed_part else model, *args, **arguments)
    return call, join or finish or _unchanged
