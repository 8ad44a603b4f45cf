"""Random edits of a checkpoint's configs and names, of the kinds that people make by hand. Each says what it did."""

import re

import torch

from layerproof.formats.weight import Dialect
from layerproof.models.names import role_of

# What is left plain or listed together, by the part of the names after the layer.
SCOPES = (
    "",
    r"self_attn\.",
    r"self_attn\.(q|k|v|q_a|kv_a)_proj",
    r"self_attn\.(q|q_a)_proj",
    r"self_attn\.(o|kv_b)_proj",
    r"(mlp|block_sparse_moe)\.",
    r"mlp\.(gate|up|gate_up)_proj",
    r"mlp\.down_proj",
    r"\w+\.experts\.",
    r"\w+\.experts\.",
    r"\w+\.experts\.1\.",
    r"\w+\.shared_experts?\.",
)
FUSED = {"[qkv]_proj$": "qkv_proj", r"\b(gate|up)_proj$": "gate_up_proj", r"\.experts\..*": ".experts"}
STRAYS = ("weight_quantizer._amax", "input_quantizer._amax", "weight_zero_point", "weight_shape", "output_scale")
STRAYS += ("g_idx", "bias", "input_scale", "input_global_scale")
OTHER_STRAYS = ("v_head.summary.weight", "model.rotary_emb.inv_freq", "model.layers.0.self_attn.k_bmm_quantizer._amax")


def _fused(name):
    for member, fused in FUSED.items():
        name = re.sub(member, fused, name)
    return name


def _parent(name):
    return re.sub(r"(\.experts)\..*|\.\w+$", r"\1", name)


def _any_layer(name):
    return re.sub(r"layers\.\d+", "layers.*", name)


def _regex(name):
    return "re:" + name.replace(".", r"\.").replace("*", r"\d+")


SPELLINGS = {
    None: (str, str, _fused, _parent, lambda name: name.removeprefix("model."), lambda name: name.rpartition(".")[2]),
    Dialect.MODELOPT: (
        _any_layer,
        lambda name: _any_layer(_fused(name)),
        lambda name: f"{name}*",
        lambda name: f"{_parent(name)}*",
        lambda name: f"{_parent(name)}.*",
        lambda name: f"{_any_layer(_parent(name))}.*",
        lambda name: f"*{name.removeprefix('model.layers')}*",
        lambda name: f"language_model.{name}",
    ),
    Dialect.COMPRESSED_TENSORS: (
        lambda name: f"{_regex(name)}$",
        lambda name: _regex(_any_layer(name)),
        lambda name: _regex(_fused(name)),
        lambda name: f"{_regex(_parent(name))}$",
        lambda name: f"{_regex(_parent(name))}.*",
        lambda name: f"re:.*{name.rpartition('.')[2]}$",
        lambda name: f"{name}*",
    ),
}


def _packed(fixture):
    return [name.rpartition(".")[0] for name in fixture.tensors if name.endswith(f".{fixture.global_scale}")]


def _scope(fixture, random):
    layer = random.choice([r"\d+", "0", "1"])
    scopes = [[name for name in _packed(fixture) if re.match(rf"model\.layers\.{layer}\.{s}", name)] for s in SCOPES]
    return sorted(random.choice([scope for scope in scopes if scope] or [[]]))


def _spelled(fixture, random, names):
    return sorted(set(map(random.choice(SPELLINGS[None] + SPELLINGS[fixture.dialect]), names)))


def _unlist(fixture, names):
    for excluded in fixture.exclusion_lists:
        excluded[:] = [entry for entry in excluded if entry not in names]


def leave_plain(fixture, random):
    names = _scope(fixture, random)
    if len(names) == len(_packed(fixture)):
        return "nothing"
    for name in names:
        bias = {"bias": fixture.tensors[f"{name}.bias"]} if f"{name}.bias" in fixture.tensors else {}
        fixture.dequantise(name)
        fixture.put(name, bias)
    fixture.exclude(*(entries := _spelled(fixture, random, names)))
    return f"{len(names)} plain from {names[:1]}, listed as {entries[:4]}"


def list_packed(fixture, random):
    fixture.exclude(*(entries := _spelled(fixture, random, _scope(fixture, random))))
    return f"packed, but listed as {entries[:4]}"


def respell_head_or_routers(fixture, random):
    names = random.choice([["lm_head"], fixture.sites("mlp.gate") or ["lm_head"]])
    _unlist(fixture, names)
    fixture.exclude(*(entries := random.choice([[], _spelled(fixture, random, names)])))
    return f"{names[0]} listed as {entries[:2]}"


def quantise_head_or_routers(fixture, random):
    names = random.choice([fixture.sites("lm_head"), fixture.sites("mlp.gate")])
    if f"{fixture.site()}.{fixture.input_scale}" not in fixture.tensors:
        return "nothing"
    for name in (name for name in names if name not in _packed(fixture)):
        others = fixture.take(name)
        fixture.quantise(name, others.pop("weight"))
        fixture.put(name, others)
    _unlist(fixture, names)
    targets = random.choice([[], names]) if fixture.dialect is Dialect.COMPRESSED_TENSORS else []
    _group(fixture)["targets"] += targets
    return f"{names[:1]} quantised, with the targets {targets[:1]}"


def add_a_stray(fixture, random):
    layer = random.choice([weight for weight in fixture.weights if weight.dialect])
    name = random.choice([*(f"{layer.name}.{leaf}" for leaf in STRAYS), *OTHER_STRAYS])
    fixture.tensors.setdefault(name, torch.ones(layer.shape[0] if name.endswith("bias") else ()))
    return name


def _group(fixture):
    return fixture.config["quantization_config"]["config_groups"]["group_0"]


def respell_targets(fixture, random):
    if fixture.dialect is Dialect.MODELOPT:
        entries = _spelled(fixture, random, _packed(fixture)) if random.random() < 0.3 else _packed(fixture)
        layers = {entry: {"quant_algo": "NVFP4", "group_size": 16} for entry in entries}
        for table in fixture.declarations:
            table.update(quant_algo="MIXED_PRECISION", quantized_layers=layers)
        return f"MIXED_PRECISION over {entries[:4]}"
    _group(fixture)["targets"] = entries = _spelled(fixture, random, _packed(fixture))
    return f"the targets {entries[:4]}"


def declare_weights_only(fixture, random):
    _group(fixture)["input_activations"] = None
    algorithm = random.choice(["NVFP4", "W4A16_NVFP4"])
    for table in fixture.declarations:
        table.update({"quant_algo": algorithm} if table.get("quant_algo") == "NVFP4" else {})
    if algorithm == "NVFP4":
        fixture.quant_config = None  # which cannot say so
    kept = random.choice(["all", "none", "experts"])
    for name in [name for name in fixture.tensors if name.endswith(fixture.input_scale)]:
        if kept == "none" or (kept == "experts" and not role_of(name).is_routed):
            del fixture.tensors[name]
    return f"weights only as {algorithm}, with the input scales of {kept}"


def edit_the_files(fixture, random):
    """It comes last, as the other edits need the usual keys."""
    table = whole = fixture.config["quantization_config"]
    if is_alone := fixture.quant_config is not None and random.random() < 0.6:
        del fixture.config["quantization_config"]
        whole, table = fixture.quant_config, fixture.quant_config["quantization"]
    else:
        fixture.quant_config = None
    key, other = ("exclude_modules", "ignore") if is_alone else ("ignore", "exclude_modules")
    edits = {
        "as it is": lambda: None,
        "no producer": lambda: whole.pop("producer", None),
        "ModelOpt as producer": lambda: whole.update(producer={"name": "modelopt"}),
        "no quant_method": lambda: whole.pop("quant_method", None),
        "no group_size": lambda: table.pop("group_size", None),
        "no architectures": lambda: fixture.config.pop("architectures"),
        "the list under the other key": lambda: table.update({other: table.pop(key)}),
        "the list under modules_to_not_convert": lambda: table.update(modules_to_not_convert=table.pop(key)),
        "the list's last entry under the other key": lambda: table.update(
            {other: table[key][-1:], key: table[key][:-1]}
        ),
        "a null list": lambda: table.update({key: None}),
    }
    what = random.choice(list(edits))
    edits[what]()
    return f"{'hf_quant_config.json' if is_alone else 'config.json'} alone, {what}"


# In the order in which they can be made, with how often each is.
EDITS = {
    quantise_head_or_routers: 1,
    leave_plain: 6,
    list_packed: 1,
    respell_head_or_routers: 2,
    respell_targets: 2,
    add_a_stray: 2,
    declare_weights_only: 1,
    edit_the_files: 2,
}


def edit_at_random(fixture, random):
    chosen = random.choices(list(EDITS), list(EDITS.values()), k=random.choice([1, 1, 2]))
    return [edit(fixture, random) for edit in EDITS if edit in chosen]
