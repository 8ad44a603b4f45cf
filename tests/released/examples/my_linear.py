import torch

SCHEME = "W4A16"
VALUES = [0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6]


def refusal(n, k):
    return "it needs an even N" if n % 2 else None


def prepare(codes, scales, global_scale, input_scale):
    nibbles = torch.stack([codes & 15, codes >> 4], dim=-1).flatten(1)  # [N, K]
    values = torch.tensor(VALUES, device=codes.device)[nibbles.int()]
    weight = values * scales.float().repeat_interleave(16, dim=1)

    def layer(x):
        return (x.float() @ weight.T * global_scale).to(x.dtype)

    return layer
