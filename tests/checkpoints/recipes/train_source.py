"""Train a very small BF16 model, so that its predictions are far from uniform.

usage: train_source.py FAMILY OUTPUT_DIR

Tokens are bytes. The text is the Python language reference that ships with CPython.
"""

import sys
from pydoc_data.topics import topics

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

COMMON = {
    "vocab_size": 272,
    "hidden_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 1024,
    "bos_token_id": 256,
    "eos_token_id": 257,
    "pad_token_id": 257,
}
DENSE = {"intermediate_size": 256, "num_key_value_heads": 2}
EXPERTS = {"moe_intermediate_size": 64, "num_experts_per_tok": 2}
FAMILIES = {
    "llama": dict(DENSE, tie_word_embeddings=True),
    "qwen3_moe": dict(DENSE, **EXPERTS, num_experts=4, head_dim=32),
    "deepseek_v3": dict(
        EXPERTS,
        intermediate_size=256,
        num_key_value_heads=4,
        n_routed_experts=4,
        n_group=1,
        topk_group=1,
        first_k_dense_replace=1,
        q_lora_rank=64,
        kv_lora_rank=48,
        qk_rope_head_dim=16,
        qk_nope_head_dim=16,
        v_head_dim=32,
    ),
    "deepseek_v4": dict(
        EXPERTS,
        n_routed_experts=4,
        head_dim=64,
        q_lora_rank=64,
        o_lora_rank=32,
        o_groups=2,
        index_n_heads=2,
        index_head_dim=32,
        num_nextn_predict_layers=0,
        layer_types=["heavily_compressed_attention", "compressed_sparse_attention"],
        mlp_layer_types=["moe", "moe"],
    ),
}


def byte_tokenizer():
    symbols = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "<s>", "</s>"]
    core = Tokenizer(models.BPE({s: i for i, s in enumerate(symbols)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token="</s>", pad_token="</s>")


def train(family, options, output, steps=300):
    torch.manual_seed(0)
    tokenizer = byte_tokenizer()
    text = " ".join(" ".join(topics.values()).split())[:300_000]
    data = torch.tensor(tokenizer(text).input_ids)
    config = AutoConfig.for_model(family, **COMMON | options)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
    for _ in range(steps):
        batch = data[torch.randint(len(data) - 64, (8, 1)) + torch.arange(64)]
        loss = model(batch, labels=batch, use_cache=False).loss
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    # Reloading keeps in fp32 whatever the architecture keeps in fp32 (routers).
    model.save_pretrained(output)
    AutoModelForCausalLM.from_pretrained(output, dtype=torch.bfloat16).save_pretrained(output)
    tokenizer.save_pretrained(output)
    print(f"{family}: loss {loss.item():.2f}")


if __name__ == "__main__":
    train(sys.argv[1], FAMILIES[sys.argv[1]], sys.argv[2])
