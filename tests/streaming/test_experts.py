import pytest
import torch

from layerproof.checkpoint.opening import open_folder
from layerproof.formats.decoding import dense
from layerproof.formats.nvfp4 import codec
from layerproof.io.reader import Reader
from layerproof.models.names import role_of
from layerproof.streaming import reference
from layerproof.streaming.binding import Binding
from layerproof.streaming.experts import BATCH_SHARE, ExpertStack
from layerproof.streaming.model import StreamedModel
from layerproof.streaming.plan import make_plan
from layerproof.streaming.prefetch import WeightLoader
from tests.support.checkpoints import CHECKPOINTS
from tests.support.streaming import TINY, generation_of, random_model, rewrite, torch_device

CPU = torch.device("cpu")
EXPERTS = 22
TEXT = torch.arange(10, 250).view(2, -1)
STACK = "model.layers.0.mlp.experts.gate_up_proj"
EXPERT_BYTES = 2 * 32 * 64 * 4  # of that stack, in fp32


def read_ahead_for(experts):
    return int(experts * EXPERT_BYTES / BATCH_SHARE)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Each matrix has a global scale of its own, and one expert was left unquantised."""

    def quantise(tensors):
        for name in [name for name in tensors if role_of(name.removesuffix(".weight")).expert not in (None, 13)]:
            packed = codec.encode(tensors[name])
            tensors |= {name: packed.codes, f"{name}_scale": packed.scales}
            tensors[f"{name}_scale_2"] = torch.tensor(packed.global_scale)

    sizes = {"num_experts": EXPERTS, "num_experts_per_tok": 4, "moe_intermediate_size": 32, "num_hidden_layers": 1}
    return rewrite(random_model(tmp_path_factory.mktemp("experts"), "qwen3_moe", **TINY | sizes), quantise)


@pytest.fixture
def experts_read(monkeypatch):
    """The experts of each read that has any."""
    found, start = [], Reader.start

    def spy(reader, tensors):
        tensors = list(tensors)
        if numbers := {role_of(tensor.name).expert for tensor in tensors} - {None}:
            found.append(sorted(numbers))
        return start(reader, tensors)

    monkeypatch.setattr(Reader, "start", spy)
    return found


def logits_of(folder, device=CPU, **options):
    with StreamedModel(make_plan(open_folder(folder), False, torch.float32), device, **options) as streamed:
        return streamed(TEXT.to(device)).logits


def test_batches_of_any_size_give_the_same_logits(folder, device):
    one_by_one = logits_of(folder, torch_device(device), read_ahead=0)
    for read_ahead in (read_ahead_for(1), read_ahead_for(5), read_ahead_for(100)):
        assert torch.equal(logits_of(folder, torch_device(device), read_ahead=read_ahead), one_by_one)
        torch.testing.assert_close(
            logits_of(folder, torch_device(device), read_ahead=read_ahead, grouped=True), one_by_one
        )
    assert generation_of(folder, device).metrics.max_logit_difference == 0


def decoded_together(weights, loaded, dtype):
    """The codec stands in for the kernel, which only a GPU uses."""
    return torch.stack([dense(weight, loaded, dtype) for weight in weights])


@pytest.mark.parametrize("name", ["qwen3-moe-ct", "deepseek-v4-modelopt"])
def test_the_usual_layout_is_decoded_in_place(name, monkeypatch):
    apart = logits_of(CHECKPOINTS / name)
    monkeypatch.setattr("layerproof.streaming.binding.dense_together", decoded_together)
    monkeypatch.setattr(Binding, "_stacked", lambda *_: pytest.fail("it was copied"))
    monkeypatch.setattr(Binding, "made_shape", lambda binding: binding.like.shape)
    assert torch.equal(logits_of(CHECKPOINTS / name), apart)


@pytest.mark.parametrize("stacked", [True, False])
def test_other_layouts_are_rearranged_once_decoded(stacked, tmp_path, device, monkeypatch):
    """GPT-OSS holds its experts transposed, with gate and up interleaved. Square, so that no shape gives that away."""

    def quantise(tensors):
        for name in [name for name in tensors if name.endswith("_proj")]:
            stack, (home, _, leaf) = tensors.pop(name).mT.contiguous(), name.rpartition(".")
            rows = {"down": stack} if leaf == "down_proj" else {"gate": stack[:, 0::2], "up": stack[:, 1::2]}
            apart = {f"{home}.{n}.{part}_proj.weight": rows[part][n] for part in rows for n in range(len(stack))}
            for key, matrix in ({name: stack} if stacked else apart).items():
                packed, start = codec.encode(matrix.contiguous()), f"{key}_weight" if stacked else key
                tensors |= {key: packed.codes, f"{start}_scale": packed.scales}
                tensors[f"{start}_scale_2"] = torch.tensor(packed.global_scale)

    sizes = {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 64, "num_hidden_layers": 1}
    folder = rewrite(random_model(tmp_path, "gpt_oss", **TINY | sizes), quantise)
    if device == "cpu":
        monkeypatch.setattr("layerproof.streaming.binding.dense_together", decoded_together)
    assert generation_of(folder, device).metrics.max_logit_difference == 0


@pytest.mark.parametrize("name", ["deepseek-v3-ct", "deepseek-v4-modelopt"])
def test_the_grouped_product_is_the_familys_own_loop(name):
    torch.testing.assert_close(logits_of(CHECKPOINTS / name, grouped=True), logits_of(CHECKPOINTS / name))


@pytest.mark.parametrize("grouped", [False, True])
@pytest.mark.parametrize(("fitting", "largest"), [(5, 5), (3, 1), (0, 1)])
def test_no_more_is_decoded_at_once_than_the_read_ahead_allows(folder, fitting, largest, grouped, monkeypatch):
    batches, make_experts, make = [], Binding.make_experts, Binding.make

    def spy(binding, numbers, loaded):
        batches.extend([numbers] if binding.target == STACK else [])
        return make_experts(binding, numbers, loaded)

    monkeypatch.setattr(Binding, "make_experts", spy)
    monkeypatch.setattr(Binding, "make", lambda binding, loaded: None if binding.experts else make(binding, loaded))
    logits_of(folder, read_ahead=read_ahead_for(fitting), grouped=grouped)
    assert max(map(len, batches)) == largest
    assert [number for batch in batches for number in batch] == list(range(EXPERTS))


def test_a_batch_is_one_read_and_the_routing_only_steers_it(folder, experts_read):
    binding = make_plan(open_folder(folder), False, torch.float32).bindings[STACK]
    stack = ExpertStack(binding, WeightLoader(CPU), read_ahead_for(4), lambda tensor, *_: tensor, lambda batch: batch)
    stack.expect([1, 2, 5, 8, 13, 21, EXPERTS])  # some routers have a number that stands for no expert
    asked = [1, 2, 2, 3, 13, 21, 8]
    taken = [stack.expert(number) for number in asked]
    assert experts_read == [[1, 2, 5, 8], [13, 21], [2], [3], [8]]
    whole = binding.make_reference(Reader(CPU).read(binding.tensors))
    assert torch.equal(torch.stack(taken), whole[asked])
    assert torch.equal(binding.experts[5].make(Reader(CPU).read(binding.experts[5].tensors)), whole[5])


def test_the_full_load_reads_small_experts_together_and_each_once(folder, experts_read, monkeypatch):
    monkeypatch.setattr(reference, "READ_BYTES", 12 * (32 * 64 * 9 // 16 + 4))
    plan = make_plan(open_folder(folder), False)
    model = reference.load_reference(plan, CPU, reference.Placement.FULL)
    assert experts_read == [list(range(12)), list(range(12, EXPERTS))] * 3
    one_by_one = plan.bindings[STACK].make_reference(Reader(CPU).read(plan.bindings[STACK].tensors))
    assert torch.equal(model.get_parameter(STACK), one_by_one)


def test_one_expert_of_another_shape_is_a_fault(tmp_path):
    folder = random_model(tmp_path, "qwen3_moe", **TINY, num_experts=8, moe_intermediate_size=32)
    name = "model.layers.1.mlp.experts.5.up_proj.weight"
    rewrite(folder, lambda tensors: tensors.update({name: tensors[name][:16].clone()}))
    assert list(make_plan(open_folder(folder), False).faults) == ["model.layers.1.mlp.experts.gate_up_proj"]
