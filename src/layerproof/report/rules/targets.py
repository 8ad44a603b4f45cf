"""What one engine, GPU or tensor-parallel size cannot serve."""

from layerproof.report.findings import Rule

EXCLUSION_MISREAD = Rule(
    name="exclusion-misread",
    severity="error",
    blame="checkpoint",
    summary="An engine reads ModelOpt's exclusion list in a way that contradicts the tensors.",
    why="vLLM takes an entry as a substring of a layer's name, and SGLang as the whole name or one dotted part. So "
    "`mlp.gate` excludes `mlp.gate_up_proj` in vLLM, and nothing in SGLang. "
    "It is a warning when every target is the other engine.",
    hint="List the layers by their full names.",
)
ENGINE_REFUSES = Rule(
    name="engine-refuses",
    severity="error",
    blame="checkpoint",
    summary="An engine does not load this algorithm, or this form of the config.",
    why="It stops at start-up with an error. As that is not silent, it is a warning when no target is given.",
    hint="Serve it with an engine that loads it, or export it again in a form that yours does.",
)
TENSOR_PARALLEL_MISFIT = Rule(
    name="tensor-parallel-misfit",
    severity="error",
    blame="checkpoint",
    summary="The weights cannot be split over a target's tensor-parallel size.",
    why="Each rank needs whole attention heads and whole blocks of 16 inputs. On a B200, the CUTLASS kernel for "
    "gated experts needs their width on each rank to be a multiple of 64.",
    hint="Use one of the sizes that work, or split the experts with expert parallelism.",
)
