"""What can be wrong with a kernel."""

from layerproof.report.findings import Rule

KERNEL_MISMATCH = Rule(
    name="kernel-mismatch",
    severity="error",
    blame="kernel",
    summary="A kernel's output is further from the exact result than rounding explains.",
    why="The model would answer wrongly on this device however sound its checkpoint, often only at some shapes.",
    hint="Serve with another kernel or version, and give its authors the failing case.",
)
KERNEL_CRASHED = Rule(
    name="kernel-crashed",
    severity="error",
    blame="kernel",
    summary="A kernel raised an error on valid input, killed its process or corrupted the CUDA context.",
    why="The same input would take a server down, with every request in flight.",
    hint="Check that the kernel was built for this GPU and this torch, or serve with another.",
)
KERNEL_HUNG = Rule(
    name="kernel-hung",
    severity="error",
    blame="kernel",
    summary="A kernel did not return in time, and its process was killed.",
    why="The same input would stall a server and hold its GPU.",
    hint="If it was only compiling, or the machine is busy, raise timeout_seconds. Otherwise serve with another.",
)
KERNEL_UNREPEATABLE = Rule(
    name="kernel-unrepeatable",
    severity="error",
    blame="kernel",
    summary="A kernel gave different bits for the same input. Only a warning if it never claimed to be repeatable.",
    why="It is how a race first shows, and it makes a request's answer impossible to reproduce.",
    hint="Look for a race or an unwritten buffer. A kernel that sums with atomics should declare REPEATABLE = False.",
)
KERNEL_MEMORY = Rule(
    name="kernel-memory",
    severity="error",
    blame="kernel",
    summary="FlexAttention's memory grows faster than the length. As a warning: attention took more than estimated.",
    why="A long request would run the server out of memory.",
    hint="Look for a length x length tensor: scores, or a mask made by an uncompiled create_block_mask.",
)
FLEX_NOT_COMPILED = Rule(
    name="flex-not-compiled",
    severity="error",
    blame="kernel",
    summary="FlexAttention fell back to its uncompiled path, which builds the whole score matrix.",
    why="Answers stay right, so nothing shows until a long request runs the server out of memory.",
    hint="Unset TORCH_COMPILE_DISABLE and TORCHDYNAMO_DISABLE. TORCH_LOGS=recompiles shows if Dynamo's limit was hit.",
)
