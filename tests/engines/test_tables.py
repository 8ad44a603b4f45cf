import pytest

from layerproof.checkpoint.opening import open_folder
from layerproof.engines import ENGINES
from layerproof.engines.engine import Engine
from layerproof.engines.gpus import GPUS
from layerproof.formats.declaration import PLAIN
from layerproof.formats.weight import Dialect
from layerproof.settings import Settings
from layerproof.stages.structure import check_structure
from tests.support.checkpoints import CHECKPOINTS


@pytest.mark.parametrize("gpu", GPUS.values(), ids=lambda gpu: gpu.name)
def test_every_card_is_read_as_its_row(gpu):
    targets = Settings(targets=[f"vllm:{card.upper()}" for card in (gpu.name, *gpu.also.split())]).targets
    assert {target.gpu for target in targets} == {gpu.name}


@pytest.mark.parametrize(
    ("typed", "read"),
    [
        ("vllm:RTX 5090", "vllm:rtx-pro-6000:tp1"),
        ("vllm:rtxpro6000:tp2", "vllm:rtx-pro-6000:tp2"),
        ("sglang:DGX_Spark:ep", "sglang:dgx-spark:tp1:ep"),
        ("vllm:4090:tp8:EP", "vllm:l40s:tp8:ep"),
    ],
)
def test_a_target_is_read_as_people_type_it(typed, read):
    [target] = Settings(targets=typed).targets
    assert (str(target), Settings(targets=read).targets) == (read, [target])


def test_a_row_is_all_that_the_structure_stage_needs_of_an_engine(monkeypatch):
    picky = Engine(
        name="picky",
        title="Picky",
        version="1.2",
        readers={Dialect.MODELOPT: lambda declaration, module: PLAIN if "o_proj" in module.names[0] else None},
        refused_algorithms=frozenset({"NVFP4"}),
    )
    monkeypatch.setitem(ENGINES, picky.name, picky)
    outcome = check_structure(open_folder(CHECKPOINTS / "llama-modelopt"), Settings())
    messages = {finding.rule: finding.message for finding in outcome.findings}
    assert messages["engine-refuses"] == "Picky 1.2 does not load the algorithm NVFP4."
    assert "as Picky would read the list" in messages["exclusion-misread"]
    assert outcome.metrics.engine_rules_read_from["picky"] == "1.2"
