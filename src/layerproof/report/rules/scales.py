"""Global, input and KV-cache scales."""

from layerproof.report.findings import Rule

BAD_GLOBAL_SCALE = Rule(
    name="bad-global-scale",
    severity="error",
    blame="checkpoint",
    summary="A weight's global scale is zero, negative or not finite.",
    why="It multiplies the whole weight, which becomes zero, changes sign or fills the model with NaN.",
    hint="Quantise again. Look for a weight that was all zeros, or still on the meta device, when it was measured.",
)
BAD_INPUT_SCALE = Rule(
    name="bad-input-scale",
    severity="error",
    blame="checkpoint",
    summary="An input scale is zero, negative or not finite.",
    why="W4A4 kernels divide the activations by it. For NVFP4 it is a warning when every target is an A100 or an "
    "H100, where activations stay in 16 bits.",
    hint="Calibrate again with every expert active, and check the calibration run for overflow.",
)
BAD_KV_SCALE = Rule(
    name="bad-kv-scale",
    severity="error",
    blame="checkpoint",
    summary="A KV-cache scale is zero, negative or not finite.",
    why="With a quantised cache, vLLM stops on an assertion or attention returns garbage.",
    hint="Calibrate the KV cache again, or remove all its scales so that engines use 1.0.",
)
MISSING_KV_SCALE = Rule(
    name="missing-kv-scale",
    severity="error",
    blame="checkpoint",
    summary="A layer lacks a KV-cache scale that other layers have.",
    why="vLLM silently uses the key's scale for the values. A layer with neither scale gets 1.0, which draws a "
    "warning. A checkpoint with no KV-cache scales at all is healthy.",
    hint="Export again with the KV cache calibrated in every attention layer.",
)
MISSING_INPUT_SCALE = Rule(
    name="missing-input-scale",
    severity="error",
    blame="checkpoint",
    summary="Some W4A4 layers, often rarely chosen experts, have no input scale.",
    why="On a B200 the kernel quantises their activations with an uninitialised scale. It is a warning when every "
    "target is an A100 or an H100, where activations stay in 16 bits.",
    hint="Calibrate again with every expert active, or give these the largest input scale of their layer's experts.",
)
ABSURD_SCALE = Rule(
    name="absurd-scale",
    severity="error",
    blame="checkpoint",
    summary="A global, input or KV-cache scale implies values that no model has.",
    why="ModelOpt stores amax / 2688 and compressed-tensors its reciprocal. A conversion that renames the scale "
    "without inverting it is off by a factor of millions.",
    hint="If the scale was converted from the other dialect, store its reciprocal. Otherwise quantise again.",
)
SCALE_OUTLIER = Rule(
    name="scale-outlier",
    severity="error",
    blame="checkpoint",
    summary="A scale is far from those of the same projection in other layers and experts.",
    why="It was damaged, or measured on the wrong data. Healthy models have outliers too, so a moderate distance, a "
    "nearly dead expert and the fallback value 1.0 draw a warning.",
    hint="Run `check` with --source, which tells a true outlier from a wrong global scale.",
)
FUSED_SCALE_MISMATCH = Rule(
    name="fused-scale-mismatch",
    severity="error",
    blame="checkpoint",
    summary="Projections that engines fuse into one matrix have different global scales.",
    why="Each decodes perfectly by itself, but the engine keeps one scale for the group and the other members grow "
    "or shrink. For experts it is a warning when every target is SGLang on a B200, whose TRT-LLM runner keeps both.",
    hint="Export again with fused scales shared.",
)
FUSED_PRECISION_MISMATCH = Rule(
    name="fused-precision-mismatch",
    severity="error",
    blame="checkpoint",
    summary="Projections that engines fuse into one matrix, or the experts of one layer, are in different formats.",
    why="One kernel computes the group, so the engine refuses it or reads some members in the wrong format.",
    hint="Quantise all of the group or none of it.",
)
