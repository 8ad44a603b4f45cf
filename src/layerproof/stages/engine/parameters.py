"""vLLM loaded the checkpoint without a word. Did every parameter get its values, and every tensor a place?"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator

from layerproof.checkpoint.description import Checkpoint
from layerproof.checkpoint.recipe import rotation_endings
from layerproof.core.findings import Finding, NotChecked, Rule, Violation
from layerproof.engines.engine import FUSED_GROUPS
from layerproof.formats.grouping import owner_of
from layerproof.models.architecture import Architecture
from layerproof.models.names import natural_order, role_of, with_expert
from layerproof.settings.targets import Target
from layerproof.stages.engine.replies import DryLoad, RankLoad

INPUT_SCALE = re.compile(r"input_(global_)?scale(_2|_ub)?$")
# vLLM has defaults for the KV cache's scales, and makes room for input scales that a weight-only kernel never reads.
OPTIONAL = re.compile(rf"[._]([qkv]|kv|prob|output)_(scale|zero_point)$|{INPUT_SCALE.pattern}")
REBUILT = re.compile(r"rotary_emb\.|\.(inv_freq|position_ids|masked_bias|original_shape)$")

PARAMETER_NOT_LOADED = Rule(
    "parameter-not-loaded",
    summary="vLLM's loader leaves a parameter unwritten, in whole or in part, and does not say so.",
    why="The server starts, and computes with whatever was in that memory.",
    hint="Restore the absent tensor. If the layer is meant to be unquantised, exclude it in the quantisation config.",
)


def unwritten_parameters(checkpoint: Checkpoint, load: DryLoad, target: Target) -> Iterator[Finding | NotChecked]:
    """Names the checkpoint's absent tensor where the parameter's other sources show which it is."""
    sources = defaultdict[str, set[str]](set)
    for parameter in (each for rank in load.ranks for each in rank.parameters):
        sources[parameter.name].update(parameter.sources)
    violations: dict[str, Violation] = {}
    padded = []
    for rank in load.ranks:
        for name, share, is_like_its_peers in _incomplete(rank):
            given = sources[name]
            if not given:
                violations[name] = Violation(name, f"is a parameter of vLLM's {load.model} that nothing fills")
            elif absent := _absent_experts(checkpoint, given) or _absent_members(checkpoint, given):
                detail = f"is absent, so part of vLLM's {name} is never written on rank {rank.rank}"
                violations = {each: Violation(each, detail, badness=1) for each in absent} | violations
            elif not is_like_its_peers or _lacks_a_member(given):
                violations[name] = Violation(name, f"is filled only in part ({share:.0%} on rank {rank.rank})")
            else:
                padded.append(name)
    for name in _read_input_scales(load, target):
        detail = f"is absent, so part of vLLM's {name} is never written"
        violations |= {each: Violation(each, detail) for each in _absent_experts(checkpoint, sources[name])}
    yield from PARAMETER_NOT_LOADED.over(violations[name] for name in sorted(violations, key=natural_order))
    if padded:
        what = f"the unwritten part of {len(set(padded)):,} of vLLM's parameters, such as {padded[0]}"
        yield NotChecked(what=what, why="it is alike in every layer, as padding is")


def _incomplete(rank: RankLoad) -> Iterator[tuple[str, float, bool]]:
    """Each parameter with an unwritten part, its written share, and whether no other layer's is fuller."""
    peers = defaultdict[object, dict[str, float]](dict)
    for parameter in rank.parameters:
        if parameter.share is not None and not OPTIONAL.search(parameter.name):
            peers[re.sub(r"\.\d+\.", ".", parameter.name), parameter.shape][parameter.name] = parameter.share
    for shares in peers.values():
        fullest = max(shares.values())
        yield from ((name, share, share == fullest) for name, share in shares.items() if share < 1)


def _read_input_scales(load: DryLoad, target: Target) -> set[str]:
    """Those of the layers whose inputs this GPU quantises."""
    parameters = (each for rank in load.ranks for each in rank.parameters if target.multiplies_fp4)
    return {each.name for each in parameters if INPUT_SCALE.search(each.name) and not each.weight_only}


def _absent_experts(checkpoint: Checkpoint, given: Collection[str]) -> list[str]:
    """vLLM stacks a layer's experts, so each should give the parameter the same tensors."""
    roles = {name: role_of(name) for name in given}
    experts = {name: role.expert for name, role in roles.items() if role.is_routed and role.expert is not None}
    count = max(Architecture(checkpoint.text_config).experts, 1 + max(experts.values(), default=0))
    kinds = {with_expert(name, 0) for name in experts}
    wanted = (with_expert(kind, number) for kind in kinds for number in range(count))
    return [name for name in wanted if name not in checkpoint.tensors]


def _absent_members(checkpoint: Checkpoint, given: Collection[str]) -> list[str]:
    """Each projection of a fused group should give the parameter the same tensor."""
    name = min(given)
    holder, _, leaf = (owner := owner_of(name)).rpartition(".")
    groups = ([f"{holder}.{member}" for member in members] for members in FUSED_GROUPS if leaf in members)
    group = next((members for members in groups if all(member in checkpoint.weights for member in members)), [])
    return [wanted for member in group if (wanted := member + name.removeprefix(owner)) not in checkpoint.tensors]


def _lacks_a_member(given: Collection[str]) -> bool:
    """Whether only some projections of a fused group wrote to the parameter."""
    written = {role_of(owner_of(name)).leaf for name in given}
    return any(written < set(members) for members in FUSED_GROUPS)


TENSOR_DROPPED = Rule(
    "tensor-dropped",
    severity="warning",
    summary="vLLM's loader passes over a tensor of the checkpoint, or the end of one, and does not say so.",
    why="The model is served without it, so if training used it, as with a bias, the answers change.",
    hint="Mend the config key that declares or sizes it, such as attention_bias. Or remove it, if it is not needed.",
)


def dropped_tensors(checkpoint: Checkpoint, load: DryLoad) -> Iterator[Finding]:
    """A draft head is loaded only for speculative decoding, and a tied head never.

    A rotation's matrix goes into a table that the layers share, where the script cannot follow it.
    """
    rotations = rotation_endings(checkpoint)
    architecture = Architecture(checkpoint.text_config)
    drafts = range(architecture.layers, architecture.layers + architecture.possible_mtp_layers)

    def is_expected(name: str) -> bool:
        role = role_of(owner_of(name))
        is_draft = "mtp" in name or (role.stack == "layers" and role.layer in drafts)
        is_optional = bool(OPTIONAL.search(name) or REBUILT.search(name))
        return is_draft or is_optional or role.part == "lm_head" or owner_of(name).endswith(rotations)

    used = [{*rank.otherwise_used, *(name for each in rank.parameters for name in each.sources)} for rank in load.ranks]
    dropped = sorted(set(checkpoint.tensors).difference(*used), key=natural_order)
    violations = [
        Violation(name, f"is not loaded into vLLM's {load.model}") for name in dropped if not is_expected(name)
    ]
    for name, reach in load.ranks[-1].cut.items():
        is_cut = all(name in rank.cut or name not in names for rank, names in zip(load.ranks, used, strict=True))
        if is_cut and len(checkpoint.tensors[name].shape) > 1:  # a vector may be stored padded, as Kimi-K3's A_log is
            violations.append(Violation(name, f"is longer than vLLM expects, which reads only the first {reach:.0%}"))
    yield from TENSOR_DROPPED.over(violations)


TENSOR_CAST = Rule(
    "tensor-cast",
    summary="vLLM's loader casts a tensor to or from a quantised type, by value and with no scale.",
    why="Codes are taken for values, or values for codes, and the layer computes nonsense.",
    hint="Make the quantisation config declare this layer as it is stored.",
)


def cast_tensors(checkpoint: Checkpoint, load: DryLoad) -> Iterator[Finding]:
    casts = {name: cast for rank in load.ranks for name, cast in rank.casts.items()}
    yield from TENSOR_CAST.over(
        Violation(name, f"is {stored}, and vLLM casts it to {held}")
        for name, (stored, held) in casts.items()
        if _changes_meaning(name, stored, held)
    )


def _changes_meaning(name: str, *dtypes: str) -> bool:
    """A scale keeps its value from one float type to another, but a weight's codes mean nothing without their scale."""
    if all("int" in dtype for dtype in dtypes):
        return False
    has_bytes = any(dtype.endswith("int8") for dtype in dtypes)
    has_codes = any(dtype.startswith(("float8", "float4")) for dtype in dtypes)
    return has_bytes or (has_codes and "scale" not in name.rpartition(".")[2])
