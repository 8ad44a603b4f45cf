"""What layerproof knows of a serving engine. Each engine's file says how it is known."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, Literal, NamedTuple

from layerproof.engines.gpus import Gpu
from layerproof.formats.declaration import Declaration, Scheme
from layerproof.formats.weight import Dialect, Format
from layerproof.models.names import Role

# Projections that engines run as one matrix, and vLLM's name for it.
FUSED_GROUPS = {
    ("q_proj", "k_proj", "v_proj"): "qkv_proj",
    ("wq", "wk", "wv"): "qkv_proj",
    ("gate_proj", "up_proj"): "gate_up_proj",
    ("q_a_proj", "kv_a_proj_with_mqa"): "fused_qkv_a_proj",
    ("q_a_proj", "kv_proj"): "fused_wqa_wkv",
    ("in_proj_qkv", "in_proj_z"): "in_proj_qkvz",
    ("in_proj_b", "in_proj_a"): "in_proj_ba",
}
# What an engine reads for a module whose members the config treats differently. It then refuses to start.
DIVIDED = Scheme(Format.UNSUPPORTED, algorithm="several schemes")

Spellings = tuple[str, ...]  # the names by which a config may list one module or weight


def fused_role(role: Role) -> Role:
    """The role of the matrix that engines make of it: one for all the members of a fused group."""
    return role.sibling(next((fused for group, fused in FUSED_GROUPS.items() if role.leaf in group), role.leaf))


class ModuleKind(Enum):
    LINEAR = auto()  # one projection, or a fused group
    EXPERTS = auto()  # all of a layer's routed experts
    ROUTER = auto()
    HEAD = auto()
    TIED_HEAD = auto()
    EMBEDDING = auto()
    COMPRESSOR = auto()  # DeepSeek-V4's, of keys and values


class Module(NamedTuple):
    """What an engine builds as one layer, and so gives one scheme. It may hold many of the checkpoint's weights."""

    kind: ModuleKind
    names: Spellings  # such as model.layers.0.self_attn.qkv_proj, or model.layers.0.mlp.experts
    members: tuple[Spellings, ...]  # the projections of a fused group or of the first expert; else none
    model_type: str
    is_known: bool  # if not, the engine may fuse it or name it in some other way


# The scheme with which an engine builds a module, under a config; None where that is not known.
ConfigReader = Callable[[Declaration, Module], Scheme | None]


class LayerTraits(NamedTuple):
    """What, beside the GPU, decides the kernel that a layer is given."""

    dialect: Dialect | None  # None unless it is NVFP4
    is_w4a4: bool
    is_experts: bool
    is_gated: bool = True


class ExpertLimits(NamedTuple):
    """What a kernel for routed experts does not pad."""

    width: int = 1  # an expert's intermediate size on each rank must be a multiple of this
    hidden: int = 1  # and the hidden size of this
    even: bool = False  # under expert parallelism, every rank must have as many experts


@dataclass(frozen=True, kw_only=True)
class Engine:
    name: str  # as --target spells it
    title: str
    version: str  # the one that these rules describe

    # Its loader.
    # A config in a dialect that has no reader here is followed as its quantiser meant it.
    readers: Mapping[Dialect, ConfigReader] = field(default_factory=dict)
    # Whether it builds a module plain even where the config declares it in this scheme.
    never_quantises: Callable[[Module, Scheme], bool] = lambda module, scheme: False
    exact_lists: tuple[str, ...] = ()  # the values of quant_method under which an exclusion must be a whole name
    refused_algorithms: frozenset[str] = frozenset()  # values of ModelOpt's quant_algo
    refused_in_nvfp4: frozenset[str] = frozenset()  # projections, by the last part of their names
    # Why it refuses a quantisation config, given the config as parsed, the config as written and the model_type.
    # Each reason reads on from "does not load".
    config_refusals: Callable[[Declaration, Mapping[str, Any], str], Iterable[str]] = lambda *_: ()
    without_architectures: str = ""  # what it does with a config.json that has none, reading on from its name
    needs_no_architectures: frozenset[str] = frozenset()  # model types that it serves all the same
    # Whether it stops at a tensor for which it has no parameter, given the tensor's name and the model_type.
    refuses_stray: Callable[[str, str], bool] = lambda tensor, model_type: False
    # The keys and values that it needs, and does not find, in the config of a model whose routers have a bias.
    routing_keys_lacking: Callable[[Mapping[str, Any]], Mapping[str, str]] = lambda config: {}
    renames_fp8_scales: frozenset[str] = frozenset()  # outer model types whose weight_scale_inv may be a whole tensor's
    own_configs: frozenset[str] = frozenset()  # model types whose config it does not leave to transformers' class
    unties_stored_head: bool = False  # it uses a stored lm_head even if the config ties it to the embedding
    loads_nvfp4: Mapping[Dialect, bool] = field(default_factory=dict)  # of a dialect that is left out, it is not known
    mixes_expert_formats: bool = False  # whether a routed expert's down_proj may be in another format than the rest
    rotates_at: tuple[str, ...] = ()  # the locations in a transform_config that it applies, to linear layers on one GPU

    # Its kernels.
    expert_limits: Callable[[Gpu, LayerTraits], ExpertLimits] = lambda gpu, layer: ExpertLimits()
    input_multiples: Mapping[str, int] = field(default_factory=dict)  # of a linear layer on each rank, by quant_algo
    # Whether it is known to share out a shared expert of this model_type, and neither to pad nor to copy it.
    cuts_shared_experts: Callable[[str], bool] = lambda model_type: False
    needs_an_expert_per_rank: frozenset[str] = frozenset()  # model types
    # What becomes of the global scales of a fused group, if they differ.
    unequal_scales: Callable[[Gpu, LayerTraits], Literal["merged", "kept", "refused"]] = lambda gpu, layer: "merged"

    def scheme_of(self, declaration: Declaration, module: Module) -> Scheme | None:
        """How it reads a config for one of its modules. None where that is not known."""
        reader = self.readers.get(declaration.dialect or Dialect.MODELOPT)
        return reader(declaration, module) if reader else None
