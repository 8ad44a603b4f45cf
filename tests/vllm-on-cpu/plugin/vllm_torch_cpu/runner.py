"""The model runner's bookkeeping ops, under the names that `vllm._cpu_ops` gives them."""

import torch
from vllm import _cpu_ops

_library = torch.library.Library("_C", "FRAGMENT")


def spans(idx, starts):
    """For each request: its place in the batch, its row in vLLM's tables, and where its tokens start and end."""
    starts = starts.tolist()
    return [(i, r, starts[i], starts[i + 1]) for i, r in enumerate(idx.tolist())]


def gather_block_table_cpu(table, out, idx, num_blocks, padded):
    for i, r in enumerate(idx.tolist()):
        out[i, : num_blocks[r]] = table[r, : num_blocks[r]]


def compute_slot_mapping_cpu(table, slots, idx, starts, positions, size, enabled, pad):
    slots.fill_(pad)
    for _, r, a, b in spans(idx, starts) if enabled else ():
        slots[a:b] = table[r][positions[a:b] // size] * size + positions[a:b] % size


def prepare_prefill_inputs_cpu(input_ids, upcoming, idx, starts, tokens, prefill_len, computed):
    for _, r, a, b in spans(idx, starts):
        if (done := int(computed[r])) < prefill_len[r]:
            input_ids[a:b] = tokens[r, done : done + b - a]
            upcoming[0, r] = tokens[r, done + b - a] if done + b - a < prefill_len[r] else 0


def get_prompt_logprobs_token_ids_cpu(count, starts, idx, computed, tokens):
    out = torch.zeros(count, dtype=torch.int64)
    for _, r, a, b in spans(idx, starts):
        part = tokens[r, computed[r] + 1 : computed[r] + 1 + b - a]
        out[a : a + len(part)] = part
    return out


def prepare_pos_seq_lens_cpu(idx, starts, computed, positions, seq_lens):
    seq_lens.zero_()
    for i, r, a, b in spans(idx, starts):
        positions[a:b] = computed[r] + torch.arange(b - a)
        seq_lens[i] = computed[r] + b - a


def combine_sampled_and_draft_tokens_cpu(input_ids, idx, last, starts, seq_lens, prefill_len, *_):
    for i, r, _, b in spans(idx, starts):
        if seq_lens[i] > prefill_len[r]:
            input_ids[b - 1] = last[r].item()
    return starts[1 : len(idx) + 1].long() - 1


def post_update_cpu(idx, computed, last, counts, sampled, num_sampled, rejected, starts, tokens, total):
    for i, r in enumerate(idx.tolist()):
        if r < 0:
            continue
        for token in sampled[i, : num_sampled[i]].tolist():
            last[r] = tokens[r, total[r]] = token
            total[r] += 1
            if counts is not None:
                counts[r, token] += 1
        computed[r] += (0 if starts is None else starts[i + 1] - starts[i]) - rejected[i]


def gumbel_sample_cpu(logits, idx, temperature, seeds, positions, apply_temperature, *_):
    t = temperature[idx.long()][:, None]
    scaled = logits / t.where(t > 0, 1) if apply_temperature else logits
    return (scaled - (t > 0) * torch.empty_like(scaled).exponential_().log()).argmax(-1)


def register():
    _library.define("init_cpu_memory_env(int[] nodes) -> ()")
    _library.impl("init_cpu_memory_env", lambda nodes: None, "CompositeExplicitAutograd")
    for name, function in globals().items():
        if name.endswith("_cpu"):
            setattr(_cpu_ops, name, function)
