"""In-place operators."""

from tests.tensor.programs.steps._common import step
from tests.tensor.programs.steps.operands import source_for


@step(3)
def edit_alone(p):
    x = p.pick(lambda x: x.is_editable)
    calls = ["add_(1)", "mul_(2)", "neg_()", "fill_(0.25)", "zero_()", "sin_()", "tanh_()"]
    calls += [f"cumsum_({axis})" for axis in range(x.rank) if x.has_one_ragged_axis and axis != x.axes[0]]
    p.edit(x, f"{x}.{p.random.choice(calls)}")


@step(4)
def edit_with_operand(p):
    x = p.pick(lambda x: x.is_editable and not x.is_flat)
    other = source_for(p, x, x.model, x.shape)
    calls = ["{0}.add_({1})", "{0}.sub_({1}, alpha=2)", "{0}.mul_({1})", "{0}.copy_({1})"]
    calls += ["torch.add({0}, {1}, out={0})"] * (x.has_one_ragged_axis and bool(p.mode) and other.shape == x.shape)
    p.edit(x, p.random.choice(calls).format(x, other))
