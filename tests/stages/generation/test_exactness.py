import pytest
import torch
from safetensors.torch import load_file
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import CONFIG_MAPPING, AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from layerproof.checkpoint.opening import open_folder
from layerproof.device.lease import release_devices
from layerproof.formats.nvfp4 import codec
from layerproof.stages.generation import check, check_generation, refusal
from layerproof.streaming.binding import Binding
from layerproof.streaming.experts import ExpertStack
from layerproof.streaming.model import StreamedModel
from layerproof.streaming.plan import make_plan
from tests.support.checkpoints import CHECKPOINTS, HEALTHY, copy_of
from tests.support.streaming import (
    TINY,
    generation_of,
    quality_of,
    random_model,
    reconfigure,
    rewrite,
    sharded,
    short_settings,
)

CPU = torch.device("cpu")
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
VISION = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 3,
    "num_attention_heads": 2,
    "image_size": 28,
}
FAMILIES = {
    "mixtral": TINY | EXPERTS,
    "gemma2": TINY,
    "phi3": TINY,
    "gpt2": {"vocab_size": 272, "n_embd": 64, "n_layer": 2, "n_head": 4},
    "gpt_oss": TINY | EXPERTS,
    "qwen2_moe": TINY | {"num_experts": 8, "moe_intermediate_size": 32, "shared_expert_intermediate_size": 64},
    "llama4_text": TINY | EXPERTS | {"intermediate_size_mlp": 128},
    "granitemoe": TINY | EXPERTS,
    # It stores q, k and v as one, which transformers splits into unequal parts.
    "sarvam_moe": TINY | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
    "mamba": {"vocab_size": 272, "hidden_size": 64, "num_hidden_layers": 2},  # reads its children's weights itself
}


@pytest.fixture
def full_loads(monkeypatch):
    """Whether each was grouped. A grouped one that is followed by the family's own loop has differed."""
    made, load = [], check.load_reference

    def spy(*args, grouped):
        made.append(grouped)
        return load(*args, grouped=grouped)

    monkeypatch.setattr(check, "load_reference", spy)
    return made


def assert_exact(outcome):
    assert outcome.findings == [] and outcome.unfinished is None
    assert outcome.metrics.max_logit_difference == 0
    assert all(text.streamed == text.reference for text in outcome.texts)


def logits_of(folder, **options):
    with StreamedModel(make_plan(open_folder(folder), False, torch.float32), CPU, **options) as streamed:
        return streamed(torch.arange(60, 90)[None]).logits


@pytest.mark.parametrize("name", HEALTHY)
def test_every_real_checkpoint_equals_its_full_load(name, device, full_loads):
    assert_exact(generation_of(CHECKPOINTS / name, device))
    assert full_loads == [not name.startswith("llama")]


class Products(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.overloadpacket.__name__ in ("mm", "bmm", "addmm"):
            self.seen.append((function, [(tensor.shape, tensor.stride()) for tensor in args]))
        return function(*args, **kwargs or {})


@pytest.mark.parametrize(
    ("model", "stock_airllm"),
    [
        ("llama-ct", False),
        ("deepseek-v3-ct", False),
        ("mamba", False),
        pytest.param("llama-bf16", True, marks=pytest.mark.slow),
    ],
)
def test_both_runs_ask_torch_for_the_same_products(model, stock_airllm, tmp_path, monkeypatch):
    """Other products round otherwise, though only on some processors and at some sizes."""
    runs, generate = [], check.generate

    def spy(*args):
        with Products() as products:
            runs.append(products.seen)
            return generate(*args)

    monkeypatch.setattr(check, "generate", spy)
    monkeypatch.setattr(ExpertStack, "suits_grouping", False)
    folder = random_model(tmp_path, model, **FAMILIES[model]) if model in FAMILIES else CHECKPOINTS / model
    generation_of(folder, stock_airllm=stock_airllm, max_new_tokens=2, prompts=["one", "another"])
    streamed, full = runs
    assert streamed and streamed == full


def test_where_the_grouped_products_differ_the_familys_own_loop_decides(full_loads, monkeypatch):
    product, make_experts = ExpertStack.product, Binding.make_experts
    monkeypatch.setattr(ExpertStack, "product", lambda *args, **options: 1.1 * product(*args, **options))
    assert_exact(generation_of(CHECKPOINTS / "qwen3-moe-ct"))
    assert full_loads == [True, False]
    monkeypatch.setattr(Binding, "make_experts", lambda *args: make_experts(*args).flip(0))
    assert [finding.rule for finding in generation_of(CHECKPOINTS / "qwen3-moe-ct").findings] == ["streaming-mismatch"]


def test_experts_that_torch_cannot_group_run_in_the_familys_own_loop(tmp_path, device, full_loads):
    assert_exact(generation_of(random_model(tmp_path, "mixtral", **TINY | EXPERTS | {"intermediate_size": 36}), device))
    assert full_loads == [False]


@pytest.mark.slow
def test_the_stage_runs_in_the_worker(device):
    checkpoint, shards = sharded(CHECKPOINTS / "qwen3-moe-modelopt")
    try:
        assert refusal(checkpoint, short_settings(device=device)) is None
        outcome = check_generation(
            checkpoint, shards, short_settings(device=device, prompts=["a", "a longer one", "third"])
        )
    finally:
        release_devices()
    assert_exact(outcome)
    assert [text.prompt for text in outcome.texts] == ["a", "a longer one", "third"]


@pytest.mark.parametrize("family", FAMILIES)
def test_other_families_stream_as_transformers_runs_them(family, tmp_path, device, full_loads):
    if family == "sarvam_moe" and family not in CONFIG_MAPPING:
        pytest.skip("this release of transformers has no Sarvam MoE")
    folder = random_model(tmp_path, family, **FAMILIES[family])
    assert_exact(generation_of(folder, device))
    assert len(full_loads) == 1
    untouched = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, experts_implementation="eager")
    rounding = 1e-5 if family == "llama4_text" else 0  # its experts are given a loop in place of one bmm
    assert (logits_of(folder) - untouched(torch.arange(60, 90)[None]).logits).abs().max() <= rounding
    torch.testing.assert_close(logits_of(folder, grouped=True), logits_of(folder))


@pytest.mark.parametrize("family", ["llama4_text", "granitemoe", "gpt_oss"])
def test_of_a_stack_only_the_routed_experts_are_made(family, tmp_path):
    made = []
    with StreamedModel(make_plan(open_folder(random_model(tmp_path, family, **FAMILIES[family])), False), CPU) as model:
        model.weight_hook = lambda tensor, binding, _: made.append((binding.target, tensor.ndim)) or tensor
        model(torch.tensor([[70]]))
    assert [ndim for name, ndim in made if name.endswith("experts.down_proj")] == [2] * 4  # 2 layers of 2 chosen


@pytest.mark.parametrize("family", ["llama4_text", "granitemoe", "gpt_oss"])
def test_experts_that_a_quantiser_took_out_of_their_stack(family, tmp_path, device):
    """Square, so that no shape gives a transposition away."""
    config = FAMILIES[family] | {"intermediate_size": 64}
    source, folder = (random_model(tmp_path / name, family, **config) for name in ("source", "apart"))

    def take_apart(tensors):
        for name in list(tensors):
            usual = name.replace("input_linear.weight", "experts.gate_up_proj")
            home, found, leaf = usual.replace("output_linear.weight", "experts.down_proj").partition(".experts.")
            for number, expert in enumerate(tensors.pop(name) if found else ()):
                rows = expert if family == "granitemoe" else expert.t()
                gate, up = (rows[0::2], rows[1::2]) if family == "gpt_oss" else rows.chunk(2)
                for part, tensor in ({"down": rows} if leaf.startswith("down") else {"gate": gate, "up": up}).items():
                    kind = "bias" if leaf.endswith("bias") else "weight"
                    tensors[f"{home}.experts.{number}.{part}_proj.{kind}"] = tensor.contiguous().clone()

    assert_exact(generation_of(rewrite(folder, take_apart), device))
    assert torch.equal(logits_of(folder), logits_of(source))
    rewrite(folder, lambda tensors: [tensors.pop(name) for name in list(tensors) if ".experts.1.up_proj" in name])
    assert [finding.rule for finding in generation_of(folder).findings] == ["model-cannot-load"]


def test_a_quantised_conv1d_is_turned_back_and_its_inputs_are_measured(tmp_path):
    source, folder = (random_model(tmp_path / name, "gpt2", **FAMILIES["gpt2"]) for name in ("source", "packed"))
    name = "transformer.h.0.attn.c_proj"  # square
    packed = codec.encode(load_file(folder / "model.safetensors")[f"{name}.weight"].T.contiguous())
    stored = {"weight": packed.codes, "weight_scale": packed.scales}
    stored |= {"weight_scale_2": torch.tensor(packed.global_scale), "input_scale": torch.tensor(1e-3)}
    rewrite(folder, lambda tensors: tensors.update({f"{name}.{leaf}": tensor for leaf, tensor in stored.items()}))
    rewrite(source, lambda tensors: tensors.update({f"{name}.weight": codec.decode(packed).T.contiguous()}))
    assert_exact(generation_of(folder))
    assert torch.equal(logits_of(folder), logits_of(source))
    assert quality_of(folder, source).metrics.input_scales_measured == 1


def test_what_training_left_in_the_config_changes_nothing(tmp_path):
    left = {"output_router_logits": True, "output_attentions": True, "return_dict": False}
    assert_exact(generation_of(reconfigure(copy_of("qwen3-moe-ct", tmp_path), **left)))


def test_a_multimodal_wrapper_streams_its_text_and_says_that_the_tower_did_not_run(tmp_path):
    config = {"text_config": TINY, "vision_config": VISION, "mm_tokens_per_image": 1}
    outcome = generation_of(random_model(tmp_path, "gemma3", AutoModelForImageTextToText, **config))
    assert_exact(outcome)
    assert any("never called" in entry.why for entry in outcome.not_checked)


@pytest.mark.parametrize("spelling", ["native", "transformers"])
def test_deepseek_v4_is_one_model_under_any_names(spelling, tmp_path):
    folder = copy_of("deepseek-v4-modelopt", tmp_path)
    plan = make_plan(open_folder(folder), False)

    def respell(tensors):
        for binding in plan.bindings.values():
            for part in binding.parts:
                for tensor in part.weight.tensors:
                    if spelling == "native":
                        name = tensor.name.removeprefix("model.").replace("embed_tokens", "embed")
                        name = name.replace("hc_head.hc_", "hc_head_")
                    elif binding.conversion:
                        name = tensor.name.replace(".ffn.", ".mlp.").replace(".w1.", ".gate_proj.")
                        name = name.replace(".w2.", ".down_proj.").replace(".w3.", ".up_proj.")
                    else:
                        name = binding.target.removesuffix(".weight") + tensor.name.removeprefix(part.weight.name)
                    tensors[name] = tensors.pop(tensor.name)

    assert_exact(generation_of(rewrite(folder, respell)))
    assert torch.equal(logits_of(folder), logits_of(CHECKPOINTS / "deepseek-v4-modelopt"))


def test_a_quantised_head_is_used_though_the_config_ties_it(tmp_path, device):
    def quantise_head(tensors):
        head = codec.encode(tensors["model.embed_tokens.weight"])
        scalar = torch.tensor(head.global_scale)
        tensors |= {"lm_head.weight": head.codes, "lm_head.weight_scale": head.scales, "lm_head.weight_scale_2": scalar}

    folder = rewrite(copy_of("llama-modelopt", tmp_path), quantise_head)
    assert_exact(generation_of(folder, device))
    tied = logits_of(CHECKPOINTS / "llama-modelopt")
    assert 0 < (logits_of(folder) - tied).norm() / tied.norm() < 0.15


def test_awq_smoothing_is_applied(tmp_path):
    """Both runs share that step, so it is held against the source, from which leaving it out moves the model."""

    def drop_smoothing(tensors):
        for name in [name for name in tensors if name.endswith("pre_quant_scale")]:
            del tensors[name]

    source = logits_of(CHECKPOINTS / "llama-bf16")
    without = logits_of(rewrite(copy_of("llama-modelopt-awq", tmp_path), drop_smoothing))
    assert (logits_of(CHECKPOINTS / "llama-modelopt-awq") - source).norm() < 0.5 * (without - source).norm()


def test_stacked_nvfp4_experts_keep_their_orientation(tmp_path):
    """Square, so that no shape gives a transposition away. ModelOpt packs GPT-OSS's along their second dimension."""
    source = random_model(tmp_path / "source", "gpt_oss", **TINY | EXPERTS | {"intermediate_size": 64})
    folder = random_model(tmp_path / "packed", "gpt_oss", **TINY | EXPERTS | {"intermediate_size": 64})
    stacks = [name for name in load_file(folder / "model.safetensors") if name.endswith("_proj")]
    packed = {name: codec.encode(load_file(folder / "model.safetensors")[name].mT) for name in stacks}

    def pack(tensors):
        for name, stack in packed.items():
            tensors[name], tensors[f"{name}_weight_scale"] = stack.codes.mT.contiguous(), stack.scales.mT.contiguous()
            tensors[f"{name}_weight_scale_2"] = torch.tensor(stack.global_scale)

    rewrite(source, lambda tensors: tensors.update({n: codec.decode(s).mT.contiguous() for n, s in packed.items()}))
    assert_exact(generation_of(rewrite(folder, pack)))
    assert torch.equal(logits_of(folder), logits_of(source))


def test_mxfp4_experts_are_what_transformers_decodes(tmp_path):
    square = TINY | EXPERTS | {"intermediate_size": 64}
    source, folder = (random_model(tmp_path / name, "gpt_oss", **square) for name in ("source", "packed"))
    shapes = {n: t.mT.shape[:2] for n, t in load_file(folder / "model.safetensors").items() if n.endswith("_proj")}
    blocks = {name: torch.randint(256, (*shape, 2, 16), dtype=torch.uint8) for name, shape in shapes.items()}
    scales = {name: torch.randint(119, 123, (*shape, 2), dtype=torch.uint8) for name, shape in shapes.items()}

    def pack(tensors):
        for name in shapes:
            del tensors[name]
            tensors |= {f"{name}_blocks": blocks[name], f"{name}_scales": scales[name]}

    rewrite(
        source, lambda tensors: tensors.update({n: convert_moe_packed_tensors(blocks[n], scales[n]) for n in shapes})
    )
    assert_exact(generation_of(rewrite(folder, pack)))
    assert torch.equal(logits_of(folder), logits_of(source))
