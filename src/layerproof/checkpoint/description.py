"""A checkpoint as its headers and configs describe it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum
from functools import cached_property
from pathlib import Path
from typing import Any

from layerproof.checkpoint.head_tiles import settle_head_tiles
from layerproof.checkpoint.header import Header
from layerproof.checkpoint.lone_scales import is_table_part, settle_lone_scales
from layerproof.formats.dialects import adopt_declared_dialect, nested_text_config
from layerproof.formats.grouping import group_weights
from layerproof.formats.weight import Format, Weight
from layerproof.io.files import Files, LocalFiles
from layerproof.io.tensors import StoredTensor
from layerproof.models import drafts
from layerproof.models.names import module_of, natural_order

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
QUANT_CONFIG = "hf_quant_config.json"
INDEX = "model.safetensors.index.json"
SINGLE_FILE = "model.safetensors"
ADAPTER_FILES = ("adapter_config.json", "adapter_model.safetensors")  # PEFT's
# Mistral's own layout.
PARAMS = "params.json"
CONSOLIDATED_INDEX = "consolidated.safetensors.index.json"


class DamageKind(StrEnum):
    UNREADABLE = "unreadable"
    ABSENT = "absent"
    TRUNCATED = "truncated"
    LFS_POINTER = "lfs-pointer"
    OUTSIDE = "outside"


@dataclass(frozen=True)
class Damage:
    """A file that could not be read, in whole or in part."""

    kind: DamageKind
    file: str
    detail: str  # reads on from the file's name
    lost: tuple[str, ...] = ()  # the tensors that are gone with it, where known


@dataclass(frozen=True, eq=False, repr=False)
class Checkpoint:
    id: str  # a hub repo or an absolute path
    revision: str  # the hub's commit; empty for a folder
    files: Files
    config: Mapping[str, Any]
    quant_config: Mapping[str, Any] | None  # hf_quant_config.json
    index: Mapping[str, str] | None  # tensor name to file name
    headers: Mapping[str, Header]
    tensors: Mapping[str, StoredTensor]  # those whose bytes are all there
    damage: Sequence[Damage]
    foreign_dialect: str | None  # the name of its dialect, if that is one that layerproof does not read
    digests: Mapping[str, str] = field(default_factory=dict)  # of the modules whose bytes have been read
    unfetched_code: Sequence[str] | None = ()  # the Python files at its origin, which may not be here; None if unknown
    params: Mapping[str, Any] | None = None  # in Mistral's layout, params.json, from which `config` is then made

    def __repr__(self) -> str:
        return f"Checkpoint({self.id!r}, {self.revision!r})"

    @property
    def folder(self) -> Path:
        assert isinstance(self.files, LocalFiles), "only `inspect` works on files that are not here"
        return self.files.folder

    @property
    def config_file(self) -> str:
        return CONFIG if self.params is None else PARAMS

    @property
    def text_config(self) -> dict[str, Any]:
        """The language model's config, which a multimodal model nests."""
        return {**self.config, **nested_text_config(self.config)}

    @cached_property
    def is_draft(self) -> bool:
        """Whether it is a draft model for speculative decoding."""
        return drafts.is_draft(self.config, self.tensors)

    def with_digests(self, digests: Mapping[str, str]) -> "Checkpoint":
        """A copy that shares `weights` and `modules`, which take seconds to work out for a large model."""
        hashed = replace(self, digests={**self.digests, **digests})
        vars(hashed).update(weights=self.weights, modules=self.modules)
        return hashed

    @cached_property
    def weights(self) -> dict[str, Weight]:
        weights = group_weights(self.tensors.values())
        settle_lone_scales(weights)
        settle_head_tiles(weights, self.text_config)
        adopt_declared_dialect(weights, self.config)
        if self.foreign_dialect:  # some look just like ModelOpt's, and would decode to nonsense
            for name, weight in weights.items():
                if weight.format is not Format.PLAIN:
                    weights[name] = replace(weight, format=Format.UNSUPPORTED, dialect=None)
        return weights

    @cached_property
    def modules(self) -> dict[str, list[Weight]]:
        """The weights of each layer, and of each module outside the layers. One module is one shard."""
        modules: dict[str, list[Weight]] = {}
        for weight in self.weights.values():
            owner = f"{weight.name}.weight" if weight.name not in self.tensors else weight.name
            if weight.scales and is_table_part(weight):
                owner = weight.scales.name
            modules.setdefault(module_of(owner), []).append(weight)
        return {
            name: sorted(modules[name], key=lambda weight: natural_order(weight.name))
            for name in sorted(modules, key=natural_order)
        }
