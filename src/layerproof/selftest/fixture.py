"""A copy of a small healthy NVFP4 checkpoint, held in memory so that a fault can be planted in it."""

import json
import shutil
from enum import IntEnum
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load, save_file

from layerproof.checkpoint.description import CONFIG, INDEX, QUANT_CONFIG, SINGLE_FILE
from layerproof.checkpoint.opening import open_folder
from layerproof.formats.nvfp4.codec import Packed, decode, encode
from layerproof.formats.weight import Dialect
from layerproof.models.names import role_of

SHARDS = ("model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors")


class End(IntEnum):
    """Which layer, and which of its experts, gets the fault."""

    FIRST = 0
    LAST = -1


class NoSiteError(LookupError):
    """The model has no place for this fault."""


class Fixture:
    def __init__(self, healthy: Path, folder: Path, end: End) -> None:
        checkpoint = open_folder(healthy)
        self.folder, self.end = Path(shutil.copytree(healthy, folder)), end
        self.config = dict(checkpoint.config)
        self.quant_config = None if checkpoint.quant_config is None else dict(checkpoint.quant_config)
        self.tensors = load((healthy / SINGLE_FILE).read_bytes())
        self.metadata = {"format": "pt"} | checkpoint.headers[SINGLE_FILE].metadata
        self.weights = [weight for module in checkpoint.modules.values() for weight in module]  # before any fault
        self.dialect = next(weight.dialect for weight in self.weights if weight.dialect)
        self.codes, self.scales, self.global_scale, self.input_scale = self.dialect.spec.suffixes
        self.is_written = False

    def sites(self, part: str) -> list[str]:
        """The weights whose role ends in `part`, in the model's order, without the shared experts."""
        parts = {weight.name: f".{role_of(weight.name).part}" for weight in self.weights}
        return [name for name, whole in parts.items() if whole.endswith(f".{part}") and "shared" not in whole]

    def site(self, part: str = "down_proj") -> str:
        if not (sites := self.sites(part)):
            raise NoSiteError(part)
        return sites[self.end]

    def only_in(self, dialect: Dialect) -> None:
        if self.dialect is not dialect:
            raise NoSiteError(dialect)

    @property
    def other_dialect(self) -> Dialect:
        """One whose global scales are the reciprocals of these."""
        return Dialect.MODELOPT if self.dialect.spec.stores_divisors else Dialect.COMPRESSED_TENSORS

    def take(self, module: str) -> dict[str, torch.Tensor]:
        """Removes a module's tensors, and returns them by the rest of their names."""
        names = [name for name in self.tensors if name.startswith(f"{module}.")]
        return {name.removeprefix(f"{module}."): self.tensors.pop(name) for name in names}

    def put(self, module: str, tensors: dict[str, torch.Tensor]) -> None:
        self.tensors |= {f"{module}.{suffix}": tensor.clone() for suffix, tensor in tensors.items()}

    def bytes_of(self, name: str, suffix: str) -> torch.Tensor:
        """A writable view of the bytes. Assigning floats would saturate where a fault needs NaN."""
        return self.tensors[f"{name}.{suffix}"].view(torch.uint8)

    def multiply(self, name: str, suffix: str, factor: float) -> str:
        """Makes a global or input scale stand for values that are `factor` times as large. Returns `name`."""
        self.tensors[f"{name}.{suffix}"] *= self._converted(factor)
        return name

    def values(self, name: str) -> torch.Tensor:
        codes, scales, stored = (self.tensors[f"{name}.{suffix}"] for suffix in self.dialect.spec.suffixes[:3])
        return decode(Packed(codes, scales, self._converted(float(stored))))

    def quantise(self, name: str, values: torch.Tensor, global_scale: float | None = None) -> None:
        """Stores `values` under `name` as a valid W4A4 weight."""
        packed = encode(values, global_scale)
        template = self.site()
        stored = torch.full_like(self.tensors[f"{template}.{self.global_scale}"], self._converted(packed.global_scale))
        inputs = self.tensors[f"{template}.{self.input_scale}"]
        self.take(name)
        tensors = packed.codes, packed.scales, stored, inputs
        self.put(name, dict(zip(self.dialect.spec.suffixes, tensors, strict=True)))

    def dequantise(self, name: str) -> None:
        values = self.values(name).bfloat16()
        self.take(name)
        self.put(name, {"weight": values})

    def make_fit_for_sglang(self) -> None:
        """It does not load a kv_b_proj in NVFP4, whatever else is wrong."""
        for name in self.sites("kv_b_proj"):
            if f"{name}.{self.global_scale}" in self.tensors:
                self.dequantise(name)
                self.exclude(name)

    @property
    def declarations(self) -> list[dict[str, Any]]:
        """The quantisation config in each file that has one."""
        return [self.config["quantization_config"], *([self.quant_config["quantization"]] if self.quant_config else [])]

    @property
    def exclusion_lists(self) -> list[list[str]]:
        return [table["ignore" if "ignore" in table else "exclude_modules"] for table in self.declarations]

    def exclude(self, *entries: str) -> None:
        for excluded in self.exclusion_lists:
            excluded += entries

    def write(self) -> None:
        self._write_configs()
        save_file(self.tensors, self.folder / SINGLE_FILE, self.metadata)

    def write_shards(self) -> dict[str, str]:
        """Two files and an index, which is returned. Some weight's siblings end up in different files."""
        self._write_configs()
        (self.folder / SINGLE_FILE).unlink()
        names = sorted(self.tensors)
        border = next(i for i in range(len(names) // 2, len(names)) if names[i].endswith(f".{self.scales}"))
        index = {name: SHARDS[position >= border] for position, name in enumerate(names)}
        for file in SHARDS:
            save_file({name: self.tensors[name] for name in names if index[name] == file}, self.folder / file)
        self.write_index(index)
        return index

    def write_index(self, index: dict[str, str]) -> None:
        (self.folder / INDEX).write_text(json.dumps({"metadata": {"total_size": 0}, "weight_map": index}))

    def _write_configs(self) -> None:
        self.is_written = True
        (self.folder / CONFIG).write_text(json.dumps(self.config))
        (self.folder / QUANT_CONFIG).unlink(missing_ok=True)
        if self.quant_config is not None:
            (self.folder / QUANT_CONFIG).write_text(json.dumps(self.quant_config))

    def _converted(self, scale: float) -> float:
        """Between a stored global scale and its multiplier, either way."""
        return 1 / scale if self.dialect.spec.stores_divisors else scale
