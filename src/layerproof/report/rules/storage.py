"""Rules on downloads and shards."""

from layerproof.report.findings import Rule

HASH_MISMATCH = Rule(
    name="hash-mismatch",
    severity="error",
    blame="checkpoint",
    summary="A downloaded file does not have the hash that the hub lists for it.",
    why="The bytes that a server would get are not the bytes that were uploaded, so nothing in them can be trusted.",
    hint="Download it without any proxy or mirror. If it still differs, upload the file again.",
)
ORIGINALS_KEPT = Rule(
    name="originals-kept",
    severity="info",
    blame="environment",
    summary="--delete-original left some files in place.",
    why=(
        "It does nothing to serving. A file is deleted only if layerproof downloaded it, no other run is reading it, "
        "and its shards give back every byte of it."
    ),
    hint="Delete your own files yourself. `layerproof storage` lists and prunes layerproof's.",
)
