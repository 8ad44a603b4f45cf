"""Files that are absent, damaged or at odds with the index."""

from layerproof.report.findings import Rule

MISSING_FILE = Rule(
    name="missing-file",
    severity="error",
    blame="checkpoint",
    summary="A shard or the config is absent.",
    why="The model cannot load. Without an index, an engine may load the shards that it finds and leave the rest of "
    "its weights uninitialised. Numbered shards that are all there but have no index draw a warning.",
    hint="Upload or download the file again.",
)
TRUNCATED_FILE = Rule(
    name="truncated-file",
    severity="error",
    blame="checkpoint",
    summary="A safetensors file ends before its last tensor does.",
    why="A copy or an upload broke off, or the disk filled. Loaders refuse the file.",
    hint="Copy the file again, and compare its size with the original's.",
)
LFS_POINTER = Rule(
    name="lfs-pointer",
    severity="error",
    blame="checkpoint",
    summary="A file holds a Git LFS pointer in place of its content.",
    why="The repository was cloned without git-lfs. Loaders report a header that is too large.",
    hint="Run `git lfs pull`, or download the model with `hf download`.",
)
UNREADABLE_FILE = Rule(
    name="unreadable-file",
    severity="error",
    blame="checkpoint",
    summary="A header or a JSON file is malformed, cannot be opened, or is over one of the stated limits.",
    why="Loaders refuse it, and nothing that it holds can be checked.",
    hint="Check the file's permissions, then write or copy it again.",
)
BAD_OFFSETS = Rule(
    name="bad-offsets",
    severity="error",
    blame="checkpoint",
    summary="Tensors overlap in their file, or leave bytes that belong to none.",
    why="The safetensors library refuses the file. Loaders that read byte ranges themselves take one tensor's bytes "
    "for another's.",
    hint="Write the file again with the safetensors library.",
)
PATH_OUTSIDE_CHECKPOINT = Rule(
    name="path-outside-checkpoint",
    severity="error",
    blame="checkpoint",
    summary="The index names a file outside the checkpoint's folder.",
    why="What is served then depends on the machine, and is not what was published. layerproof does not open the file.",
    hint="Move the shard into the checkpoint and name it in the index without a folder.",
)
INDEX_MISMATCH = Rule(
    name="index-mismatch",
    severity="error",
    blame="checkpoint",
    summary="The index and the shards disagree on where a tensor is, or on whether it exists.",
    why="Some loaders go by the index and some by the files, so they load different models. A stale total_size is "
    "harmless and is not reported.",
    hint="Write the index again from the shards' headers, and restore any tensor that is in none of them.",
)
DUPLICATE_TENSOR = Rule(
    name="duplicate-tensor",
    severity="error",
    blame="checkpoint",
    summary="Two shards hold a tensor of one name.",
    why="vLLM, SGLang and transformers load every tensor of every shard, so the copy that is read last wins, "
    "whatever the index says. Copies with equal bytes draw a warning.",
    hint="Remove the stale copy from its shard.",
)
UNLISTED_FILE = Rule(
    name="unlisted-file",
    severity="warning",
    blame="checkpoint",
    summary="A safetensors file lies beside an index that does not name it.",
    why="Engines skip it, and so does layerproof. It is an error if the file is model.safetensors, which transformers "
    "loads in preference to the index.",
    hint="Delete the file if it is left from another export, or add its tensors to the index.",
)
UNSUPPORTED_FORMAT = Rule(
    name="unsupported-format",
    severity="warning",
    blame="checkpoint",
    summary="Weights are quantised in a dialect or a format that layerproof does not read.",
    why="They may be sound, but they were not checked, so the run is incomplete.",
    hint="layerproof reads NVFP4 from ModelOpt and compressed-tensors, FP8, MXFP4 and unquantised weights.",
)
