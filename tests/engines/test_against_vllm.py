"""Edits configs and names at random, and holds the structure stage's verdict against that of vLLM's own loader.

After changing a rule or vLLM's version, try many more: SEEDS=0:1000 pytest tests/engines/test_against_vllm.py
"""

import os
from functools import cache
from random import Random

import pytest

from layerproof.checkpoint.opening import open_folder
from layerproof.formats.weight import Dialect
from layerproof.selftest.export import write_nvfp4_copy
from layerproof.selftest.fixture import End, Fixture
from layerproof.settings import Settings
from layerproof.stages.engine import ask
from layerproof.stages.engine.process import Vllm
from layerproof.stages.structure import check_structure
from tests.engines.edits import edit_at_random
from tests.support import block_fp8
from tests.support.checkpoints import CHECKPOINTS
from tests.support.families import HEAD, MOE, ROUTED, save_family
from tests.support.groups import HARMLESS, MISFITS, with_group_edited
from tests.support.other_configs import CASES
from tests.support.vllm import NEEDS_VLLM, VLLM

pytestmark = NEEDS_VLLM
SEEDS = range(*map(int, os.environ.get("SEEDS", "0:40").split(":")))
SETTINGS = Settings(engine={"python": VLLM / "bin/python"}, targets="vllm:a100")
EXPORTED = ("llama", "qwen3-moe")  # by the real quantisers
MLA = {"qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128, "q_lora_rank": 32, "num_key_value_heads": 4}
# The others are made here, with these sizes beside the usual. vLLM's attention takes MLA only at its real size.
FAMILIES = {
    **{family: {} for family in ("gemma3_text", "mixtral", "glm4_moe", "qwen2_moe", "phi3", "cohere2")},
    **dict.fromkeys(("qwen3", "gemma2", "mistral", "qwen2"), HEAD),
    "deepseek_v3": ROUTED | MLA | {"topk_method": "noaux_tc", "scoring_func": "sigmoid"},
    "olmoe": MOE | {"num_experts": 4},
}

# Our errors that vLLM's loader does not share, by design.
BY_DESIGN = {
    "missing-weight": "one layer has a bias that its peers lack, which vLLM drops, or else fills with nothing",
    "configs-disagree": "vLLM reads only one of the two files, and other loaders the other",
}


@pytest.fixture(scope="module")
def vllm():
    with Vllm(SETTINGS.engine) as vllm:
        yield vllm


@pytest.fixture(scope="module")
def healthy(tmp_path_factory):
    @cache
    def folder_of(family, dialect):
        if family in EXPORTED:
            return CHECKPOINTS / f"{family}-{'modelopt' if dialect is Dialect.MODELOPT else 'ct'}"
        folder = tmp_path_factory.mktemp(family)
        source = save_family(family, folder / "bf16", **FAMILIES[family])
        write_nvfp4_copy(open_folder(source), folder / "nvfp4", dialect, input_amax=8)
        return folder / "nvfp4"

    return folder_of


def errors(outcome):
    return {finding.rule: finding.message for finding in outcome.findings if finding.severity == "error"}


@pytest.mark.parametrize("seed", SEEDS)
def test_our_verdict_is_the_loaders(seed, vllm, healthy, tmp_path):
    random = Random(seed)
    family = random.choice([*EXPORTED * 2, *FAMILIES, "deepseek_v3"])
    dialect = random.choice([Dialect.MODELOPT, Dialect.COMPRESSED_TENSORS])
    fixture = Fixture(healthy(family, dialect), tmp_path / "model", End.LAST)
    edits = edit_at_random(fixture, random)
    fixture.write()

    checkpoint = open_folder(fixture.folder)
    ours, asked = errors(check_structure(checkpoint, SETTINGS)), ask(vllm, checkpoint, SETTINGS.targets)
    story = f"{family} in {dialect}: {edits}\nours: {ours}\nvLLM: {errors(asked) or asked.unfinished}"
    # The engine stage takes no TypeError for a verdict, but that is how vLLM meets a null list.
    crashed = "a null list" in edits[-1] and "TypeError" in str(asked.unfinished)
    assert crashed or asked.unfinished is None, story
    assert bool(ours) if crashed or errors(asked) else ours.keys() <= BY_DESIGN.keys(), story


@pytest.mark.parametrize("case", MISFITS | HARMLESS)
def test_the_loader_refuses_just_the_groups_that_we_do(case, vllm, tmp_path):
    name, *edit = (MISFITS | HARMLESS)[case]
    folder = with_group_edited(Fixture(CHECKPOINTS / name, tmp_path / "model", End.LAST), *edit)
    asked = ask(vllm, open_folder(folder), SETTINGS.targets)
    assert bool(errors(asked) or asked.unfinished) == (case in MISFITS), (errors(asked), asked.unfinished)


@pytest.mark.parametrize("case", CASES)
def test_the_loader_takes_just_the_fp8_and_quark_configs_that_we_do(case, vllm, tmp_path):
    make, edits, rule = CASES[case]
    asked = ask(vllm, open_folder(make(tmp_path / "model", **edits)), Settings(targets="vllm:b200").targets)
    assert bool(errors(asked) or asked.unfinished) == bool(rule), (errors(asked), asked.unfinished)


@pytest.mark.parametrize("method", block_fp8.CONFIGS)
@pytest.mark.parametrize("case", block_fp8.CASES)
def test_the_loader_cuts_no_fp8_tile(case, method, vllm, tmp_path):
    split, sizes, refused_under = block_fp8.CASES[case]
    checkpoint = open_folder(block_fp8.write(tmp_path, method, **sizes))
    asked = ask(vllm, checkpoint, Settings(targets=f"vllm:h100:{split}").targets)
    assert (bool(errors(asked)), asked.unfinished) == (method in refused_under, None), errors(asked)
