"""What running the model can show: the rules of the generation and quality stages."""

from layerproof.report.findings import Rule

STREAMING_MISMATCH = Rule(
    name="streaming-mismatch",
    severity="error",
    blame="streaming",
    summary="Layer-streamed generation does not equal the full load.",
    why="Both runs do the same arithmetic on the same weights, so any difference means that one had other weights.",
    hint="If a shard's tensor is named, run again: the shard stage rebuilds it. Else report the layer that is named.",
)
COMPRESSION_TOO_LOSSY = Rule(
    name="compression-too-lossy",
    severity="error",
    blame="streaming",
    summary="With AirLLM's compression the model predicts differently from the full load.",
    why="The compression rounds every tensor without calibration, norms and embeddings included.",
    hint="Use --compression 8bit or none, or raise generation.max_compression_kl if the texts are good enough.",
)
VRAM_CAP_EXCEEDED = Rule(
    name="vram-cap-exceeded",
    severity="error",
    blame="streaming",
    summary="The streamed model does not run within --max-vram-gb.",
    why="Even one weight at a time, the largest weight, the activations and the KV cache must fit together.",
    hint="Raise --max-vram-gb to the figure given, or use fewer or shorter prompts.",
)
NON_FINITE_LOGITS = Rule(
    name="non-finite-logits",
    severity="error",
    blame="checkpoint",
    summary="The model's logits hold NaN or infinity.",
    why="Sampling from them fails or returns one token for ever.",
    hint="Look at the named module's weights and scales. In a float16 model, try bfloat16 in config.json.",
)
MODEL_CANNOT_LOAD = Rule(
    name="model-cannot-load",
    severity="error",
    blame="checkpoint",
    summary="A tensor that the model needs is absent, or does not have the shape that config.json calls for.",
    why="An engine either refuses the checkpoint or fills the gap with random numbers.",
    hint="Export again, or restore the config.json that belongs to these weights.",
)
WEIGHT_NEVER_LOADED = Rule(
    name="weight-never-loaded",
    severity="warning",
    blame="checkpoint",
    summary="The checkpoint holds a tensor for which the model has no place.",
    why="If the model was trained with it, it is being served without a part of itself.",
    hint="Check config.json against the source's: a bias, a norm or a layer may have been switched off.",
)
QUALITY_LOSS = Rule(
    name="quality-loss",
    severity="error",
    blame="checkpoint",
    summary="The model's predictions, or one layer's outputs, are too far from its source's.",
    why="Healthy NVFP4 moves them by a few tenths of a nat at most. Far beyond that, it is another model.",
    hint="Start with the layers named, and check that --source is the model that was quantised.",
)
INPUT_SCALE_TOO_SMALL = Rule(
    name="input-scale-too-small",
    severity="error",
    blame="checkpoint",
    summary="Real activations far exceed the range that a projection's input scale allows.",
    why="Blackwell's W4A4 kernels clip them. Hopper ignores the scale, so the checkpoint can look healthy there.",
    hint="Calibrate again, on more varied text and with every expert reached.",
)
INPUT_SCALE_TOO_LARGE = Rule(
    name="input-scale-too-large",
    severity="error",
    blame="checkpoint",
    summary="A projection's input scale is so large that real activations round to zero.",
    why="On Blackwell a block whose FP8 scale underflows vanishes whole. Hopper ignores the scale.",
    hint="Calibrate again, and check that the scale was not stored as its reciprocal.",
)
