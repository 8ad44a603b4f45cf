import pytest
import torch

from tests.support.checkpoints import CHECKPOINTS, copy_of
from tests.support.streaming import TINY, quality_of, random_model, reconfigure, rewrite

EVERY = "every NVFP4 matrix"
UNLEARNT = "渡轮夏天每天开两班。大多数乘客彼此认识。" * 8


def with_swapped_nibbles(name, parent, is_chosen=lambda key: True):
    def swap(tensors):
        chosen = (key for key, codes in tensors.items() if codes.dtype == torch.uint8 and is_chosen(key))
        tensors |= {key: tensors[key] << 4 | tensors[key] >> 4 for key in chosen}

    return rewrite(copy_of(name, parent), swap)


def verdicts(outcome):
    return [(finding.rule, finding.severity) for finding in outcome.findings]


@pytest.fixture
def unlearnt(tmp_path):
    (tmp_path / "text").write_text(UNLEARNT, encoding="utf-8")
    return tmp_path / "text"


@pytest.mark.parametrize(
    ("name", "is_chosen", "which"),
    [
        ("llama-modelopt", lambda key: True, EVERY),
        ("qwen3-moe-ct", lambda key: ".experts." in key, "the routed experts"),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                ("qwen3-moe-ct", lambda key: True, EVERY),
                ("qwen3-moe-ct", lambda key: ".experts." not in key, f"{EVERY} but the routed experts"),
                ("qwen3-moe-modelopt-experts-only", lambda key: True, EVERY),
                ("llama-modelopt-awq", lambda key: True, EVERY),
                ("deepseek-v4-ct-a16", lambda key: ".experts." in key, "the routed experts"),
            ]
        ),
    ],
)
def test_swapped_nibbles_are_named(name, is_chosen, which, tmp_path, device):
    outcome = quality_of(with_swapped_nibbles(name, tmp_path, is_chosen), None, device)
    assert verdicts(outcome) == [("nibbles-swapped", "error")]
    assert outcome.findings[0].message.endswith(f"with the nibbles swapped in {which}.")


@pytest.mark.slow
def test_swapped_nibbles_are_named_whatever_the_text(tmp_path, unlearnt):
    outcome = quality_of(with_swapped_nibbles("llama-ct", tmp_path), None, text=unlearnt)
    assert verdicts(outcome) == [("nibbles-swapped", "error")]


@pytest.mark.slow
def test_a_source_that_shares_the_fault_does_not_hide_it(tmp_path):
    healthy, swapped = CHECKPOINTS / "llama-ct-a16", with_swapped_nibbles("llama-ct-a16", tmp_path)
    assert verdicts(quality_of(swapped, swapped)) == [("nibbles-swapped", "error")]
    assert verdicts(quality_of(healthy, healthy)) == []


@pytest.mark.slow
def test_scrambled_codes_are_not_taken_for_swapped_nibbles(tmp_path):
    def scramble(tensors):
        tensors |= {key: codes.roll(3, 1) for key, codes in tensors.items() if codes.dtype == torch.uint8}

    assert verdicts(quality_of(rewrite(copy_of("llama-ct-a16", tmp_path), scramble), None)) == [
        ("predicts-nothing", "error")
    ]


@pytest.mark.slow
@pytest.mark.parametrize(("window", "is_harmful"), [(1, True), (64, False)])  # it was trained on 64 tokens
def test_a_sliding_window_that_the_model_does_better_without_is_named(window, is_harmful, tmp_path, device):
    keys = {"model_type": "mistral", "architectures": ["MistralForCausalLM"], "sliding_window": window}
    folder = reconfigure(copy_of("llama-ct-a16", tmp_path), **keys)
    findings = quality_of(folder, None, device, tokens=1024, context=128).findings
    assert [f"sliding_window is {window}." in finding.message for finding in findings] == [True] * is_harmful


def test_a_text_that_a_healthy_model_never_learnt_is_a_warning(unlearnt):
    outcome = quality_of(CHECKPOINTS / "llama-ct-a16", None, text=unlearnt)
    assert verdicts(outcome) == [("predicts-nothing", "warning")] and "quality.text" in outcome.findings[0].hint


@pytest.mark.slow
def test_a_model_that_predicts_no_text_fails_on_the_users_own(tmp_path, unlearnt):
    folder = random_model(tmp_path / "model", "llama", **TINY)
    assert verdicts(quality_of(folder, None, text=unlearnt)) == [("predicts-nothing", "error")]
