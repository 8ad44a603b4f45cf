"""Tiny random models of many families, as transformers saves them."""

import json

from tests.support.tokenizer import SMALL_TOKENIZER

SMALL = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 272,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
HEAD = {"head_dim": 16}
MOE = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
ROUTED = MOE | {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}
LINEAR = {
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
LOCAL_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}

# What each family needs besides SMALL. Between them: fused and stacked weights, biases, and many kinds of hybrid.
FAMILIES = {
    "arcee": HEAD,
    "cohere2": HEAD,
    "gemma3_text": HEAD,
    "gemma3n_text": HEAD
    | {"num_kv_shared_layers": 2, "vocab_size_per_layer_input": 272, "hidden_size_per_layer_input": 16}
    | {"layer_types": ["sliding_attention", "full_attention"] * 2, "activation_sparsity_pattern": [0.0] * 4},
    "glm4_moe": HEAD | ROUTED,
    "gpt2": {},
    "gpt_neox": {},
    "gpt_oss": HEAD | LOCAL_EXPERTS,
    "granitemoe": LOCAL_EXPERTS,
    "jamba": {"num_experts": 4, "attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
    "lfm2": {"full_attn_idxs": [1, 3]},
    "llama4_text": HEAD | LOCAL_EXPERTS | {"intermediate_size_mlp": 256, "interleave_moe_layer_step": 2},
    "mixtral": LOCAL_EXPERTS,
    "opt": {"ffn_dim": 128, "word_embed_proj_dim": 64, "num_key_value_heads": 4},
    "phi3": {},
    "qwen2_moe": MOE | {"num_experts": 4, "shared_expert_intermediate_size": 64, "mlp_only_layers": [1]},
    "qwen3_5_text": HEAD | LINEAR,
    "qwen3_next": HEAD | MOE | LINEAR | {"num_experts": 4, "shared_expert_intermediate_size": 32},
}


def save_family(family, folder, **sizes):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    config = AutoConfig.for_model(family, **SMALL | FAMILIES.get(family, {}) | sizes)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    for name, table in SMALL_TOKENIZER.items():
        (folder / f"{name}.json").write_text(json.dumps(table))
    return folder
