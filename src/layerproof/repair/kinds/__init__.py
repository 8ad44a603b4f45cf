"""The repairs, a module for each kind. After any change they start over from the first."""

from layerproof.repair.kinds import (
    bf16,
    config,
    damaged,
    declarations,
    exclusions,
    files,
    fused_scales,
    global_scales,
    layouts,
    lost,
    names,
    reciprocals,
    strays,
    text,
)

# What shows the tensors as they are comes first, then what keeps their bytes, then what replaces them. The config is
# written last, to describe what they have become.
REPAIRS = (
    files.encodings,
    files.spare_bytes,
    files.duplicates,
    files.index,
    names.training_wrappers,
    names.merged_adapter,
    names.prefixes,
    names.siblings,
    reciprocals.turned_back,
    exclusions.bad_patterns,
    files.stale_files,
    config.whole_file,
    config.keys,
    text.tokenizer,
    text.calibration_settings,
    text.chat_template,
    text.stop_tokens,
    text.generation_config,
    text.processor,
    text.code,
    bf16.chosen_modules,
    layouts.padded_scales,
    layouts.exchanged,
    layouts.order_of_bytes,
    global_scales.from_the_source,
    damaged.values,
    damaged.router_biases,
    lost.weights,
    strays.stray_scales,
    strays.stray_tensors,
    bf16.mixed_groups,
    bf16.unquantisable,
    fused_scales.shared_scales,
    declarations.unrotated,
    declarations.lost_config,
    declarations.dequantised,
    declarations.schemes,
    declarations.status,
    exclusions.lists,
    declarations.form_of_the_config,
    declarations.architectures,
)

_REASONS = {
    reciprocals.NEEDS_CALIBRATION: """
        missing-input-scale bad-input-scale bad-kv-scale missing-kv-scale fused-input-scale-mismatch""",
    "The factors of smoothing are not stored, and could only be found by calibrating again.": """
        awq-factors-mismatch bad-awq-factor""",
    "The source does not show the weight to be wrong, and any other scale would take calibrating again.": """
        scale-outlier""",
    "The tensors and the source do not show which of it and the config is wrong.": "unexpected-layer tying-mismatch",
    "layerproof opens no file outside the checkpoint. Move the shard in.": "path-outside-checkpoint",
    "It may be meant.": "experts-pruned sensitive-layer-quantised dead-expert unmatched-tensors",
    "It is a matter of where the model is served.": "tensor-parallel-misfit rotation-not-applied",
    "Nothing is taken from a source that is not the model that was quantised.": "wrong-source",
}
# Why a rule has no repair, where there is more to say than that none is known.
NEVER_MENDED = {rule: why for why, rules in _REASONS.items() for rule in rules.split()}
