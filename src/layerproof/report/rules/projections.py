"""What the values of the tensors show, by themselves and against the source model."""

from layerproof.report.findings import Rule

NAN_BLOCK_SCALE = Rule(
    name="nan-block-scale",
    severity="error",
    blame="checkpoint",
    summary="A block scale is NaN.",
    why="One NaN scale turns its row's output, and from there every logit, into NaN.",
    hint="Export again with a quantiser that clamps scales to 448 before the FP8 cast (ModelOpt 0.44 did not).",
)
NEGATIVE_BLOCK_SCALE = Rule(
    name="negative-block-scale",
    severity="error",
    blame="checkpoint",
    summary="A block scale is negative.",
    why="No quantiser writes one, and kernels disagree on its meaning: Marlin drops the sign, others apply it.",
    hint="The file is damaged or the scales are not E4M3. Copy or export it again.",
)
NON_FINITE_VALUES = Rule(
    name="non-finite-values",
    severity="error",
    blame="checkpoint",
    summary="A plain, FP8 or MXFP4 tensor holds NaN or infinity.",
    why="It spreads to every output that touches it.",
    hint="See whether the source holds it too. If not, look for an overflow in a cast to FP16 or FP8.",
)
ABSURD_MAGNITUDE = Rule(
    name="absurd-magnitude",
    severity="error",
    blame="checkpoint",
    summary="A plain, FP8 or MXFP4 tensor holds a value far beyond any trained weight.",
    why="Activations overflow. A flipped exponent bit, or a scale stored as its reciprocal, looks like this.",
    hint="Compare the tensor with the source (--source), then copy or export it again.",
)
MAGNITUDE_OUTLIER = Rule(
    name="magnitude-outlier",
    severity="error",
    blame="checkpoint",
    summary="A plain, FP8 or MXFP4 projection is far larger or smaller than its peers, and not just in a few rows.",
    why="Its output drowns the rest of the layer, or vanishes. A scale applied twice, or left out, looks like this.",
    hint="Compare it with the source (--source). If SmoothQuant made it and no file says so, set projections.recipe.",
)
BAD_AWQ_FACTOR = Rule(
    name="bad-awq-factor",
    severity="error",
    blame="checkpoint",
    summary="A pre_quant_scale is zero or negative in some channels.",
    why="AWQ's factors are powers of magnitudes, and so positive. Those inputs are lost, or have the wrong sign.",
    hint="The file is damaged, or the factors underflowed in a cast. Copy or export it again.",
)
ZEROED_TENSOR = Rule(
    name="zeroed-tensor",
    severity="error",
    blame="checkpoint",
    summary="A weight is zero throughout, and is no expert that is dead in the source as well.",
    why="The layer passes nothing on. A hole left by a broken copy, or a weight never loaded, looks like this.",
    hint="Copy or export it again.",
)
DEAD_EXPERT = Rule(
    name="dead-expert",
    severity="warning",
    blame="checkpoint",
    summary="An expert's weight is zero throughout.",
    why="Healthy models have dead experts, but a broken export does too. All of a layer's are a zeroed-tensor.",
    hint="Give --source to tell the two apart.",
)
ZEROED_ROWS = Rule(
    name="zeroed-rows",
    severity="warning",
    blame="checkpoint",
    summary="Rows of a matrix are zero.",
    why="Those outputs are always zero. Training and padding leave a few dead rows. It is an error where only their "
    "codes or only their scales were wiped, and for over a quarter of a matrix that is no expert's.",
    hint="Give --source to see whether the rows were dead before quantisation.",
)
MARLIN_FLUSHED_SCALES = Rule(
    name="marlin-flushed-scales",
    severity="warning",
    blame="checkpoint",
    summary="Block scales are so small that Marlin sets them to zero. It is an error for over a quarter of a weight.",
    why="Marlin serves NVFP4 before Blackwell, and has no encoding for scales below 2^-6: those blocks vanish.",
    hint="Quantise with a global scale that fits this tensor, or serve on Blackwell (--target ENGINE:b200).",
)
NIBBLES_SWAPPED = Rule(
    name="nibbles-swapped",
    severity="error",
    blame="checkpoint",
    summary="The two codes in each byte are in the wrong order.",
    why="Engines take the even element from the low nibble, so every pair of inputs is exchanged.",
    hint="Pack the even element into the low nibble. ComfyUI-style exporters put it in the high one.",
)
SCALES_SWIZZLED = Rule(
    name="scales-swizzled",
    severity="error",
    blame="checkpoint",
    summary="The block scales are stored in the tensor cores' tiled order.",
    why="Engines swizzle while loading, so each block gets another block's scale.",
    hint="Export row-major scales (in ModelOpt, without enable_swizzle_layout).",
)
GLOBAL_SCALE_INVERTED = Rule(
    name="global-scale-inverted",
    severity="error",
    blame="checkpoint",
    summary="The global scale is the reciprocal of the right one.",
    why="The weight decodes many orders of magnitude too large or too small.",
    hint="ModelOpt stores amax / 2688 and compressed-tensors 2688 / amax. A converter must take the reciprocal.",
)
GLOBAL_SCALE_OFF = Rule(
    name="global-scale-off",
    severity="error",
    blame="checkpoint",
    summary="A weight has the source's shape of values, but all of them are too large or too small by one factor.",
    why="Its outputs are off by that factor, which a cosine cannot see.",
    hint="Export again. If fused scales were made equal by hand, the block scales had to be computed anew.",
)
WEIGHT_TRANSPOSED = Rule(
    name="weight-transposed",
    severity="error",
    blame="checkpoint",
    summary="A weight is the transpose of the source's.",
    why="Its inputs and outputs are exchanged.",
    hint="Quantise it as [outputs, inputs].",
)
WEIGHTS_EXCHANGED = Rule(
    name="weights-exchanged",
    severity="error",
    blame="checkpoint",
    summary="A weight holds the values of another expert or projection of its layer.",
    why="The router picks one expert and gets another's output.",
    hint="Look at how the export splits fused matrices, and orders experts: sorted as text, 10 comes before 2.",
)
SOURCE_DEVIATION = Rule(
    name="source-deviation",
    severity="error",
    blame="checkpoint",
    summary="A weight is further from the source's than its recipe explains, for no cause that layerproof knows.",
    why="The model that would be served is not the one that was trained.",
    hint="Export it again. If GPTQ or AWQ made it and no file says so, set projections.recipe in the config.",
)
DAMAGED_ROWS = Rule(
    name="damaged-rows",
    severity="error",
    blame="checkpoint",
    summary="A weight matches the source as a whole, but some of its rows or blocks do not.",
    why="An average over millions of values hides them; the outputs that they feed are wrong all the same.",
    hint="Copy or export it again. If GPTQ or the like made it and no file says so, set projections.recipe.",
)
AWQ_FACTORS_MISMATCH = Rule(
    name="awq-factors-mismatch",
    severity="error",
    blame="checkpoint",
    summary="In some channels, a projection and the norm or projection that feeds it do not multiply to the source's.",
    why="AWQ scales a channel up in one tensor and down in the other. If only one half was saved, or either was "
    "damaged, that input is too strong or too weak.",
    hint="Export again, and take the norms from the quantised model, never from the source.",
)
PLAIN_TENSOR_DIFFERS = Rule(
    name="plain-tensor-differs",
    severity="error",
    blame="checkpoint",
    summary="An unquantised tensor differs from the source's by more than a cast to BF16 explains.",
    why="Quantisation should have copied it.",
    hint="After AWQ or SmoothQuant set projections.recipe to awq. After QAT give the trained model as --source.",
)
SOURCE_SHAPE_MISMATCH = Rule(
    name="source-shape-mismatch",
    severity="error",
    blame="checkpoint",
    summary="A tensor's shape is not that of the source's.",
    why="It was cut, padded or split on the way.",
    hint="Export it again, without tensor parallelism or padding.",
)
MISSING_FROM_CHECKPOINT = Rule(
    name="missing-from-checkpoint",
    severity="error",
    blame="checkpoint",
    summary="The source has a tensor that the checkpoint lacks. It is a warning if plain serving does not need it.",
    why="An engine refuses to load, or leaves that parameter at its random start.",
    hint="Export again. transformers drops MTP layers on loading; copy them from the source if you need them.",
)
UNMATCHED_TENSORS = Rule(
    name="unmatched-tensors",
    severity="warning",
    blame="checkpoint",
    summary="The checkpoint has tensors that could not be compared with any of the source's.",
    why="Their values were scanned, but a wrong layout or scale in them would go unseen.",
    hint="Give as --source the very model that the quantiser loaded.",
)
WRONG_SOURCE = Rule(
    name="wrong-source",
    severity="error",
    blame="environment",
    summary="The checkpoint was not made from the model given as its source.",
    why="Nothing can be learnt from comparing them, so the checks that need a source did not run.",
    hint="Give the model and revision that were quantised. A base model is not the source of its fine-tune.",
)
