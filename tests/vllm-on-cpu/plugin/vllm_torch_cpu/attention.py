"""Rope, and attention over vLLM's paged KV cache, in 16 bits or in FP8."""

from itertools import pairwise

import torch
from vllm import _cpu_ops
from vllm.model_executor.layers.rotary_embedding.base import RotaryEmbedding
from vllm.v1.attention.backends import cpu_attn


def _fp8(name):
    return torch.float8_e5m2 if name.endswith("e5m2") else torch.float8_e4m3fn if name.startswith("fp8") else None


def cpu_attn_reshape_and_cache(key, value, keys, values, slots, isa, k_scale=1.0, v_scale=1.0, kv_cache_dtype="auto"):
    live, size = (slots >= 0).nonzero()[:, 0], keys.shape[2]
    for new, cache, scale in ((key, keys, k_scale), (value, values, v_scale)):
        new = new[live]
        if fp8 := _fp8(kv_cache_dtype):
            top = torch.finfo(fp8).max
            new, cache = (new.float() / scale).clamp(-top, top).to(fp8).view(torch.uint8), cache.view(torch.uint8)
        cache[slots[live] // size, :, slots[live] % size] = new


def _read(cache, blocks, length, fp8, scale, heads):
    """One request's keys or values: [heads, length, head size]."""
    x = cache[blocks[: -(-length // cache.shape[2])].long()].transpose(0, 1).flatten(1, 2)[:, :length]
    x = x.view(fp8).float() * scale if fp8 else x.float()
    return x.repeat_interleave(heads // len(x), 0)


def cpu_attention_with_kv_cache(
    query,
    key_cache,
    value_cache,
    output,
    query_start_loc,
    seq_lens,
    scale,
    causal,
    alibi_slopes,
    sliding_window,
    block_table,
    softcap,
    scheduler_metadata,
    s_aux,
    dynamic_causal=None,
    k_scale=1.0,
    v_scale=1.0,
    kv_cache_dtype="auto",
):
    assert causal and alibi_slopes is None and s_aux is None
    fp8, heads = _fp8(kv_cache_dtype), query.shape[1]
    for i, (a, b) in enumerate(pairwise(query_start_loc.tolist())):
        n = int(seq_lens[i])
        keys = _read(key_cache, block_table[i], n, fp8, k_scale, heads)
        values = _read(value_cache, block_table[i], n, fp8, v_scale, heads)
        scores = query[a:b].transpose(0, 1).float() @ keys.mT * scale
        if softcap:
            scores = (scores / softcap).tanh() * softcap
        back = torch.arange(n - (b - a), n)[:, None] - torch.arange(n)
        scores.masked_fill_((back < 0) | (back >= (sliding_window if sliding_window > 0 else n)), -torch.inf)
        output[a:b] = (scores.softmax(-1) @ values).transpose(0, 1).reshape(output[a:b].shape)


def register():
    _cpu_ops.cpu_attn_reshape_and_cache = cpu_attn_reshape_and_cache
    _cpu_ops.cpu_attention_with_kv_cache = cpu_attention_with_kv_cache
    _cpu_ops.cpu_attn_get_scheduler_metadata = lambda **_: None
    # vLLM's own kernels take an FP8 cache only with AVX-512. These take it on any CPU.
    cpu_attn._get_attn_isa = lambda *_, **__: "vec"
    cpu_attn.CPUAttentionBackend.supports_kv_cache_dtype = classmethod(lambda cls, dtype: True)
    RotaryEmbedding.forward_cpu = RotaryEmbedding.forward_native
