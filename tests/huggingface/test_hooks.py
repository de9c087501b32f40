"""A hook inside the base model meets the rows, and not one long sequence."""

import pytest
import torch
from torch.nn.utils import prune

from jagged.huggingface import unpadded
from tests.huggingface.models import LENGTHS, WIDTH, assert_as_alone, assert_close, each_row, random_ids, taking, tiny
from tests.oracle import DEVICE


def centred(x):
    return x - x.mean(1, keepdim=True)


@pytest.mark.parametrize("path", ["embed_tokens", "layers.0", "layers.1.mlp", "layers.1.self_attn.v_proj"])
@pytest.mark.parametrize(
    "register",
    [
        lambda module: module.register_forward_hook(lambda _, args, output: centred(output)),
        lambda module: module.register_forward_pre_hook(lambda _, args: (args[0].flip(1), *args[1:])),
        lambda module: module.register_full_backward_pre_hook(lambda _, grads: (centred(grads[0]),)),
    ],
    ids=["after", "before", "backward"],
)
@pytest.mark.filterwarnings("ignore:.*backward hook")
def test_a_hook_that_mixes_tokens(path, register):
    model = tiny("LlamaModel")
    register(model.get_submodule(path))
    assert_as_alone(model, route="direct", input_ids=random_ids(), output_hidden_states=True)


@pytest.mark.parametrize("path", ["bert", "bert.embeddings", "bert.encoder.layer.0.attention.self"])
def test_a_hook_reads_each_rows_last_token_and_its_gradient(path):
    model, ids = tiny("BertForMaskedLM"), random_ids()
    hooked = model.get_submodule(path)
    hooked.seen = []

    def keep(module, args, kwargs, output):
        assert module is hooked
        module.seen.append(output if torch.is_tensor(output) else output[0])

    hooked.register_forward_hook(keep, with_kwargs=True)
    outputs = [unpadded(model)(ids), *each_row(model, input_ids=ids)]
    grads = torch.autograd.grad(sum(output.logits.sum() for output in outputs), hooked.seen)
    for batch, *alone in (hooked.seen, grads):
        assert_close(batch[:, -1], torch.cat([row[:, -1] for row in alone]))


def test_a_hook_beside_one_that_rebuilds_the_weight():
    model = tiny("LlamaModel")
    layer = prune.l1_unstructured(model.layers[0].mlp.up_proj, "weight", 0.5)
    layer.register_forward_hook(lambda _, args, output: centred(output))
    layer.weight_orig.data.mul_(2)
    assert_as_alone(model, route="direct", input_ids=random_ids())


def test_a_hook_is_recomputed_and_compiled_with_the_rows_of_its_own_call():
    model = tiny("LlamaModel", num_hidden_layers=1).train()
    model.layers[0].mlp.register_forward_hook(lambda _, args, output: centred(output))
    compiled = torch.compile(unpadded(model), backend="eager", dynamic=True)
    for ids in (random_ids(), random_ids(LENGTHS[::-1])):
        assert_close(compiled(ids)[0].unbind(), [row[0][0] for row in each_row(model, input_ids=ids)])
    model.gradient_checkpointing_enable()
    assert_as_alone(model, route="direct", input_ids=random_ids())


def test_a_hook_edits_in_place():
    model, ids, push = tiny("LlamaModel"), random_ids(), torch.randn(WIDTH, device=DEVICE)

    def steer(module, args, output):
        output[:, -1] += push

    model.layers[0].register_forward_hook(steer)
    assert_as_alone(model, route="direct", input_ids=ids)


def test_a_hook_on_a_tensor_with_heads():
    model = tiny("Qwen3Model")
    model.layers[0].self_attn.q_norm.register_forward_hook(lambda _, args, output: centred(output))
    assert_as_alone(model, route="direct", input_ids=random_ids())


@pytest.mark.parametrize("name", ["LlamaModel", "LlamaForCausalLM"])
def test_a_hook_on_the_model_itself_runs_once_and_leaves_the_route(name):
    model, seen = tiny(name), []
    model.register_forward_hook(lambda _, args, output: seen.append(output[0].lengths().tolist()))
    with taking("packed"):
        unpadded(model)(random_ids())
    assert seen == [LENGTHS]


def test_a_global_hook_changes_the_route_unless_it_is_torchs_own():
    wrapper, ids = unpadded(tiny("LlamaModel")), random_ids([3, 2])
    with torch.nn.modules.module.register_module_forward_hook(lambda *_: None), taking("direct"):
        wrapper(ids)
    with torch.utils.module_tracker.ModuleTracker(), torch.no_grad(), taking("packed"):
        wrapper(ids)
