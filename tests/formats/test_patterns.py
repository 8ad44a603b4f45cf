import pytest

from layerproof.engines import sglang, vllm
from layerproof.engines.engine import Module, ModuleKind
from layerproof.formats import patterns
from layerproof.formats.patterns import BadPatternError, NameList
from layerproof.formats.weight import Dialect

NAME = "model.layers.10.mlp.gate_up_proj"


@pytest.mark.parametrize(
    ("entry", "readers"),
    [
        (NAME, {"modelopt", "vllm", "sglang", "compressed_tensors"}),
        ("model.layers.10.*", {"modelopt", "vllm", "sglang"}),
        ("mlp", {"vllm", "sglang"}),
        ("mlp.gate", {"vllm"}),
        ("model.layers.1", {"vllm"}),
        ("gate*", {"vllm", "sglang"}),  # vLLM drops the star, and finds the rest
        ("*e_up*", {"modelopt", "sglang"}),
        ("re:.*mlp.gate", {"compressed_tensors"}),
        ("re:.*mlp.gate$", set()),
        ("re:mlp", set()),
    ],
)
def test_each_reader_has_its_own_reading(entry, readers):
    names = NameList([entry])
    module = Module(ModuleKind.LINEAR, (NAME,), (), "qwen3", is_known=True)
    dialects = (Dialect.MODELOPT, Dialect.COMPRESSED_TENSORS)
    everyone = {dialect.name.lower(): dialect.spec.excludes(names, [NAME]) for dialect in dialects}
    everyone |= {"vllm": vllm.excludes(names, module), "sglang": sglang.excludes(names, module)}
    assert {name for name, is_excluded in everyone.items() if is_excluded} == readers


@pytest.mark.parametrize(
    ("entry", "reason"),
    [
        ("re:*.gate", "not a regular expression"),
        ("re:" + "(" * 5000, "not a regular expression"),
        ("re:((a{999}){999}){999}", "over the limit"),
        ("re:" + "a" * 100_001, "over the limit"),
    ],
    ids=["glob", "nested", "repeats", "long"],
)
def test_a_pattern_that_cannot_be_compiled_is_refused(entry, reason):
    with pytest.raises(BadPatternError, match=reason):
        NameList([entry])


def test_a_pattern_that_backtracks_without_end_is_stopped(monkeypatch):
    monkeypatch.setattr(patterns, "PATTERN_SECONDS", 0.05)
    with pytest.raises(BadPatternError, match=r"takes over 0\.05 s"):
        NameList([r"re:(.*)(.*)(.*)(.*)(.*)(.*)\6\5\4\3\2\1\d$"]).matches_regex([NAME * 3])
