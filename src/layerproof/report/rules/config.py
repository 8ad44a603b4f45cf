"""What the configs say, held against the tensors."""

from layerproof.report.findings import Rule

BAD_QUANTISATION_CONFIG = Rule(
    name="bad-quantisation-config",
    severity="error",
    blame="checkpoint",
    summary="The quantisation config is malformed, or has a `re:` pattern that is invalid or too slow.",
    why="Engines fail or hang on it, and layerproof cannot hold it against the tensors.",
    hint="Correct the entry, or restore the config that the quantiser wrote.",
)
UNDECLARED_QUANTISATION = Rule(
    name="undeclared-quantisation",
    severity="error",
    blame="checkpoint",
    summary="Weights are quantised, but no config says so.",
    why="Engines build unquantised layers, and refuse the weights or load them without their scales.",
    hint="Restore quantization_config in config.json, or hf_quant_config.json.",
)
PLAIN_LAYER_DECLARED_QUANTISED = Rule(
    name="plain-layer-declared-quantised",
    severity="error",
    blame="checkpoint",
    summary="The config declares a linear layer quantised whose weight is not.",
    why="The engine builds a quantised layer and never fills its scales. Outside the decoder (MTP layers, vision "
    "towers) it is a warning, as engines may not build those at all. It is one too for stacked experts, if no "
    "expert is quantised.",
    hint="Add the layer to the exclusion list: `ignore` in config.json, `exclude_modules` in hf_quant_config.json.",
)
PACKED_LAYER_EXCLUDED = Rule(
    name="packed-layer-excluded",
    severity="error",
    blame="checkpoint",
    summary="The config excludes, or does not target, a layer whose weight is quantised.",
    why="The engine builds an unquantised layer, and refuses the weight or loads its codes as values.",
    hint="Take the layer off the exclusion list, or narrow the pattern that matches it.",
)
FORMAT_MISMATCH = Rule(
    name="format-mismatch",
    severity="error",
    blame="checkpoint",
    summary="A layer is quantised in another format, dialect or group size than the config declares.",
    why="The config chooses the engine's loader and kernel, which then misread the tensors.",
    hint="Restore the config that the quantiser wrote with these weights.",
)
W4A4_WITHOUT_INPUT_SCALES = Rule(
    name="w4a4-without-input-scales",
    severity="error",
    blame="checkpoint",
    summary="The config declares 4-bit activations, but the tensors are those of a weight-only export.",
    why="On a B200 every activation is quantised with an uninitialised scale. It is a warning when every target is "
    "an A100 or an H100, where activations stay in 16 bits.",
    hint="Declare it weight-only (quant_algo W4A16_NVFP4, or no input_activations), or calibrate the activations.",
)
CONFIGS_DISAGREE = Rule(
    name="configs-disagree",
    severity="error",
    blame="checkpoint",
    summary="config.json and hf_quant_config.json describe different quantisations.",
    why="vLLM reads hf_quant_config.json only when config.json has no quantization_config; other loaders read it "
    "first. It is a warning when one file is merely silent on the KV cache.",
    hint="Make the same edit in both files.",
)
SENSITIVE_LAYER_QUANTISED = Rule(
    name="sensitive-layer-quantised",
    severity="warning",
    blame="checkpoint",
    summary="A router, the output head, an embedding or a vision tower is in NVFP4.",
    why="Quantisers leave these alone by default: they cost accuracy, and engines build many of them unquantised "
    "whatever the config says. Some healthy releases do quantise them.",
    hint="Unless it is meant, and your engine loads it, exclude the layer and quantise again.",
)
TOKENIZER_TRUNCATES = Rule(
    name="tokenizer-truncates",
    severity="error",
    blame="checkpoint",
    summary="tokenizer.json still has the truncation that calibration set.",
    why="Whatever uses the file as it is cuts prompts to the calibration length, without a word. It is a warning "
    "if that length is no less than the model's context.",
    hint='Set "truncation" to null in tokenizer.json, or copy the file from the source model.',
)
TOKENIZER_DIFFERS = Rule(
    name="tokenizer-differs",
    severity="error",
    blame="checkpoint",
    summary="tokenizer.json gives tokens other ids than the source's does. It is a warning if the file is absent.",
    why="The embedding's rows are the source's, so the model reads and writes other text than it should.",
    hint="Copy the tokenizer's files from the source model.",
)
CONFIG_DIFFERS = Rule(
    name="config-differs",
    severity="error",
    blame="checkpoint",
    summary="config.json differs from the source's in a value that the model computes with.",
    why="Every tensor can be right and the outputs wrong. Another rotary scaling factor is only a warning.",
    hint="Restore the source's value. If the change is meant, give a source that has it too.",
)
IMPOSSIBLE_CONFIG = Rule(
    name="impossible-config",
    severity="error",
    blame="checkpoint",
    summary="config.json chooses more experts than there are, or (a warning) ends texts outside the vocabulary.",
    why="The router fails at the first token; or generation never stops, unless the tokenizer says where.",
    hint="Take the values from the source model's config.",
)
TRAINING_WRAPPER = Rule(
    name="training-wrapper",
    severity="error",
    blame="checkpoint",
    summary="The tensors' or the architecture's names are those of a wrapper: DDP, FSDP or torch.compile.",
    why="Loaders do not know these names. An engine refuses them, and transformers leaves the weights random.",
    hint="Unwrap the model before saving it, or take the wrapper out of the names.",
)
