"""What the keys of config.json bear on, and when two of their values mean the same."""

import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

SAME_WITHIN = 1e-6  # a value that has been through float32
EXPERT_COUNTS = ("n_routed_experts", "num_local_experts", "num_experts", "moe_num_experts")
# The sizes that a config may leave to its class's defaults.
SIZES = frozenset(
    """vocab_size hidden_size intermediate_size moe_intermediate_size num_hidden_layers num_attention_heads
    num_key_value_heads head_dim n_shared_experts shared_expert_intermediate_size
    q_lora_rank kv_lora_rank qk_rope_head_dim qk_nope_head_dim v_head_dim""".split()  # noqa: SIM905
)
# Engines compute with these in any family that has them, whether or not transformers' class declares them.
COMPUTED_WITH = frozenset(
    """num_hidden_layers num_layers n_layer n_layers num_attention_heads num_key_value_heads head_dim
    hidden_act hidden_activation swiglu_limit rms_norm_eps layer_norm_eps layer_norm_epsilon layernorm_epsilon
    num_experts_per_tok n_group topk_group norm_topk_prob scoring_func topk_method routed_scaling_factor
    rope_interleave layer_types sliding_window attention_chunk_size index_topk query_pre_attn_scalar
    attn_logit_softcapping final_logit_softcapping logit_scale logits_scaling
    attention_multiplier embedding_multiplier residual_multiplier""".split()  # noqa: SIM905
)
GENERATES_TEXT = re.compile(r"CausalLM|ConditionalGeneration|LMHead")  # as a part of `architectures`
ACTIVATION_KEYS = ("hidden_act", "hidden_activation")
ACTIVATIONS = frozenset(
    """gelu gelu_10 gelu_accurate gelu_fast gelu_new gelu_python gelu_python_tanh gelu_pytorch_tanh quick_gelu
    hardswish laplace leaky_relu linear mish prelu relu relu2 relu6 sigmoid silu sqrtsoftplus swish tanh
    xielu""".split()  # noqa: SIM905
)
# Loaders rewrite these names on the way.
SAME_ACTIVATION = {"swish": "silu", "gelu_pytorch_tanh": "gelu", "gelu_new": "gelu", "gelu_fast": "gelu"}

_NO_BEARING = re.compile(
    r"""
    # what wrote the file, and how it is run
      _.* | .*_version | name_or_path | auto_map | .*_class | (id2label|label2id|num_labels) | .*_implementation
    | use_cache | output_(attentions|hidden_states|router_logits|scores|past) | return_dict.* | torchscript
    | use_bfloat16 | .*_plan | pretraining_tp | ep_size | chunk_size(_feed_forward)? | mamba_chunk_size
    | num_logits_to_keep | use_(.*_kernels|mambapy|associative_scan|flash_attn.*) | (unsloth|llama_factory).*
    # training
    | .*(dropout|pdrop|layerdrop|drop_path|jitter|initializer|_loss|loss_|checkpointing).* | init_.* | seq_aux
    | time_step_(min|max|floor|scale|init_scheme) | rescale_prenorm_residual | ignore_index | summary_.*
    | problem_type | finetuning_task | task_specific_params | pruned_heads
    # generation, whose defaults come from generation_config.json
    | (forced_)?(bos|eos|pad|sep|unk|mask|decoder_start)_token_id | (max|min)_length | do_sample | temperature
    | top_p | typical_p | .*_penalty | .*no_repeat_ngram_size | num_(beams|beam_groups|return_sequences)
    # what quantising changes
    | .*quant.* | compression_config | .*dtype
    """,
    re.VERBOSE,
)


def flattened(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """The dotted keys that may bear on what the model computes, and their values."""
    for key, value in table.items():
        if _NO_BEARING.fullmatch(key):
            continue
        if isinstance(value, dict):
            yield from flattened(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def mean_the_same(one: Any, other: Any) -> bool:
    """Null, false, 0 and an empty list all switch a thing off."""
    match one, other:
        case str(), str():
            return SAME_ACTIVATION.get(one, one) == SAME_ACTIVATION.get(other, other)
        case float(), float():
            return math.isclose(one, other, rel_tol=SAME_WITHIN)
        case list(), list():
            return len(one) == len(other) and all(map(mean_the_same, one, other))
    return one == other or not (one or other)
