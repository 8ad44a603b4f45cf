from functools import partial

import pytest
import torch
from transformers import AutoModelForCausalLM

from layerproof.checkpoint.opening import open_folder
from layerproof.streaming import teacher_forcing
from layerproof.streaming.divergence import score
from layerproof.streaming.emulation import WEIGHTS_ONLY, Emulator, Quantisation
from layerproof.streaming.teacher_forcing import Pass, teacher_forced
from tests.support.checkpoints import CHECKPOINTS
from tests.support.streaming import TINY, all_logits, random_model, streamed_model, torch_device

WINDOWS = torch.randint(256, (2, 41), generator=torch.Generator().manual_seed(0))
FAMILIES = {
    "gemma2": TINY | {"final_logit_softcapping": 0.5},
    "granite": TINY | {"logits_scaling": 8.0},
    "gpt_oss": TINY | {"num_local_experts": 4, "num_experts_per_tok": 2},  # whose experts are stored as stacks
    "gemma4_text": TINY  # whose later layers take their keys from earlier ones
    | {"num_hidden_layers": 4, "num_kv_shared_layers": 2, "vocab_size_per_layer_input": 272, "global_head_dim": 16}
    | {"layer_types": ["sliding_attention", "full_attention"] * 2, "hidden_size_per_layer_input": 16},
    "mamba": {"vocab_size": 272, "hidden_size": 64, "num_hidden_layers": 2},
}


@pytest.mark.parametrize("family", FAMILIES)
def test_passes_that_take_turns_give_transformers_own_logits(family, tmp_path, monkeypatch, device):
    monkeypatch.setattr(teacher_forcing, "LOGITS_AT_ONCE", 30 * 272)
    folder, texts = random_model(tmp_path, family, **FAMILIES[family]), [WINDOWS, WINDOWS[:1, 5:].flip(1)]
    reference = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with streamed_model(folder, device) as streamed:
        found = teacher_forced([Pass(streamed, text) for text in texts], "", shared_bytes=10**9)
        assert [rows.stop for rows in found[0].chunks()] == [30, 60, 80]
        for text, predictions in zip(texts, found, strict=True):
            wanted = reference(text[:, :-1]).logits.flatten(0, 1)
            torch.testing.assert_close(all_logits(predictions), wanted, atol=1e-4, rtol=1e-3)


def test_one_load_serves_every_pass(device):
    folder = CHECKPOINTS / "qwen3-moe-modelopt"
    quantisation = Quantisation(open_folder(folder))

    def run(ways, **options):
        with streamed_model(folder, device) as streamed:
            emulator = Emulator(streamed, quantisation)
            passes = [Pass(streamed, WINDOWS, partial(emulator.applying, way)) for way in ways]
            return [each.hidden for each in teacher_forced(passes, "", **options)], streamed.loader.bytes_moved

    ways = [WEIGHTS_ONLY, quantisation.as_declared()]
    (together, moved), (apart, moved_apart) = run(ways, shared_bytes=10**9), run(ways, together=False)
    torch.testing.assert_close(together, apart)
    assert not torch.allclose(*together, atol=1e-2)
    assert moved < (folder / "model.safetensors").stat().st_size < moved_apart
    assert moved < run(ways, shared_bytes=0)[1]


@pytest.mark.parametrize(("stacks_of_room", "ahead"), [(8, True), (7, False)])
def test_the_next_layers_experts_are_read_ahead_only_with_room_to_spare(stacks_of_room, ahead, tmp_path, device):
    sizes = {"num_experts": 8, "moe_intermediate_size": 64, "num_hidden_layers": 3}
    folder, gate_and_up = random_model(tmp_path, "qwen3_moe", **TINY | sizes), 8 * 2 * 64 * 64 * 2

    def run(shared_bytes):
        read, by_the_end_of = [], []
        with streamed_model(folder, device) as streamed:
            start = streamed.loader.start
            streamed.loader.start = lambda group: read.extend(each.name for each in group.tensors) or start(group)
            noting = Pass(streamed, WINDOWS, after=lambda *_: by_the_end_of.append(list(read)))
            return teacher_forced([noting, Pass(streamed, WINDOWS)], "", shared_bytes=shared_bytes), by_the_end_of

    (found, _), (first, _, last) = run(stacks_of_room * gate_and_up)
    name = "model.layers.{}.mlp.experts.0.up_proj.weight"
    assert [first.count(name.format(layer)) for layer in range(3)] == [1, ahead, 0]
    assert [last.count(name.format(layer)) for layer in range(3)] == [1, 1, 1]
    assert torch.equal(found.hidden, run(0)[0][0].hidden)


def test_experts_that_are_read_ahead_outlast_a_dense_layer(tmp_path):
    sizes = {"num_experts": 8, "moe_intermediate_size": 64, "num_hidden_layers": 4, "decoder_sparse_step": 2}
    folder = random_model(tmp_path, "qwen3_moe", **TINY | sizes)
    with streamed_model(folder) as streamed:
        teacher_forced([Pass(streamed, WINDOWS), Pass(streamed, WINDOWS)], "", shared_bytes=10**9)
    assert streamed.loader.bytes_moved < (folder / "model.safetensors").stat().st_size


def test_a_pass_that_fails_leaves_the_model_fit_for_use():
    def fail(layer, hidden):
        raise torch.OutOfMemoryError

    with streamed_model(CHECKPOINTS / "llama-ct") as streamed:
        [before] = teacher_forced([Pass(streamed, WINDOWS)], "")
        with pytest.raises(torch.OutOfMemoryError):
            teacher_forced([Pass(streamed, WINDOWS), Pass(streamed, WINDOWS, after=fail)], "")
        assert torch.equal(streamed(WINDOWS[:, :-1]).logits.flatten(0, 1), all_logits(before))


@pytest.mark.gpu
def test_a_long_contexts_logits_are_never_held_whole(tmp_path):
    folder = random_model(tmp_path, "llama", **TINY | {"vocab_size": 2**17, "max_position_embeddings": 2**14})
    windows = torch.randint(256, (1, 2**14 + 1))  # whose logits take 8.6 GB
    torch.cuda.reset_peak_memory_stats(torch_device("cuda"))
    held = torch.cuda.memory_allocated()
    with streamed_model(folder, "cuda", dtype=torch.bfloat16) as streamed:
        [predictions] = teacher_forced([Pass(streamed, windows)], "")
        [scores] = score(predictions, [predictions], windows[0, 1:])
    assert scores.kl.shape == (2**14,) and scores.kl.max() == 0
    assert torch.cuda.max_memory_allocated() - held < 10**9
