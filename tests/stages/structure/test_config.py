"""config.json and the files around it: what transformers refuses, what saving changes, and what damage does."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from layerproof.checkpoint.loader import LoaderError
from layerproof.checkpoint.opening import open_folder
from layerproof.pipeline.commands import inspect
from layerproof.pipeline.duplicates import without_duplicates
from layerproof.settings import Settings
from layerproof.stages.structure import check_structure
from tests.support.checkpoints import CHECKPOINTS, copy_of
from tests.support.families import save_family

LOST = object()
UNKNOWN = {"model_type": "next_month"}
OWN_CLASS = {"auto_map": {"AutoConfig": "org/code--configuration_x.XConfig"}}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
OLD = {"rope_parameters": LOST, "rope_theta": 500_000, "rope_scaling": YARN}
PLAIN_YARN = {"rope_type": "yarn", "factor": 4.0, "rope_theta": 5e5}
NEW = {"rope_parameters": YARN | {"rope_theta": 5e5}}
IMAGES = {"image_processor_type": "Gemma3ImageProcessor", "image_mean": [0.5, 0.5, 0.5], "size": {"height": 16}}


def edited(name, parent, changes=None, files=None):
    folder = copy_of(name, parent)
    config = json.loads((folder / "config.json").read_text()) | (changes or {})
    files = {"config.json": {key: value for key, value in config.items() if value is not LOST}} | (files or {})
    for file, content in files.items():
        (folder / file).write_text(content if isinstance(content, str) else json.dumps(content))
    return folder


def outcome_of(model, source=None, **settings):
    return check_structure(open_folder(model), Settings(**settings), source and open_folder(source))


def assert_finds(outcome, expected, words=""):
    """`expected` is "severity rule", or None."""
    findings = [finding for finding in without_duplicates(outcome.findings) if finding.rule != "missing-mtp"]
    assert [f"{finding.severity} {finding.rule}" for finding in findings] == ([expected] if expected else [])
    assert all(words in finding.message for finding in findings)


@pytest.mark.parametrize("family", [{}, UNKNOWN], ids=["resolved", "as written"])
@pytest.mark.parametrize(
    ("ours", "theirs", "severity", "words"),
    [
        (NEW, OLD, None, ""),
        ({"rope_parameters": YARN | {"rope_theta": 5e5, "beta_fast": 32.0, "type": "yarn"}}, OLD, None, ""),
        ({"rope_parameters": LOST, "head_dim": LOST, "mlp_bias": LOST, "pretraining_tp": LOST}, {}, None, ""),
        ({"hidden_act": "swish", "use_cache": False, "attention_dropout": 0.1, "new_key": 3}, {}, None, ""),
        ({"sliding_window": None, "rms_norm_eps": 9.999999974752427e-07}, {"sliding_window": 4096}, None, ""),
        ({"sliding_window": None}, {"sliding_window": 16, "use_sliding_window": False}, None, ""),
        ({"dtype": LOST, "torch_dtype": "bfloat16", "transformers_version": "4.51.3"}, {}, None, ""),
        ({"layer_types": ["full_attention"] * 2}, {}, None, ""),
        ({}, {"tie_word_embeddings": False}, "error", "tie_word_embeddings"),
        ({"hidden_act": "gelu"}, {}, "error", "hidden_act is gelu where the source's is silu"),
        ({"rms_norm_eps": LOST}, {"rms_norm_eps": 1e-5}, "error", "rms_norm_eps is absent"),
        ({"sliding_window": None}, {"sliding_window": 16}, "error", "sliding_window is null"),
        ({}, {"scoring_func": "sigmoid"}, "error", "scoring_func is absent"),
        ({}, {"num_hidden_layers": 3}, "error", "number of layers is 2"),
        ({"rope_parameters": YARN}, OLD, "error", "where the source's is 500000"),
        ({"rope_theta": 5e5}, {"rope_parameters": {"rope_theta": 5e5}}, "error", "rope_theta is 10000"),
        ({"rope_parameters": {"rope_theta": 10**400}}, {}, "error", "rope_theta is 1000"),
        ({"rope_parameters": {"rope_theta": 5e5}}, OLD, "error", "scaling is absent"),
        ({"rope_parameters": {"rope_theta": 5e5}}, OLD, "error", "under rope_scaling or rope_parameters"),
        ({"rope_parameters": {"rope_theta": 5e5, "type": "linear", "factor": 4}}, OLD, "error", "scaling is linear"),
        ({"rope_parameters": PLAIN_YARN}, OLD, "error", "original_max_position_embeddings is 1024"),
        ({}, {"partial_rotary_factor": 0.5}, "error", "partial_rotary_factor is absent"),
        ({"rope_parameters": YARN | {"rope_theta": 1e4}}, {}, "warning", "factor is 4 where the source's is absent"),
        ({"rope_parameters": YARN | {"rope_theta": 5e5, "factor": 8}}, OLD, "warning", "is 8 where the source's is 4"),
        ({"max_position_embeddings": 512, "sliding_window": 512}, {"sliding_window": 512}, "warning", "max_position"),
        ({"new_key": 3}, {"new_key": 4}, "warning", "new_key is 3"),
        ({"architectures": ["LlamaModel"]}, {}, "warning", "architectures is LlamaModel"),
    ],
)
def test_against_the_source(tmp_path, family, ours, theirs, severity, words):
    outcome = outcome_of(edited("llama-ct", tmp_path, family | ours), edited("llama-bf16", tmp_path, family | theirs))
    assert_finds(outcome, severity and f"{severity} config-differs", words)


@pytest.mark.parametrize(
    ("name", "ours", "theirs", "severity", "words"),
    [
        ("llama", {"model_type": "mistral"}, {}, None, ""),
        ("llama", {"model_type": "granite"}, {}, "error", "model_type is granite"),
        ("llama", {"rope_parameters": {"rope_theta": None}}, {}, "error", "rope_theta is absent"),
        ("qwen3-moe", {}, {"num_local_experts": LOST, "num_experts": 8}, None, ""),
        ("qwen3-moe", {"norm_topk_prob": LOST}, {"norm_topk_prob": True}, "error", "absent, which means False,"),
        ("deepseek-v3", {"routed_scaling_factor": LOST}, {}, None, ""),
        ("deepseek-v3", {"rope_interleave": False}, {"rope_interleave": LOST}, "error", "rope_interleave is False"),
        ("deepseek-v3", UNKNOWN | {"routed_scaling_factor": None}, UNKNOWN, "error", "routed_scaling_factor is null"),
    ],
)
def test_other_families_against_the_source(tmp_path, name, ours, theirs, severity, words):
    outcome = outcome_of(edited(f"{name}-ct", tmp_path, ours), edited(f"{name}-bf16", tmp_path, theirs))
    assert_finds(outcome, severity and f"{severity} config-differs", words)


def test_an_unknown_family_may_move_its_bases_and_lists_what_it_cannot_judge(tmp_path):
    ours = {"rope_parameters": {"main": {"rope_theta": 1e4}, "compress": {"rope_theta": 16e4}}}
    theirs = {"rope_parameters": LOST, "rope_theta": 10_000, "compress_rope_theta": 160_000, "new_key": 4}
    outcome = outcome_of(edited("llama-ct", tmp_path, UNKNOWN | ours), edited("llama-bf16", tmp_path, UNKNOWN | theirs))
    assert_finds(outcome, None)
    assert any("new_key" in each.what for each in outcome.not_checked)
    assert any("next_month" in each.why for each in outcome.not_checked)


@pytest.mark.parametrize(
    ("changes", "expected", "words"),
    [
        ({"hidden_act": None}, "error config-refused", "hidden_act"),
        ({"model_type": LOST}, "error config-refused", "no model_type"),
        ({"rope_parameters": {"rope_type": "yarn"}}, "error config-refused", "factor"),
        (OWN_CLASS | {"hidden_act": None}, "warning config-refused", "hidden_act"),
        (UNKNOWN | {"hidden_act": None}, None, ""),
        ({"rope_parameters": {"rope_theta": 0}}, "error impossible-config", "rope_theta is 0"),
        ({"rms_norm_eps": -1e-6}, "error impossible-config", "rms_norm_eps"),
        ({"time_step_limit": [0.0, float("inf")]}, None, ""),
        ({"dtype": "bf16"}, "error wrong-dtype", "'bf16'"),
        ({"dtype": "float8_e4m3fn"}, "warning wrong-dtype", "no model is computed"),
        ({"intermediate_size": LOST}, "error shape-mismatch", "11008"),
        (UNKNOWN | {"tie_word_embeddings": LOST}, None, ""),
    ],
)
def test_without_a_source(tmp_path, changes, expected, words):
    assert_finds(outcome_of(edited("llama-ct", tmp_path, changes)), expected, words)


def test_a_class_of_its_own_is_no_excuse_if_the_source_needs_none(tmp_path):
    model = edited("llama-ct", tmp_path, OWN_CLASS | {"hidden_act": None})
    assert_finds(outcome_of(model, edited("llama-bf16", tmp_path, OWN_CLASS)), "error config-refused")


@pytest.mark.parametrize("name", ["config.json", "generation_config.json", "hf_quant_config.json"])
@pytest.mark.parametrize(("encoding", "words"), [("utf-8-sig", "byte-order mark"), ("utf-16", "UTF-16")])
def test_encodings_that_loaders_refuse(tmp_path, name, encoding, words):
    path = copy_of("llama-modelopt", tmp_path) / name
    path.write_text(path.read_text(), encoding=encoding)
    assert_finds(outcome_of(path.parent), "error unreadable-file", words)


@pytest.mark.parametrize(
    ("ours", "theirs", "expected", "words"),
    [
        ({"do_sample": True, "top_p": 0.9}, {"top_p": 0.9, "temperature": 1.0, "top_k": 50}, None, ""),
        ({}, {"temperature": 0.6}, "warning config-differs", "temperature is absent"),
        ({"top_p": float("nan")}, {}, "error impossible-config", "top_p is nan"),
        ({"temperature": "0.6"}, {}, "error impossible-config", "temperature is '0.6'"),
        ({"cache_implementation": "none such"}, {}, "error config-refused", "cache_implementation"),
    ],
)
def test_the_generation_config(tmp_path, ours, theirs, expected, words):
    stops = json.loads((CHECKPOINTS / "llama-bf16/generation_config.json").read_text())
    model = edited("llama-ct", tmp_path, files={"generation_config.json": stops | ours})
    source = edited("llama-bf16", tmp_path, files={"generation_config.json": stops | theirs})
    assert_finds(outcome_of(model, source), expected, words)


def test_a_failure_of_the_child_is_neither_a_pass_nor_a_finding(monkeypatch):
    def died(*_, **__):
        raise LoaderError("it died")

    monkeypatch.setattr("layerproof.checkpoint.config.ask_loader", died)
    outcome = outcome_of(CHECKPOINTS / "llama-ct")
    assert (outcome.findings, outcome.unfinished) == ([], "transformers could not be asked about config.json: it died")


def test_inspect_compares_with_a_source(tmp_path):
    source = edited("llama-bf16", tmp_path, {"rms_norm_eps": 1e-5})
    report = inspect(str(CHECKPOINTS / "llama-ct"), Settings(source=str(source)))
    assert [finding.rule for finding in report.findings] == ["config-differs"]


@pytest.mark.parametrize(
    ("row", "targets", "expected"),
    [
        (None, [], None),
        (0, ["sglang:h100"], "error tying-mismatch"),
        (-1, [], "error tying-mismatch"),
        (100, ["vllm:h100"], "warning tying-mismatch"),
    ],
)
def test_a_tied_head_that_is_stored(tmp_path, row, targets, expected):
    path = copy_of("llama-bf16", tmp_path) / "model.safetensors"
    tensors = load_file(path)
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
    if row is not None:
        tensors["lm_head.weight"][row] += 1
    save_file(tensors, path)
    assert_finds(outcome_of(path.parent, targets=targets), expected, "lm_head differs")


def multimodal(parent: Path, top=None, text=None, vision=None, files=None):
    """The small Llama as a LLaVA's language model."""
    config = json.loads((CHECKPOINTS / "llama-bf16/config.json").read_text())
    whole = {
        "architectures": ["LlavaForConditionalGeneration"],
        "model_type": "llava",
        "text_config": config | (text or {}),
        "vision_config": {"model_type": "clip_vision_model", "num_hidden_layers": 1} | (vision or {}),
    }
    files = {"preprocessor_config.json": IMAGES} if files is None else files
    folder = edited("llama-bf16", parent, dict.fromkeys(config, LOST) | whole | (top or {}), files)
    tower = {"vision_tower.encoder.layers.0.layer_norm1.weight": torch.ones(8)}
    save_file(load_file(folder / "model.safetensors") | tower, folder / "model.safetensors")
    return folder


@pytest.mark.parametrize(
    ("ours", "has_source", "expected", "words"),
    [
        ({}, False, None, ""),
        ({"top": {"tie_word_embeddings": True}}, True, None, ""),
        ({"files": {"processor_config.json": {"image_processor": IMAGES | {"do_pad": True}}}}, True, None, ""),
        ({"text": {"tie_word_embeddings": False}}, False, "error missing-weight", "lm_head"),
        (
            {"top": {"tie_word_embeddings": True}, "text": {"tie_word_embeddings": False}},
            False,
            "warning tying-mismatch",
            "true at the top",
        ),
        ({"text": {"rms_norm_eps": 1e-3}}, True, "error config-differs", "rms_norm_eps is 0.001"),
        ({"vision": {"hidden_act": "relu"}}, True, "error config-differs", "vision_config.hidden_act is relu"),
        ({"files": {}}, False, "warning missing-processor", "preprocessor_config.json"),
        ({"files": {"processor_config.json": {"patch_size": 4}}}, False, "warning missing-processor", ""),
        ({"files": {}}, True, "error missing-processor", "The source has preprocessor_config.json"),
        ({"files": {"preprocessor_config.json": "{"}}, False, "error unreadable-file", "preprocessor_config.json"),
        (
            {"files": {"preprocessor_config.json": IMAGES | {"image_mean": [0.5, 0.4, 0.5]}}},
            True,
            "error config-differs",
            "image_mean[1] is 0.4",
        ),
    ],
)
def test_a_multimodal_model(tmp_path, ours, has_source, expected, words):
    source = multimodal(tmp_path / "source") if has_source else None
    assert_finds(outcome_of(multimodal(tmp_path, **ours), source), expected, words)


def test_a_language_model_may_be_released_alone(tmp_path):
    outcome = outcome_of(CHECKPOINTS / "llama-ct", multimodal(tmp_path))
    assert not {"config-differs", "missing-processor"} & {finding.rule for finding in outcome.findings}


CODE = {"modeling_x.py": "from .layers_x import Layer\nraise SystemExit", "layers_x.py": ""}


@pytest.mark.parametrize(
    ("family", "files", "expected", "words"),
    [
        (UNKNOWN, CODE, None, ""),
        (UNKNOWN, {}, "error missing-code", "modeling_x.py is absent, though auto_map in config.json names it"),
        (UNKNOWN, {"modeling_x.py": CODE["modeling_x.py"]}, "error missing-code", "modeling_x.py imports it"),
        ({}, {}, "warning missing-code", "modeling_x.py"),
    ],
)
def test_the_files_that_auto_map_names(tmp_path, family, files, expected, words):
    changes = family | {"auto_map": {"AutoModel": "modeling_x.X", "AutoConfig": "org/code--elsewhere.XConfig"}}
    model, source = edited("llama-ct", tmp_path, changes, files), edited("llama-bf16", tmp_path, changes, CODE)
    assert_finds(outcome_of(model, source), expected, words)


@pytest.mark.parametrize(
    ("name", "changes", "expected", "words"),
    [
        ("llama-ct", {"hidden_act": "sliu"}, "warning impossible-config", "hidden_act is 'sliu'"),
        ("llama-ct", {"rope_parameters": {"rope_type": "yran"}}, "warning impossible-config", "rope_type is 'yran'"),
        ("llama-ct", {"attention_bias": True}, "error missing-weight", "attention_bias"),
        ("llama-ct", {"pad_token_id": 272}, "warning token-past-embedding", "pad_token_id"),
        ("qwen3-moe-ct", {"mlp_only_layers": [1]}, "error missing-weight", "layers.1.mlp has experts"),
        ("deepseek-v3-ct", {"first_k_dense_replace": 2}, "error missing-weight", "layers.1.mlp has experts"),
        ("deepseek-v3-ct", {"first_k_dense_replace": 0}, "error missing-weight", "layers.0.mlp is dense"),
        ("llama-ct", UNKNOWN | {"hidden_act": "next_months", "attention_bias": True}, None, ""),
        ("qwen3-moe-ct", {"first_k_dense_replace": 1, "mlp_bias": True}, None, ""),  # its class reads neither
    ],
)
def test_the_model_that_the_config_calls_for(tmp_path, name, changes, expected, words):
    assert_finds(outcome_of(edited(name, tmp_path, changes)), expected, words)


@pytest.mark.parametrize(
    ("name", "architecture", "changes", "severity"),
    [
        ("llama-ct", "GemmaForCausalLM", {}, "error"),
        ("qwen3-moe-ct", "Qwen3ForCausalLM", {}, "error"),
        ("qwen3-moe-ct", "Qwen3VLMoeForConditionalGeneration", {}, "error"),
        ("llama-ct", "LlamaForCasualLM", {}, "warning"),
        ("deepseek-v3-ct", "DeepseekV2ForCausalLM", {}, "warning"),
        ("llama-ct", "MistralForCausalLM", {}, None),
        ("llama-ct", "LlamaForSequenceClassification", {}, None),
        ("llama-ct", "GemmaForCausalLM", OWN_CLASS, None),
        ("llama-ct", "LlamaForCausalLM", UNKNOWN, None),
    ],
)
def test_an_architecture_against_the_model_type(tmp_path, name, architecture, changes, severity):
    outcome = outcome_of(edited(name, tmp_path, {"architectures": [architecture]} | changes))
    assert_finds(outcome, severity and f"{severity} wrong-architecture", architecture)


@pytest.mark.parametrize(
    ("ours", "theirs", "expected", "words"),
    [
        ({"architectures": ["Gemma2ForCausalLM"]}, {}, "error config-differs", "architectures"),
        ({"architectures": ["MistralForCausalLM"]}, {}, "warning config-differs", "architectures"),
        (*[{"architectures": ["Gemma2ForCausalLM"]}] * 2, "error wrong-architecture", "a class of gemma2"),
        ({"hidden_act": "gelu"}, {"hidden_act": "gelu_pytorch_tanh"}, "warning config-differs", "hidden_act"),
        ({"hidden_act": "gelu_new"}, {"hidden_act": "gelu_pytorch_tanh"}, None, ""),
        ({"bos_token_id": 5}, {}, "warning config-differs", "bos_token_id"),
        ({}, {"bos_token_id": 5}, None, ""),
        ({"eos_token_id": 256}, {}, "warning stop-tokens-differ", "SGLang"),
        ({}, {"eos_token_id": 256}, None, ""),
    ],
)
def test_names_and_ids_against_the_source(tmp_path, ours, theirs, expected, words):
    outcome = outcome_of(edited("llama-ct", tmp_path, ours), edited("llama-bf16", tmp_path, theirs))
    assert_finds(outcome, expected, words)


@pytest.mark.parametrize(("samples", "expected"), [(False, "warning config-differs"), (True, None)])
def test_sampling_may_be_turned_on_but_not_off(tmp_path, samples, expected):
    model, source = (
        edited(name, tmp_path, files={"generation_config.json": {"eos_token_id": 257, "do_sample": value}})
        for name, value in (("llama-ct", samples), ("llama-bf16", not samples))
    )
    assert_finds(outcome_of(model, source), expected, "do_sample")


def test_a_projector_is_no_vision_tower(tmp_path):
    folder = multimodal(tmp_path)
    tensors = {name: each for name, each in load_file(folder / "model.safetensors").items() if "vision" not in name}
    save_file(tensors | {"multi_modal_projector.linear_1.weight": torch.ones(128, 32)}, folder / "model.safetensors")
    assert_finds(outcome_of(folder), "warning missing-weight", "vision tower")


def test_a_config_with_no_keys(tmp_path):
    empty, healthy = edited("llama-bf16", tmp_path, files={"config.json": {}}), CHECKPOINTS / "llama-bf16"
    assert_finds(outcome_of(edited("llama-ct", tmp_path, files={"config.json": {}})), "error config-refused")
    for source in (None, healthy):
        assert_finds(outcome_of(empty, source), "error config-refused", "no keys")
    assert "config.json against the source's" in [each.what for each in outcome_of(healthy, empty).not_checked]


@pytest.mark.parametrize("with_source", [False, True])
@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("llama-bf16", "num_hidden_layers", 0),
        ("llama-bf16", "intermediate_size", 0),
        ("llama-bf16", "hidden_size", 0),
        ("llama-bf16", "vocab_size", -1),
        ("qwen3-moe-bf16", "num_local_experts", 0),
        ("deepseek-v3-bf16", "n_shared_experts", 0),
        ("deepseek-v3-bf16", "q_lora_rank", None),
    ],
)
def test_a_size_of_nothing_for_tensors_that_are_there(name, key, value, with_source, tmp_path):
    outcome = outcome_of(edited(name, tmp_path, {key: value}), CHECKPOINTS / name if with_source else None)
    assert_finds(outcome, "error impossible-config", f"{key} is {json.dumps(value)}, though the checkpoint has")


def test_a_size_of_nothing_for_a_part_that_the_model_lacks(tmp_path):
    assert_finds(outcome_of(edited("qwen3-moe-bf16", tmp_path, {"intermediate_size": 0})), None)


@pytest.mark.parametrize(
    ("rope", "words"),
    [
        ({"rope_theta": None}, "rope_theta is null"),
        ({"rope_theta": "1e4"}, 'rope_theta is "1e4"'),
        ({"rope_theta": 10_000}, None),
    ],
)
def test_a_rotary_base_that_is_no_number(rope, words, tmp_path):
    model = edited("llama-bf16", tmp_path, {"rope_parameters": {"rope_type": "default"} | rope})
    assert_finds(outcome_of(model), words and "error impossible-config", words or "")


def test_a_source_that_shares_a_fault_does_not_excuse_it(tmp_path):
    model, source = (edited(name, tmp_path, {"attention_bias": True}) for name in ("llama-ct", "llama-bf16"))
    assert_finds(outcome_of(model, source), "error missing-weight", "attention_bias")
    assert_finds(outcome_of(model, CHECKPOINTS / "llama-bf16"), "error config-differs", "attention_bias")


def test_ignoring_the_comparison_keeps_what_shows_without_a_source(tmp_path):
    model = edited("llama-bf16", tmp_path, {"architectures": ["Gemma2ForCausalLM"]})
    for rules, expected in (({}, "config-differs"), ({"config-differs": "ignore"}, "wrong-architecture")):
        report = inspect(str(model), Settings(source=str(CHECKPOINTS / "llama-bf16"), rules=rules))
        assert [finding.rule for finding in report.findings] == [expected]


def test_what_a_damaged_file_of_the_source_prevents_is_listed(tmp_path):
    source = edited("llama-bf16", tmp_path, files={"generation_config.json": '{"eos_token_id": 2'})
    listed = [each.what for each in outcome_of(CHECKPOINTS / "llama-ct", source).not_checked]
    assert listed == ["the stop tokens against the source's", "the sampling defaults against the source's"]


@pytest.mark.parametrize(("name", "expected"), [("model-00001-of-00001", "warning missing-file"), ("model", None)])
def test_a_lone_shard_needs_its_index(name, expected, tmp_path):
    model = copy_of("llama-bf16", tmp_path)
    (model / "model.safetensors").rename(model / f"{name}.safetensors")
    assert_finds(outcome_of(model), expected)


def test_a_size_of_nothing_that_the_class_never_reads(tmp_path):
    folder = save_family("mixtral", tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"moe_intermediate_size": 0}))
    assert "impossible-config" not in [finding.rule for finding in outcome_of(folder).findings]


@pytest.mark.parametrize(("nested", "is_lost"), [({"tie_word_embeddings": False}, True), ({}, False)])
def test_a_head_that_only_the_language_models_config_unties_may_not_be_lost(nested, is_lost, tmp_path):
    text = json.loads((CHECKPOINTS / "qwen3-moe-bf16/config.json").read_text())
    del text["tie_word_embeddings"]
    config = {"config.json": {"model_type": "mistral3", "text_config": text | nested}}
    model, source = (edited("qwen3-moe-bf16", tmp_path / side, files=config) for side in ("model", "source"))
    tensors = load_file(source / "model.safetensors")
    save_file({name: each for name, each in tensors.items() if name != "lm_head.weight"}, model / "model.safetensors")
    assert ("missing-from-checkpoint" in [finding.rule for finding in outcome_of(model, source).findings]) == is_lost
