"""What a checkpoint's config asks of an MLA kernel: the paths, and the sizes that each rank calls them with."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from layerproof.backends.mla import MlaPath
from layerproof.checkpoint.description import Checkpoint
from layerproof.core.findings import NotChecked
from layerproof.formats.dialects import quantization_config
from layerproof.formats.dialects.modelopt import kv_cache
from layerproof.models.architecture import Architecture
from layerproof.models.families import family_of
from layerproof.settings.targets import Target
from layerproof.stages.mla.caches import ROTARY_DIM
from layerproof.stages.mla.sparse import HEAD_COUNTS

# Beyond these a config is damaged, or a case would take too long.
MOST_HEADS, LARGEST_TOPK = 1024, 16384

OWN_SIZES = "MLA at the checkpoint's own sizes"


@dataclass(frozen=True)
class RankShape:
    """A size that the path does not have is 0."""

    path: MlaPath
    heads: int
    topk: int = 0
    window: int = 0

    def __str__(self) -> str:
        sizes = {"h": self.heads, "k": self.topk, "w": self.window}
        return f"{self.path}-model" + "".join(f"-{letter}{size}" for letter, size in sizes.items() if size)

    @classmethod
    def named_in(cls, text: str) -> list["RankShape"]:
        """Parses cases' names, so that a case made from a checkpoint can be repeated without it."""
        shapes = (
            cls(path, *(int(size or 0) for size in sizes))
            for path in MlaPath
            for sizes in re.findall(rf"{path}-model-h(\d+)(?:-k(\d+))?(?:-w(\d+))?", text)
        )
        return [shape for shape in dict.fromkeys(shapes) if shape.is_usable]

    @property
    def is_usable(self) -> bool:
        if not self.path.is_sparse:
            return 0 < self.heads <= MOST_HEADS
        has_window = 0 < self.window <= LARGEST_TOPK if self.path.is_v4 else self.window == 0
        return self.heads in HEAD_COUNTS and 0 < self.topk <= LARGEST_TOPK and has_window


@dataclass(frozen=True)
class MlaNeeds:
    paths: Sequence[MlaPath] = ()
    shapes: Sequence[RankShape] = ()
    own_widths: bool = True  # whether its keys are as wide as the cases'
    not_checked: Sequence[NotChecked] = ()


def needs_of(checkpoint: Checkpoint, targets: Sequence[Target]) -> MlaNeeds:
    """No paths if it has no MLA, or one of a kind that is not known."""
    model = Architecture(checkpoint.text_config)
    latent, rotary, topk = map(model.size, ("kv_lora_rank", "qk_rope_head_dim", "index_topk"))
    window = 0
    if family_of(checkpoint.text_config).has_v4_cache:
        paths, width = [MlaPath.SPARSE_V4, MlaPath.PREFILL_V4], model.size("head_dim")
        window = model.size("sliding_window")
    elif latent and topk:
        paths, width = [MlaPath.SPARSE_V32, MlaPath.PREFILL_V32], latent + rotary
    elif latent:
        paths, width = [MlaPath.DENSE, *[MlaPath.DENSE_FP8] * _has_fp8_cache(checkpoint)], latent + rotary
    elif topk:
        why = f"the cache of {model.model_type} is not known to be V3.2's or V4's"
        return MlaNeeds(not_checked=[NotChecked(what="the checkpoint's sparse attention kernels", why=why)])
    else:
        return MlaNeeds()

    per_rank = sorted({math.ceil(model.heads / target.tp) for target in targets} or {model.heads})
    shapes = [RankShape(path, _padded(heads, path), topk, window) for path in paths for heads in per_rank]
    notes, key_dim = [], paths[0].key_dim
    if not (own_widths := (width, rotary) == (key_dim, ROTARY_DIM)):
        why = f"its keys have {width} dimensions, {rotary} of them rotary; the cases have {key_dim} and {ROTARY_DIM}"
        notes.append(NotChecked(what=OWN_SIZES, why=why))
    elif not all(shape.is_usable for shape in shapes):
        why = "its num_attention_heads, index_topk or sliding_window is missing, or more than FlashMLA takes"
        notes.append(NotChecked(what=OWN_SIZES, why=why))
    return MlaNeeds(paths, [shape for shape in dict.fromkeys(shapes) if shape.is_usable], own_widths, notes)


def _padded(heads: int, path: MlaPath) -> int:
    return next((count for count in HEAD_COUNTS if 0 < heads <= count), heads) if path.is_sparse else heads


def _has_fp8_cache(checkpoint: Checkpoint) -> bool:
    own_file = checkpoint.quant_config or {}
    tables = quantization_config(checkpoint.config), own_file, own_file.get("quantization")
    return any(isinstance(table, Mapping) and kv_cache(table) == "FP8" for table in tables)
