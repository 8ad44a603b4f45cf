"""Tensors that are absent or have the wrong shape."""

from layerproof.report.findings import Rule

MISSING_LAYER = Rule(
    name="missing-layer",
    severity="error",
    blame="checkpoint",
    summary="A layer that the config declares, or that lies between two others, has no tensors.",
    why="A loader that does not insist on every weight serves the layer uninitialised.",
    hint="Export again. If the layer was pruned on purpose, renumber the rest and correct num_hidden_layers.",
)
UNEXPECTED_LAYER = Rule(
    name="unexpected-layer",
    severity="error",
    blame="checkpoint",
    summary="There are more decoder layers, or more experts in one, than the config declares.",
    why="transformers drops them and runs a shortened model; engines refuse the unknown names.",
    hint="Correct the count in config.json, or take the config from the model that these weights belong to.",
)
MISSING_EXPERT = Rule(
    name="missing-expert",
    severity="error",
    blame="checkpoint",
    summary="An expert that the router can choose has no tensors.",
    why="Engines allocate all of a layer's experts at once and do not notice one that is never filled. Only the "
    "tokens routed to it go wrong.",
    hint="Export again, and check that experts which calibration never reached are written too.",
)
MISSING_WEIGHT = Rule(
    name="missing-weight",
    severity="error",
    blame="checkpoint",
    summary="A projection, norm, router, bias, embedding or head is absent.",
    why="Engines skip their check for unloaded weights on quantised models, and serve whatever was in memory. When "
    "several layers lack a part that layerproof does not know, it may be by design, and the finding is a warning. "
    "So it is for a whole vision tower, which text-only serving does not need.",
    hint="Export again, or copy the tensor from the source model if it is not quantised.",
)
MISSING_MTP = Rule(
    name="missing-mtp",
    severity="warning",
    blame="checkpoint",
    summary="The config declares multi-token prediction layers that the checkpoint lacks.",
    why="transformers drops them on loading, so quantisers often lose them. Plain decoding is unharmed; speculative "
    "decoding with MTP fails or accepts no tokens.",
    hint="Copy the MTP tensors from the source and exclude them from quantisation, or set their count to 0.",
)
MISSING_SCALE = Rule(
    name="missing-scale",
    severity="error",
    blame="checkpoint",
    summary="A quantised weight lacks its block scales, its global scale, or a scale that FP8 or AWQ needs.",
    why="The engine's placeholder stays in its place, and the layer's output is off by any factor.",
    hint="Export again. A script that merges or renames shards may have dropped the scales.",
)
STRAY_SCALE = Rule(
    name="stray-scale",
    severity="error",
    blame="checkpoint",
    summary="An unquantised weight has a quantised weight's scales.",
    why="Either the weight was cast up without its scales being applied, or it was never packed. Engines refuse the "
    "scales or ignore them.",
    hint="Export again in compressed form, or dequantise the weight and remove its scales.",
)
SIBLING_MISMATCH = Rule(
    name="sibling-mismatch",
    severity="error",
    blame="checkpoint",
    summary="A quantised weight's scales or other siblings have a shape, a dtype or a name that does not fit it.",
    why="The weight cannot be decoded. Padded or swizzled scales, another group size and a cast of the scales to "
    "another dtype all show this way, and so does a converter that renames only some of them.",
    hint="Export again with one E4M3 scale to 16 inputs, stored row by row without padding.",
)
SHAPE_MISMATCH = Rule(
    name="shape-mismatch",
    severity="error",
    blame="checkpoint",
    summary="A weight's shape contradicts the config, the weights that it works with, or its peers in other layers.",
    why="Engines refuse a weight that is too small, and may cut one that is too large without a word. In a family "
    "that layerproof does not know, a shape that all layers share and only the config contradicts draws a warning.",
    hint="Check that the config and every shard come from the same model.",
)
