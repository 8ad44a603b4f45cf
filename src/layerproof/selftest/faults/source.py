"""Faults that leave a checkpoint plausible, and show against the model that it was made from."""

import torch

from layerproof.checkpoint.description import CONFIG
from layerproof.formats.nvfp4.format import BLOCK
from layerproof.formats.nvfp4.swizzle import swizzle
from layerproof.formats.weight import Dialect, Format
from layerproof.selftest.fault import fault
from layerproof.selftest.faults import completeness, values
from layerproof.selftest.fixture import Fixture


@fault("nibbles-swapped")
def nibbles_swapped(fixture: Fixture) -> str:
    return _swap_nibbles(fixture, fixture.site())


@fault("nibbles-swapped")
def nibbles_swapped_in_every_weight(fixture: Fixture) -> str:
    for weight in fixture.weights:
        if weight.format is Format.NVFP4:
            _swap_nibbles(fixture, weight.name)
    return "model.layers"


@fault("config-differs")
def rotary_base_changed_in_the_config(fixture: Fixture) -> str:
    fixture.config["rope_parameters"] = {"rope_type": "default", "rope_theta": 500_000.0}
    return CONFIG


@fault("config-differs")
def another_activation_in_the_config(fixture: Fixture) -> str:
    fixture.config["hidden_act"] = "relu"
    return CONFIG


@fault("scales-swizzled")
def scales_swizzled(fixture: Fixture) -> str:
    scales = fixture.bytes_of(fixture.site(), fixture.scales)
    scales.copy_(swizzle(scales))
    return fixture.site()


@fault("global-scale-inverted")
def global_scale_inverted(fixture: Fixture) -> str:
    fixture.tensors[f"{fixture.site()}.{fixture.global_scale}"].reciprocal_()
    return fixture.site()


@fault("global-scale-off")
def global_scale_doubled(fixture: Fixture) -> str:
    return fixture.multiply(fixture.site(), fixture.global_scale, 2)


@fault("global-scale-off")
def global_scale_a_tenth_too_low(fixture: Fixture) -> str:
    return fixture.multiply(fixture.site(), fixture.global_scale, 0.9)


@fault("weight-transposed")
def square_weight_transposed(fixture: Fixture) -> str:
    return _transpose(fixture, fixture.site("o_proj"))


@fault("weight-transposed")
def oblong_weight_transposed(fixture: Fixture) -> str:
    return _transpose(fixture, fixture.site())


@fault("weights-exchanged")
def experts_exchanged(fixture: Fixture) -> str:
    expert = fixture.site("experts.down_proj").rpartition(".")[0]
    return _exchange(fixture, expert, f"{expert.rpartition('.')[0]}.1")


@fault("weights-exchanged")
def gate_and_up_exchanged(fixture: Fixture) -> str:
    return _exchange(fixture, fixture.site("gate_proj"), fixture.site("up_proj"))


@fault("source-deviation")
def codes_overwritten_with_noise(fixture: Fixture) -> str:
    fixture.bytes_of(fixture.site(), fixture.codes).random_(generator=torch.Generator().manual_seed(0))
    return fixture.site()


@fault("damaged-rows")
def one_row_with_its_signs_flipped(fixture: Fixture) -> str:
    fixture.bytes_of(fixture.site("o_proj"), fixture.codes)[fixture.end] ^= 0x88
    return fixture.site("o_proj")


@fault("damaged-rows")
def one_block_scale_four_times_too_small(fixture: Fixture) -> str:
    fixture.bytes_of(fixture.site(), fixture.scales)[fixture.end, fixture.end] -= 2 << 3  # E4M3's exponent
    return fixture.site()


@fault("damaged-codes")
def one_bit_of_a_code_flipped(fixture: Fixture) -> str:
    return _flip_a_small_code(fixture, fixture.site())


@fault("damaged-codes")
def one_bit_of_a_block_scale_flipped(fixture: Fixture) -> str:
    fixture.bytes_of(fixture.site(), fixture.scales)[fixture.end, fixture.end] ^= 1
    return fixture.site()


@fault("damaged-codes")
def one_bit_flipped_in_every_weight(fixture: Fixture) -> str:
    for weight in fixture.weights:
        if weight.format is Format.NVFP4:
            _flip_a_small_code(fixture, weight.name)
    return "model.layers"


@fault("zeroed-tensor")
def expert_that_is_alive_in_the_source(fixture: Fixture) -> str:
    return values.dead_expert.plant(fixture)


@fault("plain-tensor-differs")
def norm_scaled(fixture: Fixture) -> str:
    fixture.tensors[f"{fixture.site('input_layernorm')}.weight"] *= 1.1
    return fixture.site("input_layernorm")


@fault("source-shape-mismatch")
def vocabulary_cut_along_with_the_config(fixture: Fixture) -> str:
    fixture.config["vocab_size"] -= BLOCK
    for name in fixture.sites("embed_tokens") + fixture.sites("lm_head"):
        fixture.put(name, {"weight": fixture.take(name)["weight"][:-BLOCK]})
    return fixture.site("embed_tokens")


@fault("missing-from-checkpoint")
def norm_of_the_source_left_out(fixture: Fixture) -> str:
    return completeness.norm_absent_from_every_layer.plant(fixture)


@fault("experts-pruned", "warning")
def first_expert_pruned(fixture: Fixture) -> str:
    routers = fixture.sites("mlp.gate")
    culprit = fixture.site("mlp.gate")
    count = len(fixture.tensors[f"{culprit}.weight"])
    for key in fixture.config.keys() & {"n_routed_experts", "num_local_experts", "num_experts"}:
        fixture.config[key] = count - 1
    for router in routers:
        fixture.put(router, {suffix: tensor[1:] for suffix, tensor in fixture.take(router).items()})
        experts = f"{router.removesuffix('gate')}experts"
        for number, tensors in enumerate([fixture.take(f"{experts}.{number}") for number in range(count)][1:]):
            fixture.put(f"{experts}.{number}", tensors)
    return culprit


@fault("awq-factors-mismatch")
def awq_factor_in_a_norm_alone(fixture: Fixture) -> str:
    (fixture.folder / "recipe.yaml").write_text("AWQModifier: {}")
    name = fixture.site("input_layernorm")
    fixture.tensors[f"{name}.weight"][fixture.end] *= 3
    return name


@fault("source-deviation")
def noise_under_a_rotation_that_is_only_declared(fixture: Fixture) -> str:
    (fixture.folder / "recipe.yaml").write_text("SpinQuantModifier: {}")
    return codes_overwritten_with_noise.plant(fixture)


@fault("source-deviation")
def a_few_codes_wrong_in_every_weight(fixture: Fixture) -> str:
    """As far from the source as GPTQ would leave them."""
    for weight in fixture.weights:
        if weight.format is Format.NVFP4:
            fixture.bytes_of(weight.name, fixture.codes).view(-1)[::41] ^= 0x08
    return "model.layers"


@fault("weights-not-rotated")
def config_of_a_rotated_export(fixture: Fixture) -> str:
    fixture.only_in(Dialect.COMPRESSED_TENSORS)
    uses = [{"targets": ["re:.*o_proj"], "location": location} for location in ("input", "weight_input")]
    fixture.declarations[0]["transform_config"] = {"config_groups": {"v": {"type": "hadamard", "apply": uses}}}
    return CONFIG


@fault("wrong-source")
def weights_of_another_model(fixture: Fixture) -> str:
    """Every tensor's rows in another order, which to a comparison is another model of the same architecture."""
    for name, tensor in fixture.tensors.items():
        if tensor.numel() > 1:
            fixture.tensors[name] = torch.cat([tensor[1:], tensor[:1]])
    return ""


def _swap_nibbles(fixture: Fixture, name: str) -> str:
    codes = fixture.bytes_of(name, fixture.codes)
    codes.copy_(codes << 4 | codes >> 4)
    return name


def _flip_a_small_code(fixture: Fixture, name: str) -> str:
    """By half a unit, the least that a code can move."""
    codes = fixture.bytes_of(name, fixture.codes).view(-1)
    codes[(codes & 4 == 0).nonzero()[fixture.end]] ^= 1
    return name


def _transpose(fixture: Fixture, name: str) -> str:
    fixture.quantise(name, fixture.values(name).T.contiguous())
    return name


def _exchange(fixture: Fixture, one: str, other: str) -> str:
    first, second = fixture.take(one), fixture.take(other)
    fixture.put(one, second)
    fixture.put(other, first)
    return one
