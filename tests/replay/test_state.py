"""`graphed` follows changes to the modules, variables and settings that a function reads."""

import dataclasses
import functools
import gc
import operator
import sys
import types

import numpy as np
import pytest
import torch
from torch import nn

import jagged
from tests.replay.batches import STREAM, assert_same, floats, mlp, programs

SCALE, COLLECTIONS = 20, 0


def test_changes_to_the_module_are_followed():
    model, x = mlp(nn.Dropout(1.0)), floats(STREAM[0])
    fast = jagged.graphed(model)
    changes = [
        fast.eval,
        fast.train,
        lambda: setattr(model[2], "p", 0.0),
        lambda: model[0].requires_grad_(False),
        lambda: setattr(model[3], "weight", nn.Parameter(torch.randn_like(model[3].weight))),
        lambda: setattr(model[0].bias, "data", torch.randn_like(model[0].bias)),
        lambda: model[0].register_forward_hook(lambda module, args, result: result * 2),
    ]
    for change in (lambda: None, *changes):
        change()
        assert_same(fast, model, x)
    assert programs(fast.replayer) == len(changes)


def test_changed_arguments_and_variables_are_followed():
    scale, settings, x = 2, {"shift": 1.0}, floats(STREAM[0])

    def fn(x, power):
        return x.abs() ** power * scale + settings["shift"]

    fast = jagged.graphed(fn)
    for power, scale, settings["shift"] in (1, 2, 1.0), (2, 2, 1.0), (2, 3, 1.0), (2, 3, 5.0):  # noqa: B007
        jagged.testing.assert_close(fast(x, power), fn(x, power))


@pytest.mark.parametrize("is_module", [True, False])
def test_a_change_deep_in_the_settings_is_followed(is_module):
    class Scaled(nn.Module):
        def scale(self):
            return self.config.inner["scale"] * self.config.factors[0]

        def forward(self, x):
            return x * self.scale()

    model, x = nn.Sequential(Scaled()), floats([3, 5])
    config = model[0].config = types.SimpleNamespace(inner={"scale": 2.0}, factors=[1.0], shift=0.0)
    layer = model[0]
    fn = model if is_module else lambda x: model(x) + layer.config.shift
    fast = jagged.graphed(fn)
    for holder, key in (config.inner, "scale"), (config.factors, 0), (vars(config), "shift"):
        fast(x)
        holder[key] += 1
        torch.testing.assert_close(fast(x).values(), fn(x).values())


def test_settings_are_followed_wherever_they_are_kept():
    class Defaults:
        scale = 1.0

    slotted = dataclasses.make_dataclass("Slotted", ["scale"], slots=True)(1.0)
    module, factors, array, groups, weights = types.ModuleType("config"), [1.0], np.ones(1), [{"lr": 1.0}], {0: 1.0}
    module.scale, instance, x = 1.0, Defaults(), floats([3, 5])

    def fn(x):
        numbers = Defaults.scale, instance.scale, slotted.scale, module.scale, float(array[0]), groups[0]["lr"]
        return x * sum([*numbers, *factors, *weights.values()])

    fast = jagged.graphed(fn)
    changes = [(setattr, holder, "scale") for holder in (Defaults, instance, slotted, module)]
    changes += [(operator.setitem, *place) for place in ((factors, 0), (array, 0), (groups[0], "lr"), (weights, 0))]
    for number, (change, holder, key) in enumerate([*changes, (operator.setitem, weights, 1)], 2):
        fast(x)
        change(holder, key, float(number))
        torch.testing.assert_close(fast(x).values(), fn(x).values())


def test_a_setting_that_the_function_does_not_name_costs_no_recording():
    config, x = types.SimpleNamespace(scale=2.0, step=0), floats([3, 5])
    fast = jagged.graphed(lambda x: x * config.scale)
    for config.step in range(3):
        config.scale, vars(config)[f"seen{config.step}"] = float("2"), True
        fast(x)
    assert programs(fast.replayer) == 1


def test_a_setting_that_changes_at_every_step_is_named():
    schedule, x = {"scale": 0}, floats([3, 5])
    fast = jagged.graphed(lambda x: x * schedule["scale"])
    with pytest.warns(UserWarning, match="`schedule` changes"):
        for schedule["scale"] in range(18):
            jagged.testing.assert_close(fast(x), x * schedule["scale"])


HELPERS = """
import contextvars, os
SCALE, LATE, SHIFT = 2.0, 0.0, contextvars.ContextVar("shift", default=0.0)
def hook(module, args, result):
    return result * SCALE
def shifted(x, config):
    from helpers import LATE
    return x * getattr(config, "gain", 1.0) + SHIFT.get() + float(os.environ.get("JAGGED_TEST_SHIFT", 0)) + LATE
"""


def test_what_a_hook_or_another_file_reads_is_followed(monkeypatch):
    monkeypatch.setitem(sys.modules, "helpers", helpers := types.ModuleType("helpers"))
    exec(HELPERS, vars(helpers))
    model, config, x = mlp(), types.SimpleNamespace(), floats([3, 5])
    model[0].register_forward_hook(helpers.hook)

    def fn(x):
        return helpers.shifted(model(x), config)

    fast = jagged.graphed(fn)
    changes = [
        lambda: setattr(helpers, "SCALE", 3.0),
        lambda: setattr(helpers, "LATE", 1.0),
        lambda: setattr(config, "gain", 5.0),
        lambda: helpers.SHIFT.set(1.0),
        lambda: monkeypatch.setenv("JAGGED_TEST_SHIFT", "4"),
        lambda: setattr(helpers, "shifted", lambda x, config: -x),
    ]
    for change in (lambda: None, *changes):
        change()
        jagged.testing.assert_close(fast(x), fn(x))
    assert programs(fast.replayer) == 1 + len(changes)


def test_a_closure_of_a_hook_or_of_an_argument_is_followed():
    scale, shift, model, x = 2.0, 1.0, mlp(), floats([3, 5])
    model[0].register_forward_hook(lambda module, args, result: result * scale)

    def shifted(x):
        return x + shift

    fast = jagged.graphed(lambda x, finish: finish(model(x)))
    for scale, shift in (2.0, 1.0), (3.0, 1.0), (3.0, 2.0):  # noqa: B007
        jagged.testing.assert_close(fast(x, shifted), shifted(model(x)))


@pytest.mark.parametrize("make", [list, np.array, lambda numbers: dict(enumerate(numbers))])
def test_a_large_container_is_followed_or_refused(make):
    factors, x = make([1.0] * 1000), floats([3, 5])
    fast = jagged.graphed(lambda x: x * float(factors[700]))
    for factors[700] in 2.0, 3.0:
        jagged.testing.assert_close(fast(x), x * float(factors[700]))
    factors = make([1.0] * 100_001)
    with pytest.raises(NotImplementedError, match=r"`factors`.*100,001 entries"):
        fast(x)


def test_a_debugger_keeps_its_trace_function():
    before = sys.gettrace()
    sys.settrace(own := lambda *_: None)
    try:
        jagged.graphed(torch.sin)(floats([3, 5]))
        assert sys.gettrace() is own
    finally:
        sys.settrace(before)


def test_what_the_garbage_collector_calls_is_not_the_function_s(request):
    thresholds = gc.get_threshold()
    gc.callbacks.append(note := lambda *_: globals().update(COLLECTIONS=COLLECTIONS + 1))
    request.addfinalizer(lambda: (gc.callbacks.remove(note), gc.set_threshold(*thresholds)))
    gc.set_threshold(10)
    assert_same(jagged.graphed(model := mlp()), model, floats([3, 5]))
    assert COLLECTIONS and gc.isenabled()


def test_a_global_that_a_layer_reads_is_followed(monkeypatch):
    class Scaled(nn.Module):
        def forward(self, x):
            return x * SCALE

    fast, x = jagged.graphed(model := mlp(Scaled())), floats([3, 5])
    fast(x)
    monkeypatch.setitem(globals(), "SCALE", 3)
    assert_same(fast, model, x)


class Trainer:
    factor = 2.0

    @property
    def scale(self):
        return self.factor

    def scaled(self, x):
        return x * self.scale

    def __call__(self, x):
        return self.scaled(x)


@pytest.mark.parametrize(
    "bind",
    [
        lambda trainer: trainer,
        lambda trainer: trainer.scaled,
        lambda trainer: functools.partial(Trainer.scaled, trainer),
        lambda trainer: lambda x, own=trainer: own(x),
    ],
    ids=["object", "method", "partial", "default"],
)
def test_a_setting_behind_methods_and_properties_is_followed(bind):
    fast, x = jagged.graphed(bind(trainer := Trainer())), floats([3, 5])
    for trainer.factor in (2.0, 3.0):
        torch.testing.assert_close(fast(x).values(), x.values() * trainer.factor)


def test_another_class_and_a_hook_on_all_modules_are_followed():
    fast, x = jagged.graphed(model := mlp()), floats([3, 5])
    fast(x)
    model[1].__class__ = nn.Sigmoid
    assert_same(fast, model, x)
    with nn.modules.module.register_module_forward_hook(lambda own, _, y: y * 2 if own is model[0] else y):
        assert_same(fast, model, x)
