"""Every fault of the self-test is repaired and passes, or is left with the reason. Its rule says which."""

import zlib

import pytest

from layerproof.core.catalogue import catalogue
from layerproof.repair.kinds import NEVER_MENDED, REPAIRS
from layerproof.repair.planning import NO_BETTER
from layerproof.selftest.checkpoints import SITES
from layerproof.selftest.faults import FAULTS
from layerproof.selftest.fixture import Fixture, NoSiteError
from layerproof.selftest.models import TinyModel, write_quantised, write_source
from tests.support.repairs import differing, reasons, repaired

# The faults of these rules are repaired without a source. All others are given one.
WITHOUT_A_SOURCE = """
    bad-offsets bad-quantisation-config configs-disagree duplicate-tensor engine-refuses exclusion-misread
    format-mismatch misplaced-prefix packed-layer-excluded plain-layer-declared-quantised stray-tensor tokenizer-pads
    tokenizer-truncates training-wrapper undeclared-quantisation unlisted-file w4a4-without-input-scales
    wrong-quantisation-status absurd-scale fused-scale-mismatch dead-expert""".split()  # noqa: SIM905
# The copy then has the healthy checkpoint's tensors, byte for byte.
BYTE_FOR_BYTE = """
    absurd-scale bad-global-scale bad-offsets configs-disagree damaged-codes damaged-rows duplicate-tensor
    global-scale-inverted global-scale-off index-mismatch misplaced-prefix nan-block-scale negative-block-scale
    nibbles-swapped plain-tensor-differs router-bias-cast-down scale-outlier scales-swizzled source-deviation
    training-wrapper unlisted-file weight-transposed weights-exchanged zeroed-codes zeroed-rows""".split()  # noqa: SIM905
# Faults that are left though their rule has a repair, with some words of the reason.
LEFT = {
    "overlapping_tensors": "Which bytes",
    "index_points_outside": "outside",
    "saved_inside_its_lora_wrappers": "still to be merged",
    "adapters_config_left_in": "still to be merged",
    "one_expert_too_many": "which of it and the config",
    "absent_expert": "calibrating",
    "absent_mtp_layer": "does not have it",
    "mtp_layer_without_its_projection": "does not have it",
    "input_scale_that_clips_everything": "calibrating",
    "input_scale_that_flushes_everything": "calibrating",
    "vanishing_input_scale_of_a_live_expert": "calibrating",
    "dead_up_proj_beside_a_live_gate": "may be damaged",
    "tensors_of_the_other_dialect": "not all of one kind",
    "vision_tower_without_a_processor": "same fault",
    "auto_map_without_its_file": "same fault",
    "modelopts_input_scale_under_quarks_config": "--source",
    "torchaos_swizzled_scales_flagged_as_plain": "--source",
    "torchaos_metadata_lost": "--source",
    "packed_layer_that_auto_round_keeps_in_16_bits": "auto-round",
    "every_experts_down_proj_left_plain": "does not load",
    "awq_for_vllm": "does not load",
    "vocabulary_cut_along_with_the_config": "does not have it",
    "a_few_codes_wrong_in_every_weight": "Too few",
}
# In a MoE these would take an expert's input scale, or all of a layer's experts. test_left.py has them there.
ONLY_DENSE = ("fused-precision-mismatch", "truncated-file", "missing-file", "lfs-pointer", "unreadable-file")
QUICK = """
    duplicate_with_other_bytes prefix_twice every_global_scale_reciprocal members_of_a_fused_group_excluded_by_globs
    truncation_left_for_a_processor experts_exchanged scales_swizzled absent_block_scales template_not_copied
    rotary_base_changed_in_the_config zero_kv_scale""".split()  # noqa: SIM905


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for model in TinyModel:
        source = write_source(model, folder / model)
        for dialect in SITES:
            write_quantised(source, folder / f"{model}-{dialect}", dialect)
    return folder


def plant(fault, models, parent):
    """In one dialect, which its name chooses, unless only the other has a place for it."""
    sites = list(SITES.items())[:: 1 if zlib.crc32(fault.name.encode()) % 2 else -1]
    for dialect, (end, kinds) in sites:
        for model in [TinyModel.DENSE] if fault.rule.name in ONLY_DENSE else kinds:
            fixture = Fixture(models / f"{model}-{dialect}", parent / f"{model}-{dialect}" / "model", end)
            try:
                fault.plant_in(fixture)
            except NoSiteError:
                continue
            return fixture.folder, models / f"{model}-{dialect}", models / model
    raise AssertionError(f"no model has a place for {fault.name}")


def case(fault):
    name = fault.plant.__name__
    return pytest.param(fault, id=name, marks=[] if name in QUICK else [pytest.mark.slow])


@pytest.mark.parametrize("fault", [case(fault) for fault in FAULTS])
def test_a_planted_fault_is_repaired_or_left_with_the_reason(fault, models, tmp_path):
    model, healthy, source = plant(fault, models, tmp_path)
    rule = fault.rule.name
    # The faults of dialects round the weights a second time, which the source would show.
    needs_none = rule in WITHOUT_A_SOURCE or fault.area == "dialects"

    copy, report = repaired(model, None if needs_none else source, fault.target)

    if fault.rule.repair is None or fault.plant.__name__ in LEFT:
        assert report.verdict == ("fail" if fault.severity == "error" else "pass")
        assert LEFT.get(fault.plant.__name__, NEVER_MENDED.get(rule, "No repair")) in reasons(report, rule)
        assert NO_BETTER not in reasons(report, rule)
    else:
        assert (report.verdict, reasons(report, rule)) == ("pass", "")
        assert report.repair.changes
        if rule in BYTE_FOR_BYTE:
            assert differing(copy, healthy) == set()


def test_the_lists_here_name_what_exists():
    assert {*LEFT, *QUICK} <= {fault.plant.__name__ for fault in FAULTS}
    assert {*WITHOUT_A_SOURCE, *BYTE_FOR_BYTE, *ONLY_DENSE, *NEVER_MENDED} <= catalogue().keys()


def test_a_rule_offers_a_repair_just_if_there_is_one():
    offered = {name for name, rule in catalogue().items() if rule.repair is not None}
    assert offered == {rule for repair in REPAIRS for rule in repair.rules}
