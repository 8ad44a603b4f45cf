"""Does a draft model have what joins it to its target: the projection of its states, and the map of its tokens?"""

from collections.abc import Iterator

import numpy as np

from layerproof.core.findings import NotChecked, Rule, Violation
from layerproof.formats.weight import Weight
from layerproof.stages.structure.context import Findings, StructureContext
from layerproof.stages.structure.tensors.parts import MISSING_WEIGHT
from layerproof.stages.structure.tensors.shapes import SHAPE_MISMATCH

MAX_TOKENS = 2**22  # the largest vocabularies have about 260,000
_INTEGERS = {"I64": "<i8", "I32": "<i4", "U64": "<i8", "U32": "<u4"}


def draft_parts(context: StructureContext) -> Findings:
    """The embedding may be the target's, and so may the head unless the draft has a vocabulary of its own."""
    architecture = context.architecture
    if not architecture.is_draft or context.has_unread_shard:
        return
    yield NotChecked(what="whether this draft model suits its target", why="serve the two, and see what is accepted")
    present = {role.part for role in context.roles.values() if role.layer is None}
    wanted = ["fc", "norm"] if architecture.is_eagle3 else []
    if "d2t" in present:
        wanted.append("lm_head")
    elif 0 < architecture.size("draft_vocab_size") < architecture.size("vocab_size"):
        wanted += ["lm_head", "d2t"]
    detail = "is absent, and a draft model of this kind cannot take it from its target"
    yield from MISSING_WEIGHT.over(Violation(part, detail) for part in wanted if part not in present)

    hidden, theirs = architecture.hidden, architecture.size("target_hidden_size", "hidden_size")
    fc = _outer(context, "fc") if architecture.is_eagle3 and hidden else None
    if fc and (len(fc.shape) != 2 or fc.shape[0] != hidden or fc.shape[1] % theirs):
        detail = f"is {list(fc.shape)}, but config.json makes it [{hidden}, a multiple of {theirs}]"
        yield from SHAPE_MISMATCH.over([Violation(fc.name, detail)])


BAD_DRAFT_VOCABULARY = Rule(
    "bad-draft-vocabulary",
    summary="A draft model's d2t does not map its tokens to distinct tokens of the target, or disagrees with t2d.",
    why="Engines take i + d2t[i] as the target's token for the draft's token i. With a wrong map they index past the "
    "logits, or the target rejects what is drafted and serving only gets slower.",
    hint="Save the draft with the vocabulary mapping that it was trained with: d2t as integer offsets.",
)


def draft_vocabulary(context: StructureContext) -> Findings:
    if context.checkpoint.is_draft and (d2t := _outer(context, "d2t")):
        yield from BAD_DRAFT_VOCABULARY.over(Violation(d2t.name, detail) for detail in _bad_mapping(context, d2t))


def _bad_mapping(context: StructureContext, d2t: Weight) -> Iterator[str]:
    tensor, read = d2t.data, context.checkpoint.files.read
    assert tensor is not None
    if tensor.dtype not in _INTEGERS or tensor.numel > MAX_TOKENS:
        yield f"is {tensor.dtype} {list(tensor.shape)}, where an integer for each of the draft's tokens belongs"
        return
    offsets = np.frombuffer(read(tensor.file, tensor.offset, tensor.length), _INTEGERS[tensor.dtype])
    tokens, vocabulary = np.arange(offsets.size) + offsets, context.architecture.size("vocab_size") or MAX_TOKENS
    mask = t2d.data if (t2d := _outer(context, "t2d")) else None
    if outside := np.count_nonzero((tokens < 0) | (tokens >= vocabulary)):
        yield f"maps {outside:,} of its {tokens.size:,} tokens outside the target's {vocabulary:,}"
    elif repeated := tokens.size - np.unique(tokens).size:
        yield f"maps {repeated:,} of its {tokens.size:,} tokens to one that is already taken"
    elif mask and mask.dtype == "BOOL" and mask.numel == vocabulary <= MAX_TOKENS:
        marked = np.flatnonzero(np.frombuffer(read(mask.file, mask.offset, mask.length), "u1"))
        if differing := np.setxor1d(marked, tokens).size:
            yield f"and t2d disagree on whether the draft has {differing:,} of the target's tokens"


def _outer(context: StructureContext, part: str) -> Weight | None:
    return next((weight for weight in context.valid if context.roles[weight.name] == ("", None, None, part)), None)


CHECKS = [draft_parts, draft_vocabulary]
