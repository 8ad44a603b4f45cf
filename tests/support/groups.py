"""Edits to one of compressed-tensors' config_groups. Each is (checkpoint, group, side, keys)."""

LOST = object()
# No engine has a scheme for these.
MISFITS = {
    "by channel": ("llama-ct", "group_0", "weights", {"strategy": "channel", "group_size": None}),
    "by plain groups": ("llama-ct-a16", "group_0", "weights", {"strategy": "group"}),
    "no strategy": ("llama-ct", "group_0", "weights", {"strategy": LOST}),
    "no group size": ("qwen3-moe-ct", "group_0", "weights", {"group_size": LOST}),
    "asymmetric": ("llama-ct", "group_0", "weights", {"symmetric": False}),
    "inputs in groups of 32": ("llama-ct", "group_0", "input_activations", {"group_size": 32}),
    "integer inputs": ("llama-ct", "group_0", "input_activations", {"type": "int", "num_bits": 8}),
    "asymmetric FP8": ("llama-ct-mixed", "group_0", "weights", {"symmetric": False}),
    "FP8 by tensor": ("llama-ct-mixed", "group_0", "weights", {"strategy": "tensor"}),
    "FP8 as dense": ("llama-ct-mixed", "group_0", None, {"format": "dense"}),
    "FP8 as MXFP8": ("llama-ct-mixed", "group_0", None, {"format": "mxfp8-quantized"}),
    "FP8 with no format": ("llama-ct-mixed", "group_0", None, {"format": LOST}),
}
# Loaders fill these in, or take either spelling.
HARMLESS = {
    "symmetric unsaid": ("llama-ct", "group_0", "weights", {"symmetric": LOST}),
    "upper case": ("llama-ct", "group_0", "weights", {"strategy": "TENSOR_GROUP"}),
    "only the shared format": ("llama-ct", "group_0", None, {"format": LOST}),
    "no format in a mixed model": ("llama-ct-mixed", "group_1", None, {"format": None}),
}


def with_group_edited(fixture, group, side, keys):
    table = fixture.declarations[0]["config_groups"][group]
    table = table[side] if side else table
    table |= keys
    for key in (key for key in keys if keys[key] is LOST):
        del table[key]
    fixture.write()
    return fixture.folder
