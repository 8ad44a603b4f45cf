import inspect
import weakref

import pytest
import torch
from airllm import AirLLMBaseModel

from layerproof.checkpoint.opening import open_folder
from layerproof.core import progress
from layerproof.io.reader import Reader
from layerproof.models.names import role_of
from layerproof.streaming.greedy import generate
from layerproof.streaming.model import StreamedModel
from layerproof.streaming.plan import make_plan
from layerproof.streaming.stock import StockModel
from tests.support.checkpoints import CHECKPOINTS

CPU = torch.device("cpu")
TOKEN = torch.tensor([[70]])


def streamed(name, **options):
    return StreamedModel(make_plan(open_folder(CHECKPOINTS / name), False), CPU, **options)


@pytest.fixture
def reads(monkeypatch):
    """The tensors of each read, in the order in which the reads were started."""
    started, start = [], Reader.start
    monkeypatch.setattr(Reader, "start", lambda reader, tensors: start(reader, started.append(tensors) or tensors))
    return started


@pytest.mark.parametrize(
    ("subclass", "method"),
    [
        (StreamedModel, "_instantiate_on_meta"),
        (StreamedModel, "_install_streaming_hooks"),
        (StreamedModel, "_load_streamed_layer"),
        (StreamedModel, "move_layer_to_device"),
        (StreamedModel, "_post_hook"),
        (StockModel, "get_tokenizer"),
        (StockModel, "init_model"),
    ],
)
def test_airllm_still_has_the_methods_that_we_override(subclass, method):
    assert issubclass(subclass, AirLLMBaseModel)
    ours, theirs = (list(inspect.signature(vars(kind)[method]).parameters) for kind in (subclass, AirLLMBaseModel))
    assert ours == theirs


def test_airllms_own_code_still_drives_ours(monkeypatch):
    calls = []

    def spy(kind, name):
        method = getattr(kind, name)
        monkeypatch.setattr(kind, name, lambda *args: calls.append(name) or method(*args))

    for name in ("init_model", "_patch_device_property", "_pre_hook"):
        spy(AirLLMBaseModel, name)
    for name in ("_instantiate_on_meta", "_load_streamed_layer", "move_layer_to_device"):
        spy(StreamedModel, name)
    with streamed("llama-ct") as model:
        model(TOKEN)
    assert calls[:3] == ["init_model", "_instantiate_on_meta", "_patch_device_property"]
    assert calls[3:6] == ["_pre_hook", "_load_streamed_layer", "move_layer_to_device"]


@pytest.mark.parametrize("name", ["qwen3-moe-ct", "deepseek-v4-modelopt"])
def test_only_the_routed_experts_are_read(name, reads):
    with streamed(name) as model:
        model(TOKEN)
    roles = [role_of(tensor.name) for read in reads for tensor in read]
    experts = {role.expert for role in roles if role.layer == 1} - {None}
    assert len(experts) == model.config.num_experts_per_tok == 2
    assert {role_of(name).expert for name in model.weights_not_run() if role_of(name).layer == 1} >= {
        0,
        1,
        2,
        3,
    } - experts


def test_without_reading_ahead_no_decoded_weight_outlives_its_product():
    made, most_alive = [], 0

    def weight_hook(tensor, binding, loaded):
        nonlocal most_alive
        assert tensor.ndim <= 2
        made.append(weakref.ref(tensor))
        most_alive = max(most_alive, sum(ref() is not None and ref().ndim == 2 for ref in made))
        return tensor

    with streamed("qwen3-moe-ct", read_ahead=0) as model:
        model.weight_hook = weight_hook
        model(TOKEN)
    assert most_alive == 1


@pytest.mark.parametrize("read_ahead", [1, 0])
def test_the_next_layer_is_on_its_way_before_this_one_ends(read_ahead, reads):
    layers_begun = set()
    with streamed("llama-ct", read_ahead=read_ahead) as model:
        mlp = model.model.get_submodule("model.layers.0.mlp")
        mlp.register_forward_hook(lambda *_: layers_begun.update(role_of(t.name).layer for r in reads for t in r))
        model(TOKEN)
    assert (1 in layers_begun) == bool(read_ahead)


def test_only_the_tokens_rows_of_the_embedding_are_read(reads):
    with streamed("deepseek-v3-ct") as model:
        model(torch.tensor([[70, 71, 70]]))
    assert [tensor.shape for read in reads for tensor in read if "embed" in tensor.name] == [(128,), (128,)]


def test_one_pass_over_the_weights_serves_every_prompt_and_shows_progress(reads):
    updates = []
    with streamed("llama-ct", read_ahead=0) as model, progress.listening(updates.append):
        generate(model.model, CPU, [[70], [71, 72], [73, 74, 75]], 4, model.plan.layers, "streaming")
    assert sum(tensor.name == "model.layers.1.mlp.up_proj.weight_packed" for read in reads for tensor in read) == 4
    assert (updates[-1].done, updates[-1].total) == (8, 8)
