import math

import torch


def get_mla_metadata(cache_seqlens, rows_per_kv_head, kv_heads):
    return None, None


def flash_mla_with_kvcache(
    q, k_cache, block_table, cache_seqlens, head_dim_v, metadata, num_splits, softmax_scale=None, causal=False
):
    outs, lses = [], []
    for query, pages, length in zip(q.float(), block_table, cache_seqlens.tolist()):
        keys = k_cache[pages].flatten(0, 2)[:length].float()
        scores = query.transpose(0, 1) @ keys.T * (softmax_scale or 576**-0.5)  # [heads, queries, keys]
        if causal:
            seen = torch.ones_like(scores, dtype=torch.bool).tril(length - len(query))
            scores = scores.masked_fill(~seen, -math.inf)
        outs.append((scores.softmax(-1).nan_to_num() @ keys[:, :head_dim_v]).transpose(0, 1))
        lses.append(scores.logsumexp(-1).nan_to_num(neginf=math.inf))
    return torch.stack(outs).to(q.dtype), torch.stack(lses)
