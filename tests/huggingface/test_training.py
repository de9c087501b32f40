"""The wrapper in a training loop, beside the model that it shares everything with."""

import contextlib
import copy
import inspect
import pickle
import types

import pytest
import torch
import torch.distributed as dist
from torch._dynamo.testing import CompileCounterWithBackend
from transformers.utils import find_labels

import jagged
from jagged.huggingface import unpadded
from tests.huggingface.models import LENGTHS, assert_as_alone, assert_close, gradients, random_ids, taking, tiny
from tests.oracle import DEVICE, tensor

MODELS = ["RobertaForMaskedLM", "GPT2LMHeadModel", "MistralForCausalLM"]


def step(module, ids):
    """The loss and the gradients, by the wrapped model's names."""
    loss = module(ids, labels=ids).loss
    return loss, list(gradients(module, loss).values())


def state_of(model):
    return [dict(vars(part)) for part in (model.config, *model.modules())], repr(model)


@pytest.mark.parametrize("name", MODELS)
def test_the_model_is_left_as_it_was(name, tmp_path):
    model, ids = tiny(name, attn_implementation="sdpa"), random_ids()
    model.save_pretrained(tmp_path / "before")
    dense, before = model(ids.to_dense()).logits, state_of(model)
    step(unpadded(model), ids)
    assert state_of(model) == before
    assert torch.equal(model(ids.to_dense()).logits, dense)
    model.save_pretrained(tmp_path / "after")
    for path in (tmp_path / "before").iterdir():
        assert (tmp_path / "after" / path.name).read_bytes() == path.read_bytes()


def test_the_model_takes_dense_input_during_a_jagged_call():
    model, ids, found = tiny("LlamaModel"), random_ids(), []
    expected = model(ids.to_dense())[0]

    def interrupt(*_):
        hook.remove()
        found.append(model(ids.to_dense())[0])

    interrupt.__module__ = "torch.nn"  # so that the call stays on the packed route
    hook = model.layers[0].register_forward_hook(interrupt)
    assert_as_alone(model, input_ids=ids)
    assert torch.equal(found[0], expected)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoints_recompute_their_own_rows_and_dropout(name, reentrant, monkeypatch):
    model, ids, results, calls = tiny(name, attention_dropout=0.3).train(), random_ids(), [], []
    wrapper = unpadded(model)
    norm = next(part for part in model.modules() if "Norm" in type(part).__name__)
    stock = type(norm).forward
    monkeypatch.setattr(type(norm), "forward", counting := lambda *args: calls.append(None) or stock(*args))
    counting.__module__ = type(model).__module__  # a hook would change the route
    for _ in range(2):
        torch.manual_seed(1)
        with taking("packed"):
            loss = wrapper(ids, labels=ids).loss
        with torch.no_grad():  # other work comes between the two passes
            wrapper(random_ids(LENGTHS[::-1])), model(ids.to_dense())
        model.zero_grad()
        calls.clear()
        loss.backward()
        results.append([parameter.grad for parameter in model.parameters()])
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert calls, "nothing was recomputed"
    assert_close(*results)


@pytest.mark.parametrize("name", ["LlamaModel", "Gemma2Model"], ids=["plain", "soft-capped"])
def test_attention_drops_weights_in_training_only(name):
    model, ids = tiny(name, attention_dropout=0.5), random_ids()
    wrapper = unpadded(model)
    assert not wrapper.training
    expected = assert_as_alone(model, input_ids=ids)[0].values()
    for train in (wrapper.train, model.train):
        train()
        assert (wrapper(ids)[0].values() - expected).abs().max() > 0.1
        wrapper.eval()
        assert_close(wrapper(ids)[0].values(), expected)


def test_attention_that_drops_every_weight():
    assert_as_alone(tiny("LlamaModel", attention_dropout=1.0).train(), input_ids=random_ids())


@pytest.mark.parametrize("name", [*MODELS, "Gemma2ForCausalLM"])
@pytest.mark.parametrize("autocast", [False, True])
def test_bfloat16(name, autocast):
    model, ids = tiny(name, initializer_range=0.1), random_ids()
    exact = unpadded(model)(ids).logits.values()
    wrapper = unpadded(model if autocast else model.bfloat16())
    with torch.autocast(DEVICE, torch.bfloat16, enabled=autocast):
        output = wrapper(ids, labels=ids)
        assert output.logits.dtype == model(ids.to_dense()).logits.dtype
    output.loss.backward()
    assert (output.logits.values() - exact).norm() < 0.03 * exact.norm()


def test_the_kernels_take_a_models_strides_and_masks(backend):
    assert_as_alone(tiny("Qwen2Model", num_attention_heads=2, num_key_value_heads=1), input_ids=random_ids([5, 0, 2]))


def test_it_follows_whatever_is_done_to_either():
    model, ids = tiny("GPT2LMHeadModel"), random_ids()
    wrapper = unpadded(model)
    assert unpadded(wrapper) is wrapper
    assert list(wrapper.state_dict()) == list(model.state_dict())
    wrapper(ids, labels=ids).loss.backward()
    changes = [
        torch.optim.SGD(model.parameters(), 0.1).step,
        torch.optim.SGD(wrapper.parameters(), 0.1).step,
        lambda: model.load_state_dict(tiny("GPT2LMHeadModel").state_dict(), assign=True),
        lambda: wrapper.load_state_dict(unpadded(tiny("GPT2LMHeadModel")).state_dict()),
        lambda: model.resize_token_embeddings(50, mean_resizing=False),
        model.double,
        wrapper.float,
    ]
    for change in changes:
        change()
        assert_close(wrapper(ids).logits[0], model(ids[0][None]).logits[0])


def test_a_layer_that_was_compiled_in_place_is_not_passed_the_packed_rows():
    model, ids = tiny("LlamaModel"), random_ids()
    expected = unpadded(model)(ids)[0].values()
    model.layers[0].compile(backend="eager")
    assert_close(unpadded(model)(ids)[0].values(), expected)


@pytest.mark.parametrize("name", ["LlamaForCausalLM", "GPT2LMHeadModel", "BertModel", "T5ForConditionalGeneration"])
def test_it_stands_in_for_the_model(name, tmp_path):
    model = tiny(name)
    wrapper = unpadded(model)
    assert isinstance(wrapper, type(model)) and wrapper.config is model.config and repr(wrapper) == repr(model)
    assert inspect.signature(wrapper.forward) == inspect.signature(model.forward)
    assert find_labels(type(wrapper)) == find_labels(type(model))
    wrapper.note = "shared"
    assert model.note == "shared"
    model.save_pretrained(tmp_path / "model")
    wrapper.save_pretrained(tmp_path / "wrapper")
    for path in (tmp_path / "model").iterdir():
        assert (tmp_path / "wrapper" / path.name).read_bytes() == path.read_bytes()


def test_it_generates_what_the_model_does():
    model, ids = tiny("LlamaForCausalLM"), random_ids([4, 4]).to_dense(length=4)
    assert torch.equal(unpadded(model).generate(ids, max_new_tokens=3), model.generate(ids, max_new_tokens=3))


def test_a_forward_that_is_put_on_either_runs_on_the_packed_route():
    """As accelerate's for mixed precision, which goes around the old one, and Liger's, which replaces it."""
    model, ids = tiny("LlamaForCausalLM"), random_ids()
    wrapper, expected = unpadded(model), model(ids).logits.values()
    model.forward = types.MethodType(lambda self, ids: self.lm_head(self.model(ids)[0]), model)
    inner = wrapper.forward.__func__
    wrapper.forward = types.MethodType(lambda self, ids: inner(self, ids) * 2, wrapper)
    with taking("packed"):
        assert_close(wrapper(ids).values(), expected * 2)
    assert_close(model(ids[0][None])[0], expected[:5] * 2)
    del wrapper.forward
    assert_close(wrapper(ids).logits.values(), expected)


@pytest.mark.parametrize("name", ["LlamaForCausalLM", "LlamaModel", "GPT2LMHeadModel"])
def test_what_version_0_1_saved_still_opens(name, monkeypatch):
    model, ids, old = tiny(name), random_ids(), torch.nn.Module()
    old.model = model
    for wrapper, prefix in ((unpadded(tiny(name)), ""), (torch.nn.Sequential(unpadded(tiny(name))), "0.")):
        wrapper.load_state_dict(old.state_dict(prefix=prefix))
        assert_close(wrapper(ids)[0].values(), model(ids)[0].values())
    with monkeypatch.context() as patch:
        old.__class__ = type("Unpadded", (torch.nn.Module,), {"__module__": "jagged.huggingface._model"})
        patch.setattr(jagged.huggingface._model, "Unpadded", type(old))
        saved = pickle.dumps(old)
    with taking("packed"):
        assert_close(pickle.loads(saved)(ids)[0].values(), model(ids)[0].values())


@pytest.mark.parametrize("name", ["LlamaForCausalLM", "GPT2LMHeadModel"])
def test_saving_the_attribute_model_keeps_the_head(name, tmp_path):
    model = tiny(name)
    unpadded(model).model.save_pretrained(tmp_path)
    assert_close(type(model).from_pretrained(tmp_path).to(DEVICE).state_dict(), model.state_dict())


def test_a_classifier_still_notes_its_problem_type():
    model = tiny("GPT2ForSequenceClassification", pad_token_id=None)
    assert_as_alone(copy.deepcopy(model), input_ids=random_ids([2, 3]), labels=torch.rand(2, 3, device=DEVICE))
    unpadded(model)(random_ids([2, 3]), labels=torch.rand(2, 3, device=DEVICE))
    assert model.config.problem_type == "multi_label_classification"


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))], ids=["deepcopy", "pickle"])
def test_a_copy_stands_alone(clone):
    wrapper, ids = unpadded(tiny("LlamaForCausalLM")), random_ids()
    expected, twin = step(wrapper, ids), clone(wrapper)
    torch.nn.init.zeros_(wrapper.lm_head.weight)
    assert_close(step(twin, ids), expected)


@pytest.fixture
def process_group():
    dist.init_process_group("nccl" if DEVICE == "cuda" else "gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def test_under_ddp(process_group):
    wrapper, ids = unpadded(tiny("LlamaForCausalLM")), random_ids()
    _, expected = step(wrapper, ids)
    parallel = torch.nn.parallel.DistributedDataParallel(wrapper)
    for batch in (ids[:, :0], ids):  # the second raises if the first left a parameter out
        parallel.zero_grad()
        parallel(batch, labels=batch).loss.backward()
    assert_close([parameter.grad for parameter in wrapper.parameters()], expected)


def test_under_fsdp(process_group):
    from torch.distributed.fsdp import fully_shard

    model, ids = tiny("LlamaForCausalLM"), random_ids()
    _, expected = step(unpadded(model), ids)
    mesh = dist.device_mesh.init_device_mesh(DEVICE, (1,))
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)
    unpadded(model)(ids, labels=ids).loss.backward()
    assert_close([parameter.grad.full_tensor() for parameter in model.parameters()], expected)


@pytest.mark.parametrize("name", [*MODELS, "BertModel"])
def test_a_step_reads_nothing_from_the_device(name):
    """A meta tensor has no data, so a read raises. On a GPU torch reports it."""
    device = "cuda" if DEVICE == "cuda" else "meta"
    model = unpadded(tiny(name).to(device).train())
    ids = jagged.JaggedTensor(tensor([4, 8, 15, 16, 23]).to(device), tensor([0, 4, 5]).to(device), 4, check=False)
    with contextlib.ExitStack() as stack:
        if device == "cuda":
            torch.cuda.set_sync_debug_mode("error")
            stack.callback(torch.cuda.set_sync_debug_mode, "default")
        else:
            stack.enter_context(jagged.backend("torch"))
        loss = model(ids).pooler_output.sum() if name == "BertModel" else model(ids, labels=ids).loss
        loss.backward()


def test_one_compiled_graph_serves_every_batch():
    model, graphs = unpadded(tiny("GPT2LMHeadModel", num_hidden_layers=1)), CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(model, dynamic=True, backend=graphs)
    for lengths in (LENGTHS, [4, 0, 6], [9, 2, 2, 5, 1, 8]):
        ids = random_ids(lengths)
        assert_close(step(compiled, ids), step(model, ids))
        assert_close(compiled(ids, labels=ids).logits.unbind(), model(ids).logits.unbind())
    assert sum(bool(graph.graph.nodes) for graph in graphs.graphs) == 1


def test_soft_capping_and_a_window_train_in_one_graph():
    model, ids = unpadded(tiny("Gemma2ForCausalLM", num_hidden_layers=1)), random_ids()
    graphs = torch._dynamo.testing.AotEagerAndRecordGraphs()
    assert_close(step(torch.compile(model, backend=graphs), ids), step(model, ids))
    assert sum(bool(graph.graph.nodes) for graph in graphs.graphs) == 1


@pytest.mark.gpu
def test_a_cuda_graph_replays_other_rows():
    model, batches = unpadded(tiny("RobertaModel")), [random_ids([5, 1, 7]), random_ids([2, 7, 4])]
    expected = [model(ids).pooler_output.detach() for ids in batches]
    values, offsets, graph = batches[0].values().clone(), batches[0].offsets().clone(), torch.cuda.CUDAGraph()
    with torch.no_grad(), torch.cuda.graph(graph):
        found = model(jagged.JaggedTensor(values, offsets, 8, check=False)).pooler_output
    for ids, wanted in zip(batches, expected, strict=True):
        values.copy_(ids.values())
        offsets.copy_(ids.offsets())
        graph.replay()
        assert_close(found, wanted)
